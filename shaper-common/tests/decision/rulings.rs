//! Each hook carries out each kind of ruling.

use aya::{
    maps::Array,
    programs::{TestRun, TestRunOptions},
};
use shaper_common::{
    limiter::challenge,
    ruling::{Disposition, Edits},
};
use shaper_lab::frame::{Frame, Segment, TCP, checksum};

use super::rig::{Engine, Rig};

on_both_hooks!(kernel: each_disposition_has_its_action, edits_keep_the_checksums_right, a_challenge_goes_to_the_sender);

const WINDOW: usize = 14;
/// What a challenge acknowledges.
const NUMBER: u32 = 1;

/// Gives the program's result, and the frame as it has left it.
fn apply(rig: &mut Rig, disposition: Disposition, edits: Edits, frame: &[u8]) -> (i32, Vec<u8>) {
    let programs = &mut rig.datapath.as_mut().unwrap().programs;
    let mut ruling = Array::<_, [u32; 3]>::try_from(programs.map("RULING").unwrap()).unwrap();
    ruling.set(0, [disposition as u32, NUMBER, edits.0], 0).unwrap();
    let mut sent = vec![0; frame.len()];
    let options =
        TestRunOptions { data_in: Some(frame), data_out: Some(&mut sent), ..Default::default() };
    let result = match rig.engine {
        Engine::Xdp => programs.xdp_named("test_ruling_xdp").unwrap().test_run(options),
        _ => programs.classifier("test_ruling_tc").unwrap().test_run(options),
    };
    (result.unwrap().return_value as i32, sent)
}

fn segments() -> [Frame; 4] {
    let [v4, v6] = [Frame::default(), Frame::v6()].map(|it| Frame { proto: TCP, ecn: 2, ..it });
    [Frame { tags: vec![7], options: 1, ..v4.clone() }, Frame { options: 1, ..v6.clone() }, v4, v6]
}

fn each_disposition_has_its_action(engine: Engine) {
    use Disposition::{Challenge, Drop, Pass};
    let (rig, frame) = (&mut defended(engine), Frame { proto: TCP, ..Frame::default() }.bytes());
    let actions = [Pass, Drop, Challenge].map(|it| apply(rig, it, Edits::NONE, &frame).0);
    assert_eq!(actions, if engine == Engine::Xdp { [2, 1, 3] } else { [-1, 2, 7] });
    assert_eq!(apply(rig, Pass, Edits::NONE, &frame).1, frame);
    let fragment = Frame { proto: TCP, later_fragment: true, ..Frame::default() }.bytes();
    for no_segment in [fragment, Frame::default().bytes()] {
        assert_eq!(apply(rig, Challenge, Edits::NONE, &no_segment).0, actions[1]);
    }
}

fn defended(engine: Engine) -> Rig {
    Rig::new(engine, "[[pool]]\nname = 'p'\ndefend = true\n[[rule]]\nname = 'a'\npool = 'p'")
}

fn edits_keep_the_checksums_right(engine: Engine) {
    let rig = &mut Rig::new(engine, "");
    let with_window = |frame: &Frame, window: u16| {
        let (mut bytes, tcp) = (frame.bytes(), frame.transport_offset());
        bytes[tcp + WINDOW..][..2].copy_from_slice(&window.to_be_bytes());
        // The pseudo-header is left out, since no edit changes it.
        let sum = checksum(&bytes[tcp..]);
        bytes[tcp + WINDOW + 2..][..2].copy_from_slice(&sum.to_be_bytes());
        bytes
    };
    let edits = Edits::NONE.with_congestion_mark().with_window(1000);
    for frame in segments() {
        for (before, after) in [(65_535, 1000), (1001, 1000), (999, 999), (0, 0)] {
            let sent = apply(rig, Disposition::Pass, edits, &with_window(&frame, before)).1;
            assert_eq!(sent, with_window(&Frame { ecn: 3, ..frame.clone() }, after), "{frame:?}");
        }
    }
    let mut udp = Frame::default().bytes();
    udp[Frame::default().transport_offset() + WINDOW..].fill(0xff);
    assert_eq!(apply(rig, Disposition::Pass, Edits::NONE.with_window(1), &udp).1, udp);
}

fn a_challenge_goes_to_the_sender(engine: Engine) {
    let (rig, mut random) = (&mut defended(engine), fastrand::Rng::with_seed(1));
    for frame in segments().into_iter().cycle().take(200) {
        let options = if random.bool() { Segment::offer(7) } else { Vec::new() };
        // With the flags that ask for ECN.
        let syn = Segment {
            sequence: random.u32(..),
            flags: 0xc2,
            window: random.u16(..),
            options,
            ..Segment::default()
        };
        let (mut bytes, tcp) = (frame.carrying(&syn), frame.transport_offset());
        let sum_of = |bytes: &[u8]| {
            checksum(&[&frame.pseudo_header(bytes.len() - tcp), &bytes[tcp..]].concat())
        };
        // A local sender leaves its checksum to a card, which a frame that XDP sends back never meets.
        if engine == Engine::Xdp && random.bool() {
            let unfinished = !checksum(&frame.pseudo_header(bytes.len() - tcp));
            bytes[tcp + WINDOW + 2..][..2].copy_from_slice(&unfinished.to_be_bytes());
        }
        let sent = apply(rig, Disposition::Challenge, Edits::NONE, &bytes).1;
        let (flags, window) = (Segment::SYN | Segment::ACK, challenge::WINDOW);
        let sequence = u32::from_be_bytes(*sent[tcp + 4..].first_chunk().unwrap());
        let mut expected = frame.reversed().carrying(&Segment {
            sequence,
            acknowledged: NUMBER,
            flags,
            window,
            ..syn
        });
        expected[..12].rotate_left(6);
        assert_eq!((sum_of(&sent), &sent), (0, &expected), "{frame:?}");
    }
}
