//! The shape of a stage, and how stages are run.

use super::job::Job;
use crate::{
    abi::{
        compiled_policy::{CompiledPolicy, Generation},
        counters::Verdict,
        key::Key,
    },
    classify::{self, Match},
    machine::Machine,
    parse::Packet,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Upkeep,
    Fragment,
    Quota,
    OwnBucket,
    Pools,
    KeyShare,
    FlowShare,
    Queue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Ask,
    Charge,
    Refused,
}

/// Each step stands alone: it has only the job and the machine, and finds its records by the indices
/// in the job. So the kernel can run it as a function of its own.
pub trait Stage: Sized {
    const KIND: Kind;
    /// Only an action that is [`STAGED`](crate::abi::compiled_policy::CompiledAction::STAGED) needs it.
    const IS_OPTIONAL: bool = true;
    const MAX_TURNS: u32 = 1;

    /// How many times the packet needs a step, with `job.turn` counting from 0. Mostly none.
    fn turns(job: &Job, phase: Phase) -> u32;

    /// May refuse the packet, and takes nothing from any limit.
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()>;

    /// All stages have agreed.
    #[inline(always)]
    fn charge(_machine: &impl Machine, _job: &mut Job) -> Option<()> {
        None
    }

    /// This or another stage has refused.
    #[inline(always)]
    fn refused(_machine: &impl Machine, _job: &mut Job) -> Option<()> {
        None
    }

    #[inline(always)]
    fn step(phase: Phase, machine: &impl Machine, job: &mut Job) {
        match phase {
            Phase::Ask => Self::ask(machine, job),
            Phase::Charge => Self::charge(machine, job),
            Phase::Refused => Self::refused(machine, job),
        };
    }

    #[inline(always)]
    fn run<R: Runner>(phase: Phase, runner: &R, job: &mut Job) {
        for turn in
            0..if Self::IS_OPTIONAL && !R::HAS_OPTIONAL_STAGES { 0 } else { Self::MAX_TURNS }
        {
            let is_due = (job.verdict != Verdict::Pass) == (phase == Phase::Refused)
                && !job.has(Job::EXEMPT);
            if !is_due || turn >= Self::turns(job, phase) {
                return;
            }
            job.turn = turn;
            runner.step::<Self>(phase, job);
        }
    }
}

/// A machine that decides. The kernel makes a function of each of these methods, and of each step,
/// which the verifier walks once and whose stack frame lies beside the others, not on top of them.
pub trait Runner: Machine + Sized {
    /// Without them the program is much smaller, and is verified sooner.
    const HAS_OPTIONAL_STAGES: bool = true;

    #[inline(always)]
    fn step<S: Stage>(&self, phase: Phase, job: &mut Job) {
        S::step(phase, self, job);
    }

    #[inline(always)]
    fn search(&self, generation: Generation, key: &Key) -> Match {
        let policy = self.policy(generation);
        policy
            .header()
            .map_or(Match::NOTHING, |header| classify::search::<Self>(policy, header, key))
    }

    fn complete_fragment(&self, generation: Generation, packet: &mut Packet);
}
