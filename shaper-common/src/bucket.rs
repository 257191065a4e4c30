//! The leaky bucket, as one word: the time at which it will be empty.
//!
//! The level is that time minus now, so leaking needs no write and loses nothing to rounding. A
//! packet is admitted while the level is below the capacity, and then adds the time that it takes
//! at the rate. A refused packet adds nothing.

use bytemuck::{Pod, Zeroable};

use crate::{account::Tally, frame::Packet, word::Word};

/// Sixteenths of a nanosecond: fine enough for 400 Gbit/s, and 64 bits of them last 36 years.
pub type Ticks = u64;
pub const TICKS_PER_NS: u64 = 16;
pub const TICKS_PER_SECOND: u64 = TICKS_PER_NS * 1_000_000_000;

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
    /// The same for a packet ceiling beside a byte rate.
    pub ceiling_empty_at: Word,
    /// A [`Stamp`].
    pub stamp: Word,
    pub passed: Tally,
    pub dropped: Tally,
}

const _: () = assert!(size_of::<Bucket>() == 64);

/// What a bucket remembers of its last charge: under which limits it was made, and its rough size.
#[derive(Clone, Copy)]
struct Stamp(u64);

impl Stamp {
    /// Leaves room for a packet that lasts an hour.
    const COST_SHIFT: u32 = 16;

    #[inline(always)]
    fn new(revision: u32, cost: Ticks) -> Self {
        Self((cost >> Self::COST_SHIFT) << 32 | u64::from(revision))
    }

    #[inline(always)]
    fn revision(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn cost_rounded_up(self) -> Ticks {
        ((self.0 >> 32) + 1) << Self::COST_SHIFT
    }
}

/// The limits of one bucket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Limits {
    pub rate: Limit,
    pub ceiling: Limit,
    /// A fingerprint of the two. A level that was run up under other limits is void.
    pub revision: u32,
    pub reserved: u32,
}

impl Bucket {
    /// The levels under the rate and under the ceiling, without touching the bucket.
    #[inline(always)]
    pub fn levels(&self, limits: &Limits, now: Ticks) -> [Ticks; 2] {
        if Stamp(self.stamp.get()).revision() != limits.revision {
            return [0, 0];
        }
        [self.empty_at.get().saturating_sub(now), self.ceiling_empty_at.get().saturating_sub(now)]
    }

    #[inline(always)]
    pub fn has_room(&self, limits: &Limits, now: Ticks) -> bool {
        let [level, ceiling_level] = self.levels(limits, now);
        let under_ceiling = limits.ceiling.capacity == 0 || ceiling_level < limits.ceiling.capacity;
        level < limits.rate.capacity && under_ceiling
    }

    /// Charges the packet if there is room for it. `tag` is that of the bucket when it was found.
    #[inline(always)]
    pub fn offer(&self, tag: u64, limits: &Limits, packet: &Packet, now: Ticks) -> bool {
        if !self.has_room(limits, now) {
            self.dropped.add(packet);
            return false;
        }
        if Stamp(self.stamp.get()).revision() != limits.revision {
            self.drain();
        }
        let mut cost = self.charge(&self.empty_at, &limits.rate, packet, now);
        if limits.ceiling.capacity != 0 {
            cost = cost.max(self.charge(&self.ceiling_empty_at, &limits.ceiling, packet, now));
        }
        self.stamp.set(Stamp::new(limits.revision, cost).0);
        self.passed.add(packet);
        // If the slot has just changed hands, our cost may be hours to its new owner.
        if self.tag.get() != tag {
            self.drain();
        }
        true
    }

    #[inline(always)]
    fn charge(&self, empty_at: &Word, limit: &Limit, packet: &Packet, now: Ticks) -> Ticks {
        let cost = limit.cost(
            limit.units(packet.bytes.into(), packet.segments.into()),
            limit.units(self.passed.bytes.get(), self.passed.packets.get()),
        );
        // Only one CPU can restart an empty bucket. The others then find it running, and add.
        let seen = empty_at.get();
        if seen >= now || empty_at.compare_and_swap(seen, now + cost) != seen {
            empty_at.add(cost);
        }
        cost
    }

    #[inline(always)]
    pub fn drain(&self) {
        self.empty_at.set(0);
        self.ceiling_empty_at.set(0);
    }

    /// When nothing will be left in the bucket, whatever its limits.
    #[inline(always)]
    pub fn drained_at(&self) -> Ticks {
        self.empty_at.get().max(self.ceiling_empty_at.get())
    }

    /// How many packets like the last one make up `level`, rounded up.
    #[inline(always)]
    pub fn packets_in(&self, level: Ticks) -> u64 {
        level / Stamp(self.stamp.get()).cost_rounded_up().max(1) + 1
    }
}
