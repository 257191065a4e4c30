//! One packet on its way through the stages.

use bytemuck::{Pod, Zeroable};

use crate::{
    abi::{
        ban::Prefix,
        compiled_policy::{
            CompiledAction, CompiledEntry, CompiledPolicy, Generation, Header, Level, MAX_DEPTH,
            Slice, Stages,
        },
        counters::Verdict,
        time::Ticks,
    },
    classify::{Matched, Metadata, Search},
    limiter::fair::{Pressure, Terms},
    machine::Machine,
    parse::Packet,
};

/// It holds numbers and no pointers, since the verifier lets only those pass between functions.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Job {
    /// Whoever asks for a decision fills this in.
    pub packet: Packet,
    /// All zeros for a packet that has no rule. A spent quota replaces the limits.
    pub action: CompiledAction,
    pub entry: CompiledEntry,
    pub side: u32,
    pub slot: u32,
    pub generation: Generation,
    pub stages: Slice<Stages>,
    pub levels: Slice<Level>,
    pub node_sets: u32,
    pub turn: u32,

    pub verdict: Verdict,
    /// Any of the constants below.
    pub flags: u32,
    /// Zero until the clock is read.
    pub now: Ticks,
    pub departure: Ticks,
    pub notes: Notes,
    /// For each pool on its path.
    pub pool_charges: [PoolCharge; MAX_DEPTH],
    pub quota_charge: QuotaCharge,
    pub newcomer: Newcomer,
    /// The ban that has refused it, or that it has earned.
    pub banned: Prefix,
    /// Only a [`Hook`](crate::classify::Hook) that has any fills this in.
    pub metadata: Metadata,
    pub search: Search,
}

/// A defended pool that does not know the packet's source well, and what the packet costs there.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Newcomer {
    pub slot: u32,
    pub cost: Ticks,
    pub capacity: Ticks,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct PoolCharge {
    pub slot: u32,
    /// Those of its [`Level`].
    pub flags: u32,
    /// To its own bucket, and as a member of its parent.
    pub cost: Ticks,
    pub member_cost: Ticks,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct QuotaCharge {
    pub units: u64,
    pub total: u64,
    /// That of the table.
    pub order: u32,
    /// What becomes of it if another CPU has taken the rest meanwhile.
    pub if_spent: Verdict,
}

/// What the stages find out when they are asked, for later steps.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Notes {
    /// That of the packet's key under its rule.
    pub tag: u64,
    pub usage: Place,
    pub bucket: Place,
    pub key_node: Place,
    pub flow_node: Place,
    /// The first of the levels of its pools, and how many there are.
    pub path: u32,
    pub depth: u32,
    /// A byte for each of those pools: its rank there, or zero.
    pub ranks: u64,
    /// Its class in the parent that was asked last.
    pub class: u64,
    /// The level that is to blame for a refusal, counted from 1; zero for the rule's own bucket.
    pub culprit: u32,
    pub culprits_verdict: u32,
    /// The rule's own bucket, or with none its pool, as the packet has found it.
    pub own: Pressure,
    /// The parent that was asked last, and its terms if it is [`Job::SHARING`].
    pub pressure: Pressure,
    pub terms: Terms,
    /// How long the packet has to wait, and how much of that even a light flow has to.
    pub wait: Ticks,
    pub firm_wait: Ticks,
    /// What it costs its key and its flow as members.
    pub key_cost: Ticks,
    pub flow_cost: Ticks,
}

/// Where a record is.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Place {
    /// One of the constants below.
    pub kind: u16,
    pub way: u16,
    pub index: u32,
}

impl Place {
    pub const NOWHERE: u16 = 0;
    /// In the state of the packet's rule or subscriber.
    pub const STATE: u16 = 1;
    /// In the set `index` of its table.
    pub const TABLE: u16 = 2;

    pub const IN_STATE: Self = Self { kind: Self::STATE, way: 0, index: 0 };

    #[inline(always)]
    pub fn in_table(index: u32, way: usize) -> Self {
        Self { kind: Self::TABLE, way: way as u16, index }
    }

    #[inline(always)]
    pub fn exists(self) -> bool {
        self.kind != Self::NOWHERE
    }
}

impl Job {
    /// It passes, and no rule counts it.
    pub const EXEMPT: u32 = 1;
    pub const MARK: u32 = 1 << 1;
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
    /// A flooded pool does not know its source well.
    pub const NEWCOMER: u32 = 1 << 8;

    /// The longest datagram, in full frames.
    const OVERDRAFT: u64 = 48;

    #[inline(always)]
    pub fn start(&mut self, generation: Generation, header: &Header, side: Matched) {
        copy(&mut self.action, side.action);
        (self.entry, self.side, self.slot) = (side.entry, side.side as u32, side.slot);
        (self.generation, self.stages, self.levels) = (generation, header.stages, header.levels);
        self.node_sets = header.node_sets;
        (self.verdict, self.flags, self.now, self.departure) = (Verdict::Pass, 0, 0, 0);
        for word in bytemuck::cast_slice_mut(core::slice::from_mut(&mut self.notes)) {
            store(word, 0);
        }
    }

    /// Whether it has any of `flags`.
    #[inline(always)]
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// No stage has refused it, or let it pass.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.verdict == Verdict::Pass && !self.has(Self::EXEMPT)
    }

    #[inline(always)]
    pub fn observes(&self) -> bool {
        self.action.has(CompiledAction::OBSERVE)
    }

    #[inline(always)]
    pub fn delays(&self) -> bool {
        self.action.has(CompiledAction::DELAY)
    }

    #[inline(always)]
    pub fn side(&self) -> Matched<'_> {
        Matched {
            entry: self.entry,
            side: crate::abi::side::Side::from_bit(self.side),
            action: &self.action,
            slot: self.slot,
        }
    }

    #[inline(always)]
    pub fn stages<'a>(&self, policy: &'a impl CompiledPolicy) -> Option<&'a Stages> {
        self.stages.get(policy, self.action.stages)
    }

    #[inline(always)]
    pub fn find_path(&mut self, stages: &Stages) {
        self.notes.path =
            stages.paths[self.side as usize % 2][usize::from(self.packet.key.is_egress())];
        self.notes.depth = stages.depth.into();
    }

    #[inline(always)]
    pub fn now(&mut self, machine: &impl Machine) -> Ticks {
        if self.now == 0 {
            self.now = machine.now();
        }
        self.now
    }

    #[inline(always)]
    pub fn refuse(&mut self, verdict: Verdict) -> Option<()> {
        self.verdict = verdict;
        None
    }

    /// Whether a stage goes by how full its buckets are, and not only by whether they have room.
    #[inline(always)]
    pub fn minds_pressure(&self) -> bool {
        self.action.has(
            CompiledAction::FAIR
                | CompiledAction::DELAY
                | CompiledAction::ECN
                | CompiledAction::EARLY_DROP,
        )
    }

    /// How far it may overfill a limit at which a full frame has this cost.
    #[inline(always)]
    pub fn overdraft(&self, frame: Ticks) -> Ticks {
        if self.has(Self::COMMITTED) { frame * Self::OVERDRAFT } else { 0 }
    }
}

/// An assignment of so many bytes would become a call that goes byte by byte.
#[inline(always)]
pub(super) fn copy<T: Pod>(to: &mut T, from: &T) {
    let from: &[u64] = bytemuck::cast_slice(core::slice::from_ref(from));
    for (to, from) in bytemuck::cast_slice_mut(core::slice::from_mut(to)).iter_mut().zip(from) {
        store(to, *from);
    }
}

#[inline(always)]
fn store(word: &mut u64, value: u64) {
    // SAFETY: it is a reference. Being volatile keeps the optimiser from merging the stores again.
    unsafe { (&raw mut *word).write_volatile(value) }
}
