//! A policy together with the memory that it runs on. Reading it takes no lock and no system call.

use std::{
    cell::{Cell, OnceCell},
    ops::Index,
    sync::Arc,
};

use anyhow::Result;
use shaper_common::{
    account::{ACCOUNTS_PER_PAGE, Account},
    bucket::{Bucket, TICKS_PER_NS, Ticks},
    classify::Memo,
    decide::Machine,
    flows::{Set, Tag},
    image::{Block, Entry, Header, Plan},
};

use super::{
    host,
    ledger::Ledger,
    maps::random_secret,
    region::{Frozen, Region, Words},
};
use crate::policy::{
    Party, Policy,
    compile::{Compiler, Dimensions},
};

#[derive(Clone)]
pub struct Memory {
    pub sets: Arc<Region<Set>>,
    pub pages: Vec<Arc<Region<Account>>>,
}

impl Memory {
    fn set(&self, tag: Tag) -> &Set {
        &self.sets[tag.set_among(self.sets.len() as u32) as usize]
    }
}

impl Index<u32> for Memory {
    type Output = Account;

    fn index(&self, index: u32) -> &Account {
        &self.pages[(index / ACCOUNTS_PER_PAGE) as usize][(index % ACCOUNTS_PER_PAGE) as usize]
    }
}

pub struct View {
    pub policy: Arc<Policy>,
    /// In the order of their indices.
    pub interfaces: Vec<(u32, String)>,
    pub dimensions: Dimensions,
    pub memory: Memory,
    pub(super) image: Region<Frozen>,
}

pub fn now() -> Ticks {
    host::uptime().as_nanos() as u64 * TICKS_PER_NS
}

pub fn interface_id(name: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32
}

impl View {
    /// A view on fresh memory that no kernel program sees, for a host with one CPU.
    pub fn offline(policy: Arc<Policy>, interfaces: Vec<(u32, String)>) -> Result<Self> {
        let dimensions = Dimensions::new(policy.settings.max_flows, 1);
        let mut memory = Memory {
            sets: Arc::new(Region::anonymous(dimensions.sets as usize)?),
            pages: Vec::new(),
        };
        let mut ledger = Ledger::read(&memory, dimensions);
        let allotment = ledger.allot(&policy);
        for _ in 0..allotment.end.div_ceil(ACCOUNTS_PER_PAGE) {
            memory.pages.push(Arc::new(Region::anonymous(ACCOUNTS_PER_PAGE as usize)?));
        }
        ledger.open_accounts(&allotment, &memory);
        let mut compiler = Compiler::new(dimensions, random_secret()?);
        let draft = compiler.compile(&policy, &interfaces, &allotment.accounts);
        let mut image = Region::anonymous(draft.blocks())?;
        draft.write(image.blocks_mut());
        Ok(Self { policy, interfaces, dimensions, memory, image })
    }

    pub fn image(&self) -> &[Block] {
        self.image.blocks()
    }

    pub fn header(&self) -> &Header {
        bytemuck::cast_ref(&self.image()[0])
    }

    /// The rules in order and then the subscribers, each as the kernel knows it.
    pub fn parties(&self) -> impl Iterator<Item = (Party<'_>, Entry)> {
        let (header, rules) = (self.header(), self.policy.rules.len() as u32);
        let indices = (header.subscribers..header.subscribers + rules).chain(0..header.subscribers);
        let entry = move |index| {
            *header.entries.get(&self.image(), index).expect("each party has an entry")
        };
        self.policy.parties().zip(indices.map(entry))
    }

    /// The accounts of one side of a party, the one with its bucket first.
    pub fn accounts(
        &self,
        party: Party,
        entry: Entry,
        side: usize,
    ) -> impl Iterator<Item = &Account> + use<'_> {
        let count = self.dimensions.accounts_per_side(party.id);
        (entry.account + side as u32 * count..)
            .take(count as usize)
            .map(|index| &self.memory[index])
    }

    pub fn own_bucket(&self, party: Party, entry: Entry, side: usize) -> &Bucket {
        &self.accounts(party, entry, side).next().expect("a side has an account").bucket
    }

    /// The bucket that a flow with this tag is charged to, if it has one yet.
    pub fn bucket_of(&self, party: Party, side: usize, tag: u64) -> Option<&Bucket> {
        if party.treatment.plans[side].has(Plan::PER_FLOW) {
            return self.memory.set(Tag(tag)).find(Tag(tag));
        }
        let (_, entry) = self.parties().find(|(other, _)| other.id == party.id)?;
        Some(self.own_bucket(party, entry, side))
    }

    pub fn host_accounts(&self) -> impl Iterator<Item = &Account> {
        (0..self.dimensions.cpus).map(|index| &self.memory[index])
    }

    fn interface_id(&self, index: u32) -> u32 {
        self.interfaces.iter().find(|it| it.0 == index).map_or(0, |it| interface_id(&it.1))
    }
}

/// Runs decisions on a view's own memory.
pub struct Replay<'a> {
    view: &'a View,
    memos: Vec<Memo>,
    pub now: Cell<Ticks>,
}

impl<'a> Replay<'a> {
    /// `memos` is a power of two.
    pub fn new(view: &'a View, memos: u32) -> Self {
        Self { view, memos: bytemuck::zeroed_vec(memos as usize), now: Cell::new(0) }
    }
}

impl Machine for Replay<'_> {
    fn now(&self) -> Ticks {
        self.now.get()
    }

    fn cpu(&self) -> u32 {
        0
    }

    fn set(&self, tag: Tag) -> Option<&Set> {
        Some(self.view.memory.set(tag))
    }

    fn account(&self, index: u32) -> Option<&Account> {
        Some(&self.view.memory[index])
    }

    fn memo(&self, hash: u64) -> Option<&Memo> {
        self.memos.get(Memo::index(hash, self.memos.len() as u32) as usize)
    }

    fn interface_id(&self, index: u32) -> u32 {
        self.view.interface_id(index)
    }
}

/// Runs the decision about one packet on copies of what it touches, and so charges nothing.
pub struct Rehearsal<'a> {
    view: &'a View,
    now: Ticks,
    set: OnceCell<Set>,
    accounts: [OnceCell<(u32, Account)>; 8],
    memo: Memo,
}

impl<'a> Rehearsal<'a> {
    pub fn new(view: &'a View, now: Ticks) -> Self {
        Self {
            view,
            now,
            set: OnceCell::new(),
            accounts: Default::default(),
            memo: Memo::default(),
        }
    }
}

impl Machine for Rehearsal<'_> {
    fn now(&self) -> Ticks {
        self.now
    }

    fn cpu(&self) -> u32 {
        0
    }

    fn set(&self, tag: Tag) -> Option<&Set> {
        Some(self.set.get_or_init(|| self.view.memory.set(tag).duplicate()))
    }

    fn account(&self, index: u32) -> Option<&Account> {
        let mut copies = self
            .accounts
            .iter()
            .map(|it| it.get_or_init(|| (index, self.view.memory[index].duplicate())));
        copies.find(|copy| copy.0 == index).map(|copy| &copy.1)
    }

    fn memo(&self, _: u64) -> Option<&Memo> {
        Some(&self.memo)
    }

    fn interface_id(&self, index: u32) -> u32 {
        self.view.interface_id(index)
    }
}
