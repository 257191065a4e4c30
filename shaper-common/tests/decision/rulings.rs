//! Each hook carries out each kind of ruling.

use aya::{
    maps::Array,
    programs::{TestRun, TestRunOptions},
};
use shaper_common::ruling::{Disposition, Edits};
use shaper_lab::frame::{Frame, TCP, checksum};

use super::rig::{Engine, Rig};

on_both_hooks!(kernel: each_disposition_has_its_action, edits_keep_the_checksums_right, a_reply_goes_to_the_sender);

const WINDOW: usize = 14;

/// Gives the program's result, and the frame as it has left it.
fn apply(rig: &mut Rig, disposition: Disposition, edits: Edits, frame: &[u8]) -> (i32, Vec<u8>) {
    const LOOPBACK: u32 = 1;
    let programs = &mut rig.datapath.as_mut().unwrap().programs;
    let mut ruling = Array::<_, [u32; 3]>::try_from(programs.map("RULING").unwrap()).unwrap();
    ruling.set(0, [disposition as u32, LOOPBACK, edits.0], 0).unwrap();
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
    use Disposition::{Drop, Pass, Redirect, Reply};
    let (rig, frame) = (&mut Rig::new(engine, ""), Frame::default().bytes());
    let actions = [Pass, Drop, Redirect, Reply].map(|it| apply(rig, it, Edits::NONE, &frame).0);
    assert_eq!(actions, if engine == Engine::Xdp { [2, 1, 4, 3] } else { [-1, 2, 7, 7] });
    assert_eq!(apply(rig, Redirect, Edits::NONE, &frame).1, frame);
    // It has no ports to swap.
    let fragment = Frame { later_fragment: true, ..Frame::default() }.bytes();
    assert_eq!(apply(rig, Reply, Edits::NONE, &fragment).0, actions[1]);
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

fn a_reply_goes_to_the_sender(engine: Engine) {
    let rig = &mut Rig::new(engine, "");
    for frame in segments() {
        let Frame { src, dst, sport, dport, .. } = frame;
        let mut reply =
            Frame { src: dst, dst: src, sport: dport, dport: sport, ..frame.clone() }.bytes();
        reply[..12].rotate_left(6);
        assert_eq!(
            apply(rig, Disposition::Reply, Edits::NONE, &frame.bytes()).1,
            reply,
            "{frame:?}"
        );
    }
}
