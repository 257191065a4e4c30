//! Bans. There is a hash map of them for each [`Origin`], made when it is first needed.

use core::cmp::Ordering;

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

/// The size of the ring of new automatic bans. It holds some 7,000.
pub const NEW_BANS_BYTES: usize = 512 << 10;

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

/// Where a ban holds. An address in another VLAN or tunnel may be somebody else's.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Network {
    /// One of the constants below.
    pub kind: u32,
    pub id: u32,
}

impl Network {
    pub const ALL: Self = Self { kind: 0, id: 0 };
    /// Outside every VLAN and tunnel.
    pub const UNTAGGED: Self = Self { kind: 1, id: 0 };
    pub const VLAN: u32 = 2;
    pub const VNI: u32 = 3;
}

/// The addresses that a ban covers, and their [`Network`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Prefix {
    /// One of [`family`](super::key::family).
    pub family: u8,
    pub(super) network_kind: u8,
    pub(super) network_high: u16,
    /// At least 1.
    pub len: u16,
    pub(super) network_low: u16,
    pub address: Address,
}

/// A prefix comes right before itself in single networks, and those before the prefixes inside it.
impl Ord for Prefix {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |it: &Self| (it.family, it.address, it.len, it.network());
        rank(self).cmp(&rank(other))
    }
}

impl PartialOrd for Prefix {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Prefix {
    /// It is in all networks.
    pub fn new(family: u64, address: Address, len: u16) -> Self {
        Self { family: family as u8, len, address, ..Self::default() }
    }

    pub fn network(&self) -> Network {
        let id = u32::from(self.network_high) << 16 | u32::from(self.network_low);
        Network { kind: self.network_kind.into(), id }
    }

    pub fn within(self, Network { kind, id }: Network) -> Self {
        Self {
            network_kind: kind as u8,
            network_high: (id >> 16) as u16,
            network_low: id as u16,
            ..self
        }
    }

    pub fn shortened(self, len: u16) -> Self {
        let mask = |bits: u16| !u64::MAX.unbounded_shr(bits.into());
        let [high, low] = self.address;
        Self { len, address: [high & mask(len), low & mask(len.saturating_sub(64))], ..self }
    }

    /// Its word in one copy of a filter, and its four bits there, which are the same in all networks.
    /// The hash needs no secret, since all that a sender gains by aiming at them is a lookup.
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
    /// By origin: zero until there is a ban.
    pub marks: [Word; 2],
    /// By origin: the last bit of each length of prefix that is in use. The words stand for an IPv4
    /// address, and for the two halves of an IPv6 one.
    pub lengths: [[Word; 3]; 2],
    /// By origin: the copy of its filter that packets read.
    pub filters: [Word; 2],
    /// How many new bans have found no room in the ring that tells the daemon of them.
    pub unreported: Word,
    pub reserved: [Word; 5],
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
