//! All fragments of a datagram meet the same limits, in any order.

use fastrand::Rng;
use shaper_lab::frame::{Frame, TCP, Tunnel, fragments};
use shaper_policy::fixtures::policy_on;

use super::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel, bypass:
    fragments_share_the_fate_of_the_first,
    fragments_cannot_go_ahead_unpaid_or_follow_for_ever,
    no_order_and_no_decoy_gets_more_through_and_each_byte_is_counted_once,
    a_forged_length_or_a_rule_that_observes_saves_nothing,
    an_id_that_is_used_again_costs_no_datagram,
    hidden_ports_meet_the_first_rule_that_limits,
    a_tunnels_fragments_meet_the_inner_rule,
);

/// 1 Mbit/s for port 5000, and plenty for port 2.
const RULES: &str = "[daemon]\nmax_flows = 16384
    [[rule]]\nname = 'ample'\ndport = 2\nrate = '1gbit'
    [[rule]]\nname = 'a'\ndport = 5000\nrate = '1mbit'\n";

fn rig(engine: Engine) -> Rig {
    Rig::with(engine, policy_on("tunnels = ['gtp', 'ipip']", RULES))
}

/// Four fragments of about 1000 bytes.
fn datagram(base: &Frame, id: u16) -> Vec<Vec<u8>> {
    fragments(&base.clone().sized(base.transport_offset() + 4 * 968).bytes(), id, 968)
}

fn counted_bytes(rig: &Rig) -> u64 {
    let stats = rig.stats();
    let of_rules = stats.rules.iter().map(|it| it.total.passed.bytes + it.total.dropped.bytes);
    of_rules.sum::<u64>() + stats.unmatched.bytes
}

fn fragments_share_the_fate_of_the_first(engine: Engine) {
    let pooled = "pool = 'p'\n[[pool]]\nname = 'p'\nrate = '1mbit'";
    for (base, fields) in [
        (Frame::default(), "rate = '1mbit'"),
        (Frame::v6(), "rate = '1mbit'; per = 'all'"),
        (Frame::default(), pooled),
    ] {
        let mut rig = Rig::rule(engine, &format!("dport = 5000; {fields}"));
        let mut whole = 0;
        for id in 0..250 {
            let fates = Vec::from_iter(datagram(&base, id).iter().map(|bytes| rig.passes(bytes)));
            assert!(fates == [true; 4] || fates == [false; 4], "{fates:?}");
            whole += u64::from(fates[0]);
            rig.ns += SECOND / 125;
        }
        // 2 s at the rate and the capacity are 70 datagrams.
        assert!((68..=71).contains(&whole), "{whole}");
        assert_eq!(rig.counters("a").passed.packets, 4 * whole);
    }
}

fn fragments_cannot_go_ahead_unpaid_or_follow_for_ever(engine: Engine) {
    let mut rig = Rig::rule(engine, "dport = 5000; rate = '8kbit'; capacity = '10kB'");
    let [first, later, ..] = &datagram(&Frame::default(), 1)[..] else { unreachable!() };
    assert!((0..20).all(|_| rig.passes(later)) && rig.passes(first));
    assert_eq!([rig.stats().unmatched.bytes, rig.counters("a").passed.bytes], [20_040, 1002]);
    assert!(!rig.passes(&Frame::default().bytes()));
    // The capacity, and 48 full frames for the one datagram that may overfill it.
    assert_eq!((0..200).filter(|_| rig.passes(later)).count(), 62);

    let mut rig = Rig::rule(engine, "dport = 5000; rate = '1pps'; capacity = 10");
    assert!((0..20).all(|_| rig.passes(later)) && rig.passes(first));
    assert!(!rig.passes(&Frame::default().bytes()));
}

fn no_order_and_no_decoy_gets_more_through_and_each_byte_is_counted_once(engine: Engine) {
    let (tcp, random) = (Frame { proto: TCP, ..Frame::default() }, &mut Rng::with_seed(1));
    for base in [Frame::default(), Frame::v6(), tcp] {
        // With no decoy, with one that meets no rule, and with one that meets the ample one.
        for decoy in [None, Some(1), Some(2)] {
            let (mut rig, mut sent, mut whole) = (rig(engine), 0, 0);
            for id in 0..250 {
                let real = datagram(&base, id).into_iter().map(|bytes| (bytes, true));
                let decoy = decoy.map(|port| datagram(&base.clone().to_port(port), id).remove(0));
                let mut frames = Vec::from_iter(real.chain(decoy.map(|bytes| (bytes, false))));
                random.shuffle(&mut frames);
                let lost = frames.iter().filter(|(bytes, is_real)| !rig.passes(bytes) && *is_real);
                whole += u64::from(lost.count() == 0);
                sent += frames.iter().map(|it| it.0.len() as u64).sum::<u64>();
                rig.ns += SECOND / 125;
            }
            assert!((68..=72).contains(&whole), "{whole} of {base:?} beside {decoy:?}");
            assert_eq!(counted_bytes(&rig), sent);
        }
    }
}

fn a_forged_length_or_a_rule_that_observes_saves_nothing(engine: Engine) {
    const UDP_LEN: std::ops::Range<usize> = 38..40;
    // The real first fragment, a copy that claims to be all, a decoy, and the later fragments.
    for order in ["rsdl", "dlsr", "lr"] {
        let observer = "[[rule]]\nname = 'rest'\nrate = '1pps'\nobserve = true";
        let (mut rig, mut whole) =
            (Rig::with(engine, policy_on("", &(RULES.to_owned() + observer))), 0);
        for id in 0..250 {
            let (real, decoy) =
                (datagram(&Frame::default(), id), datagram(&Frame::default().to_port(1), id));
            let mut short = real[0].clone();
            short[UDP_LEN].copy_from_slice(&8u16.to_be_bytes());
            let arrives = |piece| match piece {
                'r' => rig.passes(&real[0]),
                'l' => real[1..].iter().filter(|it| !rig.passes(it)).count() == 0,
                forged => {
                    rig.passes(if forged == 's' { &short } else { &decoy[0] });
                    true
                }
            };
            whole += u64::from(order.chars().map(arrives).filter(|it| !it).count() == 0);
            rig.ns += SECOND / 125;
        }
        assert!((1..=73).contains(&whole), "{whole} in the order {order}");
    }
}

fn an_id_that_is_used_again_costs_no_datagram(engine: Engine) {
    let mut rig = rig(engine);
    for port in [5000, 2, 1].repeat(10) {
        assert!(datagram(&Frame::default().to_port(port), 1).iter().all(|it| rig.passes(it)));
        rig.ns += SECOND / 10;
    }
    for port in [5000, 2] {
        assert!(datagram(&Frame::default().to_port(port), 2).iter().rev().all(|it| rig.passes(it)));
    }
    // Nor does one that was never completed, once the receiver has given up on it.
    assert!(rig.passes(&datagram(&Frame::default().to_port(2), 1)[0]));
    rig.ns += 75 * SECOND;
    assert!(datagram(&Frame::default(), 1).iter().rev().all(|it| rig.passes(it)));
}

fn hidden_ports_meet_the_first_rule_that_limits(engine: Engine) {
    let rule = |name: &str, fields: &str| format!("[[rule]]\nname = '{name}'\n{fields}\n");
    let rules = [
        rule("ssh", "dport = 22\naction = 'pass'"),
        rule("trial", "dport = 80\nrate = '1pps'\nobserve = true"),
        rule("elsewhere", "dst = '2001:db9::/32'\ndport = 53\naction = 'drop'"),
        rule("dns", "proto = 'udp'\ndport = 53\naction = 'drop'"),
    ];
    let mut rig = Rig::new(engine, &rules.concat());
    let frames = fragments(&Frame { options: 6, ..Frame::v6() }.sized(150).bytes(), 1, 32);
    assert!(frames.iter().all(|bytes| !rig.passes(bytes)));
    assert_eq!(rig.counters("dns").dropped.packets, 3);

    let mut rig = Rig::with(engine, policy_on("tunnels = 'gtp'", &rules.concat()));
    let inner = Frame { options: 179, ..Frame::v6() }.sized(1514);
    let frames = fragments(&Tunnel::Gtp(0).wrap(1, &Frame::default(), &inner), 1, 1400);
    assert!(frames.iter().all(|bytes| !rig.passes(bytes)));
}

fn a_tunnels_fragments_meet_the_inner_rule(engine: Engine) {
    let outers = [("198.51.100.1", "198.51.100.2"), ("2001:db8:f::1", "2001:db8:f::2")];
    let random = &mut Rng::with_seed(1);
    for (tunnel, (src, dst)) in [Tunnel::Gtp(1), Tunnel::Ipip].into_iter().zip(outers) {
        for (inner_len, is_shuffled) in [(4000, false), (4000, true), (2000, false)] {
            let (mut rig, mut sent, mut whole) = (rig(engine), 0, 0);
            for id in 0..250 {
                // At the shorter length, the inner packet is in fragments too.
                let inner = Frame::default().sized(3860).bytes();
                let inner =
                    if inner_len > 3860 { vec![inner] } else { fragments(&inner, id, inner_len) };
                let frames = (2 * id..).zip(&inner).flat_map(|(id, inner)| {
                    fragments(&tunnel.wrap_bytes(7, &Frame::between(src, dst), inner, 14), id, 1400)
                });
                let mut frames = Vec::from_iter(frames);
                if is_shuffled {
                    random.shuffle(&mut frames);
                }
                whole += u64::from(frames.iter().filter(|it| !rig.passes(it)).count() == 0);
                sent += frames.iter().map(|it| it.len() as u64).sum::<u64>();
                rig.ns += SECOND / 125;
            }
            assert!((66..=72).contains(&whole), "{whole} in {tunnel:?}, {inner_len} {is_shuffled}");
            assert_eq!(counted_bytes(&rig), sent);
            assert!(is_shuffled || rig.stats().unmatched.packets == 0);
        }
    }
}
