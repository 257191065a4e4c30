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
    if !run.uses(Features::QUOTA) {
        return Ok(());
    }
    let (machine, job) = (run.machine, &mut *run.job);
    let mut usage = find(machine, run.header, job, run.action);
    if usage.is_none() {
        machine.enter_quota_key(job, run.action).answer()?;
        usage = usage_of(machine, job);
    }
    let (Some(usage), Some(stages)) = (usage, job.stages(policy)) else { return Ok(()) };
    if !usage.is_current(&stages.quota, job.now) {
        machine.renew_quota(job);
    }
    let steps_down = stages.then.rate.capacity != 0;
    job.quota.if_spent = if steps_down { Verdict::Pass } else { Verdict::QuotaSpent };
    (job.quota.units, job.quota.total) =
        (stages.quota.units(&job.packet), usage.total(&stages.quota));
    if usage.used() + job.quota.units <= job.quota.total {
        job.flags |= Job::METERED;
    } else {
        machine.exhaust_quota(job).answer()?;
        job.flags |= Job::STEPPED_DOWN;
        run.limits = &stages.then;
    }
    Ok(())
}

pub fn charge(run: &mut Run<impl SlowSteps>) -> Answer {
    // It is looked up again, since to keep it would triple the states for the verifier.
    let is_metered = run.uses(Features::QUOTA) && run.job.has(Job::METERED);
    let Some(usage) = is_metered.then(|| usage_of(run.machine, run.job)).flatten() else {
        return Ok(());
    };
    let QuotaCharge { units, total, .. } = run.job.quota;
    // Another CPU may have taken the rest meanwhile.
    let Some(before) = usage.take(units, total) else { return run.job.quota.if_spent.answer() };
    if 5 * before < 4 * total && 4 * total <= 5 * (before + units) {
        run.machine.announce_low_quota(run.job);
    }
    Ok(())
}

/// Looks only in the first of a key's two sets, where most keys are.
fn find<'a>(
    machine: &'a impl Machine,
    header: &Header,
    job: &mut Job,
    action: &CompiledAction,
) -> Option<&'a Usage> {
    if !job.is_keyed() {
        job.quota.usage = Place::IN_STATE;
        return Some(&machine.rule_state(job.entry.slot)?.usage);
    }
    let matched = job.matched(action);
    let tag = matched.quota_tag(header, &matched.flow_of(machine, &job.packet.key));
    (job.quota.tag, job.quota.order) = (tag.0, header.quota_order);
    find_in(machine, job, sets_of(tag, header.quota_order)[0])
}

fn find_in<'a>(machine: &'a impl Machine, job: &mut Job, index: u32) -> Option<&'a Usage> {
    let set = machine.quotas(job.quota.order, index)?;
    let slot = set.find(Tag(job.quota.tag))?;
    job.quota.usage = Place::in_table(index, slot);
    Some(&set.usages[slot % SLOTS])
}

fn usage_of<'a>(machine: &'a impl Machine, job: &Job) -> Option<&'a Usage> {
    match job.quota.usage {
        Place { kind: Place::TABLE, way, index } => {
            Some(&machine.quotas(job.quota.order, index)?.usages[usize::from(way) % SLOTS])
        }
        Place { kind: Place::STATE, .. } => Some(&machine.rule_state(job.entry.slot)?.usage),
        _ => None,
    }
}

pub fn renew(machine: &impl Machine, job: &mut Job) -> Lookup {
    usage_of(machine, job)?.refresh(&job.stages(&machine.policy(job.generation))?.quota, job.now);
    Some(())
}

/// For a packet that its quota has no room for. It passes on to the slower rate, if there is one.
pub fn exhaust(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    let QuotaCharge { units, total, if_spent, .. } = job.quota;
    let (usage, steps_down) = (usage_of(machine, job)?, if_spent == Verdict::Pass);
    if units > total && !steps_down {
        return Some(Verdict::QuotaTooSmall);
    }
    // The rest is forfeit, or small packets would flip the bucket between the two rates.
    let used = usage.used();
    if steps_down && used < total && used + units > total {
        usage.replace_used(used, total);
    }
    if usage.flag_spent() {
        machine.notify(Topic::QuotaSpent, job.entry.id, job.side as u32, &job.packet.key);
    }
    Some(if_spent)
}

pub fn announce_low(machine: &impl Machine, job: &mut Job) -> Lookup {
    machine.notify(Topic::QuotaLow, job.entry.id, job.side as u32, &job.packet.key);
    Some(())
}

/// Looks in the key's second set, and else gives it a slot. Gives the verdict on a key that gets none.
pub fn find_or_enter(
    machine: &impl Machine,
    job: &mut Job,
    action: &CompiledAction,
) -> Lookup<Verdict> {
    const ATTEMPTS: u32 = 3;
    job.quota.usage = Place::NOWHERE;
    if find_in(machine, job, sets_of(Tag(job.quota.tag), job.quota.order)[1]).is_some() {
        return Some(Verdict::Pass);
    }
    let policy = machine.policy(job.generation);
    let (header, stages) = (policy.header()?, job.stages(&policy)?);
    for _ in 0..ATTEMPTS {
        if enter(machine, header, stages, black_box(&mut *job), action) != Some(Entry::Contended) {
            break;
        }
    }
    if job.quota.usage.exists() {
        return Some(Verdict::Pass);
    }
    machine.count_for_host(HostCounter::NoQuotaSlot, &job.packet);
    let drops = stages.flags & Stages::DROPS_WITHOUT_SLOT != 0;
    Some(if drops { Verdict::TableFull } else { Verdict::Pass })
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
