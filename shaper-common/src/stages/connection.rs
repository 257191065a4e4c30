//! Follows each TCP connection in both directions, whether or not a rule matches its packets. For
//! defended pools it follows other flows too.

use bytemuck::Zeroable;

use super::{clamp, job::Job, measure};
use crate::{
    abi::{
        compiled_policy::{CompiledPolicy, Header},
        connection::{Exchange, Status, Stream, connection_sets},
        counters::HostCounter,
        flows::{Tag, WAYS},
        key::Field,
        time::Ticks,
        word::opaque,
    },
    classify::Hook,
    features::Features,
    limiter::{
        challenge,
        connection_table::{Connection, identify},
    },
    machine::Machine,
    parse::Segment,
    ruling::Ruling,
    steps::{Lookup, SlowSteps},
};

/// What a job knows of a TCP packet and its connection, or of a packet of an exchange.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Tcp {
    /// Any of the constants below. With none, the rest is not set.
    pub flags: u32,
    /// Where the packet is met: an interface's index, above a bit for the direction.
    pub hook: u16,
    pub segment: Segment,
    pub tag: u64,
    pub set: u32,
    pub way: u32,
    /// Only for a packet that is measured: that of its ruling.
    pub departure: Ticks,
}

impl Tcp {
    /// It is TCP, and the policy follows connections.
    pub const FOLLOWED: u32 = 1;
    /// Its segment has been read, and its connection looked up.
    pub const LOOKED_UP: u32 = 1 << 1;
    /// That connection has the slot `way`.
    pub const FOUND: u32 = 1 << 2;
    pub const FROM_HIGHER: u32 = 1 << 3;
    /// Its rule is to set the pace of its stream.
    pub const PACED: u32 = 1 << 4;
    /// It also carries data, whose sender is slowed by its window.
    pub const CLAMPED: u32 = 1 << 5;
    /// No other flow is in its rule's bucket.
    pub const ALONE: u32 = 1 << 6;
    /// Its flow counts as an [exchange](crate::limiter::proof), unless it turns out to have a handshake.
    pub const EXCHANGE: u32 = 1 << 7;
    /// Only for a packet that is measured.
    pub const DROPPED: u32 = 1 << 8;

    /// Whether it has any of `flags`.
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    pub(super) fn connection<'a>(&self, machine: &'a impl Machine) -> Option<Connection<'a>> {
        let set = machine.connections(self.set).filter(|_| self.has(Self::FOUND))?;
        let (way, from_higher) = (self.way as usize % WAYS, self.has(Self::FROM_HIGHER));
        // The verifier would follow each direction on a path of its own.
        let own = opaque(from_higher.into()) & 1;
        let (other, streams, meters) = (opaque(own ^ 1) & 1, &set.streams[way], &set.meters[way]);
        Some(Connection {
            entry: &set.entries[way],
            forward: &streams[own],
            backward: &streams[other],
            meters: [&meters[own], &meters[other]],
            from_higher,
        })
    }

    /// One that TC sends meets the programs again on its way out.
    pub(super) fn is_our_challenge(&self, now: Ticks) -> bool {
        self.segment.flags == Segment::SYN | Segment::ACK
            && self.segment.window == challenge::WINDOW
            && challenge::has_cookie(Tag(self.tag), self.segment.acknowledged, now)
    }

    /// The stream that its data is a part of, if that can be clamped.
    pub(super) fn editable_stream<'a>(&self, machine: &'a impl Machine) -> Option<&'a Stream> {
        let connection = self.connection(machine).filter(|_| self.segment.is_read())?;
        let is_known =
            connection.entry.status.get().has_streams() && connection.includes(&self.segment);
        (is_known && connection.may_edit(&self.segment)).then_some(connection.forward)
    }
}

/// Comes before all else, in a program with [`Features::CONNECTIONS`].
pub fn start(machine: &impl Machine, header: &Header, job: &mut Job) {
    let (packet, tcp, features) = (&job.packet, &mut job.tcp, machine.features());
    if !features.is_asked(Features::CONNECTIONS, header) {
        return;
    }
    if packet.is_tcp() {
        tcp.flags = Tcp::FOLLOWED;
        tcp.hook =
            (packet.key.get(Field::INTERFACE) as u16) << 1 | u16::from(packet.key.is_egress());
    } else {
        tcp.segment.flags = 0;
    }
    // An ICMP error is no answer, and every host answers a ping.
    if features.has(Features::DEFENDED) && !packet.is_icmp() {
        tcp.flags |= Tcp::EXCHANGE;
    }
}

/// It does so once, and only for a packet that is followed.
pub(super) fn look_up(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job) {
    if job.tcp.has(Tcp::FOLLOWED | Tcp::EXCHANGE) && !job.tcp.has(Tcp::LOOKED_UP) {
        hook.read_segment(job);
        machine.find_connection(job);
    }
}

/// Comes last. A packet that is dropped never reaches the other end, and so changes no connection.
pub fn follow(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job, ruling: &mut Ruling) {
    let is_followed = job.tcp.has(Tcp::FOLLOWED | Tcp::EXCHANGE) && ruling.passes();
    if !is_followed && !measure::counts_drop(machine, job) {
        return;
    }
    // The time of a batch is too coarse for a short round trip.
    job.now = machine.now();
    look_up(machine, hook, job);
    if ruling.passes() {
        if job.tcp.segment.is_read() && machine.follow_connection(job) {
            clamp::apply(machine, job, ruling);
        } else if machine.features().has(Features::DEFENDED) && job.tcp.has(Tcp::EXCHANGE) {
            machine.follow_exchange(job);
        }
    }
    measure::apply(machine, job, ruling);
}

pub fn find(machine: &impl Machine, job: &mut Job) -> Lookup {
    let (policy, tcp) = (machine.policy(job.generation), &mut job.tcp);
    tcp.flags |= Tcp::LOOKED_UP;
    let header = policy.header().filter(|_| tcp.segment.is_read() || tcp.has(Tcp::EXCHANGE))?;
    let (tag, from_higher) = identify(&header.secret, &job.packet.key);
    (tcp.tag, tcp.set) = (tag.0, tag.set_among(connection_sets(header.node_sets)));
    tcp.flags |= Tcp::FROM_HIGHER * u32::from(from_higher);
    let set = machine.connections(tcp.set)?;
    if tcp.segment.is_read() && !tcp.segment.has(Segment::SYN) {
        set.prefetch(tag.way(0));
    }
    if let Some(way) = set.find(tag) {
        (tcp.way, tcp.flags) = (way as u32, tcp.flags | Tcp::FOUND);
    }
    Some(())
}

/// Notes what the segment says of its connection. Tells whether its streams can be clamped.
pub fn note(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let Job { tcp, now, packet, .. } = job;
    let count = |counter| machine.count_for_host(counter, packet);
    let kind = tcp.segment.flags & (Segment::SYN | Segment::ACK | Segment::RST);
    if kind == Segment::SYN && !tcp.has(Tcp::FOUND) {
        let Some(way) = machine.connections(tcp.set)?.enter(Tag(tcp.tag), *now) else {
            count(HostCounter::NoConnectionSlot);
            return Some(false);
        };
        (tcp.way, tcp.flags) = (way as u32, tcp.flags | Tcp::FOUND);
    }
    let (segment, is_answer) = (&tcp.segment, kind == Segment::SYN | Segment::ACK);
    if tcp.is_our_challenge(*now) {
        return Some(false);
    }
    let Some(connection) = tcp.connection(machine) else {
        if is_answer {
            count(HostCounter::OneWay);
        }
        return Some(false);
    };
    if kind == Segment::SYN {
        connection.note_syn(segment, *now);
        return Some(tcp.has(Tcp::PACED) && !connection.entry.status.get().has_streams());
    }
    let status = connection.entry.status.get();
    if is_answer {
        if !connection.note_syn_ack(segment, *now) {
            return Some(false);
        }
    } else if !status.has_streams() {
        // The client goes on, so the server's answer has taken another way.
        if kind == Segment::ACK && status.follows_syn(segment.sequence, connection.from_higher) {
            count(HostCounter::OneWay);
            connection.enter_phase(Status::SYN_SENT, *now);
        }
        return Some(false);
    } else if !connection.includes(segment) {
        return Some(false);
    } else if connection.note_segment(segment, *now) {
        count(HostCounter::Connection);
    }
    Some(connection.may_edit(segment))
}

/// Notes which end has sent, for a flow with no handshake.
pub fn note_exchange(machine: &impl Machine, job: &mut Job) -> Lookup {
    let Job { tcp, now, packet, .. } = job;
    // A server sends a SYN-ACK or a reset to any forger.
    let kind = packet.tcp_flags() & (Segment::SYN | Segment::ACK | Segment::RST);
    if packet.is_tcp() && kind != Segment::ACK {
        return Some(());
    }
    let (set, is_known) = (machine.connections(tcp.set)?, tcp.has(Tcp::FOUND));
    let way = if is_known { Some(tcp.way as usize) } else { set.enter(Tag(tcp.tag), *now) };
    let Some(entry) = way.map(|way| &set.entries[opaque(way) % WAYS]) else {
        machine.count_for_host(HostCounter::NoConnectionSlot, packet);
        return Some(());
    };
    let status = entry.status.get();
    if !status.has_streams() {
        let is_one_way = is_known && packet.is_tcp() && status.phase == Status::SYN_SENT;
        let flags = Exchange::ONE_WAY * u8::from(is_one_way);
        entry.note_exchange(tcp.has(Tcp::FROM_HIGHER), flags, *now);
    }
    Some(())
}
