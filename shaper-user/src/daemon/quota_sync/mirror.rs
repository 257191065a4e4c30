//! The copy in memory of what the kernel has counted. It has no clock of its own.

use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use shaper_common::{
    abi::{
        id::Id,
        key::Mask,
        quota::Usage,
        time::{TICKS_PER_MS, Ticks},
    },
    limiter::usage::Reading,
};
use shaper_engine::view::{View, usage::Holder};
use shaper_policy::model::calendar::Moment;

use super::calendar;
use crate::state::quota_store::{Name, QuotaStore, Record, Saved};

#[derive(Default)]
pub struct Mirror {
    /// `None` until a policy has had a quota, and the saved use has been read.
    pub records: Option<HashMap<Name, Record>>,
    pub unsaved: HashSet<Name>,
    pub in_force: Option<Arc<View>>,
    /// The table may hold keys of the next policy, which must not be swept away.
    pub is_switching: bool,
    /// What was unsaved is on its way to the disk, and may not get there.
    pub is_writing: bool,
    /// The wall clock that the ends of the periods go by, once they have been checked against one.
    clock: Option<Moment>,
}

/// A quota goes on for as long as its rule and its scope stay the same.
fn identity(Holder { entry, .. }: Holder) -> (Id, Mask) {
    (entry.id, entry.config.scope.mask())
}

/// The kernel rounds an end, and no two compilations read the clocks quite alike.
fn is_same_end(one: Ticks, other: Ticks) -> bool {
    one.abs_diff(other) < TICKS_PER_MS
}

impl Mirror {
    /// Gives the quotas that are new in `next` what they had used.
    pub fn restore(&mut self, store: &QuotaStore, next: &View, now: Moment) -> Result<()> {
        let restored = self.in_force.iter().filter(|_| self.records.is_some());
        let known: HashSet<_> = restored.flat_map(|view| view.holders()).map(identity).collect();
        let new = next.holders().filter(|it| !known.contains(&identity(*it)));
        let holders: HashMap<_, _> = new.map(|it| (it.entry.id, it)).collect();
        if holders.is_empty() {
            return Ok(());
        }
        let mut kept = None;
        if self.records.is_none() {
            let running =
                next.usages(now.ticks).map(|(it, label, _)| Name::new(it.entry.id, label));
            let Saved { records, interfaces, counted_on } = store.load(running, now)?;
            interfaces.iter().for_each(|name| next.memory.names.learn(name));
            (self.records, self.clock, kept) = (Some(records), None, counted_on);
        }
        for (name, Record { reading, .. }) in self.records.iter().flatten() {
            let holder = holders.get(&name.id()).filter(|it| it.label(&name.label) == name.label);
            let Some(holder) = holder.filter(|_| reading.ends_at > now.ticks) else { continue };
            let mut lacks_it = kept.as_ref().is_some_and(|kept| !kept.contains(name));
            let usage = holder.enter(&name.label, now.ticks, |usage| {
                usage.write(*reading);
                lacks_it = false;
            });
            let in_packets = reading.schedule & Usage::IN_PACKETS != 0;
            if let Some(usage) =
                usage.filter(|it| lacks_it && it.period().in_packets() == in_packets)
            {
                usage.used.add(reading.used);
                usage.granted.add(reading.granted);
            }
        }
        Ok(())
    }

    pub fn switch_to(&mut self, view: Option<&Arc<View>>, now: Moment) {
        let quotas = |view: &View| Vec::from_iter(view.holders().map(identity));
        let has_stepped = |view: &Arc<View>| {
            self.clock.is_none_or(|it| calendar::has_stepped(it, view.compiled_at))
        };
        // Reading every key takes a while, and most changes leave the quotas alone.
        let have_changed = self.in_force.as_deref().map(quotas) != view.map(|view| quotas(view))
            || view.is_some_and(has_stepped);
        if have_changed {
            self.read_kernel(now.ticks);
        }
        (self.in_force, self.is_switching) = (view.cloned(), false);
        if have_changed {
            self.follow_calendar(now);
            self.sweep(now.ticks);
        }
    }

    pub fn read_kernel(&mut self, now: Ticks) {
        let Some((view, records)) = self.in_force.as_ref().zip(self.records.as_mut()) else {
            return;
        };
        for (holder, label, usage) in view.usages(now) {
            let (name, reading) = (Name::new(holder.entry.id, label), usage.read());
            let known =
                records.get(&name).filter(|it| is_same_end(it.reading.ends_at, reading.ends_at));
            let due = known.map_or_else(|| view.compiled_at.wall_at(reading.ends_at), |it| it.due);
            let record = Record { reading, due };
            if records.insert(name, record) != Some(record) {
                self.unsaved.insert(name);
            }
        }
        let ended = records.extract_if(|_, it| it.reading.ends_at <= now);
        self.unsaved.extend(ended.map(|(name, _)| name));
    }

    /// Puts the end of each calendar period on the calendar of the view in force. A period of fixed
    /// length keeps its end, which only has another time on the wall clock.
    pub fn follow_calendar(&mut self, now: Moment) {
        self.read_kernel(now.ticks);
        let Some(view) = &self.in_force else { return };
        self.clock = Some(view.compiled_at);
        for (holder, label, usage) in view.usages(0) {
            let (name, allowance) = (Name::new(holder.entry.id, label), holder.allowance());
            // Its next packet gives it an end on the new schedule.
            if !usage.is_on_schedule(&allowance) {
                continue;
            }
            let (end, is_fixed) = (usage.period().end(), allowance.ends[0] == 0);
            let Some(record) = self.records.as_mut().and_then(|it| it.get_mut(&name)) else {
                if !is_fixed && end <= now.ticks {
                    usage.move_end(calendar::end_of_finished(&allowance, end, now));
                }
                continue;
            };
            let before = *record;
            if is_fixed {
                record.due = now.wall_at(end);
            } else {
                let new_end = calendar::end_of_running(&allowance, record.due, now);
                if !is_same_end(end, new_end) {
                    usage.move_end(new_end);
                    record.reading.ends_at = new_end;
                }
            }
            self.unsaved.extend((*record != before).then_some(name));
        }
    }

    /// Brings every end forward by the `time` for which the kernel's clock has stood still.
    pub fn skip(&mut self, time: Ticks, now: Ticks) {
        self.read_kernel(now);
        for (.., usage) in self.in_force.iter().flat_map(|view| view.usages(0)) {
            usage.move_end(usage.period().end().saturating_sub(time));
        }
        for (_, Record { reading, .. }) in self.records.iter_mut().flatten() {
            reading.ends_at = reading.ends_at.saturating_sub(time);
        }
    }

    /// A key that has been reset gives its slot up, once the disk knows of that.
    pub fn sweep(&mut self, now: Ticks) {
        let Some((view, records)) =
            self.in_force.as_ref().zip(self.records.as_mut()).filter(|_| !self.is_switching)
        else {
            return;
        };
        let is_blank = |it: &Reading| it.used == 0 && it.granted == 0;
        let is_saved = |name: &Name| !self.is_writing && !self.unsaved.contains(name);
        let blank = records.iter().filter(|(name, it)| is_blank(&it.reading) && is_saved(name));
        let spare: HashSet<_> = blank.map(|(name, _)| *name).collect();
        view.sweep_quotas(now, |holder, label, usage| {
            is_blank(&usage.read()) && spare.contains(&Name::new(holder.entry.id, *label))
        });
        for name in spare.into_iter().filter(|name| name.label != Default::default()) {
            records.remove(&name);
            self.unsaved.insert(name);
        }
    }
}
