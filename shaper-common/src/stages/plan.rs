//! A subscriber that can burst, or that is suspended, has an *alternative* to its action: the higher
//! rate while it has [credit](crate::limiter::credit), or a drop for all but a few remote addresses.

use super::{Run, job::Job};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Header, axis},
        key::Field,
        side::Side,
    },
    classify::{self, Matched},
    features::Features,
    limiter::credit::Credit,
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

/// Gives the match with the action that applies to this packet.
pub fn choose<'a>(
    machine: &impl SlowSteps,
    (policy, header): (&'a impl CompiledPolicy, &Header),
    matched: Matched<'a>,
    job: &mut Job,
) -> Lookup<Matched<'a>> {
    if !machine.features().has(Features::ALTERNATIVES)
        || !Features::of_action(matched.action.flags).has(Features::ALTERNATIVES)
    {
        return Some(matched);
    }
    (job.entry, job.side, job.slot) = (matched.entry, matched.side, matched.slot);
    let offset = u32::from(machine.takes_alternative(job, matched.action));
    // Read afresh, so that nothing waits on the stack during the call.
    let job = core::hint::black_box(job);
    let index = job.entry.action + job.side as u32 + offset * CompiledAction::TO_ALTERNATIVE;
    Some(job.matched(header.actions.get(policy, index)?))
}

pub fn takes_alternative(
    machine: &impl Machine,
    job: &mut Job,
    action: &CompiledAction,
) -> Lookup<bool> {
    if action.has(CompiledAction::SUSPENDED) {
        let key = &job.packet.key;
        let remote = if job.side == Side::In { key.src } else { key.dst };
        let allowed = axis::WHILE_SUSPENDED + key.get(Field::FAMILY) as u32;
        return Some(classify::value(machine, job.generation, allowed, remote).is_none());
    }
    let slack = 2 * action.limits.rate.capacity;
    Some(credit(machine, job, action)?.review(slack, machine.now()))
}

pub fn charge(run: &mut Run<impl SlowSteps>) {
    if run.uses(Features::BURSTS) {
        run.machine.spend_credit(run.job);
    }
}

pub fn spend_credit(machine: &impl Machine, job: &mut Job) -> Lookup {
    let policy = machine.policy(job.generation);
    let usual = policy.header()?.actions.get(&policy, job.entry.action + job.side as u32)?;
    let (rate, packet) = (&usual.limits.rate, &job.packet);
    let cost = rate.cost(rate.units(packet.bytes.into(), packet.segments.into()), 0);
    credit(machine, job, usual)?.spend(cost, job.now);
    Some(())
}

fn credit<'a>(machine: &'a impl Machine, job: &Job, action: &CompiledAction) -> Lookup<Credit<'a>> {
    let policy = machine.policy(job.generation);
    let size = policy.header()?.stages.get(&policy, action.stages)?.credits[job.side];
    Some(Credit { word: machine.rule_state(job.slot)?.credit(), size })
}
