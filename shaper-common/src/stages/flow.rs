//! The share of its bucket that a flow gets, so that a light one does not suffer from heavy ones.

use super::{
    bucket::bucket_of,
    job::Job,
    stage::{Kind, Phase, Stage},
};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Membership},
        counters::Verdict,
        flows::Tag,
        key::Mask,
        state::Node,
    },
    limiter::{bucket::pour, fair::POLICED_WINDOW},
    machine::Machine,
};

pub struct FlowShare;

impl Stage for FlowShare {
    const KIND: Kind = Kind::FlowShare;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        match phase {
            Phase::Ask => job.action.has(CompiledAction::FAIR),
            Phase::Charge => job.notes.flow_cost != 0,
            Phase::Refused => {
                job.action.has(CompiledAction::FAIR)
                    && job.now != 0
                    && matches!(job.verdict, Verdict::Overflow | Verdict::Pool | Verdict::Shed)
            }
        }
        .into()
    }

    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (key, flow) = meet(machine, job)?;
        job.add_own_bucket();
        job.notes.class = 0;
        job.offer(&key.share, job.delays(), true);
        if !job.has(Job::SHARING | Job::TRACKING) {
            return None;
        }
        let window = if job.delays() { job.notes.own.limit } else { POLICED_WINDOW };
        let (node, place) = job.enter(machine, flow)?;
        job.notes.flow_node = place;
        job.notes.flow_cost =
            job.join(node, &Membership { unit_at_minimum: 0, window, weight: 1 })?;
        Some(())
    }

    #[inline(always)]
    fn charge(machine: &impl Machine, job: &mut Job) -> Option<()> {
        pour(&job.node_at(machine, job.notes.flow_node)?.empty_at, job.notes.flow_cost, job.now);
        Some(())
    }

    /// A light flow that finds the bucket full of another's packets has to be noticed, too.
    #[inline(always)]
    fn refused(machine: &impl Machine, job: &mut Job) -> Option<()> {
        meet(machine, job)?.0.share.note_overflow(job.now);
        Some(())
    }
}

/// Tells the key's node of the flow, and gives both.
#[inline(always)]
fn meet<'a>(machine: &'a impl Machine, job: &mut Job) -> Option<(&'a Node, Tag)> {
    let policy = machine.policy(job.generation);
    let flow = policy.header()?.secret.hash(&job.packet.key, &Mask::FLOW, job.notes.tag);
    let last_use = bucket_of(machine, job).map_or(job.now, |bucket| bucket.empty_at.get());
    let key = job.key_node(machine)?;
    key.share.meet(flow, 0, last_use, job.now);
    Some((key, Tag(flow)))
}
