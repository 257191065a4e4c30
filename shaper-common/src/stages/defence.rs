//! Ranks a packet for each defended pool over its rule, by how well that pool knows its source.
//!
//! It refuses nothing itself. A rank is a finer priority: the policy has a [`Level`] for each, and
//! [`Pools`](super::pool::Pools) sheds by those in a flooded pool and in all pools below it.

use super::{
    job::{Job, Newcomer},
    stage::{Kind, Phase, Stage},
};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Level, MAX_DEPTH},
        counters::Verdict,
        defence::{FloodState, Rank, SAMPLES, Sample},
        flows::Tag,
        key::{Field, Mask, scramble},
        state::PoolState,
    },
    limiter::seniority::SetPair,
    machine::Machine,
};

const SOURCE: Mask = Mask { v4: !0 << 32, dst6: [0; 2], ..Mask::ADDRESSES };

pub struct Defence;

impl Stage for Defence {
    const KIND: Kind = Kind::Defence;
    const MAX_TURNS: u32 = MAX_DEPTH as u32;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        match phase {
            // The first turn finds out how many pools there are.
            Phase::Ask if job.action.has(CompiledAction::DEFENDED) => job.notes.depth.max(1),
            Phase::Refused if matches!(job.verdict, Verdict::Pool | Verdict::Shed) => {
                job.has(Job::NEWCOMER).into()
            }
            _ => 0,
        }
    }

    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (policy, now) = (machine.policy(job.generation), job.now);
        let stages = job.stages(&policy)?;
        job.find_path(stages);
        let level = job.levels.get(&policy, job.notes.path + job.turn)?;
        if level.flags & Level::DEFENDED == 0 {
            return None;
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
            let cost = pool.cost_here(level, cost, now);
            job.newcomer = Newcomer { slot: level.slot, cost, capacity: rate.capacity };
            press(pool, level, job);
        }
        if pool.flood.is_flooded(now) {
            let rank = if rank == Rank::Established {
                rank
            } else {
                screen(machine, &pool.flood, job, rank)?
            };
            job.rank_from_here(rank);
        }
        Some(())
    }

    #[inline(always)]
    fn refused(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let Newcomer { slot, cost, capacity } = job.newcomer;
        machine.pool_state(slot)?.flood.refuse(cost, capacity, job.now);
        Some(())
    }
}

/// Looks for the start of a flood, and acts before the pool is full, so that no client loses a packet.
#[inline(always)]
fn press(pool: &PoolState, level: &Level, job: &Job) {
    let ([floor, brim], now) = (level.band, job.now);
    let (depth, sixteenth) = (pool.bucket.level(now).saturating_sub(floor), (brim - floor) / 16);
    if depth > 8 * sixteenth && !pool.flood.is_flooded(now) {
        // A pool that is being shared refuses its members long before it is full.
        let mark = sixteenth * if pool.node.share.is_congested(now) { 12 } else { 15 };
        let Newcomer { cost, capacity, .. } = job.newcomer;
        pool.flood.press(cost, capacity, depth + cost >= mark, now);
    }
}

/// Counts and samples a newcomer's packet during a flood, and gives its final rank.
#[inline(always)]
fn screen(machine: &impl Machine, flood: &FloodState, job: &mut Job, rank: Rank) -> Option<Rank> {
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
    /// For the pool whose turn it is, and for all below it.
    #[inline(always)]
    fn rank_from_here(&mut self, rank: Rank) {
        let below = u64::MAX << (self.turn % 8 * 8);
        self.notes.ranks =
            self.notes.ranks & !below | (rank as u64 * 0x0101_0101_0101_0101) & below;
    }

    /// That in the rule's own pool. There is none unless that pool, or one above it, is flooded.
    pub fn flood_rank(&self) -> Option<Rank> {
        Rank::ALL.into_iter().find(|rank| *rank as u64 == self.notes.ranks >> 56)
    }

    /// That in the pool whose turn it is, as a number. It is zero where there is no flood.
    #[inline(always)]
    pub(super) fn rank(&self) -> u32 {
        (self.notes.ranks >> (self.turn % 8 * 8)) as u32 & 0xff
    }
}
