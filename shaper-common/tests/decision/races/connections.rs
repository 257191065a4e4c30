//! The words of the table of connections, of its measurements, of clamped shares and of the curb on bursts.

use shaper_common::{
    abi::{
        connection::Status,
        measurement::{Fate, RoundTrip, Segments},
        time::TICKS_PER_MS,
    },
    limiter::fair::ONE,
};
use shaper_lab::frame::{Frame, Segment};

use super::{
    native::{ROUNDS, rule},
    race,
};
use crate::{
    rig::{Rig, SECOND},
    senders::MS,
};

const MSS: u32 = 1448;
const START: u32 = 1000;

/// One of the three segments of the handshake of a client.
fn handshake(step: u32, client: Frame) -> Vec<u8> {
    let offer =
        |scale| Segment { window: 64_000, options: Segment::offer(scale), ..Segment::default() };
    match step {
        0 => client.carrying(&Segment { flags: Segment::SYN, ..offer(7) }),
        1 => {
            let flags = Segment::SYN | Segment::ACK;
            client.reversed().carrying(&Segment {
                flags,
                sequence: START - 1,
                acknowledged: 1,
                ..offer(9)
            })
        }
        _ => ack(client, 0),
    }
}

fn ack(client: Frame, segments: u32) -> Vec<u8> {
    let acknowledged = START + segments * MSS;
    client.carrying(&Segment {
        flags: Segment::ACK,
        sequence: 1,
        acknowledged,
        window: 64_000,
        ..Segment::default()
    })
}

fn data(client: Frame, segments: u32) -> Vec<u8> {
    let (sequence, payload) = (START + segments * MSS, MSS as usize);
    client.reversed().carrying(&Segment {
        flags: Segment::ACK,
        sequence,
        acknowledged: 1,
        payload,
        ..Segment::default()
    })
}

/// The phase and the two window scales of each connection.
fn connections(rig: &Rig) -> Vec<(u8, [u8; 2])> {
    let slots =
        rig.view.memory.connections.iter().flat_map(|set| set.entries.iter().zip(&set.streams));
    let held = slots.filter(|(entry, _)| entry.tag.get() != 0);
    let read = held.map(|(entry, streams)| {
        (entry.status.get().phase(), streams.each_ref().map(|it| it.handshake.get().options & 0xf))
    });
    read.collect()
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_handshake_that_comes_twice_at_once_takes_one_slot() {
    const CLIENTS: u32 = 3000;
    let mut rig = rule("rate = '1gbit'");
    race(
        &mut rig,
        3 * CLIENTS,
        |round| SECOND + round * 1000,
        |round, _| handshake(round % 3, Frame::from_source(round / 3)),
    );
    let connections = connections(&rig);
    assert_eq!(connections.len(), CLIENTS as usize);
    assert_eq!(connections.into_iter().find(|it| *it != (Status::ESTABLISHED, [9, 7])), None);
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn data_and_acknowledgements_on_two_cpus_keep_a_window_whole() {
    let mut rig = rule("sport = 5000; per = 'all'; rate = '12mbit'");
    race(
        &mut rig,
        6,
        |round| SECOND + round * 5 * MS,
        |round, _| handshake(round % 3, Frame::from_source(round / 3)),
    );
    // Two streams, at a little more than the rate: data on both CPUs, acknowledgements on both, and one of each.
    let frame = |round: u32, cpu: usize| {
        let (cpu, sent) = (cpu as u32, round / 3 * 2);
        match (round % 3, cpu) {
            (0, _) => data(Frame::from_source(cpu), sent),
            (1, 0) => data(Frame::from_source(round % 2), sent + 1),
            _ => ack(Frame::from_source(round % 2), sent + cpu),
        }
    };
    let start = rig.ns;
    let passed = race(&mut rig, ROUNDS, |round| start + round * 996_000, frame);
    assert!(passed.iter().sum::<u64>() >= u64::from(ROUNDS) * 2 * 98 / 100);
    let memory = &rig.view.memory;
    let paced = memory
        .connections
        .iter()
        .flat_map(|set| set.streams.as_flattened())
        .filter(|it| it.pace.get().cost != 0);
    let sequences = Vec::from_iter(paced.map(|stream| stream.sequence.get()));
    assert_eq!(sequences.len(), 2);
    for it in sequences {
        assert!(it.acknowledged > START + (ROUNDS / 3 * 2 - 9) * MSS, "{it:?}");
        assert!((1..50 * MSS).contains(&(it.edge - it.acknowledged)), "{it:?}");
    }
    assert!(memory.rules.iter().all(|state| state.node.share.base() < 8 * ONE));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_burst_on_two_cpus_is_curbed() {
    // Each frame takes 1 ms, and four come in that time.
    let mut rig = rule("rate = '12mbit'");
    let passed = race(
        &mut rig,
        1000,
        |round| SECOND + round * MS / 2,
        |_, _| Frame::default().sized(1500).bytes(),
    );
    let passed: u64 = passed.iter().sum();
    assert!((500..620).contains(&passed), "{passed}");
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn each_round_trip_is_reported_once_and_whole() {
    const CLIENTS: u32 = 2000;
    let mut rig = rule("per = 'all'; rate = '100gbit'");
    let view = rig.view.clone();
    let (ring, mut counts) = (&view.memory.measurements[0], [0; 3]);
    let first = ring.written.get();
    // Two connections at a time. Each gets its data on one CPU, and then its answer on both.
    let frame = |round: u32, cpu: usize| {
        let [own, of_step] =
            [cpu as u32, round % 2].map(|it| Frame::from_source(round / 6 * 2 + it));
        match round % 6 {
            step @ 0..3 => handshake(step, own),
            3 => data(own, 0),
            _ => ack(of_step, 1),
        }
    };
    race(&mut rig, 3 * CLIENTS, |round| SECOND + round * MS, frame);
    for measurement in (first..ring.written.get()).map(|it| ring.read(it).unwrap()) {
        let round_trip: RoundTrip = bytemuck::cast(measurement.value);
        match round_trip.flags & RoundTrip::MARK {
            0 => counts[0] += Segments(measurement.value).get(Fate::New),
            _ => counts[1 + usize::from(round_trip.time() > 3 * TICKS_PER_MS / 2)] += 1,
        }
    }
    // Every second answer comes after two rounds, and all else after one.
    assert_eq!(counts, [CLIENTS, 5 * CLIENTS / 2, CLIENTS / 2].map(u64::from));
}
