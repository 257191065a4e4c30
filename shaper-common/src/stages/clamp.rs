//! [Window clamping](crate::limiter::clamp): a data packet learns its stream's pace from the limits
//! that it passes, and an acknowledgement has its window lowered to fit.

use bytemuck::Zeroable;

use super::{
    Run, bucket,
    connection::{Tcp, look_up},
    job::{Job, clear},
};
use crate::{
    abi::{
        bucket::Bucket,
        compiled_policy::{CompiledAction, MAX_DEPTH},
        counters::Counter,
        key::Field,
        state::Share,
        time::Ticks,
    },
    classify::Hook,
    features::Features,
    limiter::{
        clamp::{edge::Clamp, pace::Way},
        fair::{CLAMPING_ONSET, Pressure, Response},
    },
    machine::Machine,
    parse::Segment,
    ruling::{Disposition, Ruling},
    steps::{Lookup, SlowSteps},
};

/// What a packet that is [`Tcp::PACED`] gathers on its way.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Pacing {
    pub way: Way,
    /// The buckets that are first come, first served.
    unfair: Pressure,
    /// Only for a packet that is [`Tcp::CLAMPED`].
    response: Response,
    /// The parent that was asked last, and that of [`Way::crowding`]. Each is a pool, counted from
    /// the root, or [`Self::KEY`].
    pub parent: u32,
    crowded_parent: u32,
    /// What the packet costs the second.
    crowded_price: Ticks,
}

impl Pacing {
    pub const KEY: u32 = MAX_DEPTH as u32;
}

/// Comes before the rule's own limits, so that their misses of the cache overlap with the connection's.
pub fn look_ahead(run: &mut Run<impl SlowSteps>, hook: impl Hook) {
    if is_clamped(run) {
        look_up(run.machine, hook, run.job);
    }
}

/// Puts a packet under pressure if its stream needs a new pace.
pub fn look_for_stream(run: &mut Run<impl SlowSteps>) {
    if is_clamped(run) {
        run.machine.find_stream(run.job, run.action);
    }
}

fn is_clamped(run: &Run<impl SlowSteps>) -> bool {
    run.uses(Features::CLAMPS) && run.job.tcp.has(Tcp::FOLLOWED) && !run.job.observes()
}

/// For a packet that passes, and whose connection may be edited.
pub(super) fn apply(machine: &impl SlowSteps, job: &mut Job, ruling: &mut Ruling) {
    if job.tcp.has(Tcp::PACED) && job.has(Job::UNDER_PRESSURE) {
        machine.pace_stream(job);
    }
    match machine.clamp_window(job) {
        Clamp::WITHHELD => ruling.disposition = Disposition::Drop,
        Clamp(field) => ruling.edits = ruling.edits.with_window(field as u16),
    }
}

pub fn find(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup {
    let Job { tcp, packet, .. } = job;
    let has_data = if tcp.segment.is_read() {
        tcp.segment.payload != 0
    } else {
        packet.bytes > packet.headers
    };
    // The first window depends on the pace, so a SYN sets that too.
    let mut needs_review = tcp.segment.has(Segment::SYN);
    if !needs_review {
        if !has_data {
            return Some(());
        }
        let Some(stream) = tcp.editable_stream(machine) else {
            return job.matched(action).count(machine, Counter::UNCLAMPED, &job.packet);
        };
        stream.note_size(tcp.segment.payload, packet.segments);
        needs_review = stream.needs_review(tcp.hook, job.now);
        if stream.is_overrun_by(&tcp.segment) {
            job.matched(action).count(machine, Counter::UNCLAMPED, &job.packet);
        } else {
            (tcp.flags, job.pacing.response) = (tcp.flags | Tcp::CLAMPED, stream.response());
            if stream.is_lowered() {
                job.matched(action).count(machine, Counter::CLAMPED, &job.packet);
            }
        }
        if action.has(CompiledAction::FAIR_IF_CLAMPED) {
            job.action_flags |= CompiledAction::FAIR;
        }
    }
    let is_alone = action.scope.keeps(Field::SPORT) && action.scope.keeps(Field::DPORT);
    job.tcp.flags |= Tcp::PACED | if is_alone { Tcp::ALONE } else { 0 };
    job.flags |= if needs_review { Job::UNDER_PRESSURE } else { 0 };
    job.pacing.way.start();
    clear(&mut job.pacing.unfair);
    Some(())
}

impl Job {
    pub(super) fn is_paced(&self, machine: &impl Machine) -> bool {
        machine.features().has(Features::CLAMPS) && self.tcp.has(Tcp::PACED)
    }

    fn is_clamped(&self, machine: &impl Machine) -> bool {
        machine.features().has(Features::CLAMPS) && self.tcp.has(Tcp::CLAMPED)
    }

    /// Makes the terms of a policer with several members, if some of them are clamped.
    pub(super) fn offer_beside_clamped(
        &mut self,
        machine: &impl Machine,
        share: &Share,
        may_steer: bool,
    ) -> bool {
        let (shares, is_clamped) = (&mut self.shares, self.tcp.has(Tcp::CLAMPED));
        if !machine.features().has(Features::CLAMPS) {
            return false;
        }
        if is_clamped && shares.pressure.level > CLAMPING_ONSET {
            share.note_clamped(self.now);
        } else if !share.has_clamped(self.now) {
            return false;
        }
        let response = if is_clamped { self.pacing.response } else { Response::default() };
        if may_steer {
            share.steer_windows(&shares.pressure, shares.class.into(), response, self.now);
        }
        // Read afresh, so that the optimiser keeps no copy on the stack.
        let pressure = core::hint::black_box(&shares.pressure);
        shares.terms = share.terms_for_windows(pressure, shares.class.into(), response);
        if is_clamped {
            shares.terms.spare();
            self.pacing.way.backlog = self.pacing.way.backlog.max(share.backlog(pressure));
        }
        true
    }

    /// Notes whether the parent that was asked last holds more than its member's `level` explains.
    pub(super) fn note_crowding(&mut self, machine: &impl Machine, level: Ticks) {
        if self.is_clamped(machine) && self.shares.pressure.level > level + CLAMPING_ONSET {
            let (pacing, parent) = (&mut self.pacing, &self.shares.pressure);
            (pacing.crowded_parent, pacing.crowded_price) = (pacing.parent, parent.price[0]);
            pacing.way.crowding = parent.level;
        }
    }

    /// Notes the pressure of a bucket that is first come, first served. Once that overflows, some
    /// senders do not give way, and would take all from those that do.
    pub(super) fn note_unfair(&mut self, bucket: &Bucket) {
        let pressure = &mut self.shares.pressure;
        if bucket.is_limited() {
            *pressure = Pressure { price: pressure.price, ..Pressure::default() };
        }
        self.pacing.unfair.merge(pressure);
        self.pacing.way.add(pressure);
    }
}

/// While a bucket holds clamped senders, all its packets are under pressure. Any that were not would
/// take the room that those leave.
pub(super) fn flag_bucket(machine: &impl Machine, job: &Job) -> Lookup {
    let (bucket, level) = (bucket::of(machine, job)?, job.shares.own.level);
    if job.is_clamped(machine) && level > CLAMPING_ONSET {
        bucket.flag_clamped();
    } else if level == 0 && bucket.holds_clamped() && !job.has(Job::BESIDE_CLAMPED) {
        bucket.unflag_clamped();
    }
    Some(())
}

pub fn pace(machine: &impl Machine, job: &mut Job) -> Lookup {
    if !job.uses(Features::FAIR) {
        job.add_own_bucket();
        match bucket::of(machine, job).filter(|_| !job.tcp.has(Tcp::ALONE)) {
            Some(bucket) => job.note_unfair(bucket),
            None => job.pacing.way.add(&job.shares.pressure),
        }
    }
    let (tcp, pacing, leaf) = (&job.tcp, &job.pacing, &mut job.shares.pressure);
    leaf.merge(&pacing.unfair);
    let payload = if tcp.has(Tcp::CLAMPED) { tcp.segment.payload } else { 0 };
    let claim =
        tcp.connection(machine)?.forward.set_pace(&pacing.way, leaf, payload, tcp.hook, job.now);
    let parent = match pacing.crowded_parent {
        _ if claim == 0 => return Some(()),
        Pacing::KEY => job.node_at(machine, job.shares.key_node)?,
        turn => &machine.pool_state(job.pool_charges[turn as usize % MAX_DEPTH].slot)?.node,
    };
    parent.share.make_room(claim.wrapping_mul(pacing.crowded_price) / pacing.way.price[0].max(1));
    Some(())
}

pub fn window(machine: &impl Machine, job: &mut Job) -> Lookup<Clamp> {
    let (tcp, connection) = (&job.tcp, job.tcp.connection(machine)?);
    // Its data no longer meets a limit that clamps.
    if tcp.segment.payload != 0 && !tcp.has(Tcp::PACED) && connection.forward.is_paced_at(tcp.hook)
    {
        connection.forward.release();
    }
    tcp.segment.has(Segment::ACK).then(|| connection.backward.acknowledge(&tcp.segment, job.now))
}
