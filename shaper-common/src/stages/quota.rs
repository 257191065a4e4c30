//! So many bytes or packets for each key and period, and then a drop or a slower rate.

use core::hint::black_box;

use super::{
    Answer, Run,
    job::{Job, Place, QuotaCharge},
};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Header, Stages},
        counters::{HostCounter, Verdict},
        flows::Tag,
        key::Field,
        notice::Topic,
        quota::{SLOTS, Usage},
    },
    features::Features,
    limiter::quota_table::{Entry, Newcomer, locate, sets_of},
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

pub fn ask<'a>(run: &mut Run<'a, impl SlowSteps>, policy: &'a impl CompiledPolicy) -> Answer {
    if run.uses(Features::QUOTA) {
        run.machine.ask_quota(run.job, run.action).answer()?;
        run.limits = run.job.limits(policy, run.action).unwrap_or(run.limits);
    }
    Ok(())
}

pub fn charge(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.uses(Features::QUOTA) && run.job.quota.usage.exists() {
        run.machine.charge_quota(run.job).answer()?;
    }
    Ok(())
}

pub fn check(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup<Verdict> {
    job.quota.usage = Place::NOWHERE;
    let policy = machine.policy(job.generation);
    let (header, stages) = (policy.header()?, job.stages(&policy)?);
    let Some(usage) = find(machine, header, stages, job, action) else {
        machine.count_for_host(HostCounter::NoQuotaSlot, &job.packet);
        let drops = stages.flags & Stages::DROPS_WITHOUT_SLOT != 0;
        return Some(if drops { Verdict::TableFull } else { Verdict::Pass });
    };
    let (allowance, steps_down) = (&stages.quota, stages.then.rate.capacity != 0);
    usage.refresh(allowance, job.now);
    let (units, total, used) = (allowance.units(&job.packet), usage.total(allowance), usage.used());
    let if_spent = if steps_down { Verdict::Pass } else { Verdict::QuotaSpent };
    if used + units <= total {
        job.quota = QuotaCharge { units, total, order: header.quota_order, if_spent, ..job.quota };
        return Some(Verdict::Pass);
    }
    if units > total && !steps_down {
        return Some(Verdict::QuotaTooSmall);
    }
    if steps_down {
        // The rest is forfeit, or small packets would flip the bucket between the two rates.
        if used < total {
            usage.replace_used(used, total);
        }
        job.flags |= Job::STEPPED_DOWN;
        job.quota.usage = Place::NOWHERE;
    }
    if usage.flag_spent() {
        machine.notify(Topic::QuotaSpent, job.entry.id, job.side as u32, &job.packet.key);
    }
    Some(if_spent)
}

pub fn take(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    let QuotaCharge { usage: Place { kind, way, index }, units, total, order, .. } = job.quota;
    let usage = match kind {
        Place::STATE => &machine.rule_state(job.entry.slot)?.usage,
        _ => &machine.quotas(order, index)?.usages[usize::from(way) % SLOTS],
    };
    let Some(before) = usage.take(units, total) else { return Some(job.quota.if_spent) };
    if 5 * before < 4 * total && 4 * total <= 5 * (before + units) {
        machine.notify(Topic::QuotaLow, job.entry.id, job.side as u32, &job.packet.key);
    }
    Some(Verdict::Pass)
}

/// Gives `None` for a key that gets no slot.
fn find<'a>(
    machine: &'a impl Machine,
    header: &Header,
    stages: &Stages,
    job: &mut Job,
    action: &CompiledAction,
) -> Option<&'a Usage> {
    const ATTEMPTS: u32 = 3;
    if !job.is_keyed() {
        job.quota.usage = Place::IN_STATE;
        return Some(&machine.rule_state(job.entry.slot)?.usage);
    }
    let matched = job.matched(action);
    let tag = matched.quota_tag(header, &matched.flow_of(machine, &job.packet.key));
    // Most keys are in their first set, and each lookup is a call.
    for index in sets_of(tag, header.quota_order) {
        let set = machine.quotas(header.quota_order, index)?;
        if let Some(slot) = set.find(tag) {
            job.quota.usage = Place::in_table(index, slot);
            return Some(&set.usages[slot % SLOTS]);
        }
    }
    job.quota.tag = tag.0;
    for _ in 0..ATTEMPTS {
        if enter(machine, header, stages, black_box(&mut *job), action) != Some(Entry::Contended) {
            break;
        }
    }
    let Place { way, index, .. } = Some(job.quota.usage).filter(|place| place.exists())?;
    Some(&machine.quotas(header.quota_order, index)?.usages[usize::from(way) % SLOTS])
}

fn enter(
    machine: &impl Machine,
    header: &Header,
    stages: &Stages,
    job: &mut Job,
    action: &CompiledAction,
) -> Lookup<Entry> {
    let (tag, order) = (Tag(job.quota.tag), header.quota_order);
    let [first, second] = sets_of(tag, order);
    let (host, own) = (machine.host_state()?, &machine.rule_state(job.entry.slot)?.quota_keys);
    // A rule that only observes must cost an enforcing one nothing.
    let may_grow = if job.observes() {
        host.quota_keys.get() < header.quota_keys.into()
    } else {
        host.enforced_quota_keys.get() < header.quota_keys.into()
            || own.get() < header.quota_keys_per_rule.into()
    };
    let owner = job.entry.id & Field::OWNER.all_ones();
    let sets = [machine.quotas(order, first)?, machine.quotas(order, second)?];
    let (entry, position) = Newcomer { tag, owner, may_grow, now: job.now }.enter(sets);
    if let Entry::Contended | Entry::Full = entry {
        return Some(entry);
    }
    let (set, slot) = locate(sets, position);
    job.quota.usage = Place::in_table(if position < SLOTS { first } else { second }, slot);
    if entry == Entry::Found {
        return Some(entry);
    }
    set.usages[slot].refresh(&stages.quota, job.now);
    let matched = black_box(&*job).matched(action);
    set.admit(slot, tag, &matched.label(&matched.flow_of(machine, &job.packet.key)));
    if entry == Entry::Grown {
        own.add(1);
        host.quota_keys.add(1);
        host.enforced_quota_keys.add((!job.observes()).into());
    }
    Some(entry)
}
