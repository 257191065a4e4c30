//! Which accounts belong to which rule or subscriber.
//!
//! The first account of each carries its owner's id, so a daemon that takes over rebuilds the
//! allocator from the accounts themselves, at whatever moment the last one died.

use bytemuck::Zeroable;
use foldhash::{HashMap, HashSet};
use shaper_common::abi::counters::Account;

use super::region::Words;
use crate::{
    datapath::view::Memory,
    policy::{Policy, compile::Dimensions},
};
use shaper_common::abi::id::Id;

pub struct CounterAllocator {
    dimensions: Dimensions,
    first_accounts: HashMap<Id, u32>,
    taken: Vec<bool>,
}

/// Where a policy's accounts are, or are going to be.
pub struct Allotment {
    /// In the order of [`Policy::ids`].
    pub accounts: Vec<u32>,
    /// How many accounts there must be.
    pub end: u32,
    newcomers: Vec<(Id, u32)>,
}

impl CounterAllocator {
    pub fn read(memory: &Memory, dimensions: Dimensions) -> Self {
        let taken = vec![true; dimensions.host_accounts() as usize];
        let mut allocator = Self { dimensions, first_accounts: HashMap::default(), taken };
        for (index, account) in (0..).zip(memory.pages.iter().flat_map(|page| page.iter())) {
            if let id @ 1.. = account.bucket.tag.get() {
                allocator.enter(Id(id), index);
            }
        }
        allocator
    }

    pub fn allot(&self, policy: &Policy) -> Allotment {
        let mut newcomers = Vec::new();
        let (mut cursor, mut end) = (0, self.taken.len());
        let accounts = policy.ids().map(|id| {
            self.first_accounts.get(&id).copied().unwrap_or_else(|| {
                let len = self.len_of(id);
                while self.taken.iter().skip(cursor).take(len).any(|taken| *taken) {
                    cursor += 1;
                }
                let first = cursor as u32;
                newcomers.push((id, first));
                cursor += len;
                end = end.max(cursor);
                first
            })
        });
        Allotment { accounts: accounts.collect(), end: end as u32, newcomers }
    }

    pub fn open_accounts(&mut self, allotment: &Allotment, memory: &Memory) {
        let blank = Account::zeroed();
        for &(id, first) in &allotment.newcomers {
            (first..).take(self.len_of(id)).for_each(|index| memory[index].copy_from(&blank));
            memory[first].bucket.tag.set(id.0);
            self.enter(id, first);
        }
    }

    /// No packet may be able to reach the others any more.
    pub fn keep_only(&mut self, policy: &Policy, memory: &Memory) {
        if self.first_accounts.len() == policy.ids().count() {
            return;
        }
        let kept: HashSet<_> = policy.ids().collect();
        for (id, first) in
            Vec::from_iter(self.first_accounts.extract_if(|id, _| !kept.contains(id)))
        {
            memory[first].bucket.tag.set(0);
            // The sum over all subscribers is a counter too, and must not go back.
            for side in (0..2).filter(|_| id.is_subscriber()) {
                let [from, to] = [first + side, self.dimensions.cpus + side]
                    .map(|index| memory[index].counters());
                for (from, to) in from.zip(to) {
                    to.add(from.fetch_add(from.get().wrapping_neg()));
                }
            }
            self.mark(id, first, false);
        }
    }

    fn enter(&mut self, id: Id, first: u32) {
        self.first_accounts.insert(id, first);
        self.mark(id, first, true);
    }

    fn mark(&mut self, id: Id, first: u32, taken: bool) {
        let end = first as usize + self.len_of(id);
        self.taken.resize(self.taken.len().max(end), false);
        self.taken[first as usize..end].fill(taken);
    }

    fn len_of(&self, id: Id) -> usize {
        2 * self.dimensions.accounts_per_side(id) as usize
    }
}

impl Allotment {
    pub fn of_pools(&self, policy: &Policy) -> Vec<u32> {
        self.accounts[self.accounts.len() - policy.pools.len()..].to_vec()
    }
}
