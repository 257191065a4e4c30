//! What the pipeline knows of one packet.

use bytemuck::{Pod, Zeroable};

use super::{clamp::Pacing, connection::Tcp, defence::Defence, fragment::Fragment, key::Precedent};
use crate::{
    abi::{
        ban::Prefix,
        bucket::{Limit, Limits, Revision},
        compiled_policy::{
            CompiledAction, CompiledEntry, CompiledPolicy, Generation, Level, MAX_DEPTH, Slice,
            Stages,
        },
        counters::Verdict,
        side::Side,
        time::Ticks,
    },
    bypass::Crossing,
    classify::{Matched, Metadata, Search, score::Score},
    features::Features,
    limiter::fair::{Pressure, Terms},
    parse::Packet,
    ruling::Edits,
    steps::Lookup,
};

/// It holds numbers and no pointers, since the verifier lets only those pass between slow steps.
/// It is not cleared between packets: each field is set by the first stage that needs it.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Job {
    /// Whoever asks for a decision fills this in.
    pub packet: Packet,
    pub generation: Generation,

    /// What the packet has [`Matched`].
    pub entry: CompiledEntry,
    pub side: Side,
    pub slot: u32,
    pub action_flags: u32,
    /// Any of the constants below.
    pub flags: u32,
    pub now: Ticks,
    /// The tag of the packet's key under its rule, and where that key's bucket is.
    pub tag: u64,
    pub bucket: Place,

    /// Copies from the action and the policy's header, which spare slow steps a lookup.
    pub stages_index: u32,
    pub stages: Slice<Stages>,
    pub levels: Slice<Level>,
    pub node_sets: u32,

    pub charged_mark: u16,
    /// For the steps that follow a refusal.
    pub verdict: Verdict,
    /// The pool that a step is about, counted from the root.
    pub turn: u32,
    /// The first of the levels of its pools, and how many there are.
    pub path: u32,
    pub depth: u32,
    pub pool_charges: [PoolCharge; MAX_DEPTH],
    pub quota: QuotaCharge,
    /// Only for a packet that is [`Job::UNDER_PRESSURE`].
    pub shares: Shares,
    pub precedent: Precedent,
    /// Only in a program with [`Features::CONNECTIONS`].
    pub tcp: Tcp,
    pub pacing: Pacing,
    /// Only for a packet that is [`Job::DEFENDED`].
    pub defence: Defence,
    pub fragment: Fragment,
    /// The ban that has refused it, or that it has earned.
    pub banned: Prefix,
    /// By origin. They outlast the packet.
    pub ban_filter_scores: [Score; 2],
    /// Only in a program with [`Features::METADATA`].
    pub metadata: Metadata,
    /// Likewise. The index that the key had, before a tunnel's id or a cgroup could take its place.
    pub interface: u32,
    /// Room to parse the packet inside a tunnel.
    pub inner: Packet,
    pub search: Search,
    /// Only at the hook of a bypass.
    pub crossing: Crossing,
}

/// What one pool is to be charged.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct PoolCharge {
    pub slot: u32,
    /// The flags of its [`Level`].
    pub flags: u32,
    /// With the rule's overhead.
    pub rate: Limit,
    pub revision: Revision,
    /// What the packet costs the pool as a member of its parent.
    pub member_cost: Ticks,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct QuotaCharge {
    pub usage: Place,
    pub tag: u64,
    pub units: u64,
    pub total: u64,
    /// The table of quotas has `1 << order` sets.
    pub order: u32,
    /// What becomes of the packet if the quota has no room for it.
    pub if_spent: Verdict,
}

/// The packet's way down the tree of fair shares: through its pools, to its key, to its flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Shares {
    pub key_node: Place,
    pub flow_node: Place,
    /// Its class in the parent that was asked last.
    pub class: u32,
    /// The pool that is to blame for a refusal, counted from 1. Zero for the rule's own bucket.
    pub culprit: u32,
    pub culprits_verdict: u32,
    pub edits: Edits,
    /// The rule's own bucket, or with none its pool, as the packet has found it.
    pub own: Pressure,
    /// The parent that was asked last, and its terms if the job is [`Job::SHARING`].
    pub pressure: Pressure,
    pub terms: Terms,
    /// How long the packet has to wait, and how much of that even a light flow has to.
    pub wait: Ticks,
    pub firm_wait: Ticks,
    pub departure: Ticks,
    /// What it costs its key and its flow as members.
    pub key_cost: Ticks,
    pub flow_cost: Ticks,
    /// What it costs the sparse members of its pool and of its key, if it is one of them.
    pub sparse_key_cost: Ticks,
    pub sparse_flow_cost: Ticks,
    /// What it costs the flows of its key that have more than their share, if its own has.
    pub inelastic_cost: Ticks,
    /// What a [`Cut`](crate::abi::state::Cut) adds to its cost in its rule's bucket.
    pub surcharge: Ticks,
}

/// Where a record is.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Place {
    /// Zero, or one of the first two constants below.
    pub kind: u16,
    pub way: u16,
    pub index: u32,
}

impl Place {
    /// In the state of the packet's rule or subscriber.
    pub const STATE: u16 = 1;
    /// In the set `index` of its table.
    pub const TABLE: u16 = 2;

    pub const NOWHERE: Self = Self { kind: 0, way: 0, index: 0 };
    pub const IN_STATE: Self = Self { kind: Self::STATE, ..Self::NOWHERE };

    pub fn in_table(index: u32, way: usize) -> Self {
        Self { kind: Self::TABLE, way: way as u16, index }
    }

    pub fn exists(self) -> bool {
        self.kind != 0
    }
}

impl Job {
    /// A limit on its way is filling up, or its rule always goes by how full they are. Only then are
    /// fair shares and waits worked out.
    pub const UNDER_PRESSURE: u32 = 1;
    /// Its quota is spent, so its rule's slower rate applies.
    pub const STEPPED_DOWN: u32 = 1 << 1;
    /// It is a later fragment of a datagram that has been admitted, and may overfill each limit.
    pub const COMMITTED: u32 = 1 << 2;
    /// The parent that was asked last has terms for its members.
    pub const SHARING: u32 = 1 << 3;
    /// It has none, but is a queue that may have at any moment. So its members keep their levels.
    pub const TRACKING: u32 = 1 << 4;
    /// A pool further up has overflowed lately.
    pub const CONGESTED: u32 = 1 << 5;
    /// Its flow is light, and does not wait for its turn in the rule's own bucket.
    pub const LIGHT: u32 = 1 << 6;
    /// It may wait in pools.
    pub const WAITS: u32 = 1 << 7;
    /// A defended pool has looked at it.
    pub const DEFENDED: u32 = 1 << 8;
    /// It is a fragment that no limit charges.
    pub const UNCHARGED: u32 = 1 << 9;

    /// The parent that was asked last has members whose windows are clamped.
    pub const BESIDE_CLAMPED: u32 = 1 << 10;

    /// The pool that was asked last curbs bursts, and is filling.
    pub const FILLS_POOL: u32 = 1 << 11;
    /// Others have to give way to it there, for its priority or for a guarantee.
    pub const PROTECTED: u32 = 1 << 12;

    /// Its rule's bucket is filling too fast.
    pub const BUCKET_SURGES: u32 = 1 << 13;

    /// A limit on its way is flooded, and that is its rule's bucket.
    pub const FLOODED: u32 = 1 << 14;
    pub const BUCKET_FLOODED: u32 = 1 << 15;

    /// Its quota has room for it, and is to be charged.
    pub const METERED: u32 = 1 << 16;
    /// A member on its way has a minimum, and so can gain room as its parent fills.
    pub const GUARANTEED: u32 = 1 << 17;

    /// The longest datagram, in full frames.
    const OVERDRAFT: u64 = 48;

    /// Whether it has any of `flags`.
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// Whether its action has any of `features`.
    pub fn uses(&self, features: Features) -> bool {
        Features::of_action(self.action_flags).has(features)
    }

    pub fn observes(&self) -> bool {
        self.action_flags & CompiledAction::OBSERVE != 0
    }

    /// Each key of its rule has a bucket, in the flow table.
    pub fn is_keyed(&self) -> bool {
        self.action_flags & CompiledAction::PER_FLOW != 0
    }

    pub fn matched<'a>(&self, action: &'a CompiledAction) -> Matched<'a> {
        Matched { entry: self.entry, side: self.side, action, slot: self.slot }
    }

    pub fn stages<'a>(&self, policy: &'a impl CompiledPolicy) -> Lookup<&'a Stages> {
        self.stages.get(policy, self.stages_index)
    }

    /// The limits of the rule's own bucket.
    pub fn limits<'a>(
        &self,
        policy: &'a impl CompiledPolicy,
        action: &'a CompiledAction,
    ) -> Lookup<&'a Limits> {
        Some(if self.has(Self::STEPPED_DOWN) { &self.stages(policy)?.then } else { &action.limits })
    }

    pub fn find_path(&mut self, stages: &Stages) {
        self.path = stages.paths[self.side][self.packet.key.direction()];
        self.depth = stages.depth.into();
    }

    /// How far it may overfill a limit at which a full frame has this cost.
    pub fn overdraft(&self, frame: Ticks) -> Ticks {
        if self.has(Self::COMMITTED) { frame * Self::OVERDRAFT } else { 0 }
    }
}

/// An assignment of so many bytes would become a call that goes byte by byte.
pub(super) fn clear<T: Pod>(record: &mut T) {
    for word in bytemuck::cast_slice_mut::<_, u64>(core::slice::from_mut(record)) {
        // SAFETY: it is a reference. Being volatile keeps the optimiser from merging the stores again.
        unsafe { (&raw mut *word).write_volatile(0) }
    }
}
