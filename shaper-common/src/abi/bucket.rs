//! A leaky bucket and its limits.

use bytemuck::{Pod, Zeroable};

use super::{tally::PackedTally, time::Ticks, word::Word};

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
    /// The same, with so many bytes more for each packet.
    pub fn with_overhead(self, bytes: u16) -> Self {
        Self { per_segment: self.per_segment + bytes * self.per_byte, ..self }
    }

    pub fn units(&self, bytes: u64, segments: u64) -> u64 {
        let framing = segments.wrapping_mul(self.per_segment.into());
        bytes.wrapping_mul(self.per_byte.into()).wrapping_add(framing)
    }

    /// The cost of `units` that follow `earlier` ones.
    ///
    /// The fraction of a tick that the earlier units left over is carried into these, so costs add
    /// up exactly even where a frame lasts only a few ticks.
    pub fn cost(&self, units: u64, earlier: u64) -> Ticks {
        let carry = (earlier as u32).wrapping_mul(self.unit_fraction);
        let fractions = units.wrapping_mul(self.unit_fraction.into()).wrapping_add(carry.into());
        units.wrapping_mul(self.unit_ticks).wrapping_add(fractions >> 32)
    }
}

/// The limits of one bucket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Limits {
    pub rate: Limit,
    /// A second limit, on packets, beside a rate in bytes. For a queue it has no capacity.
    pub ceiling: Limit,
    pub revision: Revision,
    pub reserved: u32,
}

impl Limits {
    /// `flags` are any of [`Revision::QUEUE`] and [`Revision::OBSERVED`].
    pub fn new(rate: Limit, ceiling: Limit, flags: u32) -> Self {
        Self { rate, ceiling, revision: Revision::new(&rate, &ceiling, flags), reserved: 0 }
    }

    pub fn is_queue(&self) -> bool {
        self.revision.has(Revision::QUEUE)
    }
}

/// As much of a bucket's limits as it takes to carry its level over to others. From the top: the
/// capacity as a float with six bits of exponent and sixteen of fraction, seven bits that change
/// with the magnitude of the rates, and three flags.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Revision(pub u32);

impl Revision {
    pub const QUEUE: u32 = 1;
    pub const OBSERVED: u32 = 1 << 1;
    pub const CEILING: u32 = 1 << 2;

    fn new(rate: &Limit, ceiling: &Limit, flags: u32) -> Self {
        let log = |value: u64| (value | 1).ilog2();
        let exponent = log(rate.capacity);
        let fraction = ((u128::from(rate.capacity) << 16) >> exponent) as u32 & 0xffff;
        let magnitudes = log(rate.unit_ticks)
            + 37 * log(ceiling.unit_ticks)
            + 101 * log(ceiling.capacity)
            + 64 * u32::from(rate.per_byte);
        let flags = flags | if ceiling.capacity == 0 { 0 } else { Self::CEILING };
        Self(exponent << 26 | fraction << 10 | (magnitudes % 128) << 3 | flags)
    }

    pub fn has(self, flags: u32) -> bool {
        self.0 & flags != 0
    }

    /// To one part in 65,536, rounded down.
    pub fn capacity(self) -> Ticks {
        (1 << 63 | u64::from(self.0 >> 10 & 0xffff) << 47) >> (63 - (self.0 >> 26))
    }
}

/// One cache line: all that a packet of a known flow touches.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Bucket {
    /// In the flow table: whose bucket this is, or zero for nobody's. Elsewhere it is zero until a
    /// [`PendingCharge`](super::cpu::PendingCharge) needs to know the bucket again.
    pub tag: Word,
    /// GCRA's theoretical arrival time.
    pub empty_at: Word,
    /// When the packet ceiling's bucket will be empty. With no ceiling, it holds CoDel's state
    /// or a [`Burst`].
    pub second: Word,
    /// A [`Stamp`].
    pub stamp: Word,
    pub passed: PackedTally,
    /// It lacks the drops that CPUs still hold in a [`Streak`](super::tally::Streak).
    pub dropped: PackedTally,
}

/// What it takes to [curb bursts](crate::limiter::burst) in one bucket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Burst {
    /// When it was last looked at.
    pub at: u16,
    pub floor: u16,
    /// Some bits of the hash of the flow that sends most, and its lead over the others.
    pub flow: u16,
    pub lead: u8,
    /// For how long the level has been well above the floor.
    pub lasted: u8,
}

/// What a bucket remembers of its last charge: its rough cost, between two flags,
/// above the revision of its limits.
#[derive(Clone, Copy)]
pub struct Stamp(pub u64);

impl Stamp {
    /// It has refused a packet since it was last empty.
    pub const LIMITED: u64 = 1 << 32;
    /// It holds packets of senders whose windows are clamped.
    pub const CLAMPED: u64 = 1 << 63;
    pub const FLAGS: u64 = Self::LIMITED | Self::CLAMPED;
    /// Leaves room for a packet that lasts an hour.
    pub const COST_SHIFT: u32 = 16;

    pub fn upper_half(cost: Ticks, flags: u64) -> u32 {
        (((cost >> Self::COST_SHIFT) << 33 & !Self::FLAGS | flags) >> 32) as u32
    }

    pub fn revision(self) -> Revision {
        Revision(self.0 as u32)
    }

    pub fn with_revision(self, revision: Revision) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(revision.0))
    }

    pub fn cost_rounded_down(self) -> Ticks {
        ((self.0 & !Self::FLAGS) >> 33) << Self::COST_SHIFT
    }

    pub fn cost_rounded_up(self) -> Ticks {
        self.cost_rounded_down() + (1 << Self::COST_SHIFT)
    }

    /// How many packets like the last one make up `level`, rounded up.
    pub fn packets_in(self, level: Ticks) -> u64 {
        level / self.cost_rounded_up() + 1
    }
}
