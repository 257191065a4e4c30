//! The sizes of the tables that outlast any one policy.

use shaper_common::{
    abi::{
        defence::{MAX_SOURCE_PAGES, SOURCE_SETS_PER_PAGE},
        flows::WAYS,
        id::Id,
        state::{MAX_NODE_PAGES, NODE_SETS_PER_PAGE},
    },
    classify::MatchCache,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    pub sets: u32,
    pub matches: u32,
    pub node_sets: u32,
    pub cpus: u32,
}

impl Dimensions {
    pub fn new(max_flows: u32, cpus: u32) -> Self {
        const FEWEST_MATCHES: u32 = 1 << 12;
        let matches =
            (1 << (max_flows / 8).max(1).ilog2()).clamp(FEWEST_MATCHES, MatchCache::MAX_COUNT);
        let sets = max_flows.div_ceil(WAYS as u32);
        // Only the members of parents that are contended need a node.
        let node_pages = (sets / 2).div_ceil(NODE_SETS_PER_PAGE).clamp(1, MAX_NODE_PAGES);
        Self { sets, matches, node_sets: node_pages * NODE_SETS_PER_PAGE, cpus }
    }

    /// Defended pools remember eight sources for each flow.
    pub fn source_sets(max_flows: u32) -> u32 {
        max_flows.div_ceil(SOURCE_SETS_PER_PAGE).min(MAX_SOURCE_PAGES) * SOURCE_SETS_PER_PAGE
    }

    /// The counter slots of one side of a rule: one for each CPU, and one that only the daemon
    /// writes to.
    pub fn rule_slots(self) -> u32 {
        self.cpus + 1
    }

    /// The slots ahead of those of any rule: `rule_slots` for the host's own counters, then one for
    /// each side that sums up the removed subscribers.
    pub fn reserved_slots(self) -> u32 {
        self.rule_slots() + 2
    }

    pub fn slots_per_side(self, id: Id) -> u32 {
        if id.is_rule() { self.rule_slots() } else { 1 }
    }
}
