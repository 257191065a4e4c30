//! The stages that a packet of a limiting rule goes through: quota, bucket, congestion and pool.
//! All of them are asked before any is charged, so a refused packet takes nothing from any.

use core::{cell::Cell, hint::black_box};

use crate::{
    abi::{
        compiled_policy::{CompiledAction, Header, Stages},
        counters::{Account, HostCounter, Verdict},
        key::Key,
        time::Ticks,
    },
    bucket::Bucket,
    decide::{Machine, Notice, Ruling, Side, Topic, remark},
    flows::{Set, Tag, Vacancy},
    parse::Packet,
    queue::Congestion,
    quota::{self, Usage},
};

/// A packet that has found its rule.
pub(crate) struct Meter<'a, M> {
    pub machine: &'a M,
    pub header: &'a Header,
    pub side: Side<'a>,
    /// This CPU's account of that side.
    pub account: &'a Account,
    pub packet: &'a Packet,
    /// Zero until the clock is read.
    pub now: Cell<Ticks>,
}

/// The bucket that a packet is charged to. Like the other results here, it is a struct that is set
/// in full: the verifier refuses a program that copies the unset part of an enum.
#[derive(Clone, Copy, Default)]
struct BucketRef<'a> {
    /// `None` for a flow that has found no slot this time.
    bucket: Option<&'a Bucket>,
    /// That of the bucket when it was found.
    tag: u64,
    /// It lies in the flow table, and so counts its own drops.
    in_table: bool,
}

impl<'a, M: Machine> Meter<'a, M> {
    /// For a rule that only polices, as most do.
    #[inline(always)]
    pub fn plain(&self) -> Verdict {
        let (limits, seat) = (&self.side.plan.limits, self.seat());
        let Some(bucket) = seat.bucket else { return Verdict::Pass };
        // Under a flood the clock is most of the cost, and one that lags by a tick only puts the
        // next admission off by as much: the bucket is too deep to run dry meanwhile.
        let is_flooded = self.side.plan.has(CompiledAction::DEEP) && bucket.is_limited();
        if (is_flooded && !bucket.has_room(limits, self.machine.lately()))
            || !bucket.has_room(limits, self.now())
        {
            return self.overflow(bucket, seat);
        }
        bucket.charge(limits, self.packet, self.now());
        bucket.verify_owner(seat.tag);
        Verdict::Pass
    }

    #[inline(always)]
    pub fn staged(&self, stages: &Stages) -> Ruling {
        let (plan, now) = (self.side.plan, self.now());
        let (mut usage, mut limits) = (None, &plan.limits);
        if stages.quota.amount != 0 {
            usage = self.usage();
            match self.quota(usage, stages) {
                Verdict::Pass => {}
                Verdict::QuotaSpent if stages.then.rate.capacity != 0 => {
                    (usage, limits) = (None, &stages.then)
                }
                refusal => return refusal.into(),
            }
        }
        let seat = if limits.rate.capacity == 0 { BucketRef::default() } else { self.seat() };
        if let Some(bucket) = seat.bucket.filter(|bucket| !bucket.has_room(limits, now)) {
            return self.overflow(bucket, seat).into();
        }
        let refuse = |verdict: Verdict| {
            seat.bucket.filter(|_| seat.in_table).inspect(|bucket| {
                bucket.dropped.add(self.packet.segments.into(), self.packet.bytes.into())
            });
            Ruling::from(verdict)
        };
        let pooled = self.ask_pool(stages);
        if pooled != Verdict::Pass {
            return refuse(pooled);
        }
        let can_mark = plan.has(CompiledAction::ECN) && self.packet.is_markable();
        let congestion = match seat.bucket {
            _ if !plan.has(CompiledAction::ECN | CompiledAction::EARLY_DROP) => Congestion::None,
            Some(bucket) => bucket.congestion(limits, self.packet, can_mark, now),
            None => {
                let pool = self
                    .pool(stages)
                    .filter(|_| stages.pool.queues != 0 && !plan.has(CompiledAction::OBSERVE));
                pool.map_or(Congestion::None, |pool| {
                    pool.bucket.congestion(&stages.pool.limits, self.packet, can_mark, now)
                })
            }
        };
        let mark = congestion != Congestion::None && can_mark;
        if congestion == Congestion::Standing && !mark && plan.has(CompiledAction::EARLY_DROP) {
            return refuse(Verdict::Early);
        }

        // The quota goes first, as the one stage that can still refuse: it is exact on all CPUs.
        if usage.is_some_and(|usage| !self.consume(usage, stages)) && stages.then.rate.capacity == 0
        {
            return refuse(Verdict::QuotaSpent);
        }
        let mut departure = 0;
        if let Some(bucket) = seat.bucket {
            if limits.is_queue() {
                departure = bucket.enqueue(limits, self.packet, now);
            } else {
                bucket.charge(limits, self.packet, now);
            }
            bucket.verify_owner(seat.tag);
        }
        if plan.has(CompiledAction::OBSERVE) {
            return Verdict::Pass.into();
        }
        if let Some(pool) = self.pool(stages) {
            let pooled = pool.bucket.enqueue(&stages.pool.limits, self.packet, now);
            if departure == 0 && stages.pool.queues != 0 && plan.has(CompiledAction::DELAY) {
                departure = pooled;
            }
        }
        Ruling { mark, departure, ..Verdict::Pass.into() }
    }

    #[inline(always)]
    fn now(&self) -> Ticks {
        if self.now.get() == 0 {
            self.now.set(self.machine.now());
        }
        self.now.get()
    }

    #[inline(always)]
    fn seat(&self) -> BucketRef<'a> {
        let Self { machine, side, .. } = *self;
        if side.plan.has(CompiledAction::PER_FLOW) {
            let tag = side.tag(self.header, &side.flow_of(machine, &self.packet.key));
            let mut is_crowded = false;
            // With no closures: one that is not inlined takes a frame of its own on the stack.
            let Some(set) = machine.set(tag) else { return BucketRef::default() };
            let mut bucket = set.find(tag);
            if bucket.is_none() {
                bucket = self.enrol(set, tag, &mut is_crowded);
            }
            if !is_crowded {
                return BucketRef { bucket, tag: tag.0, in_table: true };
            }
        }
        let bucket = machine.account(side.first_account).map(|account| &account.bucket);
        BucketRef { bucket, tag: bucket.map_or(0, |bucket| bucket.tag.get()), in_table: false }
    }

    /// Finds a slot for a new flow, or counts its packet as untracked.
    #[inline(always)]
    fn enrol(&self, set: &'a Set, tag: Tag, is_crowded: &mut bool) -> Option<&'a Bucket> {
        set.prefetch_labels();
        let (vacancy, way) = set.vacancy(tag, self.now(), self.account.untracked.packets.get());
        if vacancy == Vacancy::Evict {
            remark(self.machine, HostCounter::Evicted, self.packet);
        }
        if let Vacancy::Free | Vacancy::Evict = vacancy
            && let Some(bucket) = set.claim(way, tag, || self.label())
        {
            return Some(bucket);
        }
        self.account.untracked.add_unshared(self.packet);
        *is_crowded = vacancy == Vacancy::Crowded;
        None
    }

    #[inline(always)]
    fn label(&self) -> Key {
        self.side.label(&self.flow())
    }

    /// Read afresh each time. Left to itself, the optimiser keeps a copy on a stack of 512 bytes.
    #[inline(always)]
    fn flow(&self) -> Key {
        self.side.flow_of(self.machine, &black_box(self.packet).key)
    }

    #[inline(always)]
    fn overflow(&self, bucket: &Bucket, BucketRef { tag, in_table, .. }: BucketRef) -> Verdict {
        if in_table {
            let drops_of = |tag| Some(&self.machine.set(Tag(tag))?.find(Tag(tag))?.dropped);
            self.account.streak.add((tag, &bucket.dropped), self.packet, drops_of);
        }
        let is_crowded_out = !in_table && self.side.plan.has(CompiledAction::PER_FLOW);
        if bucket.flag_limited() && !is_crowded_out {
            self.notify(Topic::Limited, self.side.entry.id, self.side.index);
        }
        if is_crowded_out { Verdict::TableFull } else { Verdict::Overflow }
    }

    #[inline(always)]
    fn quota(&self, usage: Option<&Usage>, stages: &Stages) -> Verdict {
        let Some(usage) = usage else {
            remark(self.machine, HostCounter::NoQuotaSlot, self.packet);
            return if stages.drops_without_slot != 0 { Verdict::TableFull } else { Verdict::Pass };
        };
        let (allowance, steps_down) = (&stages.quota, stages.then.rate.capacity != 0);
        usage.refresh(allowance, self.now());
        let (units, total, used) =
            (allowance.units(self.packet), usage.total(allowance), usage.used.get());
        if used + units <= total {
            return Verdict::Pass;
        }
        if units > total && !steps_down {
            return Verdict::QuotaTooSmall;
        }
        // The rest is forfeit, or small packets would flip the bucket between the two rates.
        if steps_down && used < total {
            usage.used.compare_and_swap(used, total);
        }
        if usage.flag_spent() {
            self.notify(Topic::QuotaSpent, self.side.entry.id, self.side.index);
        }
        Verdict::QuotaSpent
    }

    #[inline(always)]
    fn usage(&self) -> Option<&'a Usage> {
        let Self { machine, side, header, .. } = *self;
        if !side.plan.has(CompiledAction::PER_FLOW) {
            return Some(&machine.account(side.entry.account)?.usage);
        }
        let tag = side.quota_tag(black_box(header), &self.flow());
        let [first, second] = quota::shelves_of(tag, header.quota_order);
        // Most keys are on their first shelf, and each lookup is a call.
        let first = machine.shelf(header.quota_order, first)?;
        if let Some(usage) = first.find(tag) {
            return Some(usage);
        }
        let second = machine.shelf(header.quota_order, second)?;
        if let Some(usage) = second.find(tag) {
            return Some(usage);
        }
        quota::enter(
            [first, second],
            tag,
            || self.label(),
            self.now(),
            side.plan.has(CompiledAction::OBSERVE),
        )
    }

    #[inline(always)]
    fn consume(&self, usage: &Usage, stages: &Stages) -> bool {
        let (units, total) = (stages.quota.units(self.packet), usage.total(&stages.quota));
        let Some(before) = usage.take(units, total) else { return false };
        let four_fifths = total - total / 5;
        if before < four_fifths && four_fifths <= before + units {
            self.notify(Topic::QuotaLow, self.side.entry.id, self.side.index);
        }
        true
    }

    /// Looked up at each use: a pointer that is kept doubles the states to verify.
    #[inline(always)]
    fn pool(&self, stages: &Stages) -> Option<&'a Account> {
        let has_pool = stages.pool.limits.rate.capacity != 0;
        has_pool
            .then(|| {
                self.machine.account(stages.pool.account + u32::from(self.packet.key.is_egress()))
            })
            .flatten()
    }

    #[inline(always)]
    fn ask_pool(&self, stages: &Stages) -> Verdict {
        let Some(pool) = self.pool(stages) else { return Verdict::Pass };
        let verdict = stages.pool.verdict(pool, self.now());
        if verdict != Verdict::Pass && !self.side.plan.has(CompiledAction::OBSERVE) {
            pool.bucket.dropped.add(self.packet.segments.into(), self.packet.bytes.into());
            if pool.bucket.flag_limited() {
                self.notify(
                    Topic::Shedding,
                    stages.pool.account.into(),
                    self.packet.key.is_egress().into(),
                );
            }
        }
        verdict
    }

    #[inline(always)]
    fn notify(&self, topic: Topic, subject: u64, side: u32) {
        self.machine.notify(topic, || Notice {
            topic: topic as u32,
            side,
            subject,
            key: black_box(self.packet).key,
        });
    }
}
