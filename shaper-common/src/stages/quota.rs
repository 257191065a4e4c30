//! So many bytes or packets for each key and period, and then a drop or a slower rate.

use core::hint::black_box;

use super::{
    job::{Job, Place, QuotaCharge, copy},
    stage::{Kind, Phase, Stage},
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
    limiter::quota_table::{Entry, Newcomer, locate, sets_of},
    machine::Machine,
};

pub struct Quota;

impl Stage for Quota {
    const KIND: Kind = Kind::Quota;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        if phase == Phase::Ask {
            job.action.has(CompiledAction::QUOTA)
        } else {
            job.notes.usage.exists()
        }
        .into()
    }

    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (policy, now) = (machine.policy(job.generation), job.now(machine));
        let (header, stages) = (policy.header()?, job.stages(&policy)?);
        let Some(usage) = find(machine, header, stages, job) else {
            machine.count_for_host(HostCounter::NoQuotaSlot, &job.packet);
            return if stages.flags & Stages::DROPS_WITHOUT_SLOT == 0 {
                None
            } else {
                job.refuse(Verdict::TableFull)
            };
        };
        let (allowance, steps_down) = (&stages.quota, stages.then.rate.capacity != 0);
        usage.refresh(allowance, now);
        let (units, total, used) =
            (allowance.units(&job.packet), usage.total(allowance), usage.used());
        if used + units <= total {
            let if_spent = if steps_down { Verdict::Pass } else { Verdict::QuotaSpent };
            job.quota_charge = QuotaCharge { units, total, order: header.quota_order, if_spent };
            return Some(());
        }
        if units > total && !steps_down {
            return job.refuse(Verdict::QuotaTooSmall);
        }
        // The rest is forfeit, or small packets would flip the bucket between the two rates.
        if steps_down && used < total {
            usage.replace_used(used, total);
        }
        if usage.flag_spent() {
            machine.notify(Topic::QuotaSpent, job.entry.id, job.side, &job.packet.key);
        }
        if !steps_down {
            return job.refuse(Verdict::QuotaSpent);
        }
        copy(&mut job.action.limits, &stages.then);
        job.notes.usage.kind = Place::NOWHERE;
        Some(())
    }

    #[inline(always)]
    fn charge(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let Place { kind, way, index } = job.notes.usage;
        let QuotaCharge { units, total, order, if_spent } = job.quota_charge;
        let usage = match kind {
            Place::STATE => &machine.rule_state(job.entry.slot)?.usage,
            _ => &machine.quotas(order, index)?.usages[usize::from(way) % SLOTS],
        };
        let Some(before) = usage.take(units, total) else { return job.refuse(if_spent) };
        if 5 * before < 4 * total && 4 * total <= 5 * (before + units) {
            machine.notify(Topic::QuotaLow, job.entry.id, job.side, &job.packet.key);
        }
        Some(())
    }
}

#[inline(always)]
fn find<'a>(
    machine: &'a impl Machine,
    header: &Header,
    stages: &Stages,
    job: &mut Job,
) -> Option<&'a Usage> {
    const ATTEMPTS: u32 = 3;
    if !job.action.has(CompiledAction::PER_FLOW) {
        job.notes.usage = Place::IN_STATE;
        return Some(&machine.rule_state(job.entry.slot)?.usage);
    }
    let tag = job.side().quota_tag(header, &job.side().flow_of(machine, &job.packet.key));
    // Most keys are in their first set, and each lookup is a call.
    for index in sets_of(tag, header.quota_order) {
        let set = machine.quotas(header.quota_order, index)?;
        if let Some(slot) = set.find(tag) {
            job.notes.usage = Place::in_table(index, slot);
            return Some(&set.usages[slot % SLOTS]);
        }
    }
    job.notes.tag = tag.0;
    for _ in 0..ATTEMPTS {
        if enter(machine, header, stages, black_box(&mut *job)) != Some(Entry::Contended) {
            break;
        }
    }
    let Place { way, index, .. } = Some(job.notes.usage).filter(|place| place.exists())?;
    Some(&machine.quotas(header.quota_order, index)?.usages[usize::from(way) % SLOTS])
}

#[inline(always)]
fn enter(machine: &impl Machine, header: &Header, stages: &Stages, job: &mut Job) -> Option<Entry> {
    let (tag, order) = (Tag(job.notes.tag), header.quota_order);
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
    job.notes.usage = Place::in_table(if position < SLOTS { first } else { second }, slot);
    if entry == Entry::Found {
        return Some(entry);
    }
    set.usages[slot].refresh(&stages.quota, job.now);
    let side = black_box(&*job).side();
    set.admit(slot, tag, &side.label(&side.flow_of(machine, &job.packet.key)));
    if entry == Entry::Grown {
        own.add(1);
        host.quota_keys.add(1);
        host.enforced_quota_keys.add((!job.observes()).into());
    }
    Some(entry)
}
