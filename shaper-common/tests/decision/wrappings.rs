//! Tags and labels, fragments and link control.

use shaper_lab::frame::Frame;

use super::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel:
    what_is_wrapped_meets_the_rules_and_what_is_too_deep_is_malformed,
    fragments_share_the_fate_of_the_first,
    fragments_cannot_go_ahead_unpaid_or_follow_for_ever,
    link_control_passes_a_full_limit_within_its_budgets,
    implausible_or_named_link_control_is_ordinary,
);

const FULL: &str = "per = 'all'; rate = '1/hour'; capacity = 1";

/// Puts other words in place of a frame's EtherType.
fn wrapped(frame: &Frame, wrapping: &[u16], more: &[u8]) -> Vec<u8> {
    let (bytes, words) = (frame.bytes(), wrapping.iter().flat_map(|word| word.to_be_bytes()));
    [&bytes[..12], &Vec::from_iter(words), more, &bytes[14..]].concat()
}

fn what_is_wrapped_meets_the_rules_and_what_is_too_deep_is_malformed(engine: Engine) {
    let mut rig = Rig::new(
        engine,
        "[[rule]]\nname = 'port'\ndport = 5000\naction = 'drop'\n[[rule]]\nname = 'rest'\naction = 'drop'",
    );
    let tags = |count: usize, last: &[u16]| [&[0x8100, 0].repeat(count), last].concat();
    let labels =
        |count: usize| [&[0x8847], &[1, 0x0040].repeat(count - 1)[..], &[1, 0x0140]].concat();
    let pppoe = [0x8864, 0x1100, 1, 100];
    for (frame, ether_type, ppp) in [(Frame::default(), 0x0800, 0x21), (Frame::v6(), 0x86dd, 0x57)]
    {
        let readable = [
            wrapped(&frame, &tags(8, &[ether_type]), &[]),
            wrapped(&frame, &labels(1), &[]),
            wrapped(&frame, &tags(2, &labels(8)), &[]),
            wrapped(&frame, &pppoe, &[ppp]),
            wrapped(&frame, &tags(1, &pppoe), &[0, ppp]),
            wrapped(&frame, &[&pppoe, &[0x0281][..], &labels(2)[1..]].concat(), &[]),
            wrapped(&frame, &[100, 0xaaaa, 0x0300, 0, ether_type], &[]),
        ];
        let too_deep = [
            wrapped(&frame, &tags(9, &[ether_type]), &[]),
            wrapped(&frame, &labels(9), &[]),
            wrapped(&frame, &pppoe, &[0xfd]),
        ];
        assert!(readable.iter().chain(&too_deep).all(|bytes| !rig.passes(bytes)));
        // PPP's own control, and a pseudowire's control word.
        assert!(rig.passes(&wrapped(&frame, &pppoe, &[0xc0, 0x21])));
        assert!(rig.passes(&wrapped(&frame, &labels(1), &[0; 4])));
    }
    let dropped = ["port", "rest"].map(|rule| rig.counters(rule).dropped.packets);
    assert_eq!((dropped, rig.stats().malformed.packets), ([14, 6], 6));
}

/// The first fragment of a datagram to port 5000, and a later one.
fn fragments(base: &Frame, id: u16) -> [Vec<u8>; 2] {
    let later = Frame { later_fragment: true, ..base.clone() }.sized(1000).bytes();
    let [mut first, mut later] = [later.clone(), later];
    let (id_at, offset_at, more) =
        if base.src.is_ipv4() { (18, 20, [0x20, 0]) } else { (60, 56, [0, 1]) };
    first[offset_at..][..2].copy_from_slice(&more);
    [&mut first, &mut later]
        .into_iter()
        .for_each(|it| it[id_at..][..2].copy_from_slice(&id.to_be_bytes()));
    [first, later]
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
            let [first, later] = fragments(&base, id);
            let fates = [&first, &later, &later, &later].map(|bytes| rig.passes(bytes));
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
    let [first, later] = fragments(&Frame::default(), 1);
    assert!((0..20).all(|_| rig.passes(&later)) && rig.passes(&first));
    assert_eq!(rig.counters("a").passed.bytes, 21_000);
    assert!(!rig.passes(&Frame::default().bytes()));
    // The capacity, and 48 full frames for the one datagram that may overfill it.
    assert_eq!((0..100).filter(|_| rig.passes(&later)).count(), 62);
}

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
