//! Rules, subscribers and pools seen alike, as far as history is concerned.

use foldhash::HashSet;
use shaper_common::abi::{counters::Verdict, id::Id, side::Side};
use shaper_engine::{
    history::{Label, Row, Totals},
    view::{
        View,
        count::{Count, Counts},
    },
};
use shaper_policy::{
    Policy,
    model::{pool::Pool, subject::Kind},
};

/// Where the kernel counts for one of them.
#[derive(Clone, Copy)]
pub struct Account {
    pub id: Id,
    pub slot: u32,
}

impl Account {
    /// The accounts of the view's policy.
    pub fn all(view: &View) -> impl Iterator<Item = Self> {
        let pools = view.policy.pools.iter().zip(view.pool_slots());
        let entries = view.compiled_entries().map(|it| Self { id: Id(it.id), slot: it.slot });
        entries.chain(pools.map(|(pool, slot)| Self { id: pool.id(), slot: *slot }))
    }

    /// The accounts that have slots in memory, whichever policy gave them those.
    pub fn in_memory(view: &View) -> impl Iterator<Item = Self> {
        let entries = (0..).zip(view.memory.rules.iter().map(|it| it.ownership.id.get()));
        let pools = (0..).zip(view.memory.pools.iter().map(|it| it.ownership.id.get()));
        entries.chain(pools).filter(|(_, id)| *id != 0).map(|(slot, id)| Self { id: Id(id), slot })
    }

    fn is_pool(self) -> bool {
        Kind::of(self.id) == Kind::Pool
    }

    pub fn has_its_slot(self, view: &View) -> bool {
        let owner = match self.is_pool() {
            true => view.memory.pools.get(self.slot).map(|it| it.ownership.id.get()),
            false => view.memory.rules.get(self.slot).map(|it| it.ownership.id.get()),
        };
        owner == Some(self.id.0)
    }

    pub fn read(self, view: &View) -> Row {
        let [[a, b], [c, d]] = Side::BOTH.map(|side| self.passed_and_dropped(view, side));
        let totals = [a, b, c, d].map(|count| [count.packets, count.bytes]);
        Row { id: self.id.0, totals: Totals(bytemuck::cast(totals)) }
    }

    fn passed_and_dropped(self, view: &View, side: Side) -> [Count; 2] {
        if self.is_pool() {
            let bucket = &view.memory.pools[self.slot + side as u32].bucket;
            return [settled(|| view.passed(bucket)), settled(|| (&bucket.dropped).into())];
        }
        let slots = view.dimensions.slots_per_side(self.id);
        let first = self.slot + side as u32 * slots;
        let counts = Counts::of(&view.memory, first..first + slots);
        [counts[Verdict::Pass], counts.dropped()]
    }
}

/// Takes the highest of three readings. One that falls in the middle of an update is too low, and
/// would look like a counter that was cleared.
fn settled(read: impl Fn() -> Count) -> Count {
    (0..3).map(|_| read()).fold(Count::default(), |most, it| Count {
        packets: most.packets.max(it.packets),
        bytes: most.bytes.max(it.bytes),
    })
}

pub fn ids(policy: &Policy) -> impl Iterator<Item = Id> {
    policy.pools.iter().map(Pool::id).chain(policy.ids())
}

/// The ids in `before` that `after` lacks. It skips their common start and end, since most changes
/// touch one account.
pub fn missing(before: &[Id], after: &[Id]) -> HashSet<u64> {
    let head = before.iter().zip(after).take_while(|(a, b)| a == b).count();
    let (before, after) = (&before[head..], &after[head..]);
    let tail = before.iter().rev().zip(after.iter().rev()).take_while(|(a, b)| a == b).count();
    let mut missing = HashSet::from_iter(before[..before.len() - tail].iter().map(|id| id.0));
    for id in &after[..after.len() - tail] {
        missing.remove(&id.0);
    }
    missing
}

pub fn labels(policy: &Policy, wanted: &HashSet<u64>) -> Vec<(u64, Label)> {
    let entries = policy.entries().map(|it| (it.id, it.name, it.has_subscriber_sides()));
    let pools = policy.pools.iter().map(|it| (it.id(), &*it.name, it.has_subscriber_sides()));
    let found = pools.chain(entries).filter(|(id, ..)| wanted.contains(&id.0)).take(wanted.len());
    found
        .map(|(id, name, has_subscriber_sides)| {
            (id.0, Label { name: name.into(), has_subscriber_sides })
        })
        .collect()
}
