//! What a bypass does to a frame. `pinned` holds its verdicts against the bridge's.

use shaper_common::{
    abi::time::TICKS_PER_NS,
    bypass::{Port, mac},
};
use shaper_lab::frame::{Frame, RECEIVER_MAC, TCP, UDP, checksum};

use super::rig::{Engine, Rig, SECOND};

const RULES: &str = "[[rule]]\nname = 'queued'\ndport = 7\naction = 'delay'\nrate = '1gbit'
                     [[rule]]\nname = 'observed'\ndport = 8\naction = 'delay'\nrate = '1gbit'\nobserve = true
                     [[rule]]\nname = 'rest'\nrate = '1Gpps'";

fn bypasses(rig: &mut Rig, frame: &[u8]) -> bool {
    assert!(rig.passes(frame));
    rig.has_bypassed
}

#[test]
#[ignore = "needs root"]
fn it_leaves_to_the_stack_what_needs_it_and_charges_each_frame_once() {
    let (rig, frame) = (&mut Rig::new(Engine::Bypass, RULES), Frame::default().bytes());
    let ways = [7, 8, 9].map(|port| bypasses(rig, &Frame::default().to_port(port).bytes()));
    assert_eq!(ways, [false, true, true]);
    assert!(!bypasses(rig, &frame[..40]));
    assert!(!bypasses(rig, &[&[0xff; 6], &frame[6..]].concat()));

    rig.bypass_table().local[0].set(mac([2; 6]));
    rig.bypass_table().local[1].set(mac(RECEIVER_MAC));
    assert!(!bypasses(rig, &frame));
    rig.bypass_table().local[0].set(0);
    assert!(bypasses(rig, &frame));

    rig.view.memory.host[0].watched[3].set(rig.view.compiled_entries().last().unwrap().id);
    assert!(!bypasses(rig, &frame));
    rig.view.memory.host[0].watched[3].set(0);

    rig.lease = SECOND * TICKS_PER_NS;
    let in_time = [SECOND - 1000, SECOND].map(|ns| {
        rig.ns = ns;
        bypasses(rig, &frame)
    });
    assert_eq!(in_time, [true, false]);
    assert_eq!(["queued", "observed", "rest"].map(|it| rig.counters(it).passed.packets), [1, 1, 8]);
    assert_eq!(rig.stats().malformed.packets, 1);
}

#[test]
#[ignore = "needs root"]
fn a_later_fragment_whose_first_is_unknown_takes_the_stack() {
    let rig = &mut Rig::new(Engine::Bypass, RULES);
    for frame in [Frame::default(), Frame::v6()] {
        assert!(!bypasses(rig, &Frame { later_fragment: true, ..frame }.bytes()));
    }
}

#[test]
#[ignore = "needs root"]
fn it_finishes_the_checksums_that_were_left_to_a_card() {
    let (rig, mut random) = (&mut Rig::new(Engine::Bypass, RULES), fastrand::Rng::with_seed(3));
    rig.lease |= Port::VIRTUAL;
    for _ in 0..400 {
        let (proto, field) = random.choice([(TCP, 16), (UDP, 6)]).unwrap();
        let frame = random.choice([Frame::default(), Frame::v6()]).unwrap();
        let tags = vec![7; random.usize(..2)];
        let frame = Frame { proto, tags, len: random.usize(90..3000), ..frame };
        let (mut bytes, start) = (frame.bytes(), frame.transport_offset());
        random.fill(&mut bytes[start + 20..]);
        let pseudo_header = frame.pseudo_header_of(proto, bytes.len() - start);
        bytes[start + field..][..2].copy_from_slice(&(!checksum(&pseudo_header)).to_be_bytes());
        assert!(bypasses(rig, &bytes));
        let finished = rig.sent.clone();
        assert_eq!(checksum(&[&pseudo_header, &finished[start..]].concat()), 0, "{frame:?}");
        assert!(bypasses(rig, &finished));
        assert_eq!(rig.sent, finished);
    }
}
