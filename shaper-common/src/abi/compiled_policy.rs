//! A compiled policy, as it lies in the kernel: one array of blocks that stays as it is while in force.
//!
//! A change writes a new one and sets one word, the [`Generation`], so a packet sees one whole
//! policy. Block 0 is the [`Header`], and the rest are [`Slice`]s.

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::{
    ban::BanTerms,
    bucket::Limits,
    key::{Mask, Secret},
    quota::Allowance,
    state::Overload,
    time::Ticks,
    trie::TrieNode,
};

pub type Block = [u64; 64];

pub const BLOCKS_PER_PAGE: u32 = 256;
pub const MAX_BLOCKS: u32 = 1 << 21;
pub const MAX_POLICY_PAGES: u32 = MAX_BLOCKS / BLOCKS_PER_PAGE * Generation::BUFFERS;

/// Counts the policies that have been in force. They take turns in two buffers of pages.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Generation(pub u64);

impl Generation {
    pub const BUFFERS: u32 = 2;

    /// The page that holds a block, and where in it.
    pub fn place_of(self, block: u32) -> (u32, u32) {
        let buffer = self.0 as u32 % Self::BUFFERS;
        (block / BLOCKS_PER_PAGE * Self::BUFFERS + buffer, block % BLOCKS_PER_PAGE)
    }
}

pub trait CompiledPolicy: Copy {
    fn block(&self, index: u32) -> Option<&Block>;

    fn header(&self) -> Option<&Header> {
        self.block(0).map(bytemuck::cast_ref)
    }
}

impl CompiledPolicy for &[Block] {
    fn block(&self, index: u32) -> Option<&Block> {
        self.get(index as usize)
    }
}

/// An array of `T` that starts at a block.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Slice<T> {
    pub first_block: u32,
    items: PhantomData<T>,
}

impl<T: Pod> Slice<T> {
    const PER_BLOCK: u32 = {
        assert!(size_of::<Block>().is_multiple_of(size_of::<T>()));
        (size_of::<Block>() / size_of::<T>()) as u32
    };

    pub const fn at(first_block: u32) -> Self {
        Self { first_block, items: PhantomData }
    }

    /// The same memory, as items of another type.
    pub const fn cast<U: Pod>(self) -> Slice<U> {
        Slice::at(self.first_block)
    }

    pub fn get(self, policy: &impl CompiledPolicy, index: u32) -> Option<&T> {
        let block = policy.block(self.first_block + index / Self::PER_BLOCK)?;
        bytemuck::try_cast_slice(block).ok()?.get((index % Self::PER_BLOCK) as usize)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// How many slots each side of a rule has: one for each CPU, and one for the daemon.
    pub rule_slots: u32,
    pub actions: Slice<CompiledAction>,
    /// The subscribers, then the rules.
    pub entries: Slice<CompiledEntry>,
    pub subscribers: u32,
    /// For ingress and egress: the rule that takes every packet, if there is one.
    pub catch_all: [CompiledEntry; 2],
    /// Their actions again, where most packets have to look anyway.
    pub catch_all_actions: [CompiledAction; 2],
    pub secret: Secret,

    /// The bits of a key that any condition looks at.
    pub tested: Mask,
    /// New for each policy, so that the cache of matches forgets those of the last one.
    pub cache_salt: u64,

    /// A slice of one item.
    pub axes: Slice<Axes>,
    /// Each row is a [summary](summary_shift) and `chunks_per_row` indices into `chunks`.
    pub rows: Slice<u32>,
    pub chunks: Slice<Chunk>,
    pub chunks_per_row: u32,
    /// The entry of each term.
    pub terms: Slice<u32>,

    pub stages: Slice<Stages>,
    /// The table of quotas has `1 << quota_order` sets.
    pub quota_order: u32,
    /// So many keys of all rules together are sure to find room in it, and so many of each rule.
    pub quota_keys: u32,
    pub quota_keys_per_rule: u32,
    pub levels: Slice<Level>,
    /// The length of the table of nodes.
    pub node_sets: u32,
    /// Any of the constants below.
    pub flags: u32,
}

impl Header {
    /// The programs follow connections. A policy of ef0bfcf may have this bit too, and no table.
    pub const CONNECTIONS: u32 = 1;
    /// A packet may cross several of the interfaces on its way in or out.
    pub const STACKED_INTERFACES: u32 = 1 << 1;
    /// It needs programs that read [`Metadata`](crate::classify::Metadata). The rest say which.
    pub const METADATA: u32 = 1 << 2;
    pub const TUNNELS: u32 = 1 << 3;
    pub const MARKS: u32 = 1 << 4;
    pub const CGROUPS_IN: u32 = 1 << 5;
    pub const CGROUPS_OUT: u32 = 1 << 6;
    /// A condition looks at the tunnel's id.
    pub const TESTS_VNI: u32 = 1 << 7;
    pub const TESTS_LENGTH: u32 = 1 << 8;
}

/// A rule or a subscriber.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct CompiledEntry {
    /// Follows from its name, never from its position. Zero for none.
    pub id: u64,
    /// Its first slot.
    pub slot: u32,
    /// The index of the action for [`Side::In`](super::side::Side::In). The other side's comes next.
    pub action: u32,
}

/// What happens to the packets on one side of an [`CompiledEntry`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct CompiledAction {
    /// Any of the constants below. With neither of the first two and no limits, all passes.
    pub flags: u32,
    /// Under `STAGED`: an index into [`Header::stages`].
    pub stages: u32,
    pub limits: Limits,
    /// What tells one flow from another.
    pub scope: Mask,
    /// Tells `scope` from the rule's earlier ones, whose flows may still be in the table.
    pub scope_salt: u64,
}

impl CompiledAction {
    pub const DROP: u32 = 1;
    /// Its action is `pass`, which no ban overrides.
    pub const PASS: u32 = 1 << 1;
    /// It has [`Stages`]: a pool, a quota, a queue, fair flows, bans or a signal of congestion.
    pub const STAGED: u32 = 1 << 2;
    pub const OBSERVE: u32 = 1 << 3;
    /// Buckets and quotas come from the tables, not from its slot.
    pub const PER_FLOW: u32 = 1 << 4;
    /// One slot serves every CPU: there are too many subscribers for more.
    pub const SUBSCRIBER: u32 = 1 << 5;
    /// A busy CPU may use one reading of the clock for a batch of its packets: it only polices, and
    /// each capacity on its way lasts many ticks of the kernel.
    pub const BATCHABLE: u32 = 1 << 6;
    pub const DELAY: u32 = 1 << 7;
    pub const ECN: u32 = 1 << 8;
    pub const EARLY_DROP: u32 = 1 << 9;
    pub const QUOTA: u32 = 1 << 10;
    /// The flows in each bucket share it fairly.
    pub const FAIR: u32 = 1 << 11;
    /// The rule names ports or a protocol, and so makes no exception for link control.
    pub const NAMES_TRANSPORT: u32 = 1 << 12;
    pub const POOL: u32 = 1 << 13;
    /// Its pool, or one above that, is defended.
    pub const DEFENDED: u32 = 1 << 14;
    /// It bans sources that it drops too often.
    pub const BANS: u32 = 1 << 15;
    /// Its keys have a tunnel's id, or a cgroup, in place of an interface.
    pub const PER_VNI: u32 = 1 << 16;
    pub const PER_CGROUP: u32 = 1 << 17;
    /// It slows TCP senders down by lowering their windows.
    pub const CLAMPS: u32 = 1 << 18;
    /// It is [`Self::FAIR`] while a bucket holds such senders, which would otherwise give way to all others.
    pub const FAIR_IF_CLAMPED: u32 = 1 << 19;
    /// Its buckets fill only slowly, after a short burst.
    pub const CURBS_BURSTS: u32 = 1 << 20;
    /// The round trips and resends of its TCP connections are reported.
    pub const MEASURED: u32 = 1 << 21;
    /// Its one bucket heeds a [`Cut`](super::state::Cut).
    pub const ADAPTS: u32 = 1 << 22;
    /// Its alternative has a higher rate, for as long as there is credit.
    pub const BURSTS: u32 = 1 << 23;
    /// Its alternative drops, and takes all but the packets of [`axis::WHILE_SUSPENDED`].
    pub const SUSPENDED: u32 = 1 << 24;

    /// How far behind an action its [alternative](crate::stages::plan) lies.
    pub const TO_ALTERNATIVE: u32 = 2;

    /// Whether it has any of `flags`.
    pub const fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }
}

/// The settings of an action's optional stages, which do not fit into a [`CompiledAction`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Stages {
    /// By side, and then by direction: the first of `depth` [`Level`]s, which lead from the root
    /// of the tree down to the rule's own pool. Under a defended pool, as many follow for each
    /// [`Rank`](super::defence::Rank).
    pub paths: [[u32; 2]; 2],
    /// By side: the minimum and the weight that each of the rule's keys has in its pool.
    pub membership: [Membership; 2],
    pub depth: u16,
    /// What the pools add to the bytes of each packet.
    pub overhead: u16,
    /// Any of the constants below.
    pub flags: u32,
    /// The limits once the quota is spent; with no capacity where packets are dropped then.
    pub then: Limits,
    pub quota: Allowance,
    pub ban: BanTerms,
    /// The length of the table of sources.
    pub source_sets: u32,
    /// The defended pool that counts its packets, from 1 for the root.
    pub defender: u32,
    /// By side: the size of a burst's [credit](crate::limiter::credit).
    pub credits: [Ticks; 2],
    pub reserved: [u32; 10],
    /// What a challenge costs that pool.
    pub challenge_cost: Ticks,
}

impl Stages {
    /// Keys that find no slot for their quota are refused.
    pub const DROPS_WITHOUT_SLOT: u32 = 1;
    /// Its packets wait in the pools that share fairly.
    pub const WAITS_FOR_SHARE: u32 = 1 << 1;
    /// They also wait in the pools that do not share fairly.
    pub const WAITS_IN_LINE: u32 = 1 << 2;
    /// Its root pool is defended, and has no rate.
    pub const LEARNS: u32 = 1 << 3;
}

pub const MAX_DEPTH: usize = 8;

/// One side of a pool, as the packets of one priority meet it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Level {
    pub limits: Limits,
    /// The levels between which this priority is shared out. Up to the first, less important
    /// packets are still admitted. From the second on, these are refused.
    pub band: [Ticks; 2],
    /// The minimum and the weight that this pool has in its parent.
    pub membership: Membership,
    /// What its members' minimums are divided by so that they fit, in 65,536ths.
    pub overcommit: u64,
    pub slot: u32,
    pub shed_above: Overload,
    pub priority: u16,
    /// Any of the constants below.
    pub flags: u32,
    /// Packets of one class share among themselves. The lower, the more important.
    pub class: u32,
    /// The part of its rate that its members' minimums add up to, in 65,536ths.
    pub promised: u32,
    pub reserved: u32,
}

impl Level {
    pub const FAIR: u32 = 1;
    /// Packets wait in it, so its level is kept low.
    pub const QUEUE: u32 = 1 << 1;
    /// It has a rate, and is defended or lies below a pool that is.
    pub const GUARDED: u32 = 1 << 2;
    /// This host has only a [`Part`](super::state::Part) of its rate.
    pub const SHARED: u32 = 1 << 3;
    pub const CURBS_BURSTS: u32 = 1 << 4;
}

/// What a member is owed by its parent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Membership {
    /// How long one of the parent's units takes at the member's minimum, in 256ths of a tick. Zero
    /// for no minimum.
    pub unit_at_minimum: u64,
    /// How far it may run ahead of its share while the parent is empty.
    pub window: Ticks,
    pub weight: u64,
}

/// A trie that maps the values of one field to numbers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Axis {
    pub nodes: Slice<TrieNode>,
    /// Zero where the policy does not ask.
    pub len: u32,
    /// On an axis of marks: the bits that it goes by.
    pub mask: u32,
    /// On an axis of rules: the [summary](summary_shift) of the columns whose terms ask about it.
    pub asked_by: u32,
}

/// By [`axis`].
pub type Axes = [Axis; 32];

/// The order of [`Header::axes`]. An address has an axis for each [`family`](super::key::family).
pub mod axis {
    use crate::abi::key::Field;

    pub const SRC: u32 = 0;
    pub const DST: u32 = 3;
    pub const FIRST_FIELD: u32 = 6;
    pub const FIELDS: [Field; 7] = [
        Field::SPORT,
        Field::DPORT,
        Field::PROTO,
        Field::VLAN,
        Field::DSCP,
        Field::INTERFACE,
        Field::TRAITS,
    ];
    pub const VNI: u32 = FIRST_FIELD + FIELDS.len() as u32;
    pub const CGROUP: u32 = VNI + 1;
    /// The marks that fit a mask are no range, so each mask has an axis.
    pub const FIRST_MARK: u32 = CGROUP + 1;
    pub const MARK_MASKS: u32 = 4;
    pub const TTL: u32 = FIRST_MARK + MARK_MASKS;
    pub const KIND: u32 = TTL + 1;
    pub const LENGTH: u32 = KIND + 1;
    /// So many axes lead to rows. Each lies at its [`place`].
    pub const OF_RULES: u32 = LENGTH + 1;
    /// From an address to its subscriber: the entry, below the number of the subscriber's file.
    pub const OWNER: u32 = TTL;
    pub const OWNER_FILE_SHIFT: u32 = 24;
    /// From an interface to a bit for each file of subscribers that applies on it.
    pub const FILES: u32 = OWNER + 3;
    /// From the id of a cgroup that matters to the policy, to the id of its path.
    pub const CGROUP_NAMES: u32 = FILES + 1;
    /// From an interface, above a [`tunnel_point`], to a kind of [`tunnel`](super::tunnel).
    pub const TUNNELS: u32 = CGROUP_NAMES + 1;

    /// It has a value for each remote address that a suspended subscriber may reach.
    pub const WHILE_SUSPENDED: u32 = 28;
    /// From a direction to the entry of its first rule that has no other condition.
    pub const DEFAULTS: u32 = 31;

    /// Where an axis of rules lies. The others keep the places that they have in a policy of ef0bfcf.
    pub const fn place(axis: u32) -> u32 {
        if axis < TTL { axis } else { axis - TTL + TUNNELS + 1 }
    }

    /// Packs a protocol and a destination port, as a key holds them.
    pub const fn tunnel_point(proto: u64, dport: u64) -> u64 {
        proto << 32 | dport
    }
}

pub mod tunnel {
    pub const VXLAN: u32 = 0;
    pub const GENEVE: u32 = 1;
    pub const GRE: u32 = 2;
    pub const IPIP: u32 = 3;
    pub const GTP: u32 = 4;
}

/// A bit for each of 512 terms.
pub type Chunk = [u64; 8];
pub const TERMS_PER_CHUNK: u32 = 512;

/// A row starts with a summary, whose bit `column >> shift` is set if that column's chunk has any.
pub const fn summary_shift(chunks_per_row: u32) -> u32 {
    // With no loop and no logarithm, for which BPF has no instruction.
    match chunks_per_row {
        ..=32 => 0,
        33..=128 => 2,
        129..=1024 => 5,
        _ => 16,
    }
}

/// No row, no entry, no owner.
pub const NONE: u32 = u32::MAX;
