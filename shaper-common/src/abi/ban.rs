//! Bans. There is a hash map of them for each [`Origin`], made when it is first needed.

use bytemuck::{Pod, Zeroable};

use super::{
    defence::SOURCE_SETS_PER_PAGE,
    key::{Address, scramble},
    tally::Tally,
    time::Ticks,
    word::Word,
};

/// The pages of the table that counts drops towards a ban. They follow the pages of sources.
pub const STRIKE_PAGES: u32 = 2;
pub const STRIKE_SETS: u32 = STRIKE_PAGES * SOURCE_SETS_PER_PAGE;

/// In each of the two copies of an origin's filter: sixteen bits for each ban of a full table.
pub const FILTER_WORDS: u32 = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// Only the daemon adds these, so no packet can take their room.
    Manual,
    Automatic,
}

impl Origin {
    pub const ALL: [Self; 2] = [Self::Manual, Self::Automatic];

    pub const fn capacity(self) -> u32 {
        match self {
            Self::Manual => 1_000_000,
            Self::Automatic => 250_000,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct Prefix {
    /// One of [`family`](super::key::family).
    pub family: u32,
    /// At least 1.
    pub len: u32,
    pub address: Address,
}

impl Prefix {
    /// Its word in one copy of a filter, and its four bits there. The hash needs no secret, since
    /// all that a sender gains by aiming at them is a lookup.
    pub fn in_filter(&self, copy: u64) -> (u32, u64) {
        let [high, low] = self.address;
        let hash = scramble(scramble(high ^ u64::from(self.len)) ^ low);
        let bits = [0, 6, 12, 18].map(|shift| 1 << (hash >> shift & 63));
        let index = (hash >> 32) as u32 % FILTER_WORDS + (copy & 1) as u32 * FILTER_WORDS;
        (index, bits[0] | bits[1] | bits[2] | bits[3])
    }
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Ban {
    pub since: Word,
    /// [`Ban::FOREVER`] for one that has to be lifted.
    pub until: Word,
    /// The id of the rule that has made it.
    pub rule: Word,
    pub dropped: Tally,
}

impl Ban {
    pub const FOREVER: Ticks = Ticks::MAX;
}

/// Tells a packet which lookups it needs. Mostly none.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct BanIndex {
    /// By origin: zero while there is no ban. The mark of automatic bans changes with each new ban.
    pub marks: [Word; 2],
    /// By origin: the last bit of each length of prefix that is in use. The words stand for an IPv4
    /// address, and for the two halves of an IPv6 one.
    pub lengths: [[Word; 3]; 2],
    /// By origin: the copy of its filter that packets read.
    pub filters: [Word; 2],
    pub reserved: [Word; 6],
}

/// When a rule bans a source.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct BanTerms {
    pub within: Ticks,
    pub lasts: Ticks,
    pub drops: u16,
    /// A bit for each [`Verdict`](super::counters::Verdict) that counts.
    pub verdicts: u16,
    /// The length of the prefix that is one source: in IPv4, and in IPv6.
    pub lengths: [u16; 2],
}
