//! The pools over a rule, from the root down. A pool is a ceiling, sheds the least important
//! packets first, and shares what is left fairly among those of one priority.
//!
//! The curve from overload to threshold stays in the daemon. For each priority it works out the level
//! and the overload above which that is shed, so a packet only compares.

use core::hint::black_box;

use super::{
    Answer, Run, burst,
    job::{Job, PoolCharge},
};
use crate::{
    abi::{
        compiled_policy::{CompiledPolicy, Level, MAX_DEPTH, Stages},
        connection::Pace,
        counters::Verdict,
        key::scramble,
        notice::Topic,
        state::{Cut, PoolState, Signal},
        time::Ticks,
    },
    features::Features,
    limiter::{
        bucket::{FULL_FRAME, advance},
        burst::ONSET,
        fair::{NEARLY_EMPTY, ONE, Pressure, RESERVE, Terms, times},
    },
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

/// Puts the packet under pressure, unless charging its pools is all that there is to do.
pub fn look_for_congestion(run: &mut Run<impl SlowSteps>) {
    if run.uses(Features::POOL) && !run.is_under_pressure() && run.machine.survey_pools(run.job) {
        run.job.flags |= Job::UNDER_PRESSURE;
    }
}

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.uses(Features::POOL) {
        // The verifier is much quicker with loops whose bounds are constant.
        for turn in 0..MAX_DEPTH as u32 {
            if turn >= run.job.depth {
                break;
            }
            run.job.turn = turn;
            run.machine.ask_pool(run.job).answer()?;
            burst::ask_pool(run)?;
        }
    }
    Ok(())
}

pub fn charge(run: &mut Run<impl SlowSteps>) {
    if run.uses(Features::POOL) && !run.job.observes() {
        run.machine.charge_pools(run.job);
    }
}

pub fn note_refusal(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    if run.uses(Features::POOL) && matches!(verdict, Verdict::Pool | Verdict::Shed) {
        run.machine.blame_pool(run.job);
    }
}

pub fn is_any_congested(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let policy = machine.policy(job.generation);
    let stages = job.stages(&policy)?;
    job.find_path(stages);
    let mut level = job.levels.get(&policy, job.path)?;
    for turn in 0..MAX_DEPTH {
        // Read afresh, so that all paths through the last turn become one for the verifier.
        let job = black_box(&mut *job);
        let pool = machine.pool_state(level.slot)?;
        if !pool.is_uncongested(level, job.now) {
            return Some(true);
        }
        job.pool_charges[turn] = PoolCharge::new(level, stages, 0);
        if turn as u32 + 1 >= job.depth {
            pool.meet(job.tag, level, job);
            break;
        }
        let child = job.levels.get(&policy, job.path + turn as u32 + 1)?;
        pool.meet(scramble(child.slot.into()), level, job);
        level = child;
    }
    Some(false)
}

/// Asks the pool whose turn it is.
pub fn check(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    let (policy, now) = (machine.policy(job.generation), job.now);
    let stages = job.stages(&policy)?;
    let level = job.levels.get(&policy, job.path + job.rank(machine) * job.depth + job.turn)?;
    job.shares.class = level.class;
    let pool = machine.pool_state(level.slot)?;
    if !pool.bucket.is_under(&level.limits) {
        pool.bucket.adopt(&level.limits, pool.ownership.revised_at.get(), now, || machine.pause());
    }
    let (is_fair, is_last) = (level.flags & Level::FAIR != 0, job.turn + 1 == job.depth);
    let (depth, [floor, top]) = (pool.bucket.level(now), level.band);
    let rate = level.limits.rate.with_overhead(stages.overhead);
    let price = [
        pool.cost_here(level.flags, pool.bucket.cost(&rate, &job.packet), now),
        pool.cost_here(level.flags, rate.cost_of_a_frame(), now),
    ];
    job.pacing.way.flags |= u64::from(Pace::CUT) * u64::from(now < pool.cut.get());
    if depth < top + price[1] {
        let child = match is_last {
            true => job.tag,
            false => scramble(job.levels.get(&policy, job.path + job.turn + 1)?.slot.into()),
        };
        pool.meet(child, level, job);
    }

    // Read afresh, so that the optimiser keeps no copy on the stack.
    let (job, level) = (black_box(job), black_box(level));
    let Some(member_cost) = job.join(machine, &pool.node, &level.membership) else {
        pool.note_overflow(job);
        return Some(job.culprits_verdict());
    };
    job.pool_charges[job.turn as usize % MAX_DEPTH] = PoolCharge::new(level, stages, member_cost);
    if job.shares.pressure.add(pool.bucket.empty_at.get(), now + floor, top - floor, price) {
        let verdict = if level.priority == 0 { Verdict::Pool } else { Verdict::Shed };
        (job.shares.culprit, job.shares.culprits_verdict) = (job.turn + 1, verdict as u32);
    }
    let is_in_reserve = job.meets_reserve(level, depth, is_last) && job.rank(machine) == 0;
    if (depth >= top + job.overdraft(price[1]) && !is_in_reserve)
        || (pool.is_shedding(level, now) && !job.has(Job::COMMITTED))
    {
        job.shares.culprit = job.turn + 1;
        pool.note_overflow(job);
        let is_full = depth >= level.limits.rate.capacity;
        return Some(if is_full { Verdict::Pool } else { Verdict::Shed });
    }

    job.flags &= !(Job::FILLS_POOL | Job::PROTECTED);
    if level.flags & Level::CURBS_BURSTS != 0 && depth > ONSET && !job.observes() {
        let is_protected =
            floor != 0 || level.priority == 0 || stages.membership[job.side].unit_at_minimum != 0;
        job.flags |= Job::FILLS_POOL | if is_protected { Job::PROTECTED } else { 0 };
    }
    if stages.flags & if is_fair { Stages::WAITS_FOR_SHARE } else { Stages::WAITS_IN_LINE } != 0 {
        job.flags |= Job::WAITS;
        let shares = &mut job.shares;
        // In a fair pool, it does not wait for what is less important.
        shares.wait = shares.wait.max(if is_fair { depth.saturating_sub(floor) } else { depth });
        shares.firm_wait = shares.firm_wait.max(if is_fair { 0 } else { depth });
    }
    if is_last && !job.bucket.exists() {
        job.shares.own.add(now + depth, now, level.limits.rate.capacity, price);
    }
    if !is_fair {
        if job.is_paced(machine) {
            job.note_unfair(&pool.bucket);
        }
        job.flags &= !(Job::SHARING | Job::TRACKING);
        job.shares.pressure = Pressure::default();
        return Some(Verdict::Pass);
    }
    // A member with a minimum would lose packets if sharing began only with an overflow.
    if level.promised != 0 && job.shares.pressure.fill > ONE / 2 {
        pool.note_overflow(job);
    }
    // Only the priority that is being shared out says how much there is to share.
    let may_steer = !job.observes() && depth >= floor;
    if is_in_reserve {
        job.shares.terms = Terms::of_reserve(depth / ((level.limits.rate.capacity >> 16) + 1));
        job.flags = job.flags & !(Job::TRACKING | Job::LIGHT) | Job::SHARING | Job::CONGESTED;
    } else {
        job.pacing.parent = job.turn;
        job.offer(machine, &pool.node.share, level.flags & Level::QUEUE != 0, may_steer);
    }
    // An only child keeps no level, or all that it sends would use up its way into the reserve.
    if level.promised != 0 && !is_last {
        job.flags &= !Job::TRACKING;
    }
    if job.has(Job::SHARING) {
        let terms = &mut job.shares.terms;
        let (bytes, segments) = (job.packet.bytes.into(), job.packet.segments.into());
        terms.units = [rate.units(bytes, segments), rate.units(FULL_FRAME, 1)];
        terms.squeeze = terms.squeeze.wrapping_mul(level.overcommit) / ONE;
        terms.promised = level.promised.into();
    }
    Some(Verdict::Pass)
}

pub fn charge_all(machine: &impl SlowSteps, job: &mut Job) -> Lookup {
    let cpu = machine.cpu_state(machine.cpu())?;
    for (turn, batch) in cpu.pools.iter().enumerate() {
        // Read afresh, so that all paths through the last turn become one for the verifier.
        let job = black_box(&mut *job);
        if turn as u32 >= job.depth {
            break;
        }
        let pool = machine.pool_state(job.pool_charges[turn].slot)?;
        // Shares go by a pool's exact level.
        if !job.has(Job::UNDER_PRESSURE)
            && batch.take(&pool.bucket, &job.pool_charges[turn].rate, &job.packet, job.now)
        {
            continue;
        }
        if batch.is_owed() {
            job.turn = turn as u32;
            machine.settle_pool(job);
        }
        let PoolCharge { slot, flags, rate, member_cost, .. } = &job.pool_charges[turn];
        let cost = pool.cost_here(*flags, pool.bucket.cost(rate, &job.packet), job.now);
        if flags & Level::SHARED != 0 {
            pool.part.charged.add(cost);
        }
        let (_, revision) = pool.bucket.enqueue(cost, &job.packet, job.now);
        if *member_cost != 0 {
            advance(&pool.node.empty_at, *member_cost, job.now);
        } else if cpu.clock.is_batching() && !job.has(Job::UNDER_PRESSURE) {
            batch.open(&pool.bucket, (*slot, true), rate, job.now);
        }
        if revision != job.pool_charges[turn].revision {
            job.turn = turn as u32;
            machine.reprice_pool(job);
        }
    }
    Some(())
}

/// Corrects a charge that has crossed a change of the limits of the pool whose turn it is.
pub fn reprice(machine: &impl Machine, job: &mut Job) -> Lookup {
    let charge = &job.pool_charges[job.turn as usize % MAX_DEPTH];
    let pool = machine.pool_state(charge.slot)?;
    let cost = pool.cost_here(charge.flags, pool.bucket.cost(&charge.rate, &job.packet), job.now);
    pool.bucket.reprice(charge.revision, cost, job.now, || machine.pause());
    Some(())
}

/// Charges this CPU's last batch at the depth of the pool whose turn it is.
pub fn settle(machine: &impl Machine, job: &mut Job) -> Lookup {
    let batch = &machine.cpu_state(machine.cpu())?.pools[job.turn as usize % MAX_DEPTH];
    batch.settle(|_, slot| Some(&machine.pool_state(slot)?.bucket));
    Some(())
}

/// Counts a refusal in the pool that has caused it.
pub fn blame(machine: &impl Machine, job: &mut Job) -> Lookup {
    let policy = machine.policy(job.generation);
    if let Some(&Level { slot, .. }) = job.culprit(&policy).filter(|_| !job.observes()) {
        let bucket = &machine.pool_state(slot)?.bucket;
        bucket.dropped.add(job.packet.segments.into(), job.packet.bytes.into());
        if bucket.flag_limited() {
            machine.notify(Topic::Shedding, slot.into(), 0, &job.packet.key);
        }
    }
    Some(())
}

impl PoolCharge {
    fn new(level: &Level, stages: &Stages, member_cost: Ticks) -> Self {
        let rate = level.limits.rate.with_overhead(stages.overhead);
        Self {
            slot: level.slot,
            flags: level.flags,
            rate,
            revision: level.limits.revision,
            member_cost,
        }
    }
}

impl PoolState {
    /// True if it is a plain policer that is nearly empty, so that it neither sheds nor shares.
    fn is_uncongested(&self, level: &Level, now: Ticks) -> bool {
        let [cpu, flows, injected] = &self.signals;
        let nearly_empty = if level.flags & Level::CURBS_BURSTS == 0 {
            level.band[1] / NEARLY_EMPTY
        } else {
            ONSET
        };
        level.flags & !(Level::FAIR | Level::CURBS_BURSTS | Level::GUARDED) == 0
            && self.bucket.is_under(&level.limits)
            && self.bucket.empty_at.get() < now + nearly_empty
            && !self.node.share.is_congested(now)
            && cpu.get().max(flows.get()).max(injected.get()).max(self.cut.get()) <= now
    }

    fn is_shedding(&self, level: &Level, now: Ticks) -> bool {
        let overloads = self.signals.iter().map(|signal| Signal(signal.get()).at(now));
        overloads.fold(0, Ord::max) > level.shed_above
    }

    /// Tells a fair pool of a member's packet, if that is of the priority that is being shared out.
    fn meet(&self, member: u64, level: &Level, job: &Job) {
        let is_shared_out = self.bucket.level(job.now) >= level.band[0];
        if level.flags & Level::FAIR != 0 && is_shared_out && !job.observes() {
            self.node.share.meet(member, level.priority, self.bucket.empty_at.get(), job.now);
        }
    }

    fn note_overflow(&self, job: &Job) {
        if !job.observes() {
            self.node.share.note_overflow(job.now);
        }
    }

    /// What this host is charged for something that has this `cost` at the pool's whole rate.
    /// `flags` are those of the pool's [`Level`].
    pub(super) fn cost_here(&self, flags: u32, cost: Ticks, now: Ticks) -> Ticks {
        let stretch = match flags & Level::SHARED {
            0 => Cut(self.cut.get()).stretch(now),
            _ => Some(self.part.stretch(now)),
        };
        stretch.map_or(cost, |stretch| times(cost, stretch))
    }
}

impl Job {
    /// Whether a pool at this `depth` has room for the packet only if that is within a minimum, even
    /// where more important packets have filled it. There is no such room for the keys of a rule,
    /// which may be any number.
    fn meets_reserve(&self, level: &Level, depth: Ticks, is_last: bool) -> bool {
        let [floor, top] = level.band;
        level.promised != 0
            && (top - (top - floor) / (ONE / RESERVE)..level.limits.rate.capacity).contains(&depth)
            && !(is_last && self.is_keyed())
    }

    /// The pool that is holding the packet back the most, unless the rule's own bucket is.
    pub fn culprit<'a>(&self, policy: &'a impl CompiledPolicy) -> Option<&'a Level> {
        self.levels.get(policy, self.path + self.shares.culprit.checked_sub(1)?)
    }
}
