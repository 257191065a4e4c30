//! A compiled policy, as it lies in the kernel: one array of blocks that stays as it is while in force.
//!
//! A change builds a new image and sets one word, the [`Generation`], so a packet sees one whole
//! policy. Block 0 is the [`Header`], and the rest are [`Table`]s.

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::key::{Address, Mask, Secret};
use crate::{bucket::Limits, pool::Membership, quota::Allowance};

pub type Block = [u64; 64];

pub const BLOCKS_PER_PAGE: u32 = 256;
pub const MAX_BLOCKS: u32 = 1 << 19;
pub const MAX_IMAGE_PAGES: u32 = MAX_BLOCKS / BLOCKS_PER_PAGE * Generation::BANKS;

/// Counts the images that have been in force. They take turns in two buffers of pages.
#[derive(Clone, Copy, Debug)]
pub struct Generation(pub u64);

impl Generation {
    pub const BANKS: u32 = 2;

    /// The page that holds a block, and where in it.
    #[inline(always)]
    pub fn place_of(self, block: u32) -> (u32, u32) {
        let bank = self.0 as u32 % Self::BANKS;
        (block / BLOCKS_PER_PAGE * Self::BANKS + bank, block % BLOCKS_PER_PAGE)
    }
}

pub trait Image: Copy {
    fn block(&self, index: u32) -> Option<&Block>;

    /// Calls `step` with 0, 1, … until it gives `false`, at most `times` times. The verifier could
    /// not follow a plain loop of that length.
    fn repeat(times: u32, step: impl FnMut(u32) -> bool);

    #[inline(always)]
    fn header(&self) -> Option<&Header> {
        self.block(0).map(bytemuck::cast_ref)
    }
}

impl Image for &[Block] {
    #[inline]
    fn block(&self, index: u32) -> Option<&Block> {
        self.get(index as usize)
    }

    #[inline]
    fn repeat(times: u32, step: impl FnMut(u32) -> bool) {
        (0..times).all(step);
    }
}

/// An array of `T` that starts at a block.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Table<T> {
    first_block: u32,
    items: PhantomData<T>,
}

impl<T: Pod> Table<T> {
    const PER_BLOCK: u32 = {
        assert!(size_of::<Block>().is_multiple_of(size_of::<T>()));
        (size_of::<Block>() / size_of::<T>()) as u32
    };

    pub const fn at(first_block: u32) -> Self {
        Self { first_block, items: PhantomData }
    }

    #[inline(always)]
    pub fn get(self, image: &impl Image, index: u32) -> Option<&T> {
        let block = image.block(self.first_block + index / Self::PER_BLOCK)?;
        bytemuck::try_cast_slice(block).ok()?.get((index % Self::PER_BLOCK) as usize)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    pub cpus: u32,
    pub plans: Table<CompiledAction>,
    /// The subscribers, then the rules.
    pub entries: Table<CompiledEntry>,
    pub subscribers: u32,
    /// For ingress and egress: the rule that takes every packet, if there is one.
    pub catch_all: [CompiledEntry; 2],
    /// Their plans again, where most packets have to look anyway.
    pub catch_all_plans: [CompiledAction; 2],
    pub secret: Secret,

    /// All that any condition looks at.
    pub tested: Mask,
    /// New for each image, so that what was remembered under another is not found.
    pub memo_salt: u64,

    /// By [`axis`].
    pub axes: Table<Axis>,
    /// Each row is `chunks_per_row` indices into `chunks`.
    pub rows: Table<u32>,
    pub chunks: Table<Chunk>,
    pub chunks_per_row: u32,
    /// The entry of each term.
    pub terms: Table<u32>,

    pub stages: Table<Stages>,
    /// The table of quotas has `1 << quota_order` shelves.
    pub quota_order: u32,
    /// Whether any plan is [`CompiledAction::STAGED`], for the daemon that takes this image over.
    pub is_staged: u32,
    pub reserved: [u32; 4],
}

/// A rule or a subscriber.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct CompiledEntry {
    /// Follows from its name, never from its position. Zero for none.
    pub id: u64,
    /// Its first account.
    pub account: u32,
    /// The plan of its side 0 (ingress, or download); that of side 1 comes next.
    pub plan: u32,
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
    /// There is a pool, a quota, a queue or a signal of congestion.
    pub const STAGED: u32 = 1 << 2;
    pub const OBSERVE: u32 = 1 << 3;
    /// Buckets and quotas come from the tables, not from the account.
    pub const PER_FLOW: u32 = 1 << 4;
    /// One account serves every CPU: there are too many subscribers for more.
    pub const SUBSCRIBER: u32 = 1 << 5;
    /// The capacity lasts many ticks of the kernel.
    pub const DEEP: u32 = 1 << 6;
    pub const DELAY: u32 = 1 << 7;
    pub const ECN: u32 = 1 << 8;
    pub const EARLY_DROP: u32 = 1 << 9;

    /// Whether it has any of `flags`.
    #[inline(always)]
    pub const fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }
}

/// What a [`CompiledAction`] has no room for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Stages {
    pub pool: Membership,
    /// The limits once the quota is spent; with no capacity where packets are dropped then.
    pub then: Limits,
    /// Whether keys that find no slot for their quota are refused.
    pub drops_without_slot: u64,
    pub quota: Allowance,
    pub reserved: [u64; 11],
}

/// A step function: `values[i]` holds from `starts[i]` up to the next start. The first start is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Axis {
    pub starts: Table<Address>,
    pub values: Table<u32>,
    /// Zero where the policy does not ask.
    pub steps: u32,
    pub reserved: u32,
}

/// The order of [`Header::axes`]. An address has an axis for each [`family`](crate::abi::key::family).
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
    /// The axes before this one lead to rows.
    pub const OF_RULES: u32 = FIRST_FIELD + FIELDS.len() as u32;
    /// From an address to its subscriber: the entry, below the number of the subscriber's file.
    pub const OWNER: u32 = OF_RULES;
    pub const OWNER_FILE_SHIFT: u32 = 24;
    /// From an interface to a bit for each file of subscribers that applies on it.
    pub const FILES: u32 = OWNER + 3;
}

/// A bit for each of 512 terms.
pub type Chunk = [u64; 8];
pub const TERMS_PER_CHUNK: u32 = 512;

/// No row, no entry, no owner.
pub const NONE: u32 = u32::MAX;
