//! Which slots belong to which rule, subscriber or pool.
//!
//! The first slot of each carries its owner's id, so a daemon that takes over learns this from the
//! slots themselves, at whatever moment the last one died.

use bytemuck::Zeroable;
use foldhash::{HashMap, HashSet};
use shaper_common::{
    abi::{
        ban::STRIKE_SETS, compiled_policy::CompiledAction, connection::connection_sets,
        counters::Counter, id::Id, side::Side,
    },
    limiter::quota_table,
};
use shaper_policy::{
    Policy,
    compile::{Dimensions, Slots},
    model::pool::Pool,
};

use super::{
    region::Words,
    tables::{Lengths, Memory},
};

pub struct SlotAllocator {
    entries: Runs,
    pools: Runs,
}

/// The slots that a policy has, or will get.
pub struct Allotment {
    pub slots: Slots,
    pub lengths: Lengths,
    /// The entries and the pools that have no slots yet, each with its first slot to be.
    newcomers: [Vec<(Id, u32)>; 2],
}

impl SlotAllocator {
    pub fn new(dimensions: Dimensions) -> Self {
        let runs = |reserved: u32| Runs {
            dimensions,
            firsts: HashMap::default(),
            taken: vec![true; reserved as usize],
        };
        Self { entries: runs(dimensions.reserved_slots()), pools: runs(0) }
    }

    pub fn read(memory: &Memory, dimensions: Dimensions) -> Self {
        let mut allocator = Self::new(dimensions);
        allocator.entries.learn(memory.rules.iter().map(|state| state.ownership.id.get()));
        allocator.pools.learn(memory.pools.iter().map(|state| state.ownership.id.get()));
        allocator
    }

    pub fn allot(&self, policy: &Policy) -> Allotment {
        let mut newcomers = [Vec::new(), Vec::new()];
        let (entries, slots) = self.entries.allot(policy.ids(), &mut newcomers[0]);
        let (pools, pool_slots) =
            self.pools.allot(policy.pools.iter().map(Pool::id), &mut newcomers[1]);
        let (follows, node_sets) =
            (policy.follows_connections(), self.entries.dimensions.node_sets);
        let defends = policy.pools.iter().any(Pool::is_defended);
        let has_nodes = follows || policy.has(CompiledAction::FAIR | CompiledAction::POOL);
        let has_quota_keys = policy.rules.iter().any(|rule| rule.config.has_keyed_quota());
        let lengths = Lengths {
            slots,
            pool_slots,
            node_sets: if has_nodes { node_sets } else { 0 },
            connection_sets: if follows { connection_sets(node_sets) } else { 0 },
            rings: policy.measures_any().into(),
            defenders: if defends { pool_slots } else { 0 },
            source_sets: if defends {
                Dimensions::source_sets(policy.settings.max_flows)
            } else {
                0
            },
            strike_sets: if policy.has(CompiledAction::BANS) { STRIKE_SETS } else { 0 },
            quota_order: has_quota_keys
                .then(|| quota_table::order_for(policy.settings.max_quota_keys)),
        };
        Allotment { slots: Slots { entries, pools }, lengths, newcomers }
    }

    /// Clears the slots of new entries and pools, and writes their owners' ids into them.
    pub fn open(
        &mut self,
        Allotment { newcomers: [entries, pools], .. }: &Allotment,
        memory: &Memory,
    ) {
        for &(id, first) in entries {
            for slot in first..first + self.entries.len_of(id) {
                memory.rules[slot].copy_from(&Zeroable::zeroed());
                memory.counters.iter().for_each(|plane| plane[slot].copy_from(&Zeroable::zeroed()));
            }
            memory.rules[first].ownership.id.set(id.0);
            self.entries.enter(id, first);
        }
        for &(id, first) in pools {
            for slot in first..first + 2 {
                memory.pools[slot].copy_from(&Zeroable::zeroed());
                memory.defenders.get(slot).inspect(|it| it.copy_from(&Zeroable::zeroed()));
            }
            memory.pools[first].ownership.id.set(id.0);
            self.pools.enter(id, first);
        }
    }

    /// Frees the slots of all that `policy` lacks. Call it only once no packet can reach those any
    /// more.
    pub fn keep_only(&mut self, policy: &Policy, memory: &Memory) {
        for (id, first) in self.entries.keep_only(|| policy.ids()) {
            memory.rules[first].ownership.id.set(0);
            // The sum over all subscribers is a counter too, and must not go back.
            for side in Side::BOTH.into_iter().filter(|_| id.is_subscriber()) {
                for counter in Counter::all() {
                    let slots = [first, self.entries.dimensions.rule_slots()];
                    let [from, to] = slots.map(|slot| memory.tally(slot + side as u32, counter));
                    let [packets, bytes] = [&from.packets, &from.bytes]
                        .map(|it| it.fetch_add(it.get().wrapping_neg()));
                    to.add(packets, bytes);
                }
            }
        }
        for (_, first) in self.pools.keep_only(|| policy.pools.iter().map(Pool::id)) {
            memory.pools[first].ownership.id.set(0);
        }
    }
}

/// The runs of slots in one array.
struct Runs {
    dimensions: Dimensions,
    firsts: HashMap<Id, u32>,
    taken: Vec<bool>,
}

impl Runs {
    fn learn(&mut self, ids: impl Iterator<Item = u64>) {
        for (slot, id) in (0..).zip(ids).filter(|(_, id)| *id != 0) {
            self.enter(Id(id), slot);
        }
    }

    /// Gives the first slot of each, and how many slots there must be.
    fn allot(
        &self,
        ids: impl Iterator<Item = Id>,
        newcomers: &mut Vec<(Id, u32)>,
    ) -> (Vec<u32>, u32) {
        let (mut cursor, mut end) = (0, self.taken.len());
        let firsts = ids.map(|id| {
            self.firsts.get(&id).copied().unwrap_or_else(|| {
                let len = self.len_of(id) as usize;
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
        (firsts.collect(), end as u32)
    }

    /// Frees the slots of all other ids, and gives those ids with their first slots.
    fn keep_only<I: Iterator<Item = Id>>(&mut self, ids: impl Fn() -> I) -> Vec<(Id, u32)> {
        if self.firsts.len() == ids().count() {
            return Vec::new();
        }
        let kept: HashSet<_> = ids().collect();
        let gone = Vec::from_iter(self.firsts.extract_if(|id, _| !kept.contains(id)));
        gone.iter().for_each(|(id, first)| self.mark(*id, *first, false));
        gone
    }

    fn enter(&mut self, id: Id, first: u32) {
        self.firsts.insert(id, first);
        self.mark(id, first, true);
    }

    fn mark(&mut self, id: Id, first: u32, taken: bool) {
        let end = (first + self.len_of(id)) as usize;
        self.taken.resize(self.taken.len().max(end), false);
        self.taken[first as usize..end].fill(taken);
    }

    fn len_of(&self, id: Id) -> u32 {
        2 * self.dimensions.slots_per_side(id)
    }
}
