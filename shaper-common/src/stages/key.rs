//! The share of its pool that a subscriber gets, or a key of a rule.

use core::hint::black_box;

use bytemuck::Zeroable;

use super::{Answer, Run, job::Job};
use crate::{
    abi::{
        compiled_policy::Membership,
        counters::Verdict,
        flows::{Tag, WAYS},
        time::Ticks,
    },
    features::Features,
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

/// The terms on which a pool has last refused a key on this CPU.
///
/// The packets of a [batch](crate::limiter::batch) come at one instant, during which pools only fill.
/// So a key that is further ahead than those terms allow would be refused too, and is spared the walk
/// down the tree. Most of an overload ends that way.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Precedent {
    at: Ticks,
    generation: u64,
    /// The stages, the side and the direction that it holds for.
    place: u64,
    limit: Ticks,
    culprit: u32,
    verdict: Verdict,
}

pub fn ask_ahead(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.uses(Features::POOL) && run.job.precedent.at == run.job.now {
        run.machine.repeat_refusal(run.job).answer()?;
    }
    Ok(())
}

pub fn repeat(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    let Precedent { generation, place, limit, culprit, verdict, .. } = job.precedent;
    if generation != job.generation.0 || place != job.place_in_tree() || !job.is_ordinary(machine) {
        return Some(Verdict::Pass);
    }
    let tag = Tag(job.tag);
    let node = if job.is_keyed() {
        let set = machine.nodes(tag.set_among(job.node_sets))?;
        &set.0[set.find(tag)? % WAYS]
    } else {
        &machine.rule_state(job.slot)?.node
    };
    if node.empty_at.get() <= job.now + limit {
        return Some(Verdict::Pass);
    }
    job.find_path(job.stages(&machine.policy(job.generation))?);
    job.shares.culprit = culprit;
    job.flags |= Job::UNDER_PRESSURE;
    Some(verdict)
}

impl Job {
    fn place_in_tree(&self) -> u64 {
        u64::from(self.stages_index) << 2
            | (self.side as u64) << 1
            | self.packet.key.direction() as u64
    }

    /// Whether nothing about the packet itself has a say in its key's terms.
    fn is_ordinary(&self, machine: &impl Machine) -> bool {
        !self.has(Self::COMMITTED | Self::FLOODED) && !self.observes() && !self.is_paced(machine)
    }

    /// For a packet whose key has just been refused.
    fn set_precedent(&mut self, machine: &impl Machine, membership: &Membership) {
        let (shares, verdict) = (&self.shares, self.culprits_verdict());
        let only_narrows = !self.has(Self::GUARANTEED) && shares.terms.farthest == Ticks::MAX;
        if self.is_ordinary(machine) && only_narrows {
            self.precedent = Precedent {
                at: self.now,
                generation: self.generation.0,
                place: self.place_in_tree(),
                limit: shares.terms.for_member(&shares.pressure, membership).1,
                culprit: shares.culprit,
                verdict,
            };
        }
    }
}

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.uses(Features::POOL) && run.job.has(Job::SHARING | Job::TRACKING) {
        run.machine.ask_key_share(run.job).answer()?;
    }
    Ok(())
}

pub fn check(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    let policy = machine.policy(job.generation);
    let (node, stages) = (job.key_node(machine)?, job.stages(&policy)?);
    let membership = &stages.membership[job.side];
    // Only keys can be made up by a sender. A flooded pool has better ways to tell which are.
    if job.is_keyed() && job.rank(machine) == 0 {
        match job.join_sparse(node, job.pool_node(machine)?, membership.window) {
            Some(cost) => job.shares.sparse_key_cost = cost,
            None => return Some(job.culprits_verdict()),
        }
    }
    let Some(cost) = job.join(machine, node, membership) else {
        black_box(&mut *job).set_precedent(machine, membership);
        return Some(job.culprits_verdict());
    };
    job.shares.key_cost = cost;
    // However light it is in the pool, it has to keep to its own rate.
    job.flags &= !Job::LIGHT;
    Some(Verdict::Pass)
}
