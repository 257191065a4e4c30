//! Finds the records of rules, subscribers and pools.

use std::sync::Arc;

use anyhow::Result;
use shaper_common::{
    abi::{
        bucket::{Bucket, Limits},
        compiled_policy::{Block, CompiledAction, CompiledEntry, Header},
        counters::HostCounter,
        flows::{Label, Tag},
        id::Id,
        key::Secret,
        side::{Direction, Side},
        state::{Cause, PoolState, RuleState, Signal},
        time::{TICKS_PER_SECOND, Ticks},
        word::Word,
    },
    features::Features,
    limiter::{credit::Credit, fair::ONE},
};
use shaper_policy::{
    Policy, PolicyEntry,
    compile::{Compiled, Compiler, Dimensions, Host, Slots, name_id},
    model::{action::BucketSize, calendar::Moment, tree::Tree},
};

use super::count::{Count, Counts};
use crate::memory::{Memory, random_secret, slot_allocator::SlotAllocator};

pub struct View {
    pub policy: Arc<Policy>,
    pub host: Host,
    pub dimensions: Dimensions,
    pub memory: Memory,
    /// The calendar of its quotas goes by the wall clock as it was then.
    pub compiled_at: Moment,
    compiled: Compiled,
    pool_slots: Vec<u32>,
}

impl View {
    /// Compiles a policy for slots that have been opened in `memory`.
    pub fn new(
        policy: Arc<Policy>,
        host: Host,
        (memory, slots): (Memory, Slots),
        compiler: &mut Compiler,
        now: Moment,
    ) -> Self {
        let are_keys = policy.rules.iter().any(|rule| rule.has_bucket_per_cgroup());
        let keys = host.cgroups.iter().filter(|_| are_keys);
        host.interfaces.iter().chain(keys).for_each(|(_, name)| memory.names.learn(name));
        let compiled = compiler.compile(&policy, &host, &slots, now);
        Self {
            policy,
            host,
            dimensions: compiler.dimensions,
            memory,
            compiled_at: now,
            compiled,
            pool_slots: slots.pools,
        }
    }

    /// A view on fresh memory that no kernel program sees, for a host with one CPU.
    pub fn offline(policy: Arc<Policy>, names: Vec<(u32, String)>, now: Moment) -> Result<Self> {
        let dimensions = Dimensions::new(policy.settings.max_flows, 1);
        let mut allocator = SlotAllocator::new(dimensions);
        let allotment = allocator.allot(&policy);
        let memory = Memory::anonymous(dimensions, allotment.lengths)?;
        allocator.open(&allotment, &memory);
        let compiler = &mut Compiler::new(dimensions, random_secret()?);
        let view = Self::new(policy, Host::with(names), (memory, allotment.slots), compiler, now);
        // With no fleet around it, it has the whole of each shared pool.
        view.memory.pools.iter().for_each(|pool| pool.part.own_stretch.set(ONE));
        Ok(view)
    }

    /// The same policy and memory on another host.
    pub fn moved_to(&self, host: Host, now: Moment) -> Self {
        self.recompiled(host, self.header().secret, now)
    }

    /// Under another secret, the flows in its tables are not found again.
    pub fn recompiled(&self, host: Host, secret: Secret, now: Moment) -> Self {
        let entries = self.compiled_entries().map(|entry| entry.slot).collect();
        let memory = (self.memory.clone(), Slots { entries, pools: self.pool_slots.clone() });
        let compiler = &mut Compiler::new(self.dimensions, secret);
        Self::new(self.policy.clone(), host, memory, compiler, now)
    }

    pub fn compiled(&self) -> &[Block] {
        &self.compiled.blocks
    }

    pub fn header(&self) -> &Header {
        bytemuck::cast_ref(&self.compiled()[0])
    }

    pub fn features(&self) -> Features {
        Features::of(self.header(), |index| self.compiled()[index as usize])
    }

    /// The rules in order and then the subscribers, each as the kernel knows it.
    pub fn entries(&self) -> impl Iterator<Item = (PolicyEntry<'_>, CompiledEntry)> {
        self.policy.entries().zip(self.compiled_entries())
    }

    pub fn compiled_entries(&self) -> impl Iterator<Item = CompiledEntry> {
        let (header, rules) = (self.header(), self.policy.rules.len() as u32);
        let indices = (header.subscribers..header.subscribers + rules).chain(0..header.subscribers);
        indices.map(move |index| {
            *header.entries.get(&self.compiled(), index).expect("each entry is compiled")
        })
    }

    pub fn entry(&self, id: Id) -> Option<(PolicyEntry<'_>, CompiledEntry)> {
        let (entry, index) = match self.policy.roster.index_of_id(id) {
            Some(index) => (self.policy.subscriber(index), index as u32),
            None => {
                let index = self.policy.rules.iter().position(|rule| rule.id == id)?;
                (self.policy.rules[index].entry(), self.header().subscribers + index as u32)
            }
        };
        Some((entry, *self.header().entries.get(&self.compiled(), index)?))
    }

    pub fn compiled_rule(&self, index: usize) -> CompiledEntry {
        let (header, blocks) = (self.header(), self.compiled());
        *header
            .entries
            .get(&blocks, header.subscribers + index as u32)
            .expect("each rule is compiled")
    }

    /// The word for a rule's [`Cut`](shaper_common::abi::state::Cut).
    pub fn cut(&self, rule: CompiledEntry, side: Side) -> &Word {
        self.memory.rules[RuleState::slot_of_cut(self.slot(rule, side))].cut()
    }

    /// The first slot of a side.
    pub fn slot(&self, entry: CompiledEntry, side: Side) -> u32 {
        entry.slot + side as u32 * self.dimensions.slots_per_side(Id(entry.id))
    }

    pub fn state(&self, entry: CompiledEntry, side: Side) -> &RuleState {
        &self.memory.rules[self.slot(entry, side)]
    }

    /// The size of a side's burst, while it has credit for that.
    pub fn burst_left(&self, entry: PolicyEntry, side: Side, now: Ticks) -> Option<BucketSize> {
        let burst = entry.config.extras.burst[side]?;
        let word = self.state(self.entry(entry.id)?.1, side).credit();
        Credit { word, size: burst.credit }.is_left(now).then_some(burst.size)
    }

    /// The direction in which subscribers' download crosses the pools, once their packets have shown it.
    pub fn download_direction(&self) -> Option<Direction> {
        let is_alike = || {
            self.host.interfaces.len() <= 1
                || self.policy.rules.iter().all(|it| it.fields.pool.is_none())
        };
        let seen = self.memory.host[0].download_directions.get();
        let direction = Direction::BOTH.into_iter().find(|it| seen == 1 << *it as u32);
        direction.filter(|_| !self.policy.roster.subscribers.is_empty() && is_alike())
    }

    pub fn pool_slots(&self) -> &[u32] {
        &self.pool_slots
    }

    pub fn pool_state(&self, pool: usize, side: Side) -> &PoolState {
        &self.memory.pools[self.pool_slots[pool] + side as u32]
    }

    pub fn pool_limits(&self, pool: usize, side: Side) -> &Limits {
        &self.compiled.pool_limits[pool][side]
    }

    pub fn tree(&self) -> &Tree {
        &self.compiled.tree
    }

    /// The pool and the side that have this slot.
    pub fn pool_at(&self, slot: u32) -> Option<(usize, Side)> {
        let pool = self.pool_slots.iter().position(|first| slot.wrapping_sub(*first) < 2)?;
        Some((pool, Side::from_bit(slot - self.pool_slots[pool])))
    }

    pub fn signal(&self, pool: usize, cause: Cause, signal: Signal) {
        for side in Side::BOTH {
            self.pool_state(pool, side).signals[cause as usize].set(signal.0);
        }
    }

    pub fn counts(&self, entry: CompiledEntry, side: Side) -> Counts {
        let first = self.slot(entry, side);
        Counts::of(&self.memory, first..first + self.dimensions.slots_per_side(Id(entry.id)))
    }

    /// Of both sides together.
    pub fn total_counts(&self, entry: CompiledEntry) -> Counts {
        let slots = 2 * self.dimensions.slots_per_side(Id(entry.id));
        Counts::of(&self.memory, entry.slot..entry.slot + slots)
    }

    pub fn counts_of_former_subscribers(&self, side: Side) -> Counts {
        Counts::of(&self.memory, [self.dimensions.rule_slots() + side as u32])
    }

    /// Adds to one of the host's counters. Those lie in the kernel's maps, so the count survives a
    /// restart of the daemon.
    pub fn count(&self, counter: HostCounter, times: u64) {
        self.memory.tally(self.dimensions.cpus, counter.into()).packets.add(times);
    }

    pub fn host_count(&self, counter: HostCounter) -> Count {
        Counts::of(&self.memory, 0..self.dimensions.rule_slots())[counter]
    }

    /// Each slot of the flow table: its bucket, and the key that it was last claimed for.
    pub fn flow_slots(&self) -> impl Iterator<Item = (&Bucket, &Label)> {
        self.memory.flows.iter().flat_map(|set| set.buckets.iter().zip(&set.labels))
    }

    /// How many flows have used their bucket in the last second. The hash spreads them evenly, so a
    /// part of the table tells.
    pub fn estimate_flows(&self, now: Ticks) -> f64 {
        let sets = &self.memory.flows;
        let sample = &sets[..sets.len().min(4096)];
        let is_active = |bucket: &&Bucket| {
            bucket.tag.get() != 0 && bucket.drained_at() + TICKS_PER_SECOND > now
        };
        sample.iter().flat_map(|set| &set.buckets).filter(is_active).count() as f64
            * sets.len() as f64
            / sample.len() as f64
    }

    /// The bucket that a flow with this tag is charged to, if it has one yet.
    pub fn bucket_of(&self, entry: PolicyEntry, side: Side, tag: u64) -> Option<&Bucket> {
        if entry.config.compiled[side].has(CompiledAction::PER_FLOW) {
            return self.memory.flow_set(Tag(tag)).find(Tag(tag));
        }
        Some(&self.state(self.entry(entry.id)?.1, side).bucket)
    }

    /// What the bucket of one side of an entry has refused.
    pub fn drops(
        &self,
        entry: PolicyEntry,
        compiled: CompiledEntry,
        side: Side,
        bucket: &Bucket,
    ) -> Count {
        if entry.config.compiled[side].has(CompiledAction::PER_FLOW) {
            return self.drops_in_table(bucket);
        }
        // A rule with one bucket counts its drops only in the per-CPU counters.
        self.counts(compiled, side).refused()
    }

    /// What a bucket has admitted, including the batches that CPUs have not charged to it yet.
    pub fn passed(&self, bucket: &Bucket) -> Count {
        let (mut count, tag) = (Count::from(&bucket.passed), bucket.tag.get());
        let cpus = if tag == 0 { &[] } else { &self.memory.cpus[..] };
        for pending in cpus.iter().flat_map(|cpu| cpu.pools.iter().chain([&cpu.own])) {
            // The CPU may turn to another bucket while this is read.
            let (before, passed) = (pending.tag.get(), Count::from(&pending.passed));
            if [before, pending.tag.get()] == [tag; 2] {
                count += passed;
            }
        }
        count
    }

    pub fn drops_in_table(&self, bucket: &Bucket) -> Count {
        let mut count = Count::from(&bucket.dropped);
        // A CPU batches a bucket's drops only after the bucket has counted one itself.
        let cpus = if count.packets == 0 { &[] } else { &self.memory.cpus[..] };
        cpus.iter()
            .filter(|cpu| cpu.streak.tag.get() == bucket.tag.get())
            .for_each(|cpu| count += &cpu.streak.dropped);
        count
    }

    pub(super) fn interface_id(&self, index: u32) -> u32 {
        self.host.interfaces.iter().find(|it| it.0 == index).map_or(0, |it| name_id(&it.1))
    }
}
