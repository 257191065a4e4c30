//! What one CPU keeps to itself, so that it need not read the clock or write to a shared cache line
//! for every packet. Only the daemon's reports read it too.

use bytemuck::Zeroable;

use super::{
    compiled_policy::MAX_DEPTH,
    tally::{Streak, Tally},
    word::Word,
};

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct CpuState {
    pub streak: Streak,
    pub clock: CachedClock,
    pub reserved: Word,
    /// For a rule's own bucket.
    pub own: PendingCharge,
    /// For the pools, from the root down.
    pub pools: [PendingCharge; MAX_DEPTH],
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct CachedClock {
    /// A time, and the kernel's tick during which it was read.
    pub reading: Word,
    pub tick: Word,
    /// How many more packets may use this reading.
    pub uses_left: Word,
    /// How many readings in a row have come close upon each other.
    pub in_a_row: Word,
}

/// Packets that a CPU has passed through one bucket at one time, and has yet to charge to it.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct PendingCharge {
    /// The bucket's tag.
    pub tag: Word,
    pub at: Word,
    /// How much more cost it may take on.
    pub credit: Word,
    pub passed: Tally,
    /// The revision of the bucket's limits, above its slot or [`Self::IN_TABLE`].
    pub place: Word,
    /// Its [`Limit`](super::bucket::Limit), without the capacity.
    pub price: [Word; 2],
}

impl PendingCharge {
    pub const IN_TABLE: u32 = u32::MAX;
}
