//! The share of its pool that a subscriber gets, or a key of a rule.

use super::{Answer, Run, job::Job};
use crate::{
    abi::counters::Verdict,
    features::Features,
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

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
        return Some(job.culprits_verdict());
    };
    job.shares.key_cost = cost;
    // However light it is in the pool, it has to keep to its own rate.
    job.flags &= !Job::LIGHT;
    Some(Verdict::Pass)
}
