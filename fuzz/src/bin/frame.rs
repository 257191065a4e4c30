#![no_main]

use shaper_common::parse::{Envelope, Packet, Segment};

libfuzzer_sys::fuzz_target!(|input: (Option<u16>, Option<u16>, u16, u8, u8, &[u8])| {
    let (bare, stripped_tag, segment_size, segments, tunnel, frame) = input;
    let envelope = Envelope { len: frame.len() as u32, bare, stripped_tag, ..Envelope::default() };
    let mut packet = Packet::parse(frame, &envelope);
    Segment::default().read(&packet, frame);
    if packet.notes & !Packet::FRAGMENT == 0 {
        packet.enter_tunnel(&mut Packet::default(), tunnel.into(), frame, &envelope);
    }
    packet.split(&envelope, segment_size.into(), segments.into());
    assert!(packet.bytes >= envelope.len && packet.segments >= 1);
});
