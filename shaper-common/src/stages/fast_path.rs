//! Decides at once about a packet that needs only its rule's bucket, and pools that have room to spare.
//!
//! Most packets are like that. For any other this gives up before it has charged anything, and the
//! stages take over. They would come to the same verdict, only with a job and a call for each.

use core::hint::black_box;

use super::{
    Runner,
    bucket::{BucketRef, announce, count_drop, find, overflow, tag_of},
    job::Place,
};
use crate::{
    abi::{
        bucket::{Bucket, Limits},
        compiled_policy::{CompiledAction, CompiledPolicy, Generation, Header, Level, MAX_DEPTH},
        counters::Verdict,
        cpu::{CpuState, PendingCharge},
        flows::Tag,
        key::scramble,
        state::PoolState,
        time::Ticks,
    },
    classify::Matched,
    machine::Machine,
    parse::Packet,
};

const NEEDS_STAGES: u32 = CompiledAction::OBSERVE
    | CompiledAction::QUOTA
    | CompiledAction::DEFENDED
    | CompiledAction::BANS
    | CompiledAction::DELAY
    | CompiledAction::ECN
    | CompiledAction::EARLY_DROP;

/// Shares start to matter once a bucket is fuller than its capacity over this.
const CALM: u64 = 8;

#[inline(always)]
pub fn decide<R: Runner>(
    runner: &R,
    (generation, header): (Generation, &Header),
    side: Matched,
    packet: &Packet,
) -> Option<Verdict> {
    let (action, limits) = (side.action, &side.action.limits);
    if action.has(NEEDS_STAGES) || action.has_all(CompiledAction::FAIR | CompiledAction::PER_FLOW) {
        return None;
    }
    let has_pool = R::HAS_OPTIONAL_STAGES && action.has(CompiledAction::POOL);
    if limits.rate.capacity == 0 && !has_pool {
        return Some(if action.has(CompiledAction::DROP) {
            Verdict::Denied
        } else {
            Verdict::Pass
        });
    }
    let (cpu, tag) = (runner.cpu_state(runner.cpu())?, tag_of(runner, header, side, packet));
    let now = if action.has(CompiledAction::DEEP) { runner.batch_time(cpu) } else { runner.now() };
    let passes_pools = || {
        let route = action.stages << 1 | side.side as u32;
        !has_pool || runner.pass_calm_pools(generation, route, tag, packet, now)
    };
    if limits.rate.capacity == 0 {
        return passes_pools().then_some(Verdict::Pass);
    }
    // Under a pool a new flow is left to the stages, which might otherwise try to admit it again.
    let BucketRef { bucket, place } = find(runner, side, packet, tag, (!has_pool).then_some(now));
    let Some(bucket) = bucket else { return (!has_pool).then_some(Verdict::Pass) };
    if !bucket.is_under(limits)
        || (action.has(CompiledAction::FAIR) && bucket.level(now) >= limits.rate.capacity / CALM)
    {
        return None;
    }
    if !bucket.has_room(limits, now) {
        count_drop(runner, cpu, bucket, tag, place, packet);
        let verdict = overflow(side, place);
        if verdict == Verdict::Overflow {
            announce(runner, side, bucket, packet);
        }
        return Some(verdict);
    }
    if !passes_pools() {
        return None;
    }
    if !cpu.own.take(bucket, &limits.rate, packet, now) {
        let slot = if place.kind == Place::TABLE { PendingCharge::IN_TABLE } else { side.slot };
        charge(runner, cpu, (bucket, slot), limits, packet, now);
        if place.kind == Place::TABLE {
            bucket.verify_owner(tag.0);
        }
    }
    Some(Verdict::Pass)
}

#[inline(always)]
fn charge(
    machine: &impl Machine,
    cpu: &CpuState,
    (bucket, slot): (&Bucket, u32),
    limits: &Limits,
    packet: &Packet,
    now: Ticks,
) {
    cpu.own.settle(|tag, slot| match slot {
        PendingCharge::IN_TABLE => machine.flows(Tag(tag))?.find(Tag(tag)),
        _ => Some(&machine.rule_state(slot)?.bucket),
    });
    bucket.charge(limits, packet, now);
    if cpu.clock.is_batching() && limits.ceiling.capacity == 0 {
        cpu.own.open(bucket, (slot, false), &limits.rate, now);
    }
}

/// Charges all pools over a rule, or none if any has to do more than that. `route` is the index of
/// the rule's [`Stages`](crate::abi::compiled_policy::Stages), above its side.
#[inline(always)]
pub fn pass_calm_pools(
    runner: &impl Runner,
    generation: Generation,
    route: u32,
    tag: Tag,
    packet: &Packet,
    now: Ticks,
) -> Option<()> {
    let policy = runner.policy(generation);
    let header = policy.header()?;
    let stages = header.stages.get(&policy, route >> 1)?;
    let first = stages.paths[route as usize % 2][usize::from(packet.key.is_egress())];
    let levels = header.levels;
    // The verifier is much quicker with loops whose bounds are constant.
    for turn in 0..MAX_DEPTH as u32 {
        if turn >= black_box(stages).depth.into() {
            break;
        }
        let level = levels.get(&policy, first + turn)?;
        runner.pool_state(level.slot).filter(|pool| pool.is_calm(level, now))?;
    }
    let (cpu, mut member) = (runner.cpu_state(runner.cpu())?, tag.0);
    for height in 1..MAX_DEPTH as u32 + 1 {
        let Some(turn) = u32::from(black_box(stages).depth).checked_sub(height) else { break };
        let level = levels.get(&policy, first + turn)?;
        let (pool, pending) =
            (runner.pool_state(level.slot)?, &cpu.pools[turn as usize % MAX_DEPTH]);
        let (bucket, rate) = (&pool.bucket, level.limits.rate.with_overhead(stages.overhead));
        if level.flags & Level::FAIR != 0 && bucket.level(now) >= level.band[0] {
            pool.node.share.meet(member, level.priority, bucket.empty_at.get(), now);
        }
        if !pending.take(bucket, &rate, packet, now) {
            runner.charge_pool(level, turn, stages.overhead, packet, now);
        }
        member = scramble(level.slot.into());
    }
    Some(())
}

/// Charges a packet in full to the pool that is `turn` steps below the root.
#[inline(always)]
pub fn charge_pool(
    machine: &impl Machine,
    level: &Level,
    turn: u32,
    overhead: u16,
    packet: &Packet,
    now: Ticks,
) -> Option<()> {
    let cpu = machine.cpu_state(machine.cpu())?;
    let pending = &cpu.pools[turn as usize % MAX_DEPTH];
    pending.settle(|_, slot| Some(&machine.pool_state(slot)?.bucket));
    let bucket = &machine.pool_state(level.slot)?.bucket;
    let rate = level.limits.rate.with_overhead(overhead);
    bucket.enqueue(bucket.cost(&rate, packet), packet, now);
    cpu.clock.is_batching().then(|| pending.open(bucket, (level.slot, true), &rate, now))
}

impl PoolState {
    /// It polices this host alone, and neither sheds nor shares.
    #[inline(always)]
    fn is_calm(&self, level: &Level, now: Ticks) -> bool {
        let [cpu, flows, injected] = &self.signals;
        level.flags & !Level::FAIR == 0
            && self.bucket.is_under(&level.limits)
            && self.bucket.empty_at.get() < now + level.band[1] / CALM
            && !self.node.share.is_congested(now)
            && cpu.get().max(flows.get()).max(injected.get()) <= now
    }
}
