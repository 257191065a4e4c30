//! From the owner that a measurement names to the accounts that it counts for.

use foldhash::HashMap;
use shaper_common::abi::{id::Id, measurement::Owner, side::Side};

use super::End;
use crate::view::View;

#[derive(Clone, Copy)]
pub struct Route {
    pub id: Id,
    pub side: Side,
    pub pool: Option<usize>,
    /// Where the receiver of that side's data is.
    pub receiver: End,
}

/// It holds for one view.
#[derive(Default)]
pub struct Routes {
    /// By first slot. Finding one in the policy takes long.
    known: HashMap<u32, Option<Route>>,
    /// By pool.
    ids: Vec<Id>,
}

impl Routes {
    pub fn new(view: &View) -> Self {
        Self {
            known: HashMap::default(),
            ids: view.policy.pools.iter().map(|it| it.id()).collect(),
        }
    }

    pub fn of(&mut self, view: &View, owner: Owner) -> Option<Route> {
        let (slot, side) = owner.slot_and_side()?;
        let route = (*self.known.entry(slot).or_insert_with(|| of_slot(view, slot)))?;
        let receiver = if side == Side::In { route.receiver } else { route.receiver.other() };
        Some(Route { side, receiver, ..route })
    }

    /// A pool and those above it.
    pub fn lineage(&self, view: &View, pool: Option<usize>) -> impl Iterator<Item = (usize, Id)> {
        pool.into_iter().flat_map(|it| view.tree().lineage(it)).map(|it| (it, self.ids[it]))
    }
}

fn of_slot(view: &View, slot: u32) -> Option<Route> {
    let (entry, _) = view.entry(Id(view.memory.rules.get(slot)?.ownership.id.get()))?;
    // What comes in on a container's device is what the container sends.
    let receiver = if view.policy.is_of_a_container(entry) { End::Far } else { End::Near };
    Some(Route { id: entry.id, side: Side::In, pool: view.policy.pool_of(entry.config), receiver })
}
