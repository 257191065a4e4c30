//! Finds what keys have used of their quotas, wherever that is kept, and looks after their table.

use foldhash::HashMap;
use shaper_common::{
    abi::{
        compiled_policy::CompiledEntry,
        flows::{Label, Tag},
        id::Id,
        key::{Field, Key},
        quota::{Allowance, QuotaSet, SLOTS, Usage},
        side::Side,
        time::Ticks,
        word::Word,
    },
    classify::Matched,
    limiter::{
        quota_table::{self, Entry, Newcomer},
        usage::Reading,
    },
};
use shaper_policy::{PolicyEntry, model::calendar::Terms};

use super::whole::View;

/// Which period or flow of an older record has been carried into a newer one, and how much of it.
pub type Carried = [Word; 2];

/// A rule or subscriber that has a quota.
#[derive(Clone, Copy)]
pub struct Holder<'a> {
    view: &'a View,
    pub entry: PolicyEntry<'a>,
    compiled: CompiledEntry,
    terms: &'a Terms,
}

/// The holders of quotas. Those with a quota for each key are found by the bits of their id that a
/// label keeps, and the others by their whole id.
pub struct Holders<'a>(HashMap<u64, Vec<Holder<'a>>>);

impl<'a> Holders<'a> {
    pub fn of(view: &'a View) -> Self {
        let mut holders = HashMap::<_, Vec<_>>::default();
        for holder in view.holders() {
            let mask = if holder.is_keyed() { Field::OWNER.all_ones() } else { u64::MAX };
            holders.entry(holder.compiled.id & mask).or_default().push(holder);
        }
        Self(holders)
    }

    /// Finds the holder of a slot. Its label must hash to its tag, since it may be half written or
    /// left from an earlier policy.
    pub fn identify(&self, tag: u64, label: &Key) -> Option<Holder<'a>> {
        let mut candidates = self.0.get(&label.get(Field::OWNER))?.iter();
        candidates.find(|it| it.is_keyed() && it.tag(label).0 == tag & !QuotaSet::ENTERING).copied()
    }

    pub fn unkeyed(&self, id: Id) -> Option<Holder<'a>> {
        self.0.get(&id.0)?.iter().find(|it| !it.is_keyed()).copied()
    }
}

/// The tag, usage and label of each slot.
pub fn slots_of(table: &[QuotaSet]) -> impl Iterator<Item = (&Word, &Usage, &Label)> {
    table.iter().flat_map(|set| {
        (0..SLOTS).map(|slot| (&set.tags[slot], &set.usages[slot], &set.labels[slot]))
    })
}

impl View {
    pub fn holders(&self) -> impl Iterator<Item = Holder<'_>> {
        let entries = self.policy.has_quotas().then(|| self.entries());
        entries.into_iter().flatten().filter_map(|(entry, compiled)| self.holder(entry, compiled))
    }

    pub fn holder<'a>(
        &'a self,
        entry: PolicyEntry<'a>,
        compiled: CompiledEntry,
    ) -> Option<Holder<'a>> {
        Some(Holder { view: self, entry, compiled, terms: entry.config.extras.quota.as_ref()? })
    }

    fn quota_slots(&self) -> impl Iterator<Item = (&Word, &Usage, &Label)> {
        self.memory
            .quotas
            .iter()
            .flat_map(|table| slots_of(table))
            .filter(|(tag, ..)| tag.get() != 0)
    }

    /// Every usage whose period is running, with its label. That of an entry's only usage is blank.
    pub fn usages(&self, now: Ticks) -> impl Iterator<Item = (Holder<'_>, Key, &Usage)> {
        let holders = Holders::of(self);
        let keyed = self.quota_slots().filter(move |(_, usage, _)| usage.period().end() > now);
        let keyed = keyed.filter_map(move |(tag, usage, label)| {
            let label = label.get();
            Some((holders.identify(tag.get(), &label)?, label, usage))
        });
        let own = self
            .holders()
            .filter(|holder| !holder.is_keyed())
            .map(|holder| (holder, Key::default(), holder.own_usage()));
        own.chain(keyed)
            .filter(move |(holder, _, usage)| usage.is_running(&holder.allowance(), now))
    }

    /// Frees the slots of keys that have no rule or no running period, and those that `is_spare`.
    /// Then it counts what each rule holds. This view must be the one in force.
    pub fn sweep_quotas(&self, now: Ticks, is_spare: impl Fn(Holder, &Key, &Usage) -> bool) {
        let (holders, mut counts) = (Holders::of(self), HashMap::<u64, u64>::default());
        for (tag, usage, label) in self.quota_slots() {
            let (seen, period, label) = (tag.get(), usage.period(), label.get());
            let holder = holders.identify(seen, &label);
            let is_needed =
                holder.is_some_and(|it| period.end() > now && !is_spare(it, &label, usage));
            if let Some(holder) = holder.filter(|_| is_needed) {
                *counts.entry(holder.compiled.id).or_default() += 1;
            } else if seen & QuotaSet::ENTERING == 0 && tag.replace(seen, seen | QuotaSet::ENTERING)
            {
                // Nobody else can take it now, but its own key may just have begun a new period.
                let is_ended = usage.period.replace(period.0, period.number());
                tag.set(if is_ended { 0 } else { seen });
            }
        }
        let (mut all, mut enforced) = (0, 0);
        for holder in self.holders().take(self.policy.rules.len()).filter(Holder::is_keyed) {
            let count = counts.get(&holder.compiled.id).copied().unwrap_or_default();
            self.state(holder.compiled, Side::In).quota_keys.set(count);
            (all, enforced) =
                (all + count, enforced + if holder.entry.config.observe { 0 } else { count });
        }
        self.memory.host[0].quota_keys.set(all);
        self.memory.host[0].enforced_quota_keys.set(enforced);
    }

    /// Whether a rule's new keys find no slot.
    pub fn is_quota_table_full(&self) -> bool {
        let header = self.header();
        self.memory.host[0].enforced_quota_keys.get() >= header.quota_keys.into()
            && self.memory.quotas.is_some()
    }

    /// Carries over what a table of another size has counted since the last call, and gives the
    /// number of keys that have found no room.
    pub fn carry_quotas(&self, old: &[QuotaSet], carried: &[Carried], now: Ticks) -> usize {
        let holders = Holders::of(self);
        let running =
            slots_of(old).zip(carried).filter(|((_, usage, _), _)| usage.period().end() > now);
        let outcomes = running.filter_map(|((tag, usage, label), carried)| {
            Some(holders.identify(tag.get(), &label.get())?.carry(
                &label.get(),
                usage.read(),
                carried,
                now,
            ))
        });
        outcomes.filter(|has_room| !has_room).count()
    }
}

impl<'a> Holder<'a> {
    pub fn is_keyed(&self) -> bool {
        self.entry.config.has_keyed_quota()
    }

    fn with_side<T>(&self, read: impl FnOnce(Matched) -> T) -> T {
        let blocks = self.view.compiled();
        read(
            Matched::new(&blocks, self.view.header(), &self.compiled, Side::In)
                .expect("an entry has actions"),
        )
    }

    pub fn allowance(&self) -> Allowance {
        let stages = self.with_side(|side| side.action.stages);
        self.view
            .header()
            .stages
            .get(&self.view.compiled(), stages)
            .expect("a quota is a stage")
            .quota
    }

    /// What has been used of the allowance and its grants, from 0 to 1.
    pub fn share_used(&self, usage: &Usage) -> f64 {
        usage.used() as f64 / (self.terms.quota.amount.units + usage.granted.get()) as f64
    }

    /// The label of the flow that a packet with this key belongs to.
    pub fn label(&self, flow: &Key) -> Key {
        if self.is_keyed() { self.with_side(|side| side.label(flow)) } else { Key::default() }
    }

    fn tag(&self, label: &Key) -> Tag {
        self.with_side(|side| side.quota_tag(self.view.header(), label))
    }

    fn own_usage(&self) -> &'a Usage {
        &self.view.state(self.compiled, Side::In).usage
    }

    pub fn usage(&self, label: &Key) -> Option<&'a Usage> {
        if !self.is_keyed() {
            return Some(self.own_usage());
        }
        let tag = self.tag(label);
        let sets = self.view.memory.quota_sets(tag)?;
        let (set, slot) = quota_table::locate(sets, quota_table::find(sets, tag)?);
        Some(&set.usages[slot])
    }

    /// Gives a key's usage, if there is room for it. `begin` has to start a period, and is called
    /// unless one is running.
    pub fn enter(&self, label: &Key, now: Ticks, begin: impl FnOnce(&Usage)) -> Option<&'a Usage> {
        let running = |usage: &'a Usage| {
            (usage.period().end() <= now).then(|| begin(usage));
            usage
        };
        if !self.is_keyed() {
            return Some(running(self.own_usage()));
        }
        let tag = self.tag(label);
        let sets = self.view.memory.quota_sets(tag)?;
        let newcomer = Newcomer { tag, owner: label.get(Field::OWNER), may_grow: true, now };
        let mut attempts = std::iter::repeat_with(|| newcomer.enter(sets));
        let (_, position) = attempts
            .find(|(entry, _)| *entry != Entry::Contended)
            .filter(|it| it.0 != Entry::Full)?;
        let (set, slot) = quota_table::locate(sets, position);
        let usage = running(&set.usages[slot]);
        // A daemon that was killed here has left its entry to be completed, too.
        if set.tags[slot].get() == tag.0 | QuotaSet::ENTERING {
            set.admit(slot, tag, label);
        }
        Some(usage)
    }

    /// Adds what an older record of the key has counted since the last call. Tells whether there was room.
    pub fn carry(&self, label: &Key, old: Reading, [period, used]: &Carried, now: Ticks) -> bool {
        let Some(usage) = self.enter(label, now, |usage| usage.write(Reading { used: 0, ..old }))
        else {
            return false;
        };
        let already = if period.get() == old.ends_at { used.get() } else { 0 };
        usage.used.add(old.used.saturating_sub(already));
        used.set(old.used.max(already));
        period.set(old.ends_at);
        true
    }
}
