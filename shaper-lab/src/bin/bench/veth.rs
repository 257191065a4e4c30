//! What limiters add to frames that cross a veth.

use std::{
    fmt::Write,
    net::{Ipv4Addr, TcpListener},
};

use shaper_lab::{
    frame::{Frame, Segment},
    net::{Namespace, Pair, stdout_of},
    shaper::Shaper,
    site::WEB,
    traffic::{Wire, iperf},
};

use crate::{
    Bench,
    feed::Feed,
    harness::{Family, Harness, SOURCES, source, tree_of_three},
    samples::{Samples, in_turns},
    seconds, table,
};

const FRAMES: u32 = 1 << 13;
const ROUNDS: usize = 41;

/// Nanoseconds a frame on each veth. `frame` gets a running number, and the first `warm_up` do not count.
/// A receiver at XDP gets its frames from a [`Feed`].
fn cost_of_frames(
    bench: &Bench,
    pairs: &[Pair],
    warm_up: u32,
    frame: impl Fn(u32) -> Vec<u8>,
) -> Vec<Samples> {
    let is_at_xdp = |pair: &Pair| pair.receiver.run("ip link show eth0").contains("xdp");
    let ways = Vec::from_iter(pairs.iter().map(|pair| {
        (
            is_at_xdp(pair).then(|| Feed::new(bench, &pair.sender, 1)),
            Wire::open(&pair.sender, "eth0"),
        )
    }));
    let wires = Vec::from_iter(
        ways.iter().map(|(feed, plain)| feed.as_ref().map_or(plain, |it| &it.wires[0])),
    );
    let (mut frames, mut next) = (Vec::from_iter((0..warm_up).map(&frame)), warm_up);
    wires.iter().for_each(|wire| wire.send_all(&frames));
    let turn = bench.number("frames").map_or(FRAMES, |it| it as u32);
    in_turns(ROUNDS, wires.len(), |subject| {
        if subject == 0 {
            frames = (next..next + turn).map(&frame).collect();
            next += turn;
        }
        seconds(|| wires[subject].send_all(&frames)) * 1e9 / f64::from(turn)
    })
}

/// Its frames are for another host, so that what a limiter passes ends right behind it.
fn dead_end() -> Pair {
    let pair = Pair::create();
    pair.receiver.ip("link set eth0 address 02:00:00:00:00:99");
    pair
}

fn started<'a>(bench: &Bench, host: &'a Namespace, sections: &str) -> Shaper<'a> {
    let mut shaper = bench.shaper(host);
    shaper.start_with(sections);
    shaper
}

/// At XDP, shaper is held against a program with only a verdict.
fn with_baseline(bench: &Bench, host: &Namespace, name: &str) -> Harness {
    let mut harness = Harness::new(bench);
    harness.attach(host, "eth0", name);
    harness
}

/// Gives a chain on netdev ingress, the earliest hook that nftables has, these sets and rules.
pub fn nftables(host: &Namespace, device: &str, sets: &str, rules: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let hook = format!("type filter hook ingress device {device} priority 0");
    let table = format!("table netdev bench {{\n{sets}\nchain in {{\n{hook};\n{rules}\n}}\n}}");
    std::fs::write(&file, table).unwrap();
    stdout_of(host.command("nft").arg("--file").arg(file.path()).output().unwrap());
}

/// A limit for each source, in a form that all three limiters can take.
struct Limit {
    name: &'static str,
    packets: u32,
    period: &'static str,
    burst: u32,
    /// For how long the peers keep an idle source.
    timeout_seconds: u32,
}

const DROPPING: Limit =
    Limit { name: "dropping", packets: 10, period: "hour", burst: 1, timeout_seconds: 3600 };
const PASSING: Limit =
    Limit { name: "passing", packets: 10_000, period: "second", burst: 2500, timeout_seconds: 3 };

pub fn beside_netfilter(bench: &Bench) {
    let [one, thousand, many, random] = SOURCES;
    let cases = [one, thousand, many].map(|sources| (&DROPPING, sources));
    let cases =
        cases.into_iter().chain([thousand, many, random].map(|sources| (&PASSING, sources)));
    let cases = cases.filter(|(_, (sources, _))| bench.wants("row", sources));
    let rows = cases.flat_map(|(limit, (sources, mask))| {
        bench.families().map(move |family| {
            let [tc, xdp, hook, floor, nftables, hashlimit] = &per_source(bench, limit, family, mask);
            let ratios =
                [tc.over(hashlimit), xdp.over(hashlimit), tc.over(nftables), xdp.over(nftables)];
            let (name, ratios) = (limit.name, ratios.join("|"));
            format!("{name}|{sources}|{family}|{tc}|{hook}|{xdp}|{floor}|{hashlimit}|{nftables}|{ratios}")
        })
    });
    table(
        "Nanoseconds that a limit for each source adds to a frame on a veth",
        "limit|sources|family|TC|of which its hook|XDP|floor|hashlimit|nftables|TC / hashlimit|XDP / hashlimit|TC / nftables|XDP / nftables",
        rows,
    );
}

/// iptables never sees frames for another host, and is held against a plain DROP of its own.
fn per_source(bench: &Bench, limit: &Limit, family: Family, mask: u32) -> [Samples; 6] {
    let Limit { packets, period, burst, timeout_seconds, .. } = limit;
    let pairs: [_; 10] = std::array::from_fn(|it| if it < 8 { dead_end() } else { Pair::create() });
    let [
        _plain,
        at_tc,
        empty_tc,
        with_nftables,
        empty_xdp,
        at_xdp,
        dropping_xdp,
        floor,
        plain_drop,
        hashlimit,
    ] = pairs.each_ref().map(|pair| &pair.receiver);

    let rule = format!(
        "[[rule]]\nname = 'a'\nper = 'src'\nrate = '{packets}/{period}'\ncapacity = {burst}"
    );
    let shapers = [(at_tc, "tc"), (at_xdp, "xdp")]
        .map(|(host, hook)| started(bench, host, &format!("hook = '{hook}'\n{rule}")));
    let mut hook = Harness::new(bench);
    hook.attach_at_tc(empty_tc);
    let drops = limit.name == DROPPING.name;
    let same_verdict = if drops { "empty" } else { "pass" };
    let _baselines = [(empty_xdp, same_verdict), (dropping_xdp, "empty"), (floor, "floor")]
        .map(|(host, name)| with_baseline(bench, host, name));

    let (kind, source) = family.in_nftables();
    nftables(
        with_nftables,
        "eth0",
        &format!(
            "set seen {{ type {kind}; flags dynamic, timeout; timeout {timeout_seconds}s; size 262144; }}"
        ),
        &format!(
            "update @seen {{ {source} limit rate over {packets}/{period} burst {burst} packets }} drop"
        ),
    );
    let over_the_limit = format!(
        "-m hashlimit --hashlimit-name bench --hashlimit-mode srcip --hashlimit-above {packets}/{period}
         --hashlimit-burst {burst} --hashlimit-htable-size 262144 --hashlimit-htable-max 262144
         --hashlimit-htable-expire {timeout_seconds}000"
    );
    let iptables = if family == Family::V4 { "iptables-legacy" } else { "ip6tables-legacy" };
    for (host, condition) in [(hashlimit, &*over_the_limit), (hashlimit, ""), (plain_drop, "")] {
        host.run(&format!("{iptables} -t raw -A PREROUTING {condition} -j DROP"));
    }

    let warm_up = mask.saturating_add(1).min(1 << 16) * 2;
    let costs =
        cost_of_frames(bench, &pairs, warm_up, |number| family.frame_from(number & mask).bytes());
    for shaper in &shapers {
        let [passed, dropped] = shaper.verdicts("a");
        let strays = if drops { passed.saturating_sub(warm_up.into()) } else { dropped };
        assert!(strays < u64::from(FRAMES), "{passed} passed, and {dropped} were dropped");
    }
    [(1, 0), (5, 4), (2, 0), (7, 6), (3, 0), (9, 8)]
        .map(|(with, without)| &costs[with] - &costs[without])
}

/// nftables has a plain hash set, its fastest for single addresses.
pub fn lists(bench: &Bench) {
    let cases = [("list", 100_000), ("bans", 1_000_000)];
    let cases = cases.into_iter().filter(|(name, _)| bench.wants("row", name));
    let rows = cases.flat_map(|(name, count)| {
        bench.families().map(move |family| listed(bench, name, count, family))
    });
    table(
        "Nanoseconds that dropping listed sources adds to a frame on a veth",
        "kept as|addresses|sources|family|TC|XDP|floor|nftables|TC / nftables|XDP / nftables",
        rows.flatten(),
    );
}

fn listed(bench: &Bench, kept_as: &str, count: u32, family: Family) -> [String; 2] {
    let pairs: [_; 7] = std::array::from_fn(|_| dead_end());
    let [_plain, at_tc, with_nftables, at_xdp, passing_xdp, dropping_xdp, floor] =
        pairs.each_ref().map(|pair| &pair.receiver);
    let list = Vec::from_iter((0..count).map(|number| family.source(number).to_string()));
    let ((kind, source), elements) = (family.in_nftables(), list.join(",\n"));
    let set = format!("set listed {{ type {kind}; size {count}; elements = {{ {elements} }} }}");
    nftables(with_nftables, "eth0", &set, &format!("{source} @listed drop"));
    let _shapers = [(at_tc, "tc"), (at_xdp, "xdp")].map(|(host, hook)| {
        let mut shaper = bench.shaper(host);
        shaper.write("list", list.join("\n"));
        let fields = if kept_as == "list" {
            "src_file = 'list'\naction = 'drop'"
        } else {
            "per = 'all'\nrate = '1Gpps'"
        };
        shaper.start_with(&format!("hook = '{hook}'\n[[rule]]\nname = 'a'\n{fields}"));
        if kept_as == "bans" {
            shaper.ok("ban --file list");
        }
        shaper
    });
    let _baselines = [(passing_xdp, "pass"), (dropping_xdp, "empty"), (floor, "floor")]
        .map(|(host, name)| with_baseline(bench, host, name));
    [("random", count..u32::MAX, 4), ("listed", 0..count, 5)].map(
        |(sources, numbers, empty_xdp)| {
            // A stride, since the peers' memory is in the order of the list.
            let pick = |turn: u32| numbers.start + turn.wrapping_mul(7919) % numbers.len() as u32;
            let costs =
                cost_of_frames(bench, &pairs, FRAMES, |turn| family.frame_from(pick(turn)).bytes());
            let [tc, xdp, floor, nftables] = [(1, 0), (3, empty_xdp), (6, 5), (2, 0)]
                .map(|(with, without)| &costs[with] - &costs[without]);
            let ratios = [tc.over(&nftables), xdp.over(&nftables)].join("|");
            format!("{kept_as}|{count}|{sources}|{family}|{tc}|{xdp}|{floor}|{nftables}|{ratios}")
        },
    )
}

/// Both limit what leaves, to a rate that is never reached. HTB finds its leaf by a hashed `u32` filter.
pub fn beside_htb(bench: &Bench) {
    let (_, mask) = SOURCES[1];
    let rows = Family::BOTH.map(|family| {
        let pairs: [_; 3] = std::array::from_fn(|_| dead_end());
        let tree = format!("{}\ndirection = 'egress'", tree_of_three("100gbit"));
        let shaper = started(bench, &pairs[1].sender, &tree);
        let class = |parent: &str, id: u32| {
            format!("class add dev eth0 parent {parent} classid 1:{id:x} htb rate 100gbit burst 10mb cburst 10mb quantum 1514;")
        };
        let mut htb = "qdisc add dev eth0 root handle 1: htb;".to_owned();
        htb.extend([class("1:", 1), class("1:1", 2), class("1:2", 3)]);
        let filter = "filter add dev eth0 parent 1: prio 1 protocol all";
        write!(htb, "{filter} handle 2: u32 divisor 256;").unwrap();
        write!(htb, "{filter} u32 ht 800: match u32 0 0 hashkey mask 0xff at 12 link 2:;").unwrap();
        for number in 0..=mask {
            let (word, leaf) = (source(number).to_bits(), 16 + number);
            htb += &class("1:3", leaf);
            write!(htb, "{filter} u32 ht 2:{:x}: match u32 {word:#x} 0xffffffff at 12 flowid 1:{leaf:x};", word & 0xff).unwrap();
        }
        pairs[2].sender.tc(&htb);
        let costs = cost_of_frames(bench, &pairs, FRAMES, |number| family.frame_from(number & mask).bytes());
        assert_eq!(shaper.verdicts("a")[1], 0);
        let unclassified = pairs[2].sender.run("tc qdisc show dev eth0");
        assert!(unclassified.contains("direct_packets_stat 0"), "{unclassified}");
        let [shaper, htb] = [1, 2].map(|it| &costs[it] - &costs[0]);
        format!("{family}|{shaper}|{htb}|{}", shaper.over(&htb))
    });
    table(
        "Nanoseconds that three levels over 1k leaves add to a frame that leaves a veth",
        "family|shaper|HTB|/ HTB",
        rows,
    );
}

/// Each limiter answers on the port of a listener, and the sender drops the answers in its driver.
pub fn beside_synproxy(bench: &Bench) {
    let rows = bench.families().map(|family| {
        let pairs: [_; 6] =
            std::array::from_fn(|it| if it == 0 { dead_end() } else { Pair::create() });
        let [_plain, at_tc, synproxy, at_xdp, empty_xdp, floor] =
            pairs.each_ref().map(|it| &it.receiver);
        let mut sinks = Harness::new(bench);
        let _listeners = pairs.each_ref().map(|Pair { sender, receiver }| {
            sinks.attach(sender, "eth0", "sink");
            receiver.ip("route add default via 192.0.2.1; route add ::/0 via 2001:db8::1");
            receiver.within(|| TcpListener::bind(("::", WEB)).unwrap())
        });
        let rules = "[[pool]]\nname = 'p'\nrate = '2000pps'\ndefend = true\n\
                     [[rule]]\nname = 'a'\nper = 'all'\npool = 'p'";
        let shapers = [(at_tc, "tc"), (at_xdp, "xdp")]
            .map(|(host, hook)| started(bench, host, &format!("hook = '{hook}'\n{rules}")));
        let _baselines = [(empty_xdp, "empty"), (floor, "send_back")]
            .map(|(host, name)| with_baseline(bench, host, name));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, crate::floods::nftables(true, 2000)).unwrap();
        stdout_of(synproxy.command("nft").arg("--file").arg(file.path()).output().unwrap());
        synproxy.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0");

        let syn = Segment {
            flags: Segment::SYN,
            window: 64_240,
            options: Segment::offer(7),
            ..Segment::default()
        };
        let own = if family == Family::V4 { Frame::default() } else { Frame::v6() };
        let costs = cost_of_frames(bench, &pairs, 8 * FRAMES, |number| {
            // Within 11.0.0.0/8 for IPv4, since a host drops what comes from a group or the loopback.
            let v4 = Ipv4Addr::from_bits(11 << 24 | source(number).to_bits() >> 8).into();
            let src = if family == Family::V4 { v4 } else { family.source(number) };
            Frame { src, dport: WEB, ..own.clone() }.carrying(&syn)
        });
        let [tc, xdp, floor, peer] =
            [(1, 0), (3, 4), (5, 4), (2, 0)].map(|(with, without)| &costs[with] - &costs[without]);
        let sent = shapers[0].verdicts("a").iter().sum::<u64>() as f64;
        let link: serde_json::Value =
            serde_json::from_str(&synproxy.run("ip -json -stats link show eth0")).unwrap();
        let [by_tc, by_xdp] = shapers.map(|it| it.json("stats")["challenges"]["sent"].clone());
        let answered = [&by_tc, &by_xdp, &link[0]["stats64"]["tx"]["packets"]]
            .map(|count| format!("{:.0}", 100.0 * count.as_f64().unwrap() / sent));
        let ratios = [&tc, &xdp, &floor].map(|it| it.over(&peer)).join("|");
        format!("{family}|{tc}|{xdp}|{floor}|{peer}|{ratios}|{}", answered.join(", "))
    });
    table(
        "Nanoseconds that a forged SYN costs, with its answer",
        "family|TC|XDP|floor|SYNPROXY|TC / SYNPROXY|XDP / SYNPROXY|floor / SYNPROXY|answered by each, %",
        rows,
    );
}

pub fn cost_of_attaching(bench: &Bench) {
    let pairs = [Pair::create(), Pair::create()];
    let mut shaper = bench.shaper(&pairs[1].receiver);
    shaper.start("eth0 --direction both --dport 9 --rate 1mbit");
    let gbit = in_turns(7, 2, |subject| {
        let report = iperf(&pairs[subject].sender, &pairs[subject].receiver, "--time 1");
        report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e9
    });
    table(
        "TCP over a veth in Gbit/s, with no rule matching",
        "unattached|attached|ratio",
        [format!("{:.1}|{:.1}|{}", gbit[0], gbit[1], gbit[1].over(&gbit[0]))],
    );
}
