//! Both ends of a connection, with as much of Linux's behaviour as a window depends on: slow start,
//! CUBIC, delayed acknowledgements, parts of segments, and probes of a small window or a silent receiver.

use std::{collections::BTreeMap, ops::Range};

use shaper_lab::frame::Segment;

use super::Network;
use crate::senders::{Cubic, MS};

const MSS: u64 = 1448;
const HEADERS: u64 = 66;
/// Sequence numbers wrap around soon after the start.
const FIRST: u32 = u32::MAX - 100_000;
const DELAYED_ACK: u64 = 40 * MS;
const TIMEOUT: u64 = 200 * MS;

/// Numbers count the bytes of the stream.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// At the sender.
    Write,
    Wake,
    Acknowledged {
        number: u64,
        edge: u64,
        sent_at: u64,
        timestamp: u32,
    },
    Lost {
        from: u64,
        to: u64,
        sent_at: u64,
    },
    Probe {
        next: u64,
    },
    /// At the rig.
    Passes {
        from: u64,
        to: u64,
        sent_at: u64,
        is_resent: bool,
        echo: u32,
    },
    Leaves {
        from: u64,
        to: u64,
        sent_at: u64,
        place: usize,
    },
    /// At the receiver.
    Arrives {
        from: u64,
        to: u64,
        sent_at: u64,
    },
    AckTimer {
        unacknowledged: u64,
        sent_at: u64,
    },
}

#[derive(Clone, Default)]
pub struct Tcp {
    pub round_trip: u64,
    /// As over Wi-Fi: acknowledgements come in batches, up to this far apart.
    pub jitter: u64,
    /// When the round trip changes, and to what.
    pub reroute: Option<(u64, u64)>,
    pub scale: u8,
    /// It spreads its window over the round trip.
    pub is_paced: bool,
    /// It takes no notice of the receiver's window.
    pub is_deaf: bool,
    /// Its data is UDP, and it has no window that shaper could see.
    pub is_quic: bool,
    /// It writes so many bytes so often. Otherwise it writes without end.
    pub chunks: Option<(u64, u64)>,
    /// How long each chunk has taken.
    pub times: Vec<u64>,

    cubic: Cubic,
    /// The ends of what has been written, sent, acknowledged and allowed.
    written: u64,
    next: u64,
    acknowledged: u64,
    edge: u64,
    partial: u64,
    /// The end of each chunk that is under way, and when it was written.
    writes: Vec<(u64, u64)>,
    smoothed_round_trip: u64,
    is_sleeping: bool,
    echo: u32,

    received: u64,
    answered: u64,
    beyond_holes: BTreeMap<u64, u64>,
    answered_edge: u64,
    batch_at: u64,
}

impl Tcp {
    pub fn at(round_trip_ms: f64) -> Self {
        let round_trip = (round_trip_ms * 1e6) as u64;
        Self {
            round_trip,
            smoothed_round_trip: round_trip,
            scale: 10,
            cubic: Cubic::new(),
            ..Self::default()
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub(super) fn connect(&mut self, network: &mut Network) {
        let options = Segment::offer(self.scale);
        let syn = Segment { flags: Segment::SYN, window: u16::MAX, options, ..Segment::default() };
        if !self.is_quic {
            network.answer(&network.frame.reversed().carrying(&syn));
        }
        self.after(network, self.round_trip, Event::Write);
    }

    fn after(&self, network: &mut Network, time: u64, event: Event) {
        network.due.push((network.now + time, super::Event::Tcp(event)));
    }

    pub(super) fn handle(&mut self, event: Event, network: &mut Network) {
        let now = network.now;
        self.round_trip = self.reroute.filter(|it| it.0 <= now).map_or(self.round_trip, |it| it.1);
        match event {
            Event::Write => self.write(network),
            Event::Wake => self.is_sleeping = false,
            Event::Acknowledged { number, edge, sent_at, timestamp } => {
                self.echo = timestamp;
                let segments = (number.saturating_sub(self.acknowledged)) as f64 / MSS as f64;
                // Linux lets its window grow only while that is in use.
                if 2.0 * (self.next - self.acknowledged) as f64 >= self.cubic.window * MSS as f64 {
                    self.cubic.grow(segments, sent_at, now);
                }
                (self.acknowledged, self.edge) = (self.acknowledged.max(number), edge);
                self.smoothed_round_trip = (7 * self.smoothed_round_trip + now - sent_at) / 8;
                let done = self.writes.extract_if(.., |(end, _)| *end <= number);
                self.times.extend(done.map(|(_, start)| now - start));
            }
            Event::Lost { from, to, sent_at } => {
                self.cubic.lose(sent_at, now);
                self.transmit(from, to, network);
            }
            Event::Probe { next } if next == self.next && self.edge > next => {
                self.next = self.edge.min(next + MSS);
                self.transmit(next, self.next, network);
            }
            Event::Probe { .. } => {}
            Event::Passes { from, to, sent_at, is_resent, echo } => {
                return self.pass(from..to, (sent_at, echo), is_resent, network);
            }
            Event::Leaves { from, to, sent_at, place } => {
                let wait = network.leave(place);
                return self.after(network, wait, Event::Arrives { from, to, sent_at });
            }
            Event::Arrives { from, to, sent_at } => {
                return self.receive(from, to, sent_at, network);
            }
            Event::AckTimer { unacknowledged, sent_at } if unacknowledged > self.answered => {
                return self.acknowledge(sent_at, network);
            }
            Event::AckTimer { .. } => return,
        }
        self.send(network);
    }

    fn write(&mut self, network: &mut Network) {
        if self.written == 0 {
            let (flags, options) = (Segment::SYN | Segment::ACK, Segment::offer(self.scale));
            let answer = Segment {
                sequence: FIRST - 1,
                acknowledged: 1,
                flags,
                options,
                window: u16::MAX,
                payload: 0,
            };
            if network.send(&network.frame.carrying(&answer), 0).is_none() {
                return self.after(network, TIMEOUT, Event::Write);
            }
            self.acknowledge(network.now, network);
        } else if !self.is_paced {
            self.cubic.restart();
        }
        let (bytes, period) = self.chunks.unwrap_or((1 << 50, 1 << 50));
        self.written += bytes;
        self.writes.push((self.written, network.now));
        self.after(network, period, Event::Write);
    }

    fn send(&mut self, network: &mut Network) {
        let edge = if self.is_deaf || self.is_quic { u64::MAX } else { self.edge };
        let mut is_first = true;
        while self.next < self.written && !self.is_sleeping {
            let beyond_holes: u64 = self.beyond_holes.iter().map(|(from, to)| to - from).sum();
            let in_flight = (self.next - self.acknowledged).saturating_sub(beyond_holes);
            if (in_flight + MSS) as f64 > self.cubic.window * MSS as f64 {
                return;
            }
            let (wanted, room) =
                (MSS.min(self.written - self.next), edge.saturating_sub(self.next));
            // A part of a segment follows whole ones, but only one is ever under way.
            if room < wanted && (is_first || room == 0 || self.partial > self.acknowledged) {
                if in_flight == 0 && room != 0 {
                    self.after(
                        network,
                        TIMEOUT + self.round_trip,
                        Event::Probe { next: self.next },
                    );
                }
                return;
            }
            let from = self.next;
            self.next += wanted.min(room);
            self.partial = if room < wanted { self.next } else { self.partial };
            self.transmit(from, self.next, network);
            is_first = false;
            if self.is_paced {
                self.is_sleeping = true;
                let gap = self.smoothed_round_trip as f64 / self.cubic.window / 1.25;
                self.after(network, gap as u64, Event::Wake);
            }
        }
    }

    fn transmit(&mut self, from: u64, to: u64, network: &mut Network) {
        let wait = network.approach((to - from + HEADERS) as usize);
        self.after(
            network,
            wait,
            Event::Passes {
                from,
                to,
                sent_at: network.now,
                is_resent: to < self.next,
                echo: self.echo,
            },
        );
    }

    fn pass(
        &self,
        bytes: Range<u64>,
        (sent_at, echo): (u64, u32),
        is_resent: bool,
        network: &mut Network,
    ) {
        let (from, to) = (bytes.start, bytes.end);
        let frame = if self.is_quic {
            network.frame.clone().sized((to - from + HEADERS) as usize).bytes()
        } else {
            network.frame.carrying(&Segment {
                sequence: FIRST.wrapping_add(from as u32),
                acknowledged: 1,
                flags: Segment::ACK,
                window: 64,
                options: Segment::timestamps(timestamp(sent_at), echo),
                payload: (to - from) as usize,
            })
        };
        // A segment that is lost again takes a timeout.
        let noticing = if is_resent && !self.is_quic { TIMEOUT } else { 4 * MS };
        match network.send(&frame, network.now - sent_at) {
            Some((wait, place)) => {
                self.after(network, wait, Event::Leaves { from, to, sent_at, place })
            }
            None => self.after(
                network,
                self.smoothed_round_trip + noticing,
                Event::Lost { from, to, sent_at },
            ),
        }
    }

    fn receive(&mut self, from: u64, to: u64, sent_at: u64, network: &mut Network) {
        let is_in_order = from == self.received && self.beyond_holes.is_empty();
        self.beyond_holes.insert(from, to);
        while let Some(end) = self.beyond_holes.remove(&self.received) {
            self.received = end;
        }
        if !is_in_order || self.received - self.answered > MSS || to - from < MSS {
            self.acknowledge(sent_at, network);
        } else {
            self.after(network, DELAYED_ACK, Event::AckTimer { unacknowledged: to, sent_at });
        }
    }

    fn acknowledge(&mut self, sent_at: u64, network: &mut Network) {
        let last = self.beyond_holes.last_key_value();
        let sack = last
            .map(|(from, to)| Segment::sack([from, to].map(|it| FIRST.wrapping_add(*it as u32))));
        let (number, offered) =
            (self.received, ((16 << 20) >> self.scale).min(u16::MAX.into()) as u16);
        let segment = Segment {
            sequence: 1,
            acknowledged: FIRST.wrapping_add(number as u32),
            flags: Segment::ACK,
            window: offered,
            options: [
                Segment::timestamps(timestamp(network.now), timestamp(sent_at)),
                sack.unwrap_or_default(),
            ]
            .concat(),
            payload: 0,
        };
        self.answered = number;
        let Some(window) = network.answer(&network.frame.reversed().carrying(&segment)) else {
            // The sender asks again.
            let timer = Event::AckTimer { unacknowledged: number + 1, sent_at };
            return self.after(network, 2 * self.round_trip + 4 * MS, timer);
        };
        let edge = number + (u64::from(window) << self.scale);
        // A unit that is longer than a segment cannot say exactly where the edge is.
        let slack = if 1 << self.scale > MSS { 1 << self.scale } else { 0 };
        assert!(
            (1..=offered).contains(&window) && edge + slack >= self.answered_edge,
            "the edge has moved back"
        );
        self.answered_edge = edge;
        if self.batch_at < network.now {
            self.batch_at = network.now + fastrand::Rng::with_seed(network.now).u64(..=self.jitter);
        }
        self.after(
            network,
            self.round_trip + self.batch_at - network.now,
            Event::Acknowledged { number, edge, sent_at, timestamp: timestamp(network.now) },
        );
    }
}

fn timestamp(ns: u64) -> u32 {
    1 + (ns / MS) as u32
}
