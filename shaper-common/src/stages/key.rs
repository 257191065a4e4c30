//! The share of its pool that a subscriber gets, or a key of a rule.

use super::{
    job::Job,
    stage::{Kind, Phase, Stage},
};
use crate::{limiter::bucket::pour, machine::Machine};

pub struct KeyShare;

impl Stage for KeyShare {
    const KIND: Kind = Kind::KeyShare;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        if phase == Phase::Ask {
            job.has(Job::SHARING | Job::TRACKING)
        } else {
            job.notes.key_cost != 0
        }
        .into()
    }

    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let policy = machine.policy(job.generation);
        let (node, stages) = (job.key_node(machine)?, job.stages(&policy)?);
        job.notes.key_cost = job.join(node, &stages.membership[job.side as usize % 2])?;
        // However light it is in the pool, it has to keep to its own rate.
        job.flags &= !Job::LIGHT;
        Some(())
    }

    #[inline(always)]
    fn charge(machine: &impl Machine, job: &mut Job) -> Option<()> {
        pour(&job.node_at(machine, job.notes.key_node)?.empty_at, job.notes.key_cost, job.now);
        Some(())
    }
}
