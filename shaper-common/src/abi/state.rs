//! What packets change, apart from counters and the tables of flows and quotas.
//!
//! Rules, subscribers and pools are found by *slot*: an index into arrays that grow by pages, and
//! whose records never move.

use bytemuck::Zeroable;

use super::{
    ban::BanIndex, bucket::Bucket, defence::FloodState, flows::WAYS, quota::Usage, time::Ticks,
    word::Word,
};

pub const SLOTS_PER_PAGE: u32 = 2048;
pub const MAX_PAGES: u32 = 16_384;
pub const POOLS_PER_PAGE: u32 = 512;
pub const MAX_POOL_PAGES: u32 = 256;
pub const NODE_SETS_PER_PAGE: u32 = 2048;
pub const MAX_NODE_PAGES: u32 = 1024;

/// Whose a slot is, and which limits apply to it.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Ownership {
    /// In the first side only: the [`Id`](super::id::Id) of the owner, or zero for a free slot.
    pub id: Word,
    /// The revision of the limits in force, and since when they have been.
    pub revision: Word,
    pub revised_at: Word,
}

/// One side of a rule or a subscriber.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct RuleState {
    /// The bucket of a `per = "all"` rule or a subscriber. Other rules have theirs in the flow table, and
    /// this one is shared by the flows that are crowded out of it.
    pub bucket: Bucket,
    pub node: Node,
    pub ownership: Ownership,
    /// In the first side only: how many slots its keys hold in the table of quotas.
    pub quota_keys: Word,
    /// In the first side only: its quota, unless it has one for each key.
    pub usage: Usage,
}

impl RuleState {
    /// A rule's side has several slots for its counters, and its state takes only the first. So the
    /// [`Cut`] of its bucket lies in the next one.
    pub const fn slot_of_cut(slot: u32) -> u32 {
        slot + 1
    }

    pub fn cut(&self) -> &Word {
        &self.bucket.second
    }

    /// A subscriber's [credit](crate::limiter::credit). A node needs its tag only in the table.
    pub fn credit(&self) -> &Word {
        &self.node.tag
    }
}

/// One side of a pool.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct PoolState {
    pub bucket: Bucket,
    pub node: Node,
    pub ownership: Ownership,
    /// A [`Signal`] for each [`Cause`].
    pub signals: [Word; 3],
    /// A [`Burst`](super::bucket::Burst).
    pub burst: Word,
    /// A [`Cut`].
    pub cut: Word,
    pub flood: FloodState,
    pub part: Part,
}

/// This host's part of a pool that a fleet shares. A *stretch* is the pool's rate over a part, in
/// 65,536ths: what each packet's cost is multiplied by.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Part {
    /// Zero until a daemon has set it.
    pub own_stretch: Word,
    /// With what it has borrowed. That ends by itself, in case the daemon does.
    pub borrowed_stretch: Word,
    pub borrowed_until: Word,
    /// The sum of all costs, which tells the daemon for how long the bucket has been empty.
    pub charged: Word,
    pub reserved: [Word; 4],
}

impl Part {
    /// The rate over the part of a host that the others may not know of.
    pub const NEWCOMERS_STRETCH: u64 = 32;

    pub fn stretch(&self, now: Ticks) -> u64 {
        match self.own_stretch.get() {
            0 => Self::NEWCOMERS_STRETCH << 16,
            _ if now < self.borrowed_until.get() => self.borrowed_stretch.get(),
            own => own,
        }
    }
}

/// A place in the tree of fair shares: a pool, a key of a rule, a subscriber or a flow.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Node {
    /// In the table of nodes: whose it is.
    pub tag: Word,
    /// As a member of its parent: a leaky bucket that is charged at its share.
    pub empty_at: Word,
    /// As a leaf under `delay`: when its last packet leaves. As a parent: when the bucket that its
    /// sparse members have in common will be empty.
    pub last_departure: Word,
    /// As a leaf under `delay`. As a parent of clamped flows: when the bucket will be empty that
    /// the others have in common for what they take beyond their shares.
    pub codel: Word,
    /// As a parent.
    pub share: Share,
}

/// What a parent knows of its members, of which it has no list.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Share {
    /// The parent's rate over the share of a member of weight 1, in 65,536ths. Above it is the
    /// [class](super::compiled_policy::Level::class) that it holds for.
    pub stretch: Word,
    /// A time, above the mean fill in 65,536ths. With clamped members, above the smoothed level.
    pub steered_at: Word,
    /// Until when it counts as having several members, above some bits of the last one's tag.
    pub contended: Word,
    /// Until when it counts as having overflowed, above two bits that tell of clamped members.
    pub congested_until: Word,
}

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct NodeSet(pub [Node; WAYS]);

/// What all rules share.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct HostState {
    /// The slots of the table of quotas that are held: by all rules, and by those that enforce.
    pub quota_keys: Word,
    pub enforced_quota_keys: Word,
    /// A bit for each [`Direction`](super::side::Direction) that subscribers' download has been seen to take.
    pub download_directions: Word,
    pub unused: Word,
    /// The ids of rules and subscribers whose packets must not [bypass](crate::bypass) the stack for now.
    pub watched: [Word; 4],
    /// For each kind of link control, when its budgets will be empty: that of all senders, and then
    /// those of each, by a hash.
    pub link_control: [[Word; 128]; 8],
    pub bans: BanIndex,
    /// ef0bfcf has left its samples of floods here.
    pub retired: [Word; 8192],
}

pub const FRAGMENT_SLOTS: u32 = 1 << 14;

/// A word of the [table of datagrams](crate::limiter::datagram). `check` is a hash XOR `value`.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct FragmentSlot {
    pub check: Word,
    pub value: Word,
}

/// In 65,535ths.
pub type Overload = u16;

/// An overload that the daemon has asked for, which ends by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signal(pub u64);

impl Signal {
    pub fn new(overload: Overload, until: Ticks) -> Self {
        Self(until & !u64::from(Overload::MAX) | u64::from(overload))
    }

    pub fn at(self, now: Ticks) -> Overload {
        if now < self.0 { self.0 as Overload } else { 0 }
    }
}

/// A lower rate that the daemon has asked for, which ends by itself: a time, above the factor on each
/// packet's cost in 65,536ths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cut(pub u64);

impl Cut {
    const STRETCH: u64 = (1 << 24) - 1;

    pub fn new(stretch: u64, until: Ticks) -> Self {
        Self(until & !Self::STRETCH | stretch.min(Self::STRETCH))
    }

    pub fn stretch(self, now: Ticks) -> Option<u64> {
        (now < self.0).then_some(self.0 & Self::STRETCH)
    }
}

/// The order of [`PoolState::signals`].
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    Cpu,
    Flows,
    Injected,
}
