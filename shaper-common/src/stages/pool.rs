//! The pools over a rule, from the root down: one turn for each. A pool is a ceiling, sheds the least
//! important packets first, and shares what is left fairly among those of one priority.
//!
//! The curve from overload to threshold stays in the daemon. For each priority it works out the level
//! and the overload above which that is shed, so a packet only compares.

use super::{
    job::{Job, PoolCharge},
    stage::{Kind, Phase, Stage},
};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Level, MAX_DEPTH, Stages},
        counters::Verdict,
        key::scramble,
        notice::Topic,
        state::{PoolState, Signal},
        time::Ticks,
    },
    limiter::{
        bucket::{FULL_FRAME, pour},
        fair::{ONE, Pressure, times},
    },
    machine::Machine,
};

pub struct Pools;

impl Stage for Pools {
    const KIND: Kind = Kind::Pools;
    const MAX_TURNS: u32 = MAX_DEPTH as u32;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        match phase {
            // The first turn finds out how many there are.
            Phase::Ask => job.notes.depth.max(job.action.has(CompiledAction::POOL).into()),
            _ if job.observes() => 0,
            Phase::Charge => job.notes.depth,
            Phase::Refused => (matches!(job.verdict, Verdict::Pool | Verdict::Shed)
                && job.notes.culprit != 0)
                .into(),
        }
    }

    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (policy, now) = (machine.policy(job.generation), job.now);
        let stages = job.stages(&policy)?;
        if job.turn == 0 {
            job.find_path(stages);
        }
        let path = job.notes.path + job.rank() * job.notes.depth;
        let level = job.levels.get(&policy, path + job.turn)?;
        job.notes.class = level.class.into();
        let pool = machine.pool_state(level.slot)?;
        if !pool.bucket.is_under(&level.limits) {
            pool.bucket.adopt(&level.limits, pool.ownership.revised_at.get(), now);
        }
        let (is_fair, is_last) = (level.flags & Level::FAIR != 0, job.turn + 1 == job.notes.depth);
        let (depth, [floor, brim]) = (pool.bucket.level(now), level.band);
        // Only the priority that is being shared out says how much there is to share.
        let takes_part = !job.observes() && depth >= floor;
        let rate = level.limits.rate.with_overhead(stages.overhead);
        let price = [
            pool.cost_here(level, pool.bucket.cost(&rate, &job.packet), now),
            pool.cost_here(level, rate.cost_of_a_frame(), now),
        ];
        if is_fair && takes_part && depth < brim + price[1] {
            let child = if is_last {
                job.notes.tag
            } else {
                scramble(job.levels.get(&policy, job.notes.path + job.turn + 1)?.slot.into())
            };
            pool.node.share.meet(child, level.priority, pool.bucket.empty_at.get(), now);
        }

        let Some(member_cost) = job.join(&pool.node, &level.membership) else {
            return note_overflow(pool, job);
        };
        job.pool_charges[job.turn as usize % MAX_DEPTH] =
            PoolCharge { slot: level.slot, flags: level.flags, cost: price[0], member_cost };
        let refusal = if level.priority == 0 { Verdict::Pool } else { Verdict::Shed };
        if job.notes.pressure.add(depth.saturating_sub(floor), brim - floor, price) {
            (job.notes.culprit, job.notes.culprits_verdict) = (job.turn + 1, refusal as u32);
        }
        if depth >= brim + job.overdraft(price[1])
            || (is_shedding(pool, level, job) && !job.has(Job::COMMITTED))
        {
            job.notes.culprit = job.turn + 1;
            job.refuse(if depth >= level.limits.rate.capacity {
                Verdict::Pool
            } else {
                Verdict::Shed
            });
            return note_overflow(pool, job);
        }

        if stages.flags & if is_fair { Stages::WAITS_FOR_SHARE } else { Stages::WAITS_IN_LINE } != 0
        {
            job.flags |= Job::WAITS;
            // In a fair pool, it does not wait for what is less important.
            job.notes.wait =
                job.notes.wait.max(if is_fair { depth.saturating_sub(floor) } else { depth });
            job.notes.firm_wait = job.notes.firm_wait.max(if is_fair { 0 } else { depth });
        }
        if is_last && !job.notes.bucket.exists() && job.minds_pressure() {
            job.notes.own.add(depth, level.limits.rate.capacity, price);
        }
        if !is_fair {
            job.flags &= !(Job::SHARING | Job::TRACKING);
            job.notes.pressure = Pressure::default();
            return None;
        }
        job.offer(&pool.node.share, level.flags & Level::QUEUE != 0, takes_part);
        if !job.has(Job::SHARING) {
            return None;
        }
        let terms = &mut job.notes.terms;
        terms.units = [
            rate.units(job.packet.bytes.into(), job.packet.segments.into()),
            rate.units(FULL_FRAME, 1),
        ];
        terms.squeeze = terms.squeeze.wrapping_mul(level.overcommit) / ONE;
        Some(())
    }

    #[inline(always)]
    fn charge(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let PoolCharge { slot, flags, cost, member_cost } =
            job.pool_charges[job.turn as usize % MAX_DEPTH];
        let pool = machine.pool_state(slot)?;
        pool.bucket.enqueue(cost, &job.packet, job.now);
        if flags & Level::SHARED != 0 {
            pool.part.charged.add(cost);
        }
        if member_cost != 0 {
            pour(&pool.node.empty_at, member_cost, job.now);
        }
        Some(())
    }

    #[inline(always)]
    fn refused(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let policy = machine.policy(job.generation);
        let slot = job.culprit(&policy)?.slot;
        let bucket = &machine.pool_state(slot)?.bucket;
        bucket.dropped.add(job.packet.segments.into(), job.packet.bytes.into());
        if bucket.flag_limited() {
            machine.notify(Topic::Shedding, slot.into(), 0, &job.packet.key);
        }
        Some(())
    }
}

impl PoolState {
    /// What this host is charged for something that has this `cost` at the pool's whole rate.
    #[inline(always)]
    pub(super) fn cost_here(&self, level: &Level, cost: Ticks, now: Ticks) -> Ticks {
        if level.flags & Level::SHARED == 0 { cost } else { times(cost, self.part.stretch(now)) }
    }
}

impl Job {
    /// The pool that is holding the packet back the most, unless the rule's own bucket is.
    #[inline(always)]
    pub fn culprit<'a>(&self, policy: &'a impl CompiledPolicy) -> Option<&'a Level> {
        self.levels.get(policy, self.notes.path + self.notes.culprit.checked_sub(1)?)
    }
}

#[inline(always)]
fn is_shedding(pool: &PoolState, level: &Level, job: &Job) -> bool {
    pool.signals.iter().fold(0, |most, it| Signal(it.get()).at(job.now).max(most))
        > level.shed_above
}

#[inline(always)]
fn note_overflow(pool: &PoolState, job: &Job) -> Option<()> {
    if !job.observes() {
        pool.node.share.note_overflow(job.now);
    }
    None
}
