//! The records that the inline part of the pipeline keeps at hand for one packet.

use super::job::{Job, Place};
use crate::{
    abi::{
        bucket::{Bucket, Limits},
        compiled_policy::{CompiledAction, Header},
        counters::{Counter, Verdict},
        cpu::CpuState,
        state::RuleState,
    },
    classify::Matched,
    features::Features,
    machine::Machine,
    steps::Lookup,
};

/// A limit lets a packet go on, or gives the reason why not.
pub type Answer = Result<(), Verdict>;

impl Verdict {
    pub fn answer(self) -> Answer {
        if self == Self::Pass { Ok(()) } else { Err(self) }
    }
}

pub struct Run<'a, M> {
    pub machine: &'a M,
    pub job: &'a mut Job,
    pub header: &'a Header,
    pub action: &'a CompiledAction,
    /// The action's limits, unless a spent quota has replaced them.
    pub limits: &'a Limits,
    /// The rule's own bucket, once it has been found.
    pub bucket: Option<&'a Bucket>,
    /// The state that has the bucket, unless that is in the flow table.
    pub state: Option<&'a RuleState>,
    pub cpu: &'a CpuState,
}

impl<'a, M: Machine> Run<'a, M> {
    pub fn start(
        machine: &'a M,
        header: &'a Header,
        matched: Matched<'a>,
        job: &'a mut Job,
    ) -> Lookup<Self> {
        let (action, features) = (matched.action, machine.features());
        let cpu = machine.cpu_state(machine.cpu())?;
        (job.entry, job.side, job.slot) = (matched.entry, matched.side, matched.slot);
        (job.action_flags, job.flags) = (action.flags, 0);
        if features.has(Features::STAGES) {
            (job.stages_index, job.bucket) = (action.stages, Place::NOWHERE);
            (job.stages, job.levels, job.node_sets) =
                (header.stages, header.levels, header.node_sets);
        }
        // Among thousands of subscribers, neither is in the cache.
        if action.has(CompiledAction::SUBSCRIBER) {
            machine.rule_state(job.slot)?.bucket.tag.prefetch();
            machine.tally(job.slot, Verdict::Pass.into())?.packets.prefetch();
        }
        // A rule that only passes or drops needs neither the time nor a hash.
        if action.limits.rate.capacity != 0 || action.has(CompiledAction::STAGED) {
            job.tag = matched.bucket_tag(machine, header, &job.packet.key).0;
            let may_batch = action.has(CompiledAction::BATCHABLE);
            job.now = if may_batch { machine.batch_time(cpu) } else { machine.now() };
        }
        Some(Self {
            machine,
            job,
            header,
            action,
            limits: &action.limits,
            bucket: None,
            state: None,
            cpu,
        })
    }

    /// Whether the packet's action has any of `features`. The verifier removes the branch from a
    /// program that has none of them.
    pub fn uses(&self, features: Features) -> bool {
        self.machine.features().has(features) && self.job.uses(features)
    }

    pub fn is_under_pressure(&self) -> bool {
        self.machine.features().has(Features::PRESSURE) && self.job.has(Job::UNDER_PRESSURE)
    }

    pub fn count(&self, counter: Counter) {
        self.job.matched(self.action).count(self.machine, counter, &self.job.packet);
    }
}
