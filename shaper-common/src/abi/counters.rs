//! What the kernel keeps for each rule and subscriber: its counters, and a bucket of its own.

use bytemuck::Zeroable;

use super::{
    tally::{Streak, Tally},
    word::Word,
};
use crate::{bucket::Bucket, quota::Usage};

/// What became of a packet: it passed, or the one reason why it did not.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// Its bucket was full.
    Overflow,
    /// Its rule drops everything.
    Denied,
    /// Its key found no slot in a table, and packets like it have had their share.
    TableFull,
    /// Dropped before the bucket was full, to slow its sender down.
    Early,
    /// Its pool was full.
    Pool,
    /// Its pool was overloaded, and its rule not important enough.
    Shed,
    QuotaSpent,
    /// It is larger than the whole allowance.
    QuotaTooSmall,
}

impl Verdict {
    pub const DROPS: [Self; 8] = [
        Self::Overflow,
        Self::Denied,
        Self::TableFull,
        Self::Early,
        Self::Pool,
        Self::Shed,
        Self::QuotaSpent,
        Self::QuotaTooSmall,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Overflow => "overflow",
            Self::Denied => "denied",
            Self::TableFull => "table_full",
            Self::Early => "early",
            Self::Pool => "pool",
            Self::Shed => "shed",
            Self::QuotaSpent => "quota_spent",
            Self::QuotaTooSmall => "quota_too_small",
        }
    }
}

/// One side of a rule on one CPU, or one side of a subscriber or a pool on all of them.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Account {
    /// Used in a side's first account only. It is the bucket of a `per = "all"` rule or a
    /// subscriber; for other rules, the one shared by flows that are crowded out of the table.
    pub bucket: Bucket,
    /// In a rule's accounts. A pool's have their [`signals`](Self::signals) here. It shares its cache
    /// line with the tallies of passes and overflows.
    pub streak: Streak,
    pub reserved: Word,
    /// By [`Verdict`], or by [`HostCounter`] in the host's accounts.
    pub tallies: [Tally; 9],
    /// Passed only because the rule observes.
    pub would_drop: Tally,
    /// Found no slot in the flow table.
    pub untracked: Tally,
    /// Passed with an ECN mark.
    pub marked: Tally,
    /// In an entry's very first account: its quota, unless it has one for each key.
    pub usage: Usage,
}

const _: () = assert!(size_of::<Account>() == 320);

/// Accounts come in pages, which the daemon adds as the policy grows. They never move.
pub const ACCOUNTS_PER_PAGE: u32 = 2048;
pub const MAX_PAGES: u32 = 16_384;

/// What the host counts apart from any rule. Its accounts come first, one for each CPU.
#[repr(u32)]
#[derive(Clone, Copy, Debug)]
pub enum HostCounter {
    Unmatched,
    Exempt,
    Malformed,
    /// Took the slot of a bucket that was not empty.
    Evicted,
    /// Its key found no slot in the table of quotas.
    NoQuotaSlot,
    /// The daemon counts these two here, so that they outlast it like all others.
    FailedReload,
    LostEvent,
}

impl Account {
    /// A [`Signal`](crate::pool::Signal) for each [`Cause`](crate::pool::Cause).
    #[inline(always)]
    pub fn signals(&self) -> [&Word; 3] {
        [&self.streak.tag, &self.streak.dropped.packets, &self.streak.dropped.bytes]
    }

    /// The words of all its tallies.
    pub fn counters(&self) -> impl Iterator<Item = &Word> {
        let tallies = self.tallies.iter().chain([&self.would_drop, &self.untracked, &self.marked]);
        tallies.flat_map(|tally| [&tally.packets, &tally.bytes])
    }
}
