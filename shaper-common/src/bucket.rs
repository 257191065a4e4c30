//! The leaky bucket, as one word: the time at which it will be empty.
//!
//! The level is that time minus now, so leaking needs no write and loses nothing to rounding. A
//! packet is admitted while the level is below the capacity, and then adds the time that it takes
//! at the rate. A refused packet adds nothing.

use bytemuck::{Pod, Zeroable};

use crate::{
    abi::{tally::PackedTally, time::Ticks, word::Word},
    parse::Packet,
};

/// A rate and a capacity. The unit is a byte or a packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Limit {
    /// Zero for no limit.
    pub capacity: Ticks,
    /// How long a unit takes to leak: whole ticks, and 2⁻³² ticks.
    pub unit_ticks: Ticks,
    pub unit_fraction: u32,
    /// The units in a packet are `per_byte * bytes + per_segment * segments`.
    pub per_byte: u16,
    pub per_segment: u16,
}

impl Limit {
    #[inline(always)]
    pub fn units(&self, bytes: u64, segments: u64) -> u64 {
        let framing = segments.wrapping_mul(self.per_segment.into());
        bytes.wrapping_mul(self.per_byte.into()).wrapping_add(framing)
    }

    /// The cost of `units` that follow `earlier` ones.
    ///
    /// The fraction of a tick that the earlier units left over is carried into these, so costs add
    /// up exactly even where a frame lasts only a few ticks.
    #[inline(always)]
    pub fn cost(&self, units: u64, earlier: u64) -> Ticks {
        let carry = (earlier as u32).wrapping_mul(self.unit_fraction);
        let fractions = units.wrapping_mul(self.unit_fraction.into()).wrapping_add(carry.into());
        units.wrapping_mul(self.unit_ticks).wrapping_add(fractions >> 32)
    }
}

/// One cache line: all that a packet of a known flow touches.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Bucket {
    /// Whose bucket this is; zero for nobody's.
    pub tag: Word,
    pub empty_at: Word,
    /// The same for a packet ceiling beside a byte rate. With none, [`crate::queue`] has the word.
    pub second: Word,
    /// A [`Stamp`].
    pub stamp: Word,
    pub passed: PackedTally,
    /// Without those of the [`Streak`](crate::abi::tally::Streak)s that are running.
    pub dropped: PackedTally,
}

const _: () = assert!(size_of::<Bucket>() == 64);

/// What a bucket remembers of its last charge: its rough size, above one bit that tells whether the
/// bucket has refused a packet since it was last empty, above the revision of its limits.
#[derive(Clone, Copy)]
struct Stamp(u64);

impl Stamp {
    const LIMITED: u64 = 1 << 32;
    /// Leaves room for a packet that lasts an hour.
    const COST_SHIFT: u32 = 16;

    #[inline(always)]
    fn new(revision: u32, cost: Ticks) -> Self {
        Self((cost >> Self::COST_SHIFT) << 33 | u64::from(revision))
    }

    #[inline(always)]
    fn revision(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn cost_rounded_down(self) -> Ticks {
        (self.0 >> 33) << Self::COST_SHIFT
    }
}

/// The limits of one bucket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Limits {
    pub rate: Limit,
    pub ceiling: Limit,
    /// A fingerprint of the two, with [`Limits::QUEUE`]. A level that was run up under other limits
    /// is void.
    pub revision: u32,
    pub reserved: u32,
}

impl Limits {
    /// The bucket is a queue. Its ceiling then has costs and no capacity.
    pub const QUEUE: u32 = 1;

    #[inline(always)]
    pub fn is_queue(&self) -> bool {
        self.revision & Self::QUEUE != 0
    }
}

impl Bucket {
    #[inline(always)]
    pub fn is_under(&self, limits: &Limits) -> bool {
        Stamp(self.stamp.get()).revision() == limits.revision
    }

    /// The levels under the rate and under the ceiling, if there is one.
    #[inline(always)]
    pub fn levels(&self, limits: &Limits, now: Ticks) -> [Ticks; 2] {
        if !self.is_under(limits) {
            return [0, 0];
        }
        [self.empty_at.get().saturating_sub(now), self.second.get().saturating_sub(now)]
    }

    #[inline(always)]
    pub fn has_room(&self, limits: &Limits, now: Ticks) -> bool {
        let is_full = self.empty_at.get() >= now + limits.rate.capacity
            || (limits.ceiling.capacity != 0 && self.second.get() >= now + limits.ceiling.capacity);
        !is_full || !self.is_under(limits)
    }

    /// Charges a packet that there is room for.
    #[inline(always)]
    pub fn charge(&self, limits: &Limits, packet: &Packet, now: Ticks) {
        if !self.is_under(limits) {
            self.drain();
        }
        let mut cost = self.cost(&limits.rate, packet);
        let mut restarts = pour(&self.empty_at, cost, now);
        if limits.ceiling.capacity != 0 {
            let ceiling_cost = self.cost(&limits.ceiling, packet);
            restarts &= pour(&self.second, ceiling_cost, now);
            cost = cost.max(ceiling_cost);
        }
        self.record(limits, packet, cost, restarts);
    }

    #[inline(always)]
    pub(crate) fn cost(&self, limit: &Limit, packet: &Packet) -> Ticks {
        let [packets, bytes] = self.passed.lately();
        limit.cost(
            limit.units(packet.bytes.into(), packet.segments.into()),
            limit.units(bytes, packets),
        )
    }

    #[inline(always)]
    pub(crate) fn record(&self, limits: &Limits, packet: &Packet, cost: Ticks, was_empty: bool) {
        let limited = if was_empty { 0 } else { self.stamp.get() & Stamp::LIMITED };
        self.stamp.set(Stamp::new(limits.revision, cost).0 | limited);
        self.passed.add(packet.segments.into(), packet.bytes.into());
    }

    /// If the slot has just changed hands, the cost of our packet may be hours to its new owner.
    #[inline(always)]
    pub fn verify_owner(&self, tag: u64) {
        if self.tag.get() != tag {
            self.drain();
        }
    }

    #[inline(always)]
    pub fn is_limited(&self) -> bool {
        self.stamp.get() & Stamp::LIMITED != 0
    }

    /// Tells whether this is news.
    #[inline(always)]
    pub fn flag_limited(&self) -> bool {
        let seen = self.stamp.get();
        seen & Stamp::LIMITED == 0
            && self.stamp.compare_and_swap(seen, seen | Stamp::LIMITED) == seen
    }

    /// Makes the next refusal news again.
    pub fn unflag(&self) {
        for _ in 0..8 {
            let seen = self.stamp.get();
            self.stamp.compare_and_swap(seen, seen & !Stamp::LIMITED);
        }
    }

    #[inline(always)]
    pub fn drain(&self) {
        self.empty_at.set(0);
        self.second.set(0);
    }

    /// When nothing will be left in the bucket, whatever its limits.
    #[inline(always)]
    pub fn drained_at(&self) -> Ticks {
        self.empty_at.get().max(self.second.get())
    }

    /// No earlier than the last packet leaves; zero unless the bucket was a queue.
    #[inline(always)]
    pub(crate) fn last_departure(&self) -> Ticks {
        let stamp = Stamp(self.stamp.get());
        if stamp.revision() & Limits::QUEUE == 0 {
            0
        } else {
            self.empty_at.get().saturating_sub(stamp.cost_rounded_down())
        }
    }

    /// How many packets like the last one make up `level`, rounded up.
    #[inline(always)]
    pub fn packets_in(&self, level: Ticks) -> u64 {
        level / (Stamp(self.stamp.get()).cost_rounded_down() + (1 << Stamp::COST_SHIFT)) + 1
    }
}

/// Adds to a level, and tells whether it was zero. Only one CPU can restart an empty bucket. The
/// others then find it running, and add.
#[inline(always)]
fn pour(empty_at: &Word, cost: Ticks, now: Ticks) -> bool {
    let seen = empty_at.get();
    let restarts = seen < now && empty_at.compare_and_swap(seen, now + cost) == seen;
    if !restarts {
        empty_at.add(cost);
    }
    restarts
}
