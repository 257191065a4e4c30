//! Round trips and resends, segment by segment.

use shaper_common::abi::{id::Id, time::TICKS_PER_NS};
use shaper_engine::quality::{Monitor, Quality, Segments};
use shaper_lab::frame::{Frame, Segment};

use super::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
};

on_every_engine!(kernel, bypass:
    a_handshake_tells_of_both_ends_once_it_is_whole,
    a_segment_is_timed_until_it_or_a_later_one_is_acknowledged,
    an_echo_tells_of_the_sender_unless_that_had_nothing_to_send,
    each_resend_has_its_cause,
    a_wait_in_our_own_queue_is_no_part_of_a_round_trip,
    only_what_asks_for_it_is_measured,
);

const RULE: &str = "per = 'all'; rate = '1gbit'";
const MSS: u32 = 1448;
/// Sequence numbers wrap around after a few segments.
const FIRST: u32 = 0u32.wrapping_sub(3 * MSS);

/// A download through the rig's ingress, with 4 ms to its client and 20 to its server.
struct Download {
    rig: Rig,
    monitor: Monitor,
    frame: Frame,
    /// The timestamp that the server echoes, if there are any.
    echo: Option<u32>,
}

impl Download {
    fn begin(engine: Engine, rule: &str) -> Self {
        let (mut rig, mut monitor) = (Rig::rule(engine, rule), Monitor::default());
        rig.ns = SECOND;
        monitor.look(&rig.view, rig.ns * TICKS_PER_NS);
        monitor.end_step(u64::MAX);
        let mut download = Self { rig, monitor, frame: Frame::default(), echo: None };
        let offer = Segment { window: u16::MAX, options: Segment::offer(7), ..Segment::default() };
        download.send(true, &Segment { flags: Segment::SYN, ..offer.clone() });
        let (flags, sequence) = (Segment::SYN | Segment::ACK, FIRST - 1);
        download.wait(20).send(false, &Segment { flags, sequence, acknowledged: 1, ..offer });
        download
    }

    /// Once the figures of its handshake are out of the way.
    fn open(engine: Engine, rule: &str) -> Self {
        let mut download = Self::begin(engine, rule);
        download.wait(4).ack(0, None);
        download.step();
        download
    }

    fn wait(&mut self, ms: u64) -> &mut Self {
        self.rig.ns += ms * MS;
        self
    }

    fn send(&mut self, is_clients: bool, segment: &Segment) -> bool {
        let frame = if is_clients { self.frame.reversed() } else { self.frame.clone() };
        self.rig.egress = is_clients;
        self.rig.passes(&frame.carrying(segment))
    }

    fn timestamp(&self) -> u32 {
        (self.rig.ns / MS) as u32
    }

    fn segment(&self, number: u32) -> Segment {
        Segment {
            flags: Segment::ACK,
            sequence: FIRST.wrapping_add(number * MSS),
            acknowledged: 1,
            window: 99,
            options: self.echo.map(|it| Segment::timestamps(7, it)).unwrap_or_default(),
            payload: MSS as usize,
        }
    }

    /// Gives how many have passed.
    fn data(&mut self, numbers: impl IntoIterator<Item = u32>) -> usize {
        numbers.into_iter().filter(|number| self.send(false, &self.segment(*number))).count()
    }

    /// Of so many segments, and perhaps of one beyond a hole.
    fn ack(&mut self, segments: u32, beyond: Option<u32>) {
        let at = |number: u32| FIRST.wrapping_add(number * MSS);
        let timestamps = self.echo.map(|_| Segment::timestamps(self.timestamp(), 7));
        let options =
            timestamps.into_iter().chain(beyond.map(|it| Segment::sack([at(it), at(it + 1)])));
        let (options, acknowledged) = (options.flatten().collect(), at(segments));
        let ack = Segment {
            flags: Segment::ACK,
            sequence: 1,
            acknowledged,
            window: 999,
            options,
            payload: 0,
        };
        assert!(self.send(true, &ack));
    }

    /// What has been measured since the last call.
    fn step(&mut self) -> Quality {
        let now = self.rig.ns * TICKS_PER_NS;
        self.monitor.look(&self.rig.view, now);
        let mut rows = self.monitor.end_step(now).into_iter();
        rows.find(|it| it.id == Id::of_rule("a").0).map(|it| it.totals).unwrap_or_default()
    }

    /// Near and far, in whole milliseconds.
    fn round_trips(&mut self) -> [Option<u32>; 2] {
        self.step().round_trips.map(|it| Some((it?.p50_us + 500) / 1000))
    }

    /// Ends the download after so many segments, and gives all that was counted.
    fn finish(mut self, segments: u32) -> Segments {
        let end =
            Segment { flags: Segment::FIN | Segment::ACK, payload: 0, ..self.segment(segments) };
        self.wait(100).send(false, &end);
        self.step().segments[0]
    }
}

fn a_handshake_tells_of_both_ends_once_it_is_whole(engine: Engine) {
    let mut download = Download::begin(engine, RULE);
    assert_eq!(download.round_trips(), [None; 2]);
    download.wait(4).ack(0, None);
    assert_eq!(download.round_trips(), [Some(4), Some(20)]);
}

fn a_segment_is_timed_until_it_or_a_later_one_is_acknowledged(engine: Engine) {
    let download = &mut Download::open(engine, RULE);
    download.data([0]);
    download.wait(9).ack(1, None);
    assert_eq!(download.round_trips(), [Some(9), None]);
    // The receiver waits for the second of a pair.
    download.wait(100).data([1]);
    download.wait(12).data([2]);
    download.wait(12).data([3]);
    download.wait(3).ack(3, None);
    assert_eq!(download.round_trips(), [Some(15), None]);
    // It is lost, and the next one is not.
    download.wait(100).data([4, 5]);
    download.wait(6).ack(4, Some(5));
    assert_eq!(download.round_trips(), [Some(6), None]);
    // Nobody can tell which copy is answered.
    download.wait(100).data([6]);
    download.wait(200).data([6]);
    download.wait(5).ack(7, None);
    assert_eq!(download.round_trips(), [None; 2]);
}

fn an_echo_tells_of_the_sender_unless_that_had_nothing_to_send(engine: Engine) {
    for (is_last, pause_ms, expected) in [(false, 20, Some(20)), (true, 900, None)] {
        let download = &mut Download::open(engine, RULE);
        download.echo = Some(1);
        let first = download.segment(0);
        let short = Segment { flags: Segment::ACK | Segment::PSH, payload: 100, ..first.clone() };
        download.send(false, if is_last { &short } else { &first });
        download.wait(4).ack(1, None);
        download.echo = Some(download.timestamp());
        let next =
            Segment { sequence: FIRST + if is_last { 100 } else { MSS }, ..download.segment(1) };
        download.wait(pause_ms).send(false, &next);
        assert_eq!(download.round_trips()[1], expected);
    }
}

fn each_resend_has_its_cause(engine: Engine) {
    let counted = |all, dropped, lost, reordered| Segments { all, dropped, lost, reordered };
    for (first, ms, then, expected) in [
        (&[0, 1, 2, 3, 4, 5][..], 24, &[][..], counted(6, 0, [0, 0], 0)),
        (&[0, 1, 2, 3, 4, 5], 24, &[2, 3], counted(8, 0, [2, 0], 0)),
        (&[0, 1, 4, 5], 24, &[2, 3], counted(8, 0, [0, 2], 0)),
        (&[0, 1, 4, 5], 3, &[2, 3], counted(6, 0, [0, 0], 2)),
        (&[1, 0, 3, 2, 5], 24, &[4, 5], counted(8, 0, [1, 1], 2)),
    ] {
        let mut download = Download::open(engine, RULE);
        download.data(first.iter().copied());
        download.wait(ms).data(then.iter().copied());
        assert_eq!(download.finish(6), expected, "{first:?}, then {then:?}");
    }
    let mut download = Download::open(engine, "per = 'all'; rate = '1mbit'; capacity = '5kB'");
    assert_eq!(download.data(0..6), 4);
    assert_eq!(download.wait(100).data([4, 5, 0]), 3);
    assert_eq!(download.finish(6), counted(9, 2, [1, 0], 0));
}

fn a_wait_in_our_own_queue_is_no_part_of_a_round_trip(engine: Engine) {
    if engine == Engine::Xdp {
        // It cannot delay.
        return;
    }
    let download = &mut Download::open(engine, "per = 'all'; rate = '1mbit'; action = 'delay'");
    download.rig.egress = false;
    download.rig.offer(&Frame::default().to_port(9).sized(1500), 1, 0);
    download.data([0, 1]);
    download.rig.ns = download.rig.departure_ns;
    download.wait(5).ack(2, None);
    assert_eq!(download.round_trips()[0], Some(5));
}

fn only_what_asks_for_it_is_measured(engine: Engine) {
    for (rule, is_measured) in [
        ("per = 'all'; rate = '1gbit'; observe = true", true),
        ("per = 'all'; rate = '1gbit'; clamp_window = false", true),
        ("per = 'all'; rate = '1gbit'; measure = false", false),
        ("per = 'all'; rate = '1Mpps'", false),
        ("per = 'all'; rate = '1Mpps'; measure = true", true),
        ("rate = '1gbit'", false),
    ] {
        let mut download = Download::begin(engine, rule);
        download.wait(4).ack(0, None);
        assert_eq!(download.round_trips()[0].is_some(), is_measured, "{rule}");
    }
}
