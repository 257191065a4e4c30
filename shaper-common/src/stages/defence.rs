//! Finds the limits on a packet's way that are flooded, and has those serve by [`Rank`].
//!
//! Under a defended pool, each limit that many sources share has a [`Gauge`]: the rule's bucket, each
//! pool, and the learned limits of a pool with no rate. A bucket refuses by rank here. For a pool a
//! rank is a finer priority: the policy has a [`Level`] for each, and [`pool`](super::pool) sheds by
//! those in a flooded pool and in all below it.

pub mod challenge;
pub mod guard;
pub mod rank;
pub mod sample;

use core::hint::black_box;

use bytemuck::Zeroable;

use super::{
    Answer, Run, connection,
    job::{Job, Place},
};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, MAX_DEPTH, Stages},
        counters::Verdict,
        defence::{HEADER_WORDS, Rank, Reach},
        flows::Tag,
        time::Ticks,
    },
    classify::Hook,
    features::Features,
    limiter::{challenge::ticket, connection_table::identify},
    machine::Machine,
    ruling::Ruling,
    steps::{Lookup, SlowSteps},
};

/// What a job knows of a packet that is [`Job::DEFENDED`].
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Defence {
    /// The slot of the pool that counts it, and has the signatures for it.
    slot: u32,
    /// The number of its rank. Zero until it has one.
    rank: u32,
    /// That of its source, whatever its signature.
    seniority: u32,
    /// The first pool that is flooded, counted from the root, and the packet's rank from there on.
    flooded_from: u32,
    rank_in_pools: u32,
    /// What its challenge acknowledges.
    challenge: u32,
    /// The hash of its source.
    source: u64,
    /// The level of its rule's bucket up to which lower ranks may have filled that.
    pub floor: Ticks,
    /// The hook copies these for a sample.
    pub headers: [u64; HEADER_WORDS],
    pub captured: u32,
}

/// Comes before the rule's own limits.
pub fn look_ahead(run: &mut Run<impl SlowSteps>) {
    if run.uses(Features::DEFENDED) {
        run.machine.prepare_defence(run.job);
    }
}

/// Finds the packet's defended pool. A flood misses the cache in each table, so it starts to fetch from all.
pub fn prepare(machine: &impl Machine, job: &mut Job) -> Lookup {
    let policy = machine.policy(job.generation);
    let (secret, stages) = (&policy.header()?.secret, job.stages(&policy)?);
    job.find_path(stages);
    job.defence.slot = job.levels.get(&policy, job.path + stages.defender.checked_sub(1)?)?.slot;
    let key = &job.packet.key;
    job.defence.source = secret.hash(key, &rank::SOURCE, job.defence.slot.into());
    let connection =
        if job.packet.is_opening_syn() { ticket(secret, key) } else { identify(secret, key).0 };
    let sources = Tag(job.defence.source).set_among(stages.source_sets);
    machine.connections_of(connection, job.node_sets)?.entries[0].tag.prefetch();
    machine.sources(sources)?.0[0].prefetch();
    machine.sources(sources ^ 1)?.0[0].prefetch();
    Some(())
}

/// Follows the rule's own limits, which have given this answer.
pub fn ask(run: &mut Run<impl SlowSteps>, hook: impl Hook, own: Answer) -> Answer {
    if !run.machine.features().has(Features::DEFENDED) {
        return own;
    }
    run.job.verdict = own.err().unwrap_or(Verdict::Pass);
    // Read afresh, so that the bucket's answers are one path for the verifier.
    let job = black_box(&mut *run.job);
    // What a source sends over its own limit concerns nobody else.
    let is_due = job.verdict == Verdict::Pass
        || job.has_shared_bucket(run.action)
        || job.has(Job::COMMITTED);
    if job.uses(Features::DEFENDED) && is_due {
        if !job.packet.is_opening_syn() {
            connection::look_up(run.machine, hook, job);
        }
        job.verdict = run.machine.defend(job, run.action);
    }
    black_box(job).verdict.answer()
}

/// Follows the ruling. It counts the packet for its defended pool, and may turn a drop into a challenge.
pub fn conclude(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job, ruling: &mut Ruling) {
    if machine.features().has(Features::DEFENDED) && job.has(Job::DEFENDED) {
        job.verdict = ruling.verdict;
        sample::count(machine, hook, job);
        challenge::offer(machine, hook, job, ruling);
    }
}

/// `job.verdict` is that of the rule's own bucket.
pub fn check(machine: &impl SlowSteps, job: &mut Job, action: &CompiledAction) -> Lookup<Verdict> {
    let policy = machine.policy(job.generation);
    let stages = job.stages(&policy)?;
    // A policy of ef0bfcf names none, and is in force for a moment during an upgrade.
    let Some(turn) = stages.defender.checked_sub(1) else { return Some(job.verdict) };
    let defence = &mut job.defence;
    (defence.rank, defence.seniority, defence.floor) = (0, 0, 0);
    defence.flooded_from = MAX_DEPTH as u32;
    job.flags |= Job::DEFENDED;

    machine.seek_proof(job);
    // Its first fragment was refused. Most of a flood of large datagrams ends here.
    if job.has(Job::COMMITTED) && job.verdict != Verdict::Pass {
        let [signature, ..] = &machine.pool_state(job.defence.slot)?.flood.signatures;
        job.flags |= if job.now < signature.until.get() { Job::FLOODED } else { 0 };
        return Some(job.verdict);
    }
    let answer = meet_limits(machine, job, action, stages.flags & Stages::LEARNS != 0);
    // Even a flow that finds the bucket full has to be noticed, or it never gets its share.
    let is_shared_out = job.has(Job::FLOODED) && job.is_proven() && !action.scope.keeps_source();
    if is_shared_out && answer != Err(Verdict::Shed) {
        job.action_flags |= CompiledAction::FAIR;
        job.flags |= Job::UNDER_PRESSURE;
    }
    if let Err(verdict) = answer {
        return Some(verdict);
    }
    if job.defence.rank == 0 {
        machine.rank_source(job);
    }
    // It is challenged, and so a flood of SYNs takes nothing from the server's tables.
    if job.defence.rank == Rank::Suspect as u32 && job.packet.is_opening_syn() {
        job.turn = turn;
        return Some(job.shed(machine));
    }
    Some(Verdict::Pass)
}

/// A packet that one limit refuses is no evidence at the next.
fn meet_limits(
    machine: &impl SlowSteps,
    job: &mut Job,
    action: &CompiledAction,
    learns: bool,
) -> Answer {
    if job.has_shared_bucket(action) {
        machine.guard_bucket(job, action).answer()?;
    }
    job.verdict.answer()?;
    if learns && !job.is_proven() {
        for reach in 0..Reach::ALL.len() as u32 {
            job.turn = reach;
            if machine.guard_learned(job) {
                job.turn = 0;
                return Err(job.shed(machine));
            }
        }
    }
    for turn in 0..MAX_DEPTH as u32 {
        if turn >= job.depth {
            break;
        }
        job.turn = turn;
        if machine.guard_pool(job) {
            return Err(job.shed(machine));
        }
    }
    Ok(())
}

impl Job {
    /// Keys that are crowded out of the flow table share a bucket too.
    fn has_shared_bucket(&self, action: &CompiledAction) -> bool {
        self.bucket.kind == Place::STATE || (self.bucket.exists() && !action.scope.keeps_source())
    }

    fn is_proven(&self) -> bool {
        self.defence.rank == Rank::Proven as u32
    }

    /// Refuses it in the name of the pool whose turn it is. It never comes to be measured.
    fn shed(&mut self, machine: &impl SlowSteps) -> Verdict {
        self.flags &= !Self::UNDER_PRESSURE;
        self.shares.culprit = self.turn + 1;
        machine.blame_pool(self);
        Verdict::Shed
    }

    /// It has none unless a limit on its way is flooded.
    pub fn flood_rank(&self) -> Option<Rank> {
        let rank = Rank::ALL.into_iter().find(|rank| *rank as u32 == self.defence.rank);
        rank.filter(|_| self.has(Self::FLOODED))
    }

    /// Its rank in the pool whose turn it is, as a number. It is zero where there is no flood.
    pub(super) fn rank(&self, machine: &impl Machine) -> u32 {
        let is_ranked = machine.features().has(Features::DEFENDED)
            && self.has(Self::FLOODED)
            && self.turn >= self.defence.flooded_from;
        if is_ranked { self.defence.rank_in_pools } else { 0 }
    }
}
