//! The table of connections: what their handshakes have said, and how far each direction has come.
//!
//! **Problem.** A window means nothing without the scale that only the handshake shows. So a
//! connection that is forgotten is lost for good, and a flood of SYNs must not make room for itself.
//!
//! **Approach.** Both directions have one tag, which picks a set of four slots. A SYN takes the slot
//! of a closed connection, or else that of the oldest unfinished handshake. An established connection
//! gives way only if its set has neither, and it has been idle for minutes. Nothing needs collecting.
//!
//! Under a defended pool it also has [other flows](super::proof), and [tickets](super::challenge).
//!
//! A SYN changes nothing of a connection that is going on. Only an answer to it does.
//!
//! **Limits.** Under a flood, a handshake has to end before as many SYNs have come as there are
//! free slots.

use crate::{
    abi::{
        connection::{
            ConnectionSet, Entry, Handshake, Probe, Sequence, Status, Stream, Window, option,
        },
        flows::{Tag, WAYS},
        key::{Field, Key, Mask, Secret},
        measurement::{Meter, Watch},
        time::Ticks,
    },
    parse::{Segment, protocol},
};

/// In about seconds: how long an established connection may be idle before it gives way, and how
/// often a busy one notes the time.
pub(super) const IDLE_AFTER: u16 = 120;
const REFRESH_AFTER: u16 = 8;
/// A number that is further than this from the last one is not taken at its word.
const PLAUSIBLE: u32 = 1 << 24;
/// What a server may send before the handshake has ended.
pub(super) const FAST_OPEN: u32 = 1 << 14;

/// The tag of a packet's connection, and whether the packet comes from the higher address.
pub fn identify(secret: &Secret, key: &Key) -> (Tag, bool) {
    let mut ports = [key.get(Field::SPORT), key.get(Field::DPORT)];
    // VXLAN and Geneve send to one port both ways, from a port that is a hash of the inner flow.
    let is_udp = key.optional(Field::PROTO) == Some(protocol::UDP.into());
    if is_udp && matches!(key.optional(Field::DPORT), Some(4789 | 6081 | 8472)) {
        ports[0] = ports[1];
    }
    let is_higher = (key.src[0], key.src[1], ports[0]) > (key.dst[0], key.dst[1], ports[1]);
    let mut ordered = *key;
    if is_higher {
        (ordered.src, ordered.dst, ports) = (key.dst, key.src, [ports[1], ports[0]]);
    }
    ordered.replace(Field::SPORT, ports[0]);
    ordered.replace(Field::DPORT, ports[1]);
    (Tag(secret.hash(&ordered, &Mask::FLOW, 0) | 1), is_higher)
}

pub(super) fn seconds(now: Ticks) -> u16 {
    (now >> 34) as u16
}

impl ConnectionSet {
    pub fn find(&self, tag: Tag) -> Option<usize> {
        (0..WAYS).find(|way| self.entries[*way].tag.get() == tag.0)
    }

    /// Most connections have the first way that they try.
    pub fn prefetch(&self, way: usize) {
        self.streams[way % WAYS].iter().for_each(|stream| stream.watch.prefetch());
        self.meters[way % WAYS][0].segments.prefetch();
    }

    /// Gives a new connection a slot, unless all are in use or another CPU takes it at this moment.
    pub fn enter(&self, tag: Tag, now: Ticks) -> Option<usize> {
        let (mut way, mut highest) = (0, 0);
        for attempt in 0..WAYS {
            let Entry { tag: holder, status } = &self.entries[tag.way(attempt)];
            // In this order, the slot that another CPU has just given to it never seems to be another's.
            let rank = status.get().dispensability(now);
            let rank = if holder.get() == tag.0 { u32::MAX } else { rank };
            if rank > highest {
                (way, highest) = (tag.way(attempt), rank);
            }
        }
        let entry = Some(&self.entries[way % WAYS]).filter(|_| highest != 0)?;
        let holder = entry.tag.get();
        if holder != tag.0 && entry.tag.replace(holder, tag.0) {
            entry.status.set(Status::new(Status::SYN_SENT, now));
            self.streams[way % WAYS].iter().for_each(Stream::release);
        }
        (entry.tag.get() == tag.0).then_some(way)
    }
}

impl Status {
    pub fn new(phase: u8, now: Ticks) -> Self {
        Self { seen: seconds(now), phase, ..Self::default() }
    }

    /// In about seconds. Another CPU's clock may be ahead.
    pub fn age(self, now: Ticks) -> u16 {
        seconds(now).wrapping_add(1).wrapping_sub(self.seen).saturating_sub(1)
    }

    pub fn phase(self) -> u8 {
        self.phase & Self::PHASE
    }

    /// Whether its streams have been set up by a SYN-ACK.
    pub fn has_streams(self) -> bool {
        self.phase() != Self::SYN_SENT
    }

    /// The highest gives way first, and zero never does.
    fn dispensability(self, now: Ticks) -> u32 {
        if let Some(exchange) = self.as_exchange() {
            return exchange.dispensability(self.age(now));
        }
        let age = u32::from(self.age(now));
        match self.phase() {
            Self::CLOSED => 2 << 16 | age,
            Self::ESTABLISHED if age < IDLE_AFTER.into() => 0,
            Self::ESTABLISHED => age,
            _ => 1 << 16 | age,
        }
    }

    /// Whether `number` may follow the SYN that has had no answer yet, with or without data.
    pub fn follows_syn(self, number: u32, from_higher: bool) -> bool {
        let expected = Self::UNANSWERED | if from_higher { Self::FROM_HIGHER } else { 0 };
        self.phase & (Self::UNANSWERED | Self::FROM_HIGHER) == expected
            && ((number >> 16) as u16).wrapping_sub(self.sequence) <= 1
    }
}

/// A connection, as one of its packets meets it.
pub struct Connection<'a> {
    pub entry: &'a Entry,
    /// The stream that the packet is a part of, and the one that it acknowledges.
    pub forward: &'a Stream,
    pub backward: &'a Stream,
    /// Of those two.
    pub meters: [&'a Meter; 2],
    pub from_higher: bool,
}

impl Connection<'_> {
    pub fn note_syn(&self, syn: &Segment, now: Ticks) {
        let status = self.entry.status.get();
        let goes_on = status.phase() >= Status::SYN_RECEIVED;
        if !goes_on {
            self.forward.start_probe(0, now);
            // At a second hook, it is the same SYN.
            if !status.follows_syn(syn.sequence, self.from_higher) {
                self.forward.watch.set(Watch::default());
                self.backward.watch.set(Watch::default());
            }
        }
        self.entry.status.set(Status {
            seen: if goes_on { status.seen } else { seconds(now) },
            sequence: (syn.sequence >> 16) as u16,
            mss: syn.mss,
            options: syn.options,
            phase: if goes_on {
                status.phase & (Status::PHASE | Status::COMPLETED)
            } else {
                Status::SYN_SENT
            } | Status::UNANSWERED
                | if self.from_higher { Status::FROM_HIGHER } else { 0 },
        });
    }

    /// Sets both streams up. Tells whether the SYN-ACK belongs to the connection.
    pub fn note_syn_ack(&self, answer: &Segment, now: Ticks) -> bool {
        let (syn, start) = (self.entry.status.get(), answer.sequence.wrapping_add(1));
        if syn.has_streams() && self.forward.handshake.get().start == start {
            return true;
        }
        if !syn.follows_syn(answer.acknowledged, !self.from_higher) {
            return false;
        }
        let both = syn.options & answer.options & (option::HAS_SCALE | option::SACK);
        // The server has taken a scale from another SYN than the last that we saw.
        let is_unknown = answer.options & !both & option::HAS_SCALE != 0;
        let untouchable = (syn.options | answer.options) & option::UNTOUCHABLE
            | (option::UNTOUCHABLE * u8::from(is_unknown));
        let scale = if both & option::HAS_SCALE == 0 { 0 } else { option::SCALE };
        let agreed = |start, sender: u8, receiver: u8, longest: u16| Handshake {
            start,
            mss: syn.mss.min(answer.mss),
            options: both & option::SACK | untouchable | sender & option::LINUX | receiver & scale,
            longest: (longest >> 8) as u8,
        };
        self.forward.open(agreed(start, answer.options, syn.options, syn.mss));
        self.forward.probe.set(Probe::default());
        self.backward.open(agreed(answer.acknowledged, syn.options, answer.options, answer.mss));
        self.enter_phase(Status::SYN_RECEIVED, now);
        true
    }

    /// Whether either of the segment's numbers is near where its stream was last seen. The other may
    /// have run on while nobody was looking.
    pub fn includes(&self, segment: &Segment) -> bool {
        self.backward.is_near(segment.acknowledged) || self.forward.is_near(segment.sequence)
    }

    /// A signature may come at any time. The urgent pointer may be needed to make up for an edit.
    pub fn may_edit(&self, segment: &Segment) -> bool {
        (self.forward.handshake.get().options | segment.options) & option::UNTOUCHABLE == 0
            && !segment.has(Segment::RST | Segment::URG)
    }

    /// For a segment that it includes. Tells whether that has finished the handshake.
    pub fn note_segment(&self, segment: &Segment, now: Ticks) -> bool {
        let status = self.entry.status.get();
        if segment.has(Segment::FIN) {
            let handshake = self.forward.handshake.get();
            self.forward
                .handshake
                .set(Handshake { options: handshake.options | Handshake::ENDED, ..handshake });
        }
        let has_ended = || {
            self.forward.handshake.get().options
                & self.backward.handshake.get().options
                & Handshake::ENDED
                != 0
        };
        if status.phase() == Status::SYN_RECEIVED && !segment.has(Segment::RST) {
            let is_clients = self.forward.probe.get().at != 0;
            let is_last = is_clients
                && segment.acknowledged.wrapping_sub(self.backward.handshake.get().start)
                    < FAST_OPEN;
            if is_last {
                self.forward.time_handshake(self.backward, now);
                self.enter_phase(Status::ESTABLISHED | Status::COMPLETED, now);
            }
            return is_last;
        }
        let completed = status.phase & Status::COMPLETED;
        if segment.has(Segment::RST) || (segment.has(Segment::FIN) && has_ended()) {
            self.enter_phase(Status::CLOSED | completed, now);
        } else if status.age(now) >= REFRESH_AFTER && completed != 0 && !has_ended() {
            // Also after a reset that its receiver has not believed.
            self.enter_phase(Status::ESTABLISHED | Status::COMPLETED, now);
        }
        false
    }

    pub fn enter_phase(&self, phase: u8, now: Ticks) {
        self.entry.status.set(Status::new(phase, now));
    }
}

impl Stream {
    fn open(&self, handshake: Handshake) {
        self.handshake.set(handshake);
        self.sequence.set(Sequence { acknowledged: handshake.start, edge: handshake.start });
        self.window.set(Window::default());
        self.granted_until.set(0);
    }

    /// A sender may send longer segments than it has asked for itself, and needs a window for those.
    pub fn note_size(&self, payload: u32, segments: u32) {
        let handshake = self.handshake.get();
        if payload > segments.wrapping_mul(handshake.mss.into()) {
            // A longer one is an aggregate, which generic XDP takes for one segment.
            let mss = payload.div_ceil(segments.max(1));
            if mss >> 8 <= handshake.longest.into() {
                self.handshake.set(Handshake { mss: mss as u16, ..handshake });
            }
        }
    }

    pub fn has_sack(&self) -> bool {
        self.handshake.get().options & option::SACK != 0
    }

    pub fn is_near(&self, number: u32) -> bool {
        number.wrapping_sub(self.sequence.get().acknowledged).wrapping_add(PLAUSIBLE)
            < 2 * PLAUSIBLE
    }
}
