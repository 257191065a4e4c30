//! Allowances, and what keys have used of them.

use bytemuck::{Pod, Zeroable};

use super::{flows::Label, time::Ticks, word::Word};

pub const SLOTS: usize = 8;
pub const KNOWN_ENDS: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Allowance {
    /// Zero where the rule has no quota.
    pub amount: u64,
    pub per_byte: u32,
    pub per_segment: u32,
    /// The length of a period. For a calendar period it is approximate.
    pub length: Ticks,
    /// A fingerprint of how the periods fall, above the flags of a [`Usage`].
    pub schedule: u64,
    /// When the next calendar periods end. Zeros where a period starts with a key's first packet.
    pub ends: [Ticks; KNOWN_ENDS],
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Usage {
    /// A [`Period`].
    pub period: Word,
    /// The number of the period that it counts in, above [`Usage::COUNT_BITS`] bits of count.
    pub used: Word,
    /// On top of the allowance, for this period.
    pub granted: Word,
    /// The allowance's schedule, with [`Usage::SPENT`].
    pub schedule: Word,
}

impl Usage {
    /// It has been reported as spent.
    pub const SPENT: u64 = 1;
    pub const IN_PACKETS: u64 = 1 << 1;
    pub const OBSERVED: u64 = 1 << 2;
    pub const FLAG_BITS: u32 = 3;
    pub const COUNT_BITS: u32 = 58;
}

/// The time at which a period ends, with its unit and a running number in the lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period(pub u64);

impl Period {
    const NUMBER: u64 = u64::MAX >> Usage::COUNT_BITS;
    const IN_PACKETS: u64 = Self::NUMBER + 1;
    const LOW_BITS: u64 = Self::IN_PACKETS | Self::NUMBER;

    pub fn new(end: Ticks, in_packets: bool, number: u64) -> Self {
        let unit = if in_packets { Self::IN_PACKETS } else { 0 };
        Self(end & !Self::LOW_BITS | unit | number & Self::NUMBER)
    }

    pub fn end(self) -> Ticks {
        self.0 & !Self::LOW_BITS
    }

    pub fn in_packets(self) -> bool {
        self.0 & Self::IN_PACKETS != 0
    }

    pub fn number(self) -> u64 {
        self.0 & Self::NUMBER
    }
}

/// A part of the table of quotas. A key may be in either of two.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct QuotaSet {
    /// Zero for a free slot. [`QuotaSet::ENTERING`] is set until a new key's period has begun.
    pub tags: [Word; SLOTS],
    pub usages: [Usage; SLOTS],
    pub labels: [Label; SLOTS],
    /// The last key that set out to enter with this as its first set: the upper bits of its tag,
    /// above the slot that it chose.
    pub proposal: Word,
    pub reserved: [Word; 7],
}

impl QuotaSet {
    pub const ENTERING: u64 = 1;
}
