//! The rule's own limit: one bucket for each key, or one for all.

use core::hint::black_box;

use super::{
    Answer, Run, flow,
    job::{Job, Place},
};
use crate::{
    abi::{
        bucket::Bucket,
        compiled_policy::CompiledAction,
        counters::{Counter, HostCounter, Verdict},
        cpu::PendingCharge,
        flows::{Label, Tag, WAYS},
        notice::Topic,
    },
    features::Features,
    limiter::flow_table::Vacancy,
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.action.has(CompiledAction::DROP) {
        return Err(Verdict::Denied);
    }
    if run.limits.rate.capacity != 0 {
        run.bucket = find(run);
    }
    flow::look_for_pressure(run);
    let (Some(bucket), limits) = (run.bucket, run.limits) else { return Ok(()) };
    if !bucket.is_under(limits) {
        run.machine.adopt_limits(run.job, run.action);
    }
    let mut due = run.job.now;
    if run.job.has(Job::COMMITTED) {
        due += run.job.overdraft(limits.cost_of_a_frame());
    }
    if bucket.has_room(limits, due) {
        return Ok(());
    }
    let is_crowded_out = run.job.bucket.kind == Place::STATE && run.job.is_keyed();
    Err(if is_crowded_out { Verdict::TableFull } else { Verdict::Overflow })
}

pub fn charge(run: &mut Run<impl SlowSteps>) {
    let (Some(bucket), limits, batch) = (run.bucket, run.limits, &run.cpu.own) else { return };
    if run.uses(Features::DELAY) {
        let job = &mut *run.job;
        let (turn, _) = bucket.enqueue(job.shares.own.price[0], &job.packet, job.now);
        job.shares.departure = if job.has(Job::LIGHT) || job.observes() { 0 } else { turn };
    } else if batch.take(bucket, &limits.rate, &run.job.packet, run.job.now) {
        return;
    } else {
        if batch.is_owed() {
            run.machine.settle_bucket(run.job);
        }
        let job = &mut *run.job;
        if bucket.charge(limits, &job.packet, job.now) != limits.revision {
            run.machine.reprice_bucket(job, run.action);
        } else if run.cpu.clock.is_batching() && limits.ceiling.capacity == 0 {
            let slot =
                if job.bucket.kind == Place::TABLE { PendingCharge::IN_TABLE } else { job.slot };
            batch.open(bucket, (slot, false), &limits.rate, job.now);
        }
    }
    if run.job.bucket.kind == Place::TABLE {
        bucket.verify_owner(run.job.tag);
    }
}

pub fn note_refusal(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    let (Some(bucket), machine, job) = (run.bucket, run.machine, &mut *run.job) else { return };
    // A bucket in a rule's state leaves its drops to the rule's counters.
    if job.bucket.kind == Place::TABLE {
        let drops_of = |tag| Some(&machine.flows(Tag(tag))?.find(Tag(tag))?.dropped);
        let count = [job.packet.segments.into(), job.packet.bytes.into()];
        run.cpu.streak.add((job.tag, &bucket.dropped), count, drops_of);
    }
    if verdict == Verdict::Overflow && bucket.flag_limited() {
        machine.announce_overflow(job);
    }
}

/// Gives `None` for a flow that gets no slot.
fn find<'a>(run: &mut Run<'a, impl SlowSteps>) -> Option<&'a Bucket> {
    if run.action.has(CompiledAction::PER_FLOW) {
        let tag = Tag(run.job.tag);
        let set = run.machine.flows(tag)?;
        let admission = match set.way_of(tag) {
            Some(way) => Admission(way as u32),
            None => run.machine.admit_flow(run.job, run.action),
        };
        match admission {
            Admission::MISSED => return None,
            Admission::CROWDED_OUT => {}
            Admission(way) => {
                let way = way as usize % WAYS;
                run.job.bucket = Place::in_table(0, way);
                return Some(&set.buckets[way]);
            }
        }
    }
    run.job.bucket = Place::IN_STATE;
    run.state = run.machine.rule_state(run.job.slot);
    Some(&run.state?.bucket)
}

/// The bucket that [`ask`] has found, if any.
pub(super) fn of<'a>(machine: &'a impl Machine, job: &Job) -> Option<&'a Bucket> {
    match job.bucket {
        Place { kind: Place::TABLE, way, .. } => {
            Some(&machine.flows(Tag(job.tag))?.buckets[usize::from(way) % WAYS])
        }
        Place { kind: Place::STATE, .. } => Some(&machine.rule_state(job.slot)?.bucket),
        _ => None,
    }
}

/// The way that a new flow has been given, or one of the constants below.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Admission(pub u32);

impl Admission {
    pub const MISSED: Self = Self(WAYS as u32);
    /// It is to share the rule's one bucket.
    pub const CROWDED_OUT: Self = Self(WAYS as u32 + 1);
}

/// Gives a new flow a slot, or counts its packet as untracked.
pub fn admit(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup<Admission> {
    let (tag, policy) = (Tag(job.tag), machine.policy(job.generation));
    let (set, revision) = (machine.flows(tag)?, job.limits(&policy, action)?.revision);
    set.labels.iter().for_each(Label::prefetch);
    let untracked = || machine.tally(job.slot + machine.cpu(), Counter::UNTRACKED);
    let (vacancy, way) = set.vacancy(tag, job.now, || untracked().map_or(0, |it| it.packets.get()));
    // Read afresh. Left to itself, the optimiser keeps a copy on the stack.
    let job = black_box(&*job);
    let matched = job.matched(action);
    if vacancy == Vacancy::Evict {
        machine.count_for_host(HostCounter::Evicted, &job.packet);
    }
    let label = || matched.label(&matched.flow_of(machine, &job.packet.key));
    if let Vacancy::Free | Vacancy::Evict = vacancy
        && set.claim(way, tag, revision, label).is_some()
    {
        return Some(Admission(way as u32));
    }
    matched.count(machine, Counter::UNTRACKED, &job.packet);
    Some(if vacancy == Vacancy::Crowded { Admission::CROWDED_OUT } else { Admission::MISSED })
}

/// Puts the bucket under limits that have changed since its last packet.
pub fn adopt(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup {
    let since = machine.rule_state(job.slot)?.ownership.revised_at.get();
    let policy = machine.policy(job.generation);
    of(machine, job)?.adopt(job.limits(&policy, action)?, since, job.now, || machine.pause());
    Some(())
}

/// Corrects a charge that has crossed a change of the limits.
pub fn reprice(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup {
    let (policy, bucket) = (machine.policy(job.generation), of(machine, job)?);
    let limits = job.limits(&policy, action)?;
    bucket.reprice(limits.revision, bucket.cost(&limits.rate, &job.packet), job.now, || {
        machine.pause()
    });
    Some(())
}

/// Charges this CPU's last batch to whichever bucket it has passed through.
pub fn settle(machine: &impl Machine, _: &mut Job) -> Lookup {
    machine.cpu_state(machine.cpu())?.own.settle(|tag, slot| match slot {
        PendingCharge::IN_TABLE => machine.flows(Tag(tag))?.find(Tag(tag)),
        _ => Some(&machine.rule_state(slot)?.bucket),
    });
    Some(())
}

pub fn announce(machine: &impl Machine, job: &mut Job) -> Lookup {
    machine.notify(Topic::Limited, job.entry.id, job.side as u32, &job.packet.key);
    Some(())
}
