//! The rule's own limit: one bucket for each key, or one for all.

use core::hint::black_box;

use super::{
    job::{Job, Place},
    stage::{Kind, Phase, Runner, Stage},
};
use crate::{
    abi::{
        bucket::Bucket,
        compiled_policy::{CompiledAction, CompiledPolicy, Header},
        counters::{Counter, HostCounter, Verdict},
        cpu::CpuState,
        flows::{Tag, WAYS},
        notice::Topic,
        time::Ticks,
    },
    classify::Matched,
    limiter::flow_table::Vacancy,
    machine::Machine,
    parse::Packet,
};

pub struct OwnBucket;

impl Stage for OwnBucket {
    const KIND: Kind = Kind::OwnBucket;
    const IS_OPTIONAL: bool = false;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        let acts = job.action.limits.rate.capacity != 0
            || job.action.has(CompiledAction::DROP | CompiledAction::STAGED);
        if phase == Phase::Ask { acts } else { job.notes.bucket.exists() }.into()
    }

    #[inline(always)]
    fn ask(machine: &impl Runner, job: &mut Job) -> Option<()> {
        if job.action.has(CompiledAction::DROP) {
            return job.refuse(Verdict::Denied);
        }
        if job.action.has(CompiledAction::DEEP) && job.packet.notes == 0 {
            job.now = machine.batch_time(machine.cpu_state(machine.cpu())?);
        }
        let (policy, now) = (machine.policy(job.generation), job.now(machine));
        let tag = tag_of(machine, policy.header()?, job.side(), &job.packet);
        job.notes.tag = tag.0;
        if job.action.limits.rate.capacity == 0 {
            return None;
        }
        let BucketRef { bucket, place } = find(machine, job.side(), &job.packet, tag, Some(now));
        let (bucket, limits) = (bucket?, &job.action.limits);
        job.notes.bucket = place;
        if !bucket.is_under(limits) {
            bucket.adopt(limits, machine.rule_state(job.slot)?.ownership.revised_at.get(), now);
        }
        if !job.minds_pressure() && !job.has(Job::COMMITTED) {
            return if bucket.has_room(limits, now) {
                Some(())
            } else {
                job.refuse(overflow(job.side(), place))
            };
        }
        let frame = limits.rate.cost_of_a_frame().max(limits.ceiling.cost_of_a_frame());
        // Under two rates, a packet holds a queue for the longer of its two times.
        let cost =
            bucket.cost(&limits.rate, &job.packet).max(bucket.cost(&limits.ceiling, &job.packet));
        let (mut level, mut limit) = (bucket.level(now), limits.rate.capacity);
        job.notes.own.add(level, limit, [cost, frame]);
        if limits.ceiling.capacity != 0 {
            (level, limit) = (bucket.second.get().saturating_sub(now), limits.ceiling.capacity);
            job.notes.own.add(level, limit, [cost, frame]);
        }
        if bucket.has_room(limits, now + job.overdraft(frame)) {
            Some(())
        } else {
            job.refuse(overflow(job.side(), place))
        }
    }

    #[inline(always)]
    fn charge(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (bucket, limits) = (bucket_of(machine, job)?, &job.action.limits);
        if limits.is_queue() {
            let turn = bucket.enqueue(job.notes.own.price[0], &job.packet, job.now);
            job.departure = if job.has(Job::LIGHT) || job.observes() { 0 } else { turn };
        } else {
            bucket.charge(limits, &job.packet, job.now);
        }
        if job.notes.bucket.kind == Place::TABLE {
            bucket.verify_owner(job.notes.tag);
        }
        Some(())
    }

    #[inline(always)]
    fn refused(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (bucket, tag, place) = (bucket_of(machine, job)?, Tag(job.notes.tag), job.notes.bucket);
        count_drop(machine, machine.cpu_state(machine.cpu())?, bucket, tag, place, &job.packet);
        if job.verdict == Verdict::Overflow {
            announce(machine, job.side(), bucket, &job.packet);
        }
        // Or a full pool would keep an offender's bucket from overflowing, and so spare it the ban.
        if job.action.has(CompiledAction::BANS)
            && matches!(job.verdict, Verdict::Pool | Verdict::Shed)
        {
            bucket.fill(&job.action.limits, &job.packet, job.now);
        }
        Some(())
    }
}

/// It is set in full, and so is no enum: the verifier refuses a program that copies unset bytes.
#[derive(Clone, Copy)]
pub(super) struct BucketRef<'a> {
    /// `None` for a flow that has no slot.
    pub bucket: Option<&'a Bucket>,
    pub place: Place,
}

impl BucketRef<'_> {
    const NONE: Self = Self { bucket: None, place: Place::IN_STATE };
}

/// That of a side's only bucket tells it from other sides.
#[inline(always)]
pub(super) fn tag_of(
    machine: &impl Machine,
    header: &Header,
    side: Matched,
    packet: &Packet,
) -> Tag {
    if side.action.has(CompiledAction::PER_FLOW) {
        side.tag(header, &side.flow_of(machine, &packet.key))
    } else {
        Tag(side.entry.id.wrapping_add((side.side as u64) << 16))
    }
}

/// With the time, it gives a new flow a slot too.
#[inline(always)]
pub(super) fn find<'a>(
    runner: &'a impl Runner,
    side: Matched,
    packet: &Packet,
    tag: Tag,
    now: Option<Ticks>,
) -> BucketRef<'a> {
    // With no closures: one that is not inlined takes a frame of its own on the stack.
    if side.action.has(CompiledAction::PER_FLOW) {
        let Some(set) = runner.flows(tag) else { return BucketRef::NONE };
        let way = match (set.way_of(tag), now) {
            (Some(way), _) => Admission(way as u32),
            (None, Some(now)) => runner.admit(side, packet, tag, now),
            (None, None) => Admission::MISSED,
        };
        match way {
            Admission::MISSED => return BucketRef::NONE,
            Admission::CROWDED_OUT => {}
            Admission(way) => {
                let way = way as usize % WAYS;
                return BucketRef {
                    bucket: Some(&set.buckets[way]),
                    place: Place::in_table(0, way),
                };
            }
        }
    }
    BucketRef { bucket: runner.rule_state(side.slot).map(|state| &state.bucket), ..BucketRef::NONE }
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
#[inline(always)]
pub fn admit(
    machine: &impl Machine,
    side: Matched,
    packet: &Packet,
    tag: Tag,
    now: Ticks,
) -> Admission {
    let Some(set) = machine.flows(tag) else { return Admission::MISSED };
    let tries = || {
        machine
            .tally(side.slot + machine.cpu(), Counter::UNTRACKED)
            .map_or(0, |it| it.packets.get())
    };
    let (vacancy, way) = set.vacancy(tag, now, tries);
    if vacancy == Vacancy::Evict {
        machine.count_for_host(HostCounter::Evicted, packet);
    }
    // Read afresh. Left to itself, the optimiser keeps a copy on a stack of 512 bytes.
    let label = || side.label(&side.flow_of(machine, &black_box(packet).key));
    if let Vacancy::Free | Vacancy::Evict = vacancy
        && set.claim(way, tag, side.action.limits.revision, label).is_some()
    {
        return Admission(way as u32);
    }
    side.count(machine, Counter::UNTRACKED, packet);
    if vacancy == Vacancy::Crowded { Admission::CROWDED_OUT } else { Admission::MISSED }
}

#[inline(always)]
pub(super) fn bucket_of<'a>(machine: &'a impl Machine, job: &Job) -> Option<&'a Bucket> {
    match job.notes.bucket {
        Place { kind: Place::TABLE, way, .. } => {
            Some(&machine.flows(Tag(job.notes.tag))?.buckets[usize::from(way) % WAYS])
        }
        Place { kind: Place::STATE, .. } => Some(&machine.rule_state(job.slot)?.bucket),
        _ => None,
    }
}

#[inline(always)]
pub(super) fn overflow(side: Matched, place: Place) -> Verdict {
    let is_crowded_out = place.kind == Place::STATE && side.action.has(CompiledAction::PER_FLOW);
    if is_crowded_out { Verdict::TableFull } else { Verdict::Overflow }
}

/// A bucket in a rule's state leaves this to the rule's counters, which each CPU has to itself.
#[inline(always)]
pub(super) fn count_drop(
    machine: &impl Machine,
    cpu: &CpuState,
    bucket: &Bucket,
    tag: Tag,
    place: Place,
    packet: &Packet,
) {
    if place.kind == Place::TABLE {
        let drops_of = |tag| Some(&machine.flows(Tag(tag))?.find(Tag(tag))?.dropped);
        cpu.streak.add(
            (tag.0, &bucket.dropped),
            [packet.segments.into(), packet.bytes.into()],
            drops_of,
        );
    }
}

#[inline(always)]
pub(super) fn announce(machine: &impl Machine, side: Matched, bucket: &Bucket, packet: &Packet) {
    if bucket.flag_limited() {
        machine.notify(Topic::Limited, side.entry.id, side.side as u32, &packet.key);
    }
}
