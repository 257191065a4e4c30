//! Keeps a link working behind a limit that is full, within a budget too small for a tunnel.
//!
//! Neighbour discovery passes ahead of its rule, even one that drops: ARP does too. MLD and DHCP meet
//! their rule first, and pass in spite of any refusal but that of a rule that drops. What is over
//! the budget is an ordinary packet.

use super::{
    job::Job,
    stage::{Kind, Phase, Stage},
};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy},
        counters::Verdict,
        key::{Field, Mask},
        time::{TICKS_PER_SECOND, Ticks},
    },
    limiter::bucket::pour,
    machine::Machine,
    parse::Packet,
};

/// What a packet costs at 10 a second for each sender, and at 200 for all. Each budget holds 2 s.
const COST_TO_SENDER: Ticks = TICKS_PER_SECOND / 10;
const COST_TO_ALL: Ticks = TICKS_PER_SECOND / 200;
const CAPACITY: Ticks = 2 * TICKS_PER_SECOND;

const SENDER: Mask =
    Mask { v4: !0 << 32, dst6: [0; 2], ..Mask::ADDRESSES }.and(Field::INTERFACE).and(Field::TRAITS);

pub struct Upkeep;

impl Stage for Upkeep {
    const KIND: Kind = Kind::Upkeep;
    const IS_OPTIONAL: bool = false;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        let is_its_turn = job.packet.is(Packet::NEIGHBOUR_DISCOVERY) == (phase == Phase::Ask);
        (job.packet.is(Packet::UPKEEP)
            && is_its_turn
            && !job.action.has(CompiledAction::NAMES_TRANSPORT))
        .into()
    }

    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        if job.entry.id == 0 {
            job.flags |= Job::EXEMPT;
            return None;
        }
        exempt(machine, job)
    }

    #[inline(always)]
    fn refused(machine: &impl Machine, job: &mut Job) -> Option<()> {
        if job.verdict == Verdict::Denied { None } else { exempt(machine, job) }
    }
}

#[inline(always)]
fn exempt(machine: &impl Machine, job: &mut Job) -> Option<()> {
    let (policy, now) = (machine.policy(job.generation), job.now(machine));
    let hash = policy.header()?.secret.hash(&job.packet.key, &SENDER, job.packet.sender.into());
    let host = machine.host_state()?;
    let own = &host.upkeep_by_sender[hash as usize % host.upkeep_by_sender.len()];
    if own.get().max(host.upkeep.get()) < now + CAPACITY {
        pour(own, COST_TO_SENDER, now);
        pour(&host.upkeep, COST_TO_ALL, now);
        job.verdict = Verdict::Pass;
        job.flags |= Job::EXEMPT;
    }
    Some(())
}
