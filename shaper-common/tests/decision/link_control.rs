//! What keeps a link working passes a full limit, and is no way around one.

use shaper_lab::frame::Frame;
use shaper_policy::fixtures::policy_with;

use super::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel, bypass:
    link_control_passes_a_full_limit_within_its_budgets,
    implausible_or_named_link_control_is_ordinary,
    a_flood_of_one_protocol_leaves_the_others_their_budgets,
    what_a_router_would_pass_on_carries_next_to_nothing,
    neighbour_discovery_passes_a_ban_only_within_its_budget,
);

const FULL: &str = "per = 'all'; rate = '1/hour'; capacity = 1";

fn icmpv6(src: &str, dst: &str, kind: u16, hop_limit: u8, len: usize) -> Vec<u8> {
    let mut bytes =
        Frame { proto: 58, sport: kind << 8, ..Frame::between(src, dst) }.sized(len).bytes();
    bytes[21] = hop_limit;
    bytes
}

fn dhcp(src: &str, dst: &str, [sport, dport]: [u16; 2], len: usize) -> Vec<u8> {
    Frame { sport, dport, len, ..Frame::between(src, dst) }.bytes()
}

fn link_control() -> [Vec<u8>; 4] {
    [
        icmpv6("fe80::1", "ff02::1:ff00:2", 135, 255, 86),
        icmpv6("fe80::2", "ff02::16", 143, 1, 90),
        dhcp("0.0.0.0", "255.255.255.255", [68, 67], 342),
        dhcp("fe80::3", "ff02::1:2", [546, 547], 150),
    ]
}

fn link_control_passes_a_full_limit_within_its_budgets(engine: Engine) {
    for frame in link_control() {
        let mut rig = Rig::rule(engine, FULL);
        rig.offer(&Frame::default(), 2, 1);
        assert_eq!((0..100).filter(|_| rig.passes(&frame)).count(), 20);
        rig.ns += SECOND;
        assert_eq!((0..100).filter(|_| rig.passes(&frame)).count(), 10);
        assert_eq!(rig.stats().exempt.packets, 30);
    }
    let mut rig = Rig::rule(engine, FULL);
    rig.offer(&Frame::default(), 1, 0);
    let from = |sender: u16| icmpv6(&format!("fe80::{sender:x}"), "ff02::2", 133, 255, 70);
    assert_eq!((0..1000).filter(|sender| rig.passes(&from(*sender))).count(), 400);
}

fn implausible_or_named_link_control_is_ordinary(engine: Engine) {
    let mut rig = Rig::rule(engine, FULL);
    rig.offer(&Frame::default(), 1, 0);
    for frame in [
        icmpv6("fe80::1", "ff02::1:ff00:2", 135, 255, 1458),
        icmpv6("2001:db8::1", "2001:db8:1::2", 135, 255, 86),
        icmpv6("fe80::1", "ff02::1", 134, 64, 86),
        icmpv6("fe80::2", "2001:db8::2", 143, 1, 90),
        dhcp("192.0.2.1", "192.0.2.2", [68, 67], 1400),
        dhcp("192.0.2.1", "192.0.2.2", [4000, 67], 342),
        dhcp("2001:db8::1", "2001:db8::2", [546, 547], 150),
    ] {
        assert!(!rig.passes(&frame), "{frame:02x?}");
    }
    let [solicitation, _, discover, _] = link_control();
    for (fields, frame) in [("proto = 'icmpv6'", &solicitation), ("port = 67", &discover)] {
        let mut rig = Rig::rule(engine, &format!("{fields}; {FULL}"));
        assert_eq!((0..10).filter(|_| rig.passes(frame)).count(), 1);
    }
    assert!(!Rig::rule(engine, "action = 'drop'").passes(&discover));
}

fn a_flood_of_one_protocol_leaves_the_others_their_budgets(engine: Engine) {
    let [solicitation, report, discover, solicit] = link_control();
    let renewal = dhcp("192.0.2.1", "192.0.2.2", [68, 67], 342);
    let kinds = [solicitation, report, discover, solicit, renewal];
    for flood in &kinds {
        let (mut rig, mut forged) = (Rig::rule(engine, FULL), flood.clone());
        rig.offer(&Frame::default(), 1, 0);
        let from = |sender: u16| {
            forged[10..12].copy_from_slice(&sender.to_be_bytes());
            rig.passes(&forged)
        };
        assert!((0..1000).map(from).filter(|passed| *passed).count() <= 400);
        assert_eq!(
            kinds.each_ref().map(|it| rig.passes(it)),
            kinds.each_ref().map(|it| it != flood)
        );
    }
}

fn what_a_router_would_pass_on_carries_next_to_nothing(engine: Engine) {
    let rows = "name,addresses,download,upload\nann,2001:db8::/48,1/hour,1/hour";
    let sections = "[daemon]\nmax_flows = 16384\n[[subscribers]]\nfile = 'rows'\ncapacity = 1";
    let plan = || Rig::with(engine, policy_with(sections, &[("rows", rows)]));
    let rule = || Rig::rule(engine, FULL);
    // A subscriber is one sender whatever its addresses. Under a rule each address is one.
    for (rig, bits_a_second) in [(&plan as &dyn Fn() -> Rig, 2000_u64), (&rule, 16_000)] {
        let mut rig = rig();
        let mut second = || {
            let mut bits = 0;
            for sender in 0..40 {
                let frame = dhcp(&format!("2001:db8::{sender:x}"), "2001:db9::1", [547, 547], 1000);
                bits += 8000 * u64::from(rig.passes(&frame));
                rig.ns += SECOND / 40;
            }
            bits
        };
        let bits = Vec::from_iter((0..30).map(|_| second()));
        assert!((1..=bits_a_second * 20 + 8000).contains(&bits[10..].iter().sum()), "{bits:?}");
    }
}

fn neighbour_discovery_passes_a_ban_only_within_its_budget(engine: Engine) {
    let mut rig = Rig::rule(engine, "proto = 'udp'; action = 'drop'; ban_after = '1/s'");
    rig.offer(&Frame::between("2001:db8::1", "2001:db8::2"), 1, 1);
    let solicitation = icmpv6("2001:db8::1", "ff02::1:ff00:2", 135, 255, 86);
    assert_eq!((0..100).filter(|_| rig.passes(&solicitation)).count(), 20);
    assert_eq!([rig.stats().exempt.packets, rig.stats().banned.packets], [20, 80]);
}
