//! Tags, labels and extension headers.

use shaper_lab::frame::Frame;

use super::rig::{Engine, Rig};

on_every_engine!(kernel:
    what_is_wrapped_meets_the_rules_at_any_depth,
    a_priority_tag_hides_no_vlan,
);

/// Puts other words in place of a frame's EtherType.
fn wrapped(frame: &Frame, wrapping: &[u16], more: &[u8]) -> Vec<u8> {
    let (bytes, words) = (frame.bytes(), wrapping.iter().flat_map(|word| word.to_be_bytes()));
    [&bytes[..12], &Vec::from_iter(words), more, &bytes[14..]].concat()
}

fn what_is_wrapped_meets_the_rules_at_any_depth(engine: Engine) {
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
            wrapped(&frame, &tags(300, &[ether_type]), &[]),
            wrapped(&frame, &labels(300), &[]),
            Frame { options: if frame.src.is_ipv4() { 10 } else { 170 }, ..frame.clone() }.bytes(),
        ];
        let compressed = wrapped(&frame, &pppoe, &[0xfd]);
        assert!(readable.iter().chain([&compressed]).all(|bytes| !rig.passes(bytes)));
        // PPP's own control, and a pseudowire's control word.
        assert!(rig.passes(&wrapped(&frame, &pppoe, &[0xc0, 0x21])));
        assert!(rig.passes(&wrapped(&frame, &labels(1), &[0; 4])));
    }
    let dropped = ["port", "rest"].map(|rule| rig.counters(rule).dropped.packets);
    assert_eq!((dropped, rig.stats().malformed.packets), ([20, 2], 2));
}

fn a_priority_tag_hides_no_vlan(engine: Engine) {
    let mut rig = Rig::rule(engine, "vlan = 7; action = 'drop'");
    let passes =
        |tags: &[u16]| rig.passes(&Frame { tags: tags.into(), ..Frame::default() }.bytes());
    assert_eq!([&[0xe000, 0, 7][..], &[7, 8], &[8, 7]].map(passes), [false, false, true]);
}
