//! Takes over the pinned state of the first release, while its programs go on limiting.
//!
//! 1. The new maps get the old secret, so that every key keeps its tag, and the new policy.
//! 2. [`Migration::catch_up`] carries the levels of buckets and the use of quotas over.
//! 3. Each hook gets the new program.
//! 4. [`Migration::finish`] carries over what the old programs did meanwhile, and the counters. Then
//!    the old maps go.
//!
//! How much of each word has been carried is pinned too, so any step can be repeated
//! after a crash.

mod v1;

use anyhow::Result;
use foldhash::HashMap;
use shaper_common::{
    abi::{
        bucket::{Bucket, Revision, Stamp},
        compiled_policy::CompiledEntry,
        counters::Counter,
        flows::Tag,
        id::Id,
        key::{Key, Secret},
        side::Side,
        tally::{PackedTally, Tally},
        time::Ticks,
        word::Word,
    },
    limiter::bucket::advance,
};
use shaper_engine::{
    clock::now,
    memory::region::Region,
    view::{
        View,
        usage::{Carried, Holders},
    },
};
use shaper_policy::model::pool::Pool;

use super::bpf::{
    pinned::{Pinned, Shape},
    pins::Pins,
    sys::MAPPABLE,
};

pub struct Migration {
    old: v1::State,
    /// One for each old bucket and usage, in the order in which `catch_up` meets them.
    carried: Region<Carried>,
    pins: Pins,
}

/// What an old account has become.
enum Heir {
    Entry(CompiledEntry),
    Pool(u32),
}

impl Migration {
    /// There is none unless the first release has left a policy in force.
    pub fn open(pins: &Pins, pinned: &Pinned) -> Result<Option<Self>> {
        let Some(folder) = pins.first_layout() else { return Ok(None) };
        let old_pins = Pinned::new(Some(folder));
        let Some(old) = v1::State::open(&old_pins)? else {
            return pins.retire_first_layout().map(|()| None);
        };
        if let Some(secret) = old_pins.open("secret", Shape::array::<Secret>(1))? {
            pinned.keep("secret", &secret)?;
        }
        let len =
            old.flow_slots().count() + old.quota_slots().count() + 2 * old.accounts.iter().count();
        let (name, shape) = (format!("carried-{len}"), Shape::array::<Carried>(len as u32));
        // It says what is in the new maps, and so goes if they do.
        let carried =
            Region::of_map(pinned.open_or_create(&name, shape, MAPPABLE, |_| Ok(()))?.fd(), len)?;
        Ok(Some(Self { old, carried, pins: pins.clone() }))
    }

    pub fn catch_up(&self, view: &View) {
        let (now, mut carried) = (now(), self.carried.iter());
        for ((old, label), carried) in self.old.flow_slots().zip(carried.by_ref()) {
            let slot = |revision| view.memory.flow_slot(Tag(old.tag.get()), revision, label, now);
            if let Some(new) = self.old.revision_of(old).and_then(slot) {
                self.carry_level(old, new, carried, now);
            }
        }
        let holders = Holders::of(view);
        for ((tag, usage, label), carried) in self.old.quota_slots().zip(carried.by_ref()) {
            if let Some(holder) =
                holders.identify(tag, &label.get()).filter(|_| usage.read().ends_at > now)
            {
                holder.carry(&label.get(), usage.read(), carried, now);
            }
        }
        let (carried, heirs) = (carried.as_slice(), heirs(view));
        for (id, first) in self.old.owners() {
            for side in 0..2 {
                let index = first + side * self.old.accounts_per_side(id);
                let new = match heirs.get(&id) {
                    Some(Heir::Entry(entry)) => {
                        &view.memory.rules[view.slot(*entry, Side::from_bit(side))].bucket
                    }
                    Some(Heir::Pool(slot)) => &view.memory.pools[slot + side].bucket,
                    None => continue,
                };
                self.carry_level(
                    &self.old.accounts[index].bucket,
                    new,
                    &carried[2 * index as usize],
                    now,
                );
            }
            let usage = self.old.accounts[first].usage.read();
            if let Some(holder) = holders.unkeyed(id).filter(|_| usage.ends_at > now) {
                holder.carry(&Key::default(), usage, &carried[2 * first as usize + 1], now);
            }
        }
    }

    /// Call this once the last old program has returned.
    pub fn finish(self, view: &View, pinned: &Pinned) -> Result<()> {
        self.catch_up(view);
        for (old, _) in self.old.flow_slots() {
            let tag = Tag(old.tag.get());
            view.memory
                .flow_set(tag)
                .find(tag)
                .filter(|_| tag.0 != 0)
                .inspect(|new| move_tallies(old, new));
        }
        let (dimensions, heirs) = (view.dimensions, heirs(view));
        let move_account = |from: u32, slot: u32| {
            for (counter, old) in Counter::all().zip(&self.old.accounts[from].tallies) {
                move_tally(old, |[packets, bytes]| {
                    view.memory.tally(slot, counter).add(packets, bytes)
                });
            }
        };
        (0..self.old.cpus).for_each(|cpu| move_account(cpu, dimensions.cpus));
        (0..2).for_each(|side| move_account(self.old.cpus + side, dimensions.rule_slots() + side));
        for (id, first) in self.old.owners() {
            let per_side = self.old.accounts_per_side(id);
            for (index, side) in (0..2 * per_side).map(|offset| (first + offset, offset / per_side))
            {
                let account = &self.old.accounts[index];
                match heirs.get(&id) {
                    Some(Heir::Entry(entry)) => {
                        let slot = view.slot(*entry, Side::from_bit(side));
                        move_account(index, slot + dimensions.slots_per_side(id) - 1);
                        move_tallies(&account.bucket, &view.memory.rules[slot].bucket);
                        let tag = Tag(account.streak.tag.get());
                        let flow = view.memory.flow_set(tag).find(tag);
                        flow.inspect(|flow| {
                            move_tally(&account.streak.dropped, |count| {
                                flow.dropped.add_many(count)
                            })
                        });
                    }
                    Some(Heir::Pool(slot)) => {
                        let pool = &view.memory.pools[slot + side];
                        move_tallies(&account.bucket, &pool.bucket);
                        pool.signals
                            .iter()
                            .zip(account.signals())
                            .for_each(|(new, old)| new.set(old.get()));
                    }
                    None if id.is_subscriber() => {
                        move_account(index, dimensions.rule_slots() + side)
                    }
                    None => {}
                }
            }
        }
        self.pins.retire_first_layout()?;
        forget_progress(pinned)
    }

    fn carry_level(&self, old: &Bucket, new: &Bucket, [tag, until]: &Carried, now: Ticks) {
        let Some(revision) = self.old.revision_of(old) else { return };
        let (stamp, empty_at) =
            (Stamp(old.stamp.get()).with_revision(revision), old.empty_at.get());
        if new.empty_at.get() == 0 {
            new.stamp.set(stamp.0 & !Stamp::LIMITED);
            new.empty_at.set(empty_at.min(now));
        }
        let already = if tag.get() == old.tag.get() { until.get() } else { 0 };
        if Stamp(new.stamp.get()).revision() == revision {
            if let charged @ 1.. = empty_at.saturating_sub(already.max(now)) {
                advance(&new.empty_at, charged, now);
            }
            if revision.has(Revision::CEILING) && old.second.get() > new.second.get() {
                new.second.set(old.second.get());
            }
        }
        until.set(empty_at);
        tag.set(old.tag.get());
    }
}

/// Also after a crash right at the end of a migration.
pub fn forget_progress(pinned: &Pinned) -> Result<()> {
    pinned
        .numbered("carried-")
        .into_iter()
        .try_for_each(|len| pinned.remove(&format!("carried-{len}")))
}

fn heirs(view: &View) -> HashMap<Id, Heir> {
    let pools = view
        .policy
        .pools
        .iter()
        .map(Pool::id)
        .zip(view.pool_slots().iter().copied().map(Heir::Pool));
    view.entries().map(|(entry, compiled)| (entry.id, Heir::Entry(compiled))).chain(pools).collect()
}

/// The old tally is cleared, so that it is not counted again after a crash.
fn move_tally(old: &Tally, add: impl FnOnce([u64; 2])) {
    add([&old.packets, &old.bytes].map(Word::get));
    old.packets.set(0);
    old.bytes.set(0);
}

fn move_tallies(old: &Bucket, new: &Bucket) {
    let move_one = |old: &PackedTally, new: &PackedTally| {
        new.add_many(old.get());
        old.clear();
    };
    move_one(&old.passed, &new.passed);
    move_one(&old.dropped, &new.dropped);
}
