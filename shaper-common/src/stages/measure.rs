//! [Measures](crate::limiter::meter) each TCP connection of which a measured rule or subscriber has
//! matched either direction, and reports to the daemon.
//!
//! A packet may meet several hooks, and would seem to be resent at the second. So each stream is
//! measured at one hook only.

use super::{connection::Tcp, job::Job};
use crate::{
    abi::{
        compiled_policy::CompiledAction,
        connection::{Status, Window},
        key::{Address, scramble},
        measurement::{Measurement, Meter, Owner, RoundTrip, Timer, Watch},
    },
    features::Features,
    limiter::{
        connection_table::Connection,
        meter::{Data, MOST_EXTRA_PAUSE, PAUSE},
        stamp::{since, stamp},
    },
    machine::Machine,
    parse::Segment,
    ruling::Ruling,
    steps::{Lookup, SlowSteps},
};

/// Whether a packet that is dropped has to be looked up all the same, since it will be resent.
pub(super) fn counts_drop(machine: &impl Machine, job: &Job) -> bool {
    machine.features().has(Features::MEASURED)
        && job.uses(Features::MEASURED)
        && job.tcp.has(Tcp::FOLLOWED)
        && job.packet.bytes > job.packet.headers + Segment::LONGEST_PADDING
}

/// For a packet that has been looked up.
pub(super) fn apply(machine: &impl SlowSteps, job: &mut Job, ruling: &Ruling) {
    if machine.features().has(Features::MEASURED) && job.tcp.has(Tcp::FOUND) {
        job.tcp.flags |= if ruling.passes() { 0 } else { Tcp::DROPPED };
        job.tcp.departure = ruling.departure;
        machine.measure_segment(job);
    }
}

pub fn segment(machine: &impl SlowSteps, job: &mut Job) -> Lookup {
    let connection = job.tcp.connection(machine).filter(|_| job.tcp.segment.is_read())?;
    let Connection { forward, backward, meters: [meter, back], .. } = connection;
    if job.owner() == Owner::NONE
        && forward.watch.get().owner == Owner::NONE
        && backward.watch.get().owner == Owner::NONE
    {
        return Some(());
    }
    if job.tcp.segment.has(Segment::SYN) {
        machine.measure_handshake(job);
        return Some(());
    }
    if !connection.entry.status.get().has_streams() || !connection.includes(&job.tcp.segment) {
        return Some(());
    }
    if Meter::is_answer(back.timer.get(), &job.tcp.segment) {
        machine.end_round_trip(job);
    }
    let watch = forward.watch.get();
    if (watch.owner, watch.hook) != (job.owner(), job.tcp.hook) && !machine.claim_stream(job) {
        return Some(());
    }
    let (tcp, now) = (&job.tcp, job.now);
    let (segment, is_dropped, leaves_at) =
        (&tcp.segment, tcp.has(Tcp::DROPPED), tcp.departure.max(now));
    let mut is_due = segment.has(Segment::FIN | Segment::RST);
    // A keep-alive repeats one byte.
    if segment.payload > 1 || (segment.payload == 1 && segment.sequence == meter.newest.get().end) {
        let data = Data { segment, segments: job.packet.segments, is_dropped, leaves_at };
        is_due |= meter.note_data([forward, backward], &data, now);
    } else if segment.timestamps[0] != 0
        && !is_dropped
        && !backward.window.get().has(Window::PAUSED)
    {
        meter.time_timestamp(segment.timestamps[0], leaves_at, now);
    }
    if is_due {
        machine.report_segments(job);
    }
    Some(())
}

/// Both round trips wait for the end of the handshake, so that a flood of SYNs reports nothing.
pub fn handshake(machine: &impl Machine, job: &mut Job) -> Lookup {
    let (tcp, now) = (&job.tcp, job.now);
    let Connection { entry, forward, backward, meters: [meter, back], .. } =
        tcp.connection(machine)?;
    let (segment, watch) = (&tcp.segment, Watch { owner: job.owner(), hook: tcp.hook, least: 0 });
    match entry.status.get().phase() {
        Status::SYN_SENT if !segment.has(Segment::ACK) && watch.owner != Owner::NONE => {
            forward.watch.set(watch);
        }
        Status::SYN_RECEIVED if segment.has(Segment::ACK) => {
            let (next, clients) = (segment.sequence.wrapping_add(1), backward.watch.get());
            if forward.handshake.get().start != next {
                return Some(());
            }
            if !forward.watch.get().owner.outranks(watch.owner) {
                forward.watch.set(watch);
                meter.reset(next, now);
                meter.time_handshake(next, tcp.departure.max(now));
            }
            // A second SYN-ACK says nothing of how far the server is.
            if clients.least == 0 {
                backward.watch.set(clients.with(since(backward.probe.get().at, now)));
                back.reset(segment.acknowledged, now);
            }
        }
        _ => {}
    }
    Some(())
}

/// Tells whether the packet's stream is measured at this hook, from now on.
pub fn claim(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let (tcp, owner) = (&job.tcp, job.owner());
    let Connection { forward, meters: [meter, _], .. } = tcp.connection(machine)?;
    let watch = forward.watch.get();
    if watch.hook != tcp.hook {
        let is_abandoned = tcp.segment.payload != 0 && meter.is_abandoned(job.now);
        if watch.hook != 0 && !owner.outranks(watch.owner) && !is_abandoned {
            return Some(false);
        }
        meter.reset(tcp.segment.sequence, job.now);
    }
    forward.watch.set(Watch { owner, hook: tcp.hook, ..watch });
    Some(true)
}

/// For a packet that answers the timer of the stream that it acknowledges.
pub fn end_round_trip(machine: &impl Machine, job: &mut Job) -> Lookup {
    let (segment, key, now) = (&job.tcp.segment, &job.packet.key, job.now);
    let (connection, ring) = (job.tcp.connection(machine)?, machine.measurements()?);
    let Connection { forward, backward, meters: [back, meter], .. } = connection;
    let (timer, watch) = (meter.timer.get(), backward.watch.get());
    let round_trip = match timer.kind() {
        Timer::TIMESTAMP => back.round_trip_of_echo(forward, timer, segment, now),
        _ => Some(meter.round_trip(timer, segment, now)),
    };
    // Data is about to follow a handshake, and may be all that there is to time.
    let is_handshake = timer.kind() == Timer::HANDSHAKE;
    let next_at = match is_handshake || round_trip.is_none() {
        true => now - now.min(PAUSE),
        false => now + PAUSE + ring.extra_pause.get().min(MOST_EXTRA_PAUSE),
    };
    let is_ours = Meter::is_answer(timer, segment) && meter.stop(timer, next_at);
    let round_trip = round_trip.filter(|_| is_ours)?;
    let (least, other) = (watch.with(round_trip.time()), forward.watch.get());
    if least.least != watch.least {
        backward.watch.replace(watch, least);
    }
    let of = |round_trip, [own, other]: [Watch; 2], receiver: &Address| Measurement {
        owners: [own.owner, other.owner],
        value: bytemuck::cast(RoundTrip { least: own.least, ..round_trip }),
        peer: scramble(receiver[0] ^ scramble(receiver[1])) as u32,
        at: stamp(now),
    };
    ring.write(of(round_trip, [least, other], &key.src));
    if is_handshake {
        ring.write(of(RoundTrip::new(other.least(), false), [other, least], &key.dst));
    }
    Some(())
}

pub fn report_segments(machine: &impl Machine, job: &mut Job) -> Lookup {
    let Connection { forward, meters: [meter, _], .. } = job.tcp.connection(machine)?;
    let (owner, value) = (forward.watch.get().owner, meter.segments.get());
    if value != 0 && meter.segments.replace(value, 0) && owner != Owner::NONE {
        let owners = [owner, Owner::NONE];
        machine.measurements()?.write(Measurement { owners, value, peer: 0, at: stamp(job.now) });
    }
    Some(())
}

impl Job {
    fn owner(&self) -> Owner {
        let is_subscriber = self.action_flags & CompiledAction::SUBSCRIBER != 0;
        match self.uses(Features::MEASURED) {
            true => Owner::new(self.entry.slot, self.side, is_subscriber),
            false => Owner::NONE,
        }
    }
}
