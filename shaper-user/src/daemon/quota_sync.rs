//! Keeps what keys have used of their quotas, for when the kernel has forgotten it.
//!
//! The kernel's count is the true one for as long as it exists. A copy in memory stands between it
//! and the disk, so a change of policy never waits for a write, and a rule that is removed and added
//! again finds its use at once. A copy is read back only into a usage whose period is not running.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use shaper_common::{
    abi::{
        counters::HostCounter,
        id::Id,
        key::{Field, Mask},
        time::{TICKS_PER_MS, Ticks},
    },
    limiter::usage::Reading,
};
use shaper_datapath::SwitchObserver;
use shaper_engine::{
    clock,
    clock::{moment, now},
    report::status::QuotaStatus,
    view::{View, usage::Holder},
};
use tracing::{info, warn};

use super::{journal, mutex::lock, not_saved::NotSaved};
use crate::state::quota_store::{Name, QuotaStore, Saved};

const PERIOD: Duration = Duration::from_secs(1);

pub struct QuotaSync {
    store: QuotaStore,
    mirror: Mutex<Mirror>,
    /// Held from reading the copy until that is on the disk.
    saving: Mutex<()>,
    status: Mutex<QuotaStatus>,
}

#[derive(Default)]
struct Mirror {
    /// `None` until a policy has had a quota.
    records: Option<HashMap<Name, Reading>>,
    unsaved: HashSet<Name>,
    in_force: Option<Arc<View>>,
    /// The table may hold keys of the next policy, which must not be swept away.
    is_switching: bool,
    /// What was unsaved is on its way to the disk, and may not get there.
    is_writing: bool,
}

impl SwitchObserver for QuotaSync {
    fn before_switch(&self, next: &View) -> Result<()> {
        let mut mirror = self.mirror();
        mirror.is_switching = true;
        self.restore(&mut mirror, next)
    }

    fn after_switch(&self, in_force: Option<&Arc<View>>) {
        let mut mirror = self.mirror();
        let quotas = |view: &View| Vec::from_iter(view.holders().map(identity));
        // Reading every key takes a while, and most changes leave the quotas alone.
        let have_changed =
            mirror.in_force.as_deref().map(quotas) != in_force.map(|view| quotas(view));
        if have_changed {
            mirror.read_kernel(now());
        }
        (mirror.in_force, mirror.is_switching) = (in_force.cloned(), false);
        if have_changed {
            mirror.sweep(now());
        }
    }
}

/// A quota goes on for as long as its rule and its scope stay the same.
fn identity(Holder { entry, .. }: Holder) -> (Id, Mask) {
    (entry.id, entry.config.scope.mask())
}

impl Mirror {
    fn read_kernel(&mut self, now: Ticks) {
        let Some((view, records)) = self.in_force.as_ref().zip(self.records.as_mut()) else {
            return;
        };
        for (holder, label, usage) in view.usages(now) {
            let (name, reading) = (Name::new(holder.entry.id, label), usage.read());
            if records.insert(name, reading) != Some(reading) {
                self.unsaved.insert(name);
            }
        }
        self.unsaved.extend(records.extract_if(|_, it| it.ends_at <= now).map(|(name, _)| name));
    }

    fn skip(&mut self, time: Ticks) {
        for (.., usage) in self.in_force.iter().flat_map(|view| view.usages(0)) {
            usage.move_end(usage.period().end().saturating_sub(time));
        }
        self.records
            .iter_mut()
            .flatten()
            .for_each(|(_, it)| it.ends_at = it.ends_at.saturating_sub(time));
    }

    /// A key that has been reset gives its slot up, once the disk knows of that.
    fn sweep(&mut self, now: Ticks) {
        let Some((view, records)) =
            self.in_force.as_ref().zip(self.records.as_mut()).filter(|_| !self.is_switching)
        else {
            return;
        };
        let is_blank = |it: &Reading| it.used == 0 && it.granted == 0;
        let spare: HashSet<_> = records
            .iter()
            .filter(|(name, it)| is_blank(it) && !self.is_writing && !self.unsaved.contains(*name))
            .map(|it| *it.0)
            .collect();
        view.sweep_quotas(now, |holder, label, usage| {
            is_blank(&usage.read()) && spare.contains(&Name::new(holder.entry.id, *label))
        });
        for name in spare.into_iter().filter(|name| name.label != Default::default()) {
            records.remove(&name);
            self.unsaved.insert(name);
        }
    }
}

impl QuotaSync {
    pub fn new(data_dir: &Path) -> Result<Self> {
        Ok(Self {
            store: QuotaStore::new(data_dir)?,
            mirror: Mutex::default(),
            saving: Mutex::default(),
            status: Mutex::default(),
        })
    }

    pub fn status(&self) -> QuotaStatus {
        lock(&self.status).clone()
    }

    /// Writes what has changed since the last time, and returns once that is on the disk.
    pub fn save(&self) -> Result<()> {
        let (_saving, mut mirror, now) = (lock(&self.saving), self.mirror(), moment());
        // A rollback goes ahead even if the saved use cannot be read.
        if let Some(view) =
            mirror.in_force.clone().filter(|it| mirror.records.is_none() && it.policy.has_quotas())
        {
            self.restore(&mut mirror, &view).context(NotSaved::QUOTAS)?;
        }
        mirror.read_kernel(now.ticks);
        mirror.sweep(now.ticks);
        let unsaved = std::mem::take(&mut mirror.unsaved);
        let reading_of = |name| mirror.records.as_ref()?.get(&name).copied();
        let changes = Vec::from_iter(unsaved.iter().map(|name| (*name, reading_of(*name))));
        let ids: HashSet<_> =
            unsaved.iter().map(|name| name.label.get(Field::INTERFACE) as u32).collect();
        let name_of = |id| Some((id, mirror.in_force.as_ref()?.memory.names.of(id)?));
        let interfaces = Vec::from_iter(ids.into_iter().filter_map(name_of));
        mirror.is_writing = true;
        drop(mirror);
        let saved =
            if changes.is_empty() { Ok(()) } else { self.store.save(&changes, &interfaces, now) };
        let mut mirror = self.mirror();
        mirror.is_writing = false;
        mirror.unsaved.extend(unsaved.into_iter().filter(|_| saved.is_err()));
        saved.context(NotSaved::QUOTAS)
    }

    /// Saves once a second for as long as the process lives. `after_suspend` has to work the calendar
    /// out again.
    pub fn keep_saving(&self, after_suspend: impl Fn()) {
        let (mut slept, mut homeless) = (clock::time_suspended(), None);
        loop {
            thread::sleep(PERIOD);
            // The buckets' clock stands still in a suspend, and periods must not.
            let suspension = clock::time_suspended().saturating_sub(slept);
            if suspension > PERIOD {
                slept += suspension;
                self.mirror().skip(suspension.as_millis() as u64 * TICKS_PER_MS);
                after_suspend();
            }
            let save_error = self.save().err().map(|error| format!("{error:#}"));
            let view = self.mirror().in_force.clone();
            let before = std::mem::replace(
                &mut homeless,
                view.as_ref().map(|it| it.host_count(HostCounter::NoQuotaSlot)),
            );
            let table_full = before.is_some_and(|it| Some(it) != homeless)
                || view.is_some_and(|it| it.is_quota_table_full());
            self.report(QuotaStatus { save_error, table_full });
        }
    }

    /// Gives the quotas that are new in `next` what they had used.
    fn restore(&self, mirror: &mut Mirror, next: &View) -> Result<()> {
        let restored = mirror.in_force.iter().filter(|_| mirror.records.is_some());
        let before = restored.flat_map(|view| view.holders());
        let known: HashSet<_> = before.map(identity).collect();
        let new = next.holders().filter(|it| !known.contains(&identity(*it)));
        let (holders, now): (HashMap<_, _>, _) =
            (new.map(|it| (it.entry.id, it)).collect(), moment());
        if holders.is_empty() {
            return Ok(());
        }
        if mirror.records.is_none() {
            let Saved { records, interfaces } = self.store.load(now)?;
            interfaces.iter().for_each(|name| next.memory.names.learn(name));
            mirror.records = Some(records);
        }
        for (name, reading) in mirror.records.iter().flatten().filter(|it| it.1.ends_at > now.ticks)
        {
            let holder = holders.get(&name.id()).filter(|it| it.label(&name.label) == name.label);
            holder
                .map(|holder| holder.enter(&name.label, now.ticks, |usage| usage.write(*reading)));
        }
        Ok(())
    }

    fn report(&self, status: QuotaStatus) {
        let before = std::mem::replace(&mut *lock(&self.status), status.clone());
        journal::save(&before.save_error, &status.save_error, "the quotas are saved again");
        match (before.table_full, status.table_full) {
            (false, true) => warn!("{}", QuotaStatus::TABLE_FULL),
            (true, false) => info!("the table of quotas has room again"),
            _ => {}
        }
    }

    fn mirror(&self) -> MutexGuard<'_, Mirror> {
        lock(&self.mirror)
    }
}
