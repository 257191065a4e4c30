//! The shape of a stage, and how stages are run.

use super::{
    bucket::{self, Admission},
    fast_path,
    job::Job,
};
use crate::{
    abi::{
        compiled_policy::{Generation, Level, Slice},
        flows::Tag,
        key::Address,
        time::Ticks,
        trie::TrieNode,
    },
    classify::{self, Hook, Match, Matched},
    machine::Machine,
    parse::Packet,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bans,
    Upkeep,
    Fragment,
    Quota,
    OwnBucket,
    Defence,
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
    fn ask(machine: &impl Runner, job: &mut Job) -> Option<()>;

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
    fn run<R: Runner>(phase: Phase, runner: &R, job: &mut Job) {
        for turn in
            0..if Self::IS_OPTIONAL && !R::HAS_OPTIONAL_STAGES { 0 } else { Self::MAX_TURNS }
        {
            if turn >= Self::turns(job, phase) || (phase == Phase::Ask && !job.is_open()) {
                return;
            }
            job.turn = turn;
            match phase {
                Phase::Ask => runner.ask::<Self>(job),
                Phase::Charge => _ = Self::charge(runner, job),
                Phase::Refused => _ = Self::refused(runner, job),
            }
        }
    }
}

/// A machine that decides. The kernel makes a function of each of these methods, and of each stage's
/// `ask`. The verifier walks each once, and their stack frames lie side by side, not on top of each other.
pub trait Runner: Machine + Sized {
    /// Without them the program is much smaller, and is verified sooner.
    const HAS_OPTIONAL_STAGES: bool = true;

    #[inline(always)]
    fn ask<S: Stage>(&self, job: &mut Job) {
        S::ask(self, job);
    }

    /// These have to call their namesakes in [`decide`](crate::decide).
    fn charge(&self, job: &mut Job);
    fn refused(&self, job: &mut Job);

    #[inline(always)]
    fn search<H: Hook>(&self, generation: Generation, job: &mut Job) -> Match {
        classify::search::<true>(self, generation, job).unwrap_or(Match::NOTHING)
    }

    #[inline(always)]
    fn descend(
        &self,
        generation: Generation,
        nodes: Slice<TrieNode>,
        child: u32,
        point: Address,
    ) -> u32 {
        classify::descend(self.policy(generation), nodes, child, point)
    }

    #[inline(always)]
    fn admit(&self, side: Matched, packet: &Packet, tag: Tag, now: Ticks) -> Admission {
        bucket::admit(self, side, packet, tag, now)
    }

    #[inline(always)]
    fn pass_calm_pools(
        &self,
        generation: Generation,
        route: u32,
        tag: Tag,
        packet: &Packet,
        now: Ticks,
    ) -> bool {
        fast_path::pass_calm_pools(self, generation, route, tag, packet, now).is_some()
    }

    #[inline(always)]
    fn charge_pool(&self, level: &Level, turn: u32, overhead: u16, packet: &Packet, now: Ticks) {
        fast_path::charge_pool(self, level, turn, overhead, packet, now);
    }

    fn complete_fragment(&self, generation: Generation, packet: &mut Packet);
}
