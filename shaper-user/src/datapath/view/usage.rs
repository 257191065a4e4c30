//! Finds what keys have used of their quotas, wherever that is kept.

use foldhash::HashMap;
use shaper_common::{
    abi::{
        compiled_policy::{CompiledAction, CompiledEntry},
        key::{Field, Key},
        time::Ticks,
    },
    decide::Side,
    quota::{self, Allowance, Usage},
};

use super::View;
use crate::policy::{PolicyEntry, model::calendar::Terms};

/// A rule or subscriber that has a quota.
#[derive(Clone, Copy)]
pub struct Holder<'a> {
    view: &'a View,
    pub entry: PolicyEntry<'a>,
    compiled: CompiledEntry,
    terms: &'a Terms,
}

impl View {
    pub fn holders(&self) -> impl Iterator<Item = Holder<'_>> {
        self.entries().filter_map(|(entry, compiled)| self.holder(entry, compiled))
    }

    pub fn holder<'a>(
        &'a self,
        entry: PolicyEntry<'a>,
        compiled: CompiledEntry,
    ) -> Option<Holder<'a>> {
        Some(Holder { view: self, entry, compiled, terms: entry.config.extras.quota.as_ref()? })
    }

    /// Every usage whose period is running, with its label. That of an entry's only usage is blank.
    pub fn usages(&self, now: Ticks) -> impl Iterator<Item = (Holder<'_>, Key, &Usage)> {
        let mut by_label = HashMap::<_, Vec<_>>::default();
        for holder in self.holders().filter(Holder::is_keyed) {
            by_label.entry(holder.compiled.id & Field::OWNER.all_ones()).or_default().push(holder);
        }
        let shelves = self.memory.shelves.iter().flat_map(|table| table.iter());
        let slots =
            shelves.flat_map(|shelf| shelf.tags.iter().zip(&shelf.usages).zip(&shelf.labels));
        let keyed = slots.filter(move |((_, usage), _)| usage.ends_at.get() > now).filter_map(
            move |((tag, usage), label)| {
                let label = label.get();
                let holder = by_label
                    .get(&label.get(Field::OWNER))?
                    .iter()
                    .find(|it| it.tag(&label).0 == tag.get())?;
                Some((*holder, label, usage))
            },
        );
        let own = self
            .holders()
            .filter(|holder| !holder.is_keyed())
            .map(|holder| (holder, Key::default(), holder.own_usage()));
        own.chain(keyed)
            .filter(move |(holder, _, usage)| usage.is_running(&holder.allowance(), now))
    }
}

impl<'a> Holder<'a> {
    pub fn is_keyed(&self) -> bool {
        self.entry.config.plans[0].has(CompiledAction::PER_FLOW)
    }

    fn with_side<T>(&self, read: impl FnOnce(Side) -> T) -> T {
        let image = self.view.image();
        read(Side::new(&image, self.view.header(), &self.compiled, 0).expect("an entry has plans"))
    }

    pub fn allowance(&self) -> Allowance {
        let stages = self.with_side(|side| side.plan.stages);
        self.view.header().stages.get(&self.view.image(), stages).expect("a quota is a stage").quota
    }

    /// What has been used of the allowance and its grants, from 0 to 1.
    pub fn share_used(&self, usage: &Usage) -> f64 {
        usage.used.get() as f64 / (self.terms.quota.amount.units + usage.granted.get()) as f64
    }

    /// The label of the flow that a packet with this key belongs to.
    pub fn label(&self, flow: &Key) -> Key {
        if self.is_keyed() { self.with_side(|side| side.label(flow)) } else { Key::default() }
    }

    fn tag(&self, label: &Key) -> shaper_common::flows::Tag {
        self.with_side(|side| side.quota_tag(self.view.header(), label))
    }

    fn own_usage(&self) -> &'a Usage {
        &self.view.memory[self.compiled.account].usage
    }

    /// With a time to `enter` it at, a key that has no usage yet gets one, if there is room.
    pub fn usage(&self, label: &Key, enter: Option<Ticks>) -> Option<&'a Usage> {
        if !self.is_keyed() {
            return Some(self.own_usage());
        }
        let (table, tag) = (self.view.memory.shelves.as_ref()?, self.tag(label));
        let shelves =
            quota::shelves_of(tag, table.len().ilog2()).map(|index| &table[index as usize]);
        let observes = self.entry.config.plans[0].has(CompiledAction::OBSERVE);
        quota::find(shelves, tag)
            .or_else(|| quota::enter(shelves, tag, || *label, enter?, observes))
    }
}
