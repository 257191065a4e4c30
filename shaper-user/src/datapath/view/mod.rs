//! A policy together with the memory that it runs on. Reading it takes no lock and no system call.

pub mod count;
pub mod machines;
pub mod usage;

use std::{ops::Index, sync::Arc};

use anyhow::Result;
use shaper_common::{
    abi::{
        compiled_policy::{Block, CompiledAction, CompiledEntry, Header},
        counters::{ACCOUNTS_PER_PAGE, Account, HostCounter},
        time::{TICKS_PER_NS, TICKS_PER_SECOND, Ticks},
    },
    bucket::Bucket,
    flows::{Set, Tag},
    pool::{Cause, Signal},
    quota::QuotaSet,
};

use self::count::Count;
use super::{
    bpf::maps::random_secret,
    memory::{
        counter_allocator::CounterAllocator,
        interface_ids::{Names, interface_id},
        region::Region,
    },
};
use crate::{
    host,
    policy::{
        Policy, PolicyEntry,
        compile::{Compiler, Dimensions},
        model::calendar::Moment,
    },
};
use shaper_common::abi::id::Id;

#[derive(Clone)]
pub struct Memory {
    pub sets: Arc<Region<Set>>,
    pub pages: Vec<Arc<Region<Account>>>,
    /// The table of quotas, once a policy has needed it.
    pub shelves: Option<Arc<Region<QuotaSet>>>,
    pub names: Names,
}

impl Memory {
    pub(super) fn set(&self, tag: Tag) -> &Set {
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
    pub(super) image: Vec<Block>,
    pub(super) pool_accounts: Vec<u32>,
}

pub fn now() -> Ticks {
    host::uptime().as_nanos() as u64 * TICKS_PER_NS
}

pub fn moment() -> Moment {
    Moment { ticks: now(), wall: jiff::Timestamp::now() }
}

impl View {
    /// A view on fresh memory that no kernel program sees, for a host with one CPU.
    pub fn offline(
        policy: Arc<Policy>,
        interfaces: Vec<(u32, String)>,
        now: Moment,
    ) -> Result<Self> {
        let dimensions = Dimensions::new(policy.settings.max_flows, 1);
        let mut memory = Memory {
            sets: Arc::new(Region::anonymous(dimensions.sets as usize)?),
            pages: Vec::new(),
            shelves: Some(Arc::new(Region::anonymous(1 << policy.settings.quota_order())?)),
            names: Names::default(),
        };
        interfaces.iter().for_each(|(_, name)| memory.names.learn(name));
        let mut allocator = CounterAllocator::read(&memory, dimensions);
        let allotment = allocator.allot(&policy);
        for _ in 0..allotment.end.div_ceil(ACCOUNTS_PER_PAGE) {
            memory.pages.push(Arc::new(Region::anonymous(ACCOUNTS_PER_PAGE as usize)?));
        }
        allocator.open_accounts(&allotment, &memory);
        let mut compiler = Compiler::new(dimensions, random_secret()?);
        let image = compiler.compile(&policy, &interfaces, &allotment.accounts, now);
        let pool_accounts = allotment.of_pools(&policy);
        Ok(Self { policy, interfaces, dimensions, memory, image, pool_accounts })
    }

    pub fn image(&self) -> &[Block] {
        &self.image
    }

    pub fn header(&self) -> &Header {
        bytemuck::cast_ref(&self.image()[0])
    }

    /// The rules in order and then the subscribers, each as the kernel knows it.
    pub fn entries(&self) -> impl Iterator<Item = (PolicyEntry<'_>, CompiledEntry)> {
        let (header, rules) = (self.header(), self.policy.rules.len() as u32);
        let indices = (header.subscribers..header.subscribers + rules).chain(0..header.subscribers);
        let compiled = move |index| {
            *header.entries.get(&self.image(), index).expect("each entry has an entry")
        };
        self.policy.entries().zip(indices.map(compiled))
    }

    pub fn entry(&self, id: Id) -> Option<(PolicyEntry<'_>, CompiledEntry)> {
        let (entry, index) = match self.policy.roster.index_of_id(id) {
            Some(index) => (self.policy.subscriber(index), index as u32),
            None => {
                let index = self.policy.rules.iter().position(|rule| rule.id == id)?;
                (self.policy.rules[index].entry(), self.header().subscribers + index as u32)
            }
        };
        Some((entry, *self.header().entries.get(&self.image(), index)?))
    }

    pub fn pool_account(&self, pool: usize, egress: bool) -> &Account {
        &self.memory[self.pool_accounts[pool] + u32::from(egress)]
    }

    /// The pool whose first account this is.
    pub fn pool_at(&self, account: u32) -> Option<usize> {
        self.pool_accounts.iter().position(|first| *first == account)
    }

    pub fn signal(&self, pool: usize, cause: Cause, signal: Signal) {
        for egress in [false, true] {
            self.pool_account(pool, egress).signals()[cause as usize].set(signal.0);
        }
    }

    pub fn former_subscribers(&self, side: usize) -> &Account {
        &self.memory[self.dimensions.cpus + side as u32]
    }

    /// Counts something of the daemon's own with the host's packets, so that it outlasts the daemon.
    pub fn count(&self, counter: HostCounter, times: u64) {
        self.memory[0].tallies[counter as usize].packets.add(times);
    }

    pub fn remarks(&self, remark: HostCounter) -> Count {
        let mut count = Count::default();
        self.host_accounts().for_each(|account| count += &account.tallies[remark as usize]);
        count
    }

    /// How many flows have used their bucket in the last second. The hash spreads them evenly, so a
    /// part of the table tells.
    pub fn estimate_flows(&self, now: Ticks) -> f64 {
        let sample = &self.memory.sets[..self.memory.sets.len().min(4096)];
        let is_active = |bucket: &&Bucket| {
            bucket.tag.get() != 0 && bucket.drained_at() + TICKS_PER_SECOND > now
        };
        sample.iter().flat_map(|set| &set.buckets).filter(is_active).count() as f64
            * self.memory.sets.len() as f64
            / sample.len() as f64
    }

    /// The accounts of one side of an entry, the one with its bucket first.
    pub fn accounts(
        &self,
        entry: PolicyEntry,
        compiled: CompiledEntry,
        side: usize,
    ) -> impl Iterator<Item = &Account> + use<'_> {
        let count = self.dimensions.accounts_per_side(entry.id);
        (compiled.account + side as u32 * count..)
            .take(count as usize)
            .map(|index| &self.memory[index])
    }

    pub fn own_bucket(&self, entry: PolicyEntry, compiled: CompiledEntry, side: usize) -> &Bucket {
        &self.accounts(entry, compiled, side).next().expect("a side has an account").bucket
    }

    /// The bucket that a flow with this tag is charged to, if it has one yet.
    pub fn bucket_of(&self, entry: PolicyEntry, side: usize, tag: u64) -> Option<&Bucket> {
        if entry.config.plans[side].has(CompiledAction::PER_FLOW) {
            return self.memory.set(Tag(tag)).find(Tag(tag));
        }
        let (_, compiled) = self.entry(entry.id)?;
        Some(self.own_bucket(entry, compiled, side))
    }

    /// What the bucket of one side of an entry has refused.
    pub fn drops(
        &self,
        entry: PolicyEntry,
        compiled: CompiledEntry,
        side: usize,
        bucket: &Bucket,
    ) -> Count {
        let in_table = entry.config.plans[side].has(CompiledAction::PER_FLOW);
        let mut count = if in_table { Count::from(&bucket.dropped) } else { Count::default() };
        for account in self.accounts(entry, compiled, side) {
            if !in_table {
                // Such a bucket leaves its drops to the accounts, which each CPU has to itself.
                let drops = account.tallies[1..].iter().chain([&account.would_drop]);
                drops.for_each(|tally| count += tally);
            } else if account.streak.tag.get() == bucket.tag.get() {
                count += &account.streak.dropped;
            }
        }
        count
    }

    pub fn host_accounts(&self) -> impl Iterator<Item = &Account> {
        (0..self.dimensions.cpus).map(|index| &self.memory[index])
    }

    pub(super) fn interface_id(&self, index: u32) -> u32 {
        self.interfaces.iter().find(|it| it.0 == index).map_or(0, |it| interface_id(&it.1))
    }
}
