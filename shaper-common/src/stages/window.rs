//! Window clamping: a data packet learns its stream's pace from the limits that it passes, and an
//! acknowledgement has its window lowered to fit. [`limiter::window`](crate::limiter::window) has the method.

use super::{
    Run,
    connection::{Tcp, look_up},
    job::{Job, clear},
};
use crate::{
    abi::{
        bucket::Bucket,
        compiled_policy::{CompiledAction, MAX_DEPTH},
        connection::Stream,
        counters::Counter,
        key::Field,
        time::Ticks,
    },
    classify::Hook,
    features::Features,
    limiter::{
        fair::{CLAMPING_ONSET, ONE, Pressure, times},
        window::Way,
    },
    machine::Machine,
    parse::Segment,
    steps::{Lookup, SlowSteps},
};

/// The payload of a full frame, with timestamps.
const KN_A: u64 = 40;
const KN_B: u64 = 16;
const FULL_SEGMENT: u32 = 1448;

/// Puts a packet under pressure if its stream needs a new pace.
pub fn look_for_stream(run: &mut Run<impl SlowSteps>, hook: impl Hook) {
    if run.uses(Features::CLAMPS) && run.job.tcp.has(Tcp::FOLLOWED) && !run.job.observes() {
        look_up(run.machine, hook, run.job);
        run.machine.find_stream(run.job, run.action);
    }
}

pub fn find(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup {
    let (tcp, packet) = (&mut job.tcp, &job.packet);
    let is_readable = tcp.segment.flags != 0;
    let needs_review = if tcp.segment.has(Segment::SYN) {
        // The first window depends on it.
        true
    } else if if is_readable { tcp.segment.payload == 0 } else { packet.bytes <= packet.headers } {
        return Some(());
    } else if let Some(connection) = tcp.connection(machine)
        && connection.entry.status.get().has_streams()
        && connection.includes(&tcp.segment)
        && !connection.forward.is_untouchable()
    {
        let stream = connection.forward;
        (tcp.flags, tcp.response) = (tcp.flags | Tcp::CLAMPED, stream.response());
        if action.has(CompiledAction::FAIR_IF_CLAMPED) {
            job.action_flags |= CompiledAction::FAIR;
        }
        if stream.is_lowered() {
            job.matched(action).count(machine, Counter::CLAMPED, &job.packet);
        }
        !stream.is_paced_at(job.tcp.hook) || stream.needs_review(job.now)
    } else {
        return job.matched(action).count(machine, Counter::UNCLAMPED, &job.packet);
    };
    let tcp = &mut job.tcp;
    (tcp.flags, tcp.price, tcp.fill) = (tcp.flags | Tcp::PACED, [0; 2], 0);
    if !action.scope.keeps(Field::SPORT) || !action.scope.keeps(Field::DPORT) {
        tcp.flags |= Tcp::SHARES_BUCKET;
    }
    (tcp.busy_parent, tcp.backlog, tcp.headroom) = (0, 0, Ticks::MAX);
    clear(&mut tcp.unfair);
    if needs_review {
        job.flags |= Job::UNDER_PRESSURE;
    }
    Some(())
}

impl Job {
    pub(super) fn is_paced(&self, machine: &impl Machine) -> bool {
        machine.features().has(Features::CLAMPS) && self.tcp.has(Tcp::PACED)
    }

    pub(super) fn is_clamped(&self, machine: &impl Machine) -> bool {
        machine.features().has(Features::CLAMPS) && self.tcp.has(Tcp::CLAMPED)
    }

    /// Notes the pressure of a bucket on the packet's way, before a member's takes its place.
    pub(super) fn note_pressure(&mut self) {
        let (tcp, pressure) = (&mut self.tcp, &self.shares.pressure);
        tcp.price = [tcp.price[0].max(pressure.price[0]), tcp.price[1].max(pressure.price[1])];
        tcp.fill = tcp.fill.max(pressure.fill);
        if pressure.limit != 0 {
            tcp.headroom = tcp.headroom.min(times(pressure.limit, ONE - pressure.fill));
        }
    }

    /// The same for a bucket that is first come, first served. Once that overflows, some senders do
    /// not give way, and would take all from those that do.
    pub(super) fn note_unfair(&mut self, bucket: &Bucket) {
        let pressure = &mut self.shares.pressure;
        if bucket.is_limited() {
            *pressure = Pressure { price: pressure.price, ..Pressure::default() };
        }
        self.tcp.unfair.merge(pressure);
        self.note_pressure();
    }
}

/// While a bucket holds clamped senders, all its packets are under pressure. Any that were not would
/// take the room that those leave.
pub(super) fn flag_bucket(machine: &impl Machine, job: &Job) -> Lookup {
    let (bucket, level) = (super::bucket::of(machine, job)?, job.shares.own.level);
    if job.is_clamped(machine) && level > CLAMPING_ONSET {
        bucket.flag_clamped();
    } else if level == 0 && bucket.holds_clamped() && !job.has(Job::BESIDE_CLAMPED) {
        bucket.unflag_clamped();
    }
    Some(())
}

pub fn pace(machine: &impl Machine, job: &mut Job) -> Lookup {
    if !job.has(Job::UNDER_PRESSURE) {
        return Some(());
    }
    if !job.uses(Features::FAIR) {
        job.add_own_bucket();
        match super::bucket::of(machine, job).filter(|_| job.tcp.has(Tcp::SHARES_BUCKET)) {
            Some(bucket) => job.note_unfair(bucket),
            None => job.note_pressure(),
        }
    }
    let (tcp, leaf) = (&job.tcp, &mut job.shares.pressure);
    leaf.merge(&tcp.unfair);
    // A short segment costs more for each byte than those that fill a window.
    let (price, payload) = match tcp.segment.payload {
        ..1000 => (tcp.price[1], FULL_SEGMENT),
        payload => (tcp.price[0], payload),
    };
    let spent = match tcp.busy_parent {
        _ if !tcp.has(Tcp::CLAMPED) => 0,
        0 => tcp.price[0] / 2 + 1,
        _ => tcp.price[0] * tcp.busy_level.min(KN_A * 16_000_000) / (KN_B * 16_000_000),
    };
    let way = Way {
        leaf,
        price,
        payload,
        spent,
        fill: tcp.fill,
        backlog: tcp.backlog,
        headroom: tcp.headroom,
    };
    let stream = tcp.connection(machine)?.forward;
    let claimed = stream.set_pace(&way, tcp.hook, job.now);
    let share = match tcp.busy_parent {
        _ if claimed == 0 => return Some(()),
        0 => return Some(()),
        Tcp::KEY => &job.node_at(machine, job.shares.key_node)?.share,
        pool => {
            &machine.pool_state(job.pool_charges[(pool - 1) as usize % MAX_DEPTH].slot)?.node.share
        }
    };
    share.make_room(claimed.wrapping_mul(tcp.busy_price) / tcp.price[0].max(1));
    Some(())
}

/// Ends the clamping of a stream whose data no longer meets a limit that asks for it.
pub(super) fn release_if_unpaced(tcp: &Tcp, stream: &Stream) {
    if tcp.segment.payload != 0 && !tcp.has(Tcp::PACED) && stream.is_paced_at(tcp.hook) {
        stream.release();
    }
}

/// Gives the window field that the packet is to have, or zero to leave it.
pub fn clamp(machine: &impl Machine, job: &mut Job) -> Lookup<u16> {
    let connection = job.tcp.connection(machine).filter(|_| job.tcp.segment.has(Segment::ACK))?;
    connection.backward.acknowledge(&job.tcp.segment, job.now)
}
