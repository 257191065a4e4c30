//! The rule's own limit: one bucket for each key, or one for all.

use core::hint::black_box;

use super::{
    job::{Job, Place},
    stage::{Kind, Phase, Stage},
};
use crate::{
    abi::{
        bucket::Bucket,
        compiled_policy::{CompiledAction, CompiledPolicy, Header},
        counters::{Counter, HostCounter, Verdict},
        flows::{Tag, WAYS},
        notice::Topic,
        state::CpuState,
        time::Ticks,
    },
    classify::Side,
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
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        if job.action.has(CompiledAction::DROP) {
            return job.refuse(Verdict::Denied);
        }
        let (policy, now) = (machine.policy(job.generation), job.now(machine));
        let tag = tag_of(machine, policy.header()?, job.side(), &job.packet);
        job.notes.tag = tag.0;
        if job.action.limits.rate.capacity == 0 {
            return None;
        }
        let BucketRef { bucket, place } = find(machine, job.side(), &job.packet, tag, &mut { now });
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

/// All of this stage at once, for a packet that needs no other. It gives `None`, and has charged
/// nothing, if the bucket has yet to adopt new limits, or is full enough for its flows' shares to matter.
#[inline(always)]
pub fn police(
    machine: &impl Machine,
    header: &Header,
    side: Side,
    packet: &Packet,
) -> Option<Verdict> {
    let (limits, mut now) = (&side.action.limits, 0);
    if limits.rate.capacity == 0 {
        return Some(if side.action.has(CompiledAction::DROP) {
            Verdict::Denied
        } else {
            Verdict::Pass
        });
    }
    let tag = tag_of(machine, header, side, packet);
    let BucketRef { bucket, place } = find(machine, side, packet, tag, &mut now);
    let Some(bucket) = bucket else { return Some(Verdict::Pass) };
    if !bucket.is_under(limits) {
        return None;
    }
    if side.action.has(CompiledAction::FAIR) {
        now = machine.now();
        if bucket.level(now) >= limits.rate.capacity / 8 {
            return None;
        }
    }
    // Under a flood the clock is most of the cost, and one that lags by a tick only puts the next
    // admission off by as much: the bucket is too deep to run dry meanwhile.
    if now == 0 && side.action.has(CompiledAction::DEEP) && bucket.is_limited() {
        let cpu = machine.cpu_state(machine.cpu())?;
        if !bucket.has_room(limits, machine.lately(cpu)) {
            count_drop(machine, cpu, bucket, tag, place, packet);
            return Some(overflow(side, place));
        }
    }
    if now == 0 {
        now = machine.now();
    }
    if !bucket.has_room(limits, now) {
        count_drop(machine, machine.cpu_state(machine.cpu())?, bucket, tag, place, packet);
        let verdict = overflow(side, place);
        if verdict == Verdict::Overflow {
            announce(machine, side, bucket, packet);
        }
        return Some(verdict);
    }
    bucket.charge(limits, packet, now);
    if place.kind == Place::TABLE {
        bucket.verify_owner(tag.0);
    }
    Some(Verdict::Pass)
}

/// It is set in full, and so is no enum: the verifier refuses a program that copies unset bytes.
#[derive(Clone, Copy)]
struct BucketRef<'a> {
    /// `None` for a flow that has found no slot this time.
    bucket: Option<&'a Bucket>,
    place: Place,
}

/// That of a side's only bucket tells it from other sides.
#[inline(always)]
fn tag_of(machine: &impl Machine, header: &Header, side: Side, packet: &Packet) -> Tag {
    if side.action.has(CompiledAction::PER_FLOW) {
        side.tag(header, &side.flow_of(machine, &packet.key))
    } else {
        Tag(side.entry.id.wrapping_add(u64::from(side.index) << 16))
    }
}

/// Gives a new flow a slot, or counts its packet as untracked. `now` is zero until the clock is read.
#[inline(always)]
fn find<'a>(
    machine: &'a impl Machine,
    side: Side,
    packet: &Packet,
    tag: Tag,
    now: &mut Ticks,
) -> BucketRef<'a> {
    let untracked = BucketRef { bucket: None, place: Place::IN_STATE };
    // With no closures: one that is not inlined takes a frame of its own on the stack.
    if side.action.has(CompiledAction::PER_FLOW) {
        let Some(set) = machine.flows(tag) else { return untracked };
        if let Some(way) = set.way_of(tag) {
            return BucketRef {
                bucket: Some(&set.buckets[way % WAYS]),
                place: Place::in_table(0, way),
            };
        }
        set.prefetch_labels();
        if *now == 0 {
            *now = machine.now();
        }
        let tries = || {
            machine
                .tally(side.slot + machine.cpu(), Counter::UNTRACKED)
                .map_or(0, |it| it.packets.get())
        };
        let (vacancy, way) = set.vacancy(tag, *now, tries);
        if vacancy == Vacancy::Evict {
            machine.count_for_host(HostCounter::Evicted, packet);
        }
        // Read afresh. Left to itself, the optimiser keeps a copy on a stack of 512 bytes.
        let label = || side.label(&side.flow_of(machine, &black_box(packet).key));
        if let Vacancy::Free | Vacancy::Evict = vacancy
            && let Some(bucket) = set.claim(way, tag, side.action.limits.revision, label)
        {
            return BucketRef { bucket: Some(bucket), place: Place::in_table(0, way) };
        }
        side.count(machine, Counter::UNTRACKED, packet);
        if vacancy != Vacancy::Crowded {
            return untracked;
        }
    }
    BucketRef {
        bucket: machine.rule_state(side.slot).map(|state| &state.bucket),
        place: Place::IN_STATE,
    }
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
fn overflow(side: Side, place: Place) -> Verdict {
    let is_crowded_out = place.kind == Place::STATE && side.action.has(CompiledAction::PER_FLOW);
    if is_crowded_out { Verdict::TableFull } else { Verdict::Overflow }
}

/// A bucket in a rule's state leaves this to the rule's counters, which each CPU has to itself.
#[inline(always)]
fn count_drop(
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
fn announce(machine: &impl Machine, side: Side, bucket: &Bucket, packet: &Packet) {
    if bucket.flag_limited() {
        machine.notify(Topic::Limited, side.entry.id, side.index, &packet.key);
    }
}
