//! Random policies and frames, against a model that shares no code with shaper: it tries the rules
//! in turn, on descriptions of frames, and keeps levels as exact fractions.

use std::{collections::HashMap, net::IpAddr, ops::RangeInclusive};

use fastrand::Rng;
use ipnet::IpNet;
use shaper_lab::frame::{Frame, TCP, UDP};

use super::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel: small_policies_agree_with_the_model, a_large_policy_agrees_with_a_plain_scan);

fn small_policies_agree_with_the_model(engine: Engine) {
    let outcomes = (0..25).map(|seed| compare(engine, seed, 1 + seed as usize % 6, 0.12, 400));
    let [passed, dropped] = outcomes.fold([0, 0], |sum, it| [sum[0] + it[0], sum[1] + it[1]]);
    assert!(passed > 500 && dropped > 500, "the inputs try too little: {passed} and {dropped}");
}

fn a_large_policy_agrees_with_a_plain_scan(engine: Engine) {
    let [passed, dropped] = compare(engine, 99, 1200, 0.45, 2000);
    assert!(passed > 100 && dropped > 100, "the inputs try too little: {passed} and {dropped}");
}

/// Gives how many packets the rules passed and dropped.
fn compare(engine: Engine, seed: u64, rules: usize, strictness: f64, packets: usize) -> [u64; 2] {
    let random = &mut Rng::with_seed(seed);
    let mut rules = Vec::from_iter((0..rules).map(|_| Rule::random(random, strictness)));
    let text: String = rules
        .iter()
        .enumerate()
        .map(|(name, rule)| format!("[[rule]]\nname = 'r{name}'\n{}", rule.text))
        .collect();
    let mut rig = Rig::new(engine, &text);
    rig.ns = random.u64(..1000 * 86_400 * SECOND);
    let frames = Vec::from_iter((0..packets / 20).map(|_| random_frame(random)));
    for number in 0..packets {
        let frame = frames[random.usize(..frames.len())].clone().sized(random.usize(60..1500));
        let mut bytes = frame.bytes();
        if random.u8(..10) == 0 {
            // A test run of TC refuses a frame that has less than an IP header.
            bytes.truncate(random.usize(
                if engine == Engine::Core {
                    0
                } else if engine == Engine::Xdp && !rig.egress {
                    14
                } else {
                    54
                }..110,
            ));
        }
        let longest_gap = 10u64.pow(random.u32(..9));
        rig.ns += random.u64(..longest_gap);
        let passed = rig.passes(&bytes);
        let matched = Seen::of(&frame, bytes.len(), rig.egress)
            .and_then(|seen| Some((rules.iter_mut().find(|it| it.takes(&seen))?, seen)));
        let expected =
            matched.is_none_or(|(rule, seen)| rule.offer(&seen, bytes.len(), rig.ns, passed));
        assert_eq!(
            passed,
            expected,
            "seed {seed}, packet {number}: {} bytes of {frame:?}",
            bytes.len()
        );
        rig.egress = random.u8(..4) == 0;
    }
    let counted =
        rig.stats().rules.into_iter().map(|it| [it.total.passed.packets, it.total.dropped.packets]);
    assert!(counted.eq(rules.iter().map(|rule| rule.verdicts)), "seed {seed}: the counters differ");
    rules.iter().fold([0, 0], |sum, rule| [sum[0] + rule.verdicts[0], sum[1] + rule.verdicts[1]])
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn address(random: &mut Rng, v6: bool) -> IpAddr {
    let (a, b) = (pick(random, &[0, 1, 255]), random.u8(..4));
    if v6 {
        [0x2001, 0xdb8, 0, a.into(), 0, 0, 0, u16::from(b)].into()
    } else {
        [10, 0, a, b].into()
    }
}

fn port(random: &mut Rng) -> u16 {
    pick(random, &[0, 1, 22, 53, 54, 443, 65_535])
}

fn random_frame(random: &mut Rng) -> Frame {
    let v6 = random.bool();
    Frame {
        inner: None,
        tags: (0..pick(random, &[0, 0, 1, 2]))
            .map(|_| random.u16(..3) | random.u16(..8) << 13)
            .collect(),
        pppoe: random.u8(..5) == 0,
        src: address(random, v6),
        dst: address(random, v6),
        dscp: pick(random, &[0, 0, 46, 63]),
        ecn: random.u8(..4),
        options: pick(random, &[0, 0, 1, 3]),
        later_fragment: random.u8(..8) == 0,
        proto: pick(random, &[TCP, TCP, UDP, UDP, 47, 132]),
        sport: port(random),
        dport: port(random),
        syn: random.bool(),
        len: 0,
    }
}

/// What can be read from the first bytes of a frame.
#[derive(Default)]
struct Seen {
    egress: bool,
    vlan: Option<u16>,
    addresses: [Option<IpAddr>; 2],
    dscp: Option<u16>,
    proto: Option<u16>,
    ports: [Option<u16>; 2],
    syn: bool,
    fragment: bool,
}

impl Seen {
    fn of(frame: &Frame, len: usize, egress: bool) -> Option<Self> {
        let (ip, transport, v4) =
            (len.checked_sub(frame.ip_offset())?, frame.transport_offset(), frame.src.is_ipv4());
        let mut seen = Self {
            egress,
            vlan: frame.tags.iter().map(|control| control & 0xfff).min_by_key(|id| *id == 0),
            ..Self::default()
        };
        if ip < if v4 { 20 } else { 40 } {
            return Some(seen);
        }
        (seen.addresses, seen.dscp) = ([Some(frame.src), Some(frame.dst)], Some(frame.dscp.into()));
        if v4 || len + 4 >= transport {
            (seen.proto, seen.fragment) = (Some(frame.proto.into()), frame.later_fragment);
        }
        if [TCP, UDP].contains(&frame.proto) && !frame.later_fragment && len >= transport + 4 {
            seen.ports = [Some(frame.sport), Some(frame.dport)];
            seen.syn = frame.proto == TCP && frame.syn && len >= transport + 16;
        }
        Some(seen)
    }
}

type Condition = Box<dyn Fn(&Seen) -> bool>;

struct Rule {
    text: String,
    conditions: Vec<Condition>,
    per: Vec<&'static str>,
    prefixes: [u8; 2],
    /// Bits or packets a second, and bytes or packets; `None` for a rule that drops.
    limit: Option<(i128, i128)>,
    counts_packets: bool,
    overhead: i128,
    /// The level in billionths of a bit or packet, and when it was taken.
    buckets: HashMap<String, (i128, u64)>,
    verdicts: [u64; 2],
}

impl Rule {
    fn random(random: &mut Rng, strictness: f64) -> Self {
        let direction = pick(random, &["ingress", "ingress", "egress", "both"]);
        let mut text = format!("direction = '{direction}'\n");
        let mut conditions: Vec<Condition> =
            vec![Box::new(move |it| direction != if it.egress { "ingress" } else { "egress" })];
        for field in [
            "src", "dst", "addr", "sport", "dport", "port", "proto", "vlan", "dscp", "tcp_syn",
            "fragment",
        ] {
            if random.f64() < strictness {
                let (value, condition) = condition(random, field);
                text += &format!("{field} = {value}\n");
                conditions.push(condition);
            }
        }
        let per = Vec::from_iter(
            ["src", "dst", "sport", "dport", "proto", "vlan"]
                .into_iter()
                .filter(|_| random.u8(..4) == 0),
        );
        let (prefixes, counts_packets) =
            ([pick(random, &[32, 31, 24, 0]), pick(random, &[128, 127, 64, 48])], random.bool());
        let magnitude = 10i128.pow(random.u32(1..if counts_packets { 4 } else { 9 }));
        let (rate, capacity) =
            (random.i128(1..magnitude), random.i128(1..if counts_packets { 6 } else { 5000 }));
        let (limit, overhead) =
            ((random.u8(..8) != 0).then_some((rate, capacity)), pick(random, &[0, 0, 38]));
        let (rate_unit, unit) = if counts_packets { ("pps", "") } else { ("bit", "B") };
        text += &match limit {
            Some(_) => format!(
                "rate = '{rate}{rate_unit}'\ncapacity = '{capacity}{unit}'\noverhead = {overhead}\n"
            ),
            None => "action = 'drop'\n".into(),
        };
        let scope = if per.is_empty() { "all".into() } else { per.join(",") };
        text += &format!("per = '{scope}'\nprefix4 = {}\nprefix6 = {}\n", prefixes[0], prefixes[1]);
        Self {
            text,
            conditions,
            per,
            prefixes,
            limit,
            counts_packets,
            overhead,
            buckets: HashMap::new(),
            verdicts: [0, 0],
        }
    }

    fn takes(&self, seen: &Seen) -> bool {
        self.conditions.iter().all(|condition| condition(seen))
    }

    /// Within an eighth of a nanosecond of the top, which shaper cannot resolve, `actual` holds.
    fn offer(&mut self, seen: &Seen, len: usize, ns: u64, actual: bool) -> bool {
        let key = self.key(seen);
        let passes = self.limit.is_some_and(|(rate, capacity)| {
            let (level, then) = self.buckets.entry(key).or_default();
            (*level, *then) = ((*level - rate * i128::from(ns - *then)).max(0), ns);
            let (scale, cost) = if self.counts_packets {
                (SECOND as i128, 1)
            } else {
                (8 * SECOND as i128, len as i128 + self.overhead)
            };
            let room = capacity * scale - *level;
            let passes = if room.abs() * 8 <= rate { actual } else { room > 0 };
            *level += if passes { cost * scale } else { 0 };
            passes
        });
        self.verdicts[usize::from(!passes)] += 1;
        passes
    }

    fn key(&self, seen: &Seen) -> String {
        let net = |address: IpAddr| {
            IpNet::new(address, self.prefixes[usize::from(address.is_ipv6())]).unwrap().trunc()
        };
        let parts = self.per.iter().map(|part| match *part {
            "src" | "dst" => format!("{:?}", seen.addresses[usize::from(*part == "dst")].map(net)),
            "sport" | "dport" => format!("{:?}", seen.ports[usize::from(*part == "dport")]),
            "proto" => format!("{:?}", seen.proto),
            _ => format!("{:?}", seen.vlan),
        });
        parts.chain([seen.egress.to_string()]).collect()
    }
}

fn condition(random: &mut Rng, field: &'static str) -> (String, Condition) {
    let ends = match field {
        "src" | "sport" => 0..1,
        "dst" | "dport" => 1..2,
        _ => 0..2,
    };
    let count = random.usize(1..3);
    if let "tcp_syn" | "fragment" = field {
        return (
            "true".into(),
            Box::new(move |it| if field == "fragment" { it.fragment } else { it.syn }),
        );
    }
    if let "src" | "dst" | "addr" = field {
        let nets = Vec::from_iter((0..count).map(|_| {
            let v6 = random.bool();
            let prefix =
                pick(random, if v6 { &[0, 56, 64, 127, 128] } else { &[0, 16, 24, 31, 32] });
            IpNet::new(address(random, v6), prefix).unwrap().trunc()
        }));
        let text = format!("{:?}", Vec::from_iter(nets.iter().map(IpNet::to_string)));
        let holds = move |address: &IpAddr| nets.iter().any(|net| net.contains(address));
        return (text, Box::new(move |it| it.addresses[ends.clone()].iter().flatten().any(&holds)));
    }
    let spans: Vec<RangeInclusive<u16>> = Vec::from_iter((0..count).map(|_| {
        let (a, b) = (port(random), port(random));
        match field {
            "proto" => pick(random, &[6..=6, 17..=17, 47..=47]),
            "dscp" => pick(random, &[0..=0, 46..=46]),
            "vlan" => pick(random, &[0..=0, 1..=2, 2..=4095]),
            _ => a.min(b)..=a.max(b),
        }
    }));
    let written = |it: &RangeInclusive<u16>| {
        if it.len() == 1 { it.start().to_string() } else { format!("{}-{}", it.start(), it.end()) }
    };
    let text = format!("{:?}", Vec::from_iter(spans.iter().map(written)));
    let values = move |it: &Seen| match field {
        "proto" => vec![it.proto],
        "dscp" => vec![it.dscp],
        "vlan" => vec![it.vlan],
        _ => it.ports[ends.clone()].to_vec(),
    };
    (
        text,
        Box::new(move |it| {
            values(it).iter().flatten().any(|value| spans.iter().any(|span| span.contains(value)))
        }),
    )
}
