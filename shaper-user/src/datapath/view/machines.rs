//! Runs the decision in user space, on a view.

use std::cell::{Cell, OnceCell};

use shaper_common::{
    abi::{counters::Account, time::Ticks},
    classify::MatchCache,
    decide::Machine,
    flows::{Set, Tag},
    quota::QuotaSet,
};

use super::View;
use crate::datapath::memory::region::Words;

/// Runs decisions on a view's own memory.
pub struct Replay<'a> {
    view: &'a View,
    memos: Vec<MatchCache>,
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

    fn shelf(&self, _: u32, index: u32) -> Option<&QuotaSet> {
        self.view.memory.shelves.as_ref()?.get(index as usize)
    }

    fn memo(&self, hash: u64) -> Option<&MatchCache> {
        self.memos.get(MatchCache::index(hash, self.memos.len() as u32) as usize)
    }

    fn interface_id(&self, index: u32) -> u32 {
        self.view.interface_id(index)
    }
}

/// Runs the decision about one packet on copies of what it touches, and so charges nothing.
pub struct DryRun<'a> {
    view: &'a View,
    now: Ticks,
    set: OnceCell<Set>,
    accounts: [OnceCell<(u32, Account)>; 8],
    shelves: [OnceCell<(u32, QuotaSet)>; 2],
    memo: MatchCache,
}

impl<'a> DryRun<'a> {
    pub fn new(view: &'a View, now: Ticks) -> Self {
        Self {
            view,
            now,
            set: OnceCell::new(),
            accounts: Default::default(),
            shelves: Default::default(),
            memo: MatchCache::default(),
        }
    }
}

impl Machine for DryRun<'_> {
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
        copy_in(&self.accounts, index, &self.view.memory[index])
    }

    fn shelf(&self, _: u32, index: u32) -> Option<&QuotaSet> {
        let table = self.view.memory.shelves.as_ref()?;
        copy_in(&self.shelves, index, table.get(index as usize)?)
    }

    fn memo(&self, _: u64) -> Option<&MatchCache> {
        Some(&self.memo)
    }

    fn interface_id(&self, index: u32) -> u32 {
        self.view.interface_id(index)
    }
}

fn copy_in<'a, T: Words>(
    copies: &'a [OnceCell<(u32, T)>],
    index: u32,
    original: &T,
) -> Option<&'a T> {
    let mut copies = copies.iter().map(|cell| cell.get_or_init(|| (index, original.duplicate())));
    copies.find(|copy| copy.0 == index).map(|copy| &copy.1)
}
