//! What is counted for each rule and subscriber, and for the host.
//!
//! Counters are numbered, and each four of them make a *plane*: an array of cache lines, indexed by
//! slot. A new counter takes the next number. If that starts a new plane, the daemon makes its pages
//! beside the others, so no layout changes.

use bytemuck::Zeroable;

use super::tally::Tally;

pub const COUNTERS_PER_LINE: u32 = 4;
pub const MAX_PLANES: u32 = 16;

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct CounterLine(pub [Tally; COUNTERS_PER_LINE as usize]);

/// The number of a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter(pub u32);

impl Counter {
    /// Passed only because the rule observes.
    pub const WOULD_DROP: Self = Self(9);
    /// Found no slot in the flow table.
    pub const UNTRACKED: Self = Self(10);
    /// Passed with an ECN mark.
    pub const MARKED: Self = Self(11);
    /// TCP data whose sender has had its window lowered.
    pub const CLAMPED: Self = Self(12);
    /// TCP data that should have been clamped, and whose connection is unknown, must not be edited,
    /// or ignores its window.
    pub const UNCLAMPED: Self = Self(13);
    /// The part of [`Self::WOULD_DROP`] that a pool has refused, as one does while others fill it.
    pub const POOL_WOULD_DROP: Self = Self(14);
    /// One more than the highest number, those of [`Verdict`] and [`HostCounter`] included.
    pub const COUNT: u32 = 16;
    pub const PLANES: u32 = Self::COUNT.div_ceil(COUNTERS_PER_LINE);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT).map(Self)
    }

    /// Its plane, and where in each of that plane's lines it is.
    pub const fn place(self) -> (u32, usize) {
        (self.0 / COUNTERS_PER_LINE, (self.0 % COUNTERS_PER_LINE) as usize)
    }
}

macro_rules! verdicts {
    ($($(#[$doc:meta])* $variant:ident = $number:literal $name:literal,)*) => {
        /// What became of a packet: it passed, or the one reason why it did not. Each is the number
        /// of its [`Counter`].
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Zeroable)]
        pub enum Verdict {
            #[default]
            Pass = 0,
            $($(#[$doc])* $variant = $number,)*
            /// Its source is banned. The ban counts it, and no rule does.
            Banned = 30,
        }

        impl Verdict {
            pub const DROPS: &[Self] = &[$(Self::$variant),*];

            pub const fn from_number(number: u32) -> Self {
                // SAFETY: each number up to there is a variant. A `match` would be a tree of branches.
                if number as usize <= Self::DROPS.len() { unsafe { core::mem::transmute::<u32, Self>(number) } } else { Self::Pass }
            }

            pub const fn name(self) -> &'static str {
                match self {
                    Self::Pass => "pass",
                    Self::Banned => "banned",
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

verdicts! {
    /// Its bucket was full, or its flow had had its share of it.
    Overflow = 1 "overflow",
    /// Its rule drops everything.
    Denied = 2 "denied",
    /// Its key found no slot in a table, and packets like it have had their share.
    TableFull = 3 "table_full",
    /// Dropped before the bucket was full, to slow its sender down.
    Early = 4 "early",
    /// A pool had no room for it, and its rule is never shed.
    Pool = 5 "pool",
    /// A pool was overloaded, and had no room for it at its rule's priority.
    Shed = 6 "shed",
    QuotaSpent = 7 "quota_spent",
    /// It is larger than the whole allowance.
    QuotaTooSmall = 8 "quota_too_small",
}

const _: () = {
    let mut index = 0;
    while index < Verdict::DROPS.len() {
        assert!(Verdict::DROPS[index] as usize == index + 1, "`from_number` needs them in a row");
        index += 1;
    }
};

impl From<Verdict> for Counter {
    fn from(verdict: Verdict) -> Self {
        Self(verdict as u32)
    }
}

/// What the host counts apart from any rule. Its slots come first, one for each CPU.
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
    Banned,
    /// It should have got its source banned, and there was no room.
    NoBanSlot,
    /// It ended a TCP handshake that was seen whole.
    Connection,
    /// It belongs to a handshake whose other direction was not seen.
    OneWay,
    /// It found no slot in the table of connections.
    NoConnectionSlot,
    /// A SYN that was answered with a challenge.
    Challenge,
    /// A reset that has answered one.
    Proof,
    /// It was redirected to the other port of a bridge.
    Bypassed,
    /// Of those, one that the driver could not send.
    BypassLost,
}

impl From<HostCounter> for Counter {
    fn from(counter: HostCounter) -> Self {
        Self(counter as u32)
    }
}
