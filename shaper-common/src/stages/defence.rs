//! Ranks a packet for each defended pool over its rule, by how well that pool knows its source.
//!
//! It refuses nothing itself. A rank is a finer priority: the policy has a [`Level`] for each, and
//! [`pool`](super::pool) sheds by those in a flooded pool and in all pools below it.

use super::{
    Run,
    job::{Job, Newcomer},
};
use crate::{
    abi::{
        compiled_policy::{CompiledPolicy, Level, MAX_DEPTH},
        defence::{FloodState, Rank, SAMPLES, Sample},
        flows::Tag,
        key::{Field, Mask, scramble},
        state::PoolState,
    },
    features::Features,
    limiter::seniority::SetPair,
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

const SOURCE: Mask = Mask { v4: !0 << 32, dst6: [0; 2], ..Mask::ADDRESSES };

pub fn rank(run: &mut Run<impl SlowSteps>) {
    if run.uses(Features::DEFENDED) {
        for turn in 0..MAX_DEPTH as u32 {
            if turn >= run.job.depth {
                break;
            }
            run.job.turn = turn;
            run.machine.rank_source(run.job);
        }
    }
}

/// Ranks the packet for the pool whose turn it is, if that is defended.
pub fn rank_in_pool(machine: &impl Machine, job: &mut Job) -> Lookup {
    let (policy, now) = (machine.policy(job.generation), job.now);
    let stages = job.stages(&policy)?;
    let level = job.levels.get(&policy, job.path + job.turn)?;
    if level.flags & Level::DEFENDED == 0 {
        return Some(());
    }
    let (pool, key) = (machine.pool_state(level.slot)?, &job.packet.key);
    let hash = policy.header()?.secret.hash(key, &SOURCE, level.slot.into());
    let ports = scramble(key.get(Field::SPORT) << 17 | key.get(Field::DPORT));
    let set = Tag(hash).set_among(stages.source_sets);
    let sources = SetPair([machine.sources(set)?, machine.sources(set ^ 1)?]);
    let rank = sources.visit(hash, ports, pool.flood.is_flooded(now), now);

    let rate = level.limits.rate.with_overhead(stages.overhead);
    let cost = rate.cost(rate.units(job.packet.bytes.into(), job.packet.segments.into()), 0);
    if rank != Rank::Established {
        let cost = pool.cost_here(level.flags, cost, now);
        job.newcomer = Newcomer { slot: level.slot, cost, capacity: rate.capacity };
        press(pool, level, job);
    }
    if pool.flood.is_flooded(now) {
        let rank =
            if rank == Rank::Established { rank } else { screen(machine, &pool.flood, job, rank)? };
        job.rank_from_here(rank);
    }
    Some(())
}

/// Tells a flooded pool that a newcomer's packet has been refused.
pub(super) fn note_refusal(machine: &impl Machine, job: &Job) {
    let Newcomer { slot, cost, capacity } = job.newcomer;
    if job.has(Job::NEWCOMER)
        && let Some(pool) = machine.pool_state(slot)
    {
        pool.flood.refuse(cost, capacity, job.now);
    }
}

/// Looks for the start of a flood, and acts before the pool is full, so that no client loses a packet.
fn press(pool: &PoolState, level: &Level, job: &Job) {
    let ([floor, top], now) = (level.band, job.now);
    let (depth, sixteenth) = (pool.bucket.level(now).saturating_sub(floor), (top - floor) / 16);
    if depth > 8 * sixteenth && !pool.flood.is_flooded(now) {
        // A pool that is being shared refuses its members long before it is full.
        let mark = sixteenth * if pool.node.share.is_congested(now) { 12 } else { 15 };
        let Newcomer { cost, capacity, .. } = job.newcomer;
        pool.flood.press(cost, capacity, depth + cost >= mark, now);
    }
}

/// Counts and samples a newcomer's packet during a flood, and gives its final rank.
fn screen(machine: &impl Machine, flood: &FloodState, job: &mut Job, rank: Rank) -> Lookup<Rank> {
    job.flags |= Job::NEWCOMER;
    let (packet, now, is_returning) = (&job.packet, job.now, rank != Rank::Stranger);
    flood.offered.add(packet.segments.into(), packet.bytes.into());
    if flood.is_sample_due() {
        let host = machine.host_state()?;
        let sample = &host.samples[host.samples_taken.fetch_add(1) as usize % SAMPLES];
        let returning = if is_returning { Sample::RETURNING } else { 0 };
        sample.key.set(&packet.key);
        sample
            .about
            .set(u64::from(job.newcomer.slot) << 32 | returning | u64::from(packet.frame_len()));
        sample.taken_at.set(now);
    }
    let Newcomer { cost, capacity, .. } = job.newcomer;
    Some(if flood.suspects(packet, is_returning, now) {
        if is_returning { Rank::ReturningSuspect } else { Rank::Suspect }
    } else if rank == Rank::Regular && flood.take_reserve(cost, capacity, now) {
        Rank::Established
    } else {
        rank
    })
}

impl Job {
    /// Sets the rank for the pool whose turn it is, and for all below it.
    fn rank_from_here(&mut self, rank: Rank) {
        let below = u64::MAX << (self.turn % 8 * 8);
        self.shares.ranks =
            self.shares.ranks & !below | (rank as u64 * 0x0101_0101_0101_0101) & below;
    }

    /// The packet's rank in the rule's own pool. There is none unless that pool, or one above it, is flooded.
    pub fn flood_rank(&self) -> Option<Rank> {
        Rank::ALL.into_iter().find(|rank| *rank as u64 == self.shares.ranks >> 56)
    }

    /// Its rank in the pool whose turn it is, as a number. It is zero where there is no flood.
    pub(super) fn rank(&self) -> u32 {
        (self.shares.ranks >> (self.turn % 8 * 8)) as u32 & 0xff
    }
}
