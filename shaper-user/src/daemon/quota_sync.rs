//! Keeps what keys have used of their quotas, for when the kernel has forgotten it.
//!
//! The kernel's count is the true one for as long as it exists. A copy in memory stands between it
//! and the disk, so a change of policy never waits for a write, and a rule that is removed and added
//! again finds its use at once. A copy is read back only into a usage whose period is not running,
//! or one that has started from zero because the disk could not be read.

pub mod calendar;
mod mirror;
#[cfg(test)]
mod tests;

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use foldhash::HashSet;
use shaper_common::abi::{counters::HostCounter, key::Field, time::ticks_in};
use shaper_datapath::SwitchObserver;
use shaper_engine::{
    clock,
    clock::moment,
    report::status::{QuotaStatus, Stored},
    view::View,
};
use tracing::{info, warn};

use self::mirror::Mirror;
use super::{journal, mutex::lock, not_saved::NotSaved, unrestored::Unrestored};
use crate::state::{database::Damaged, quota_store::QuotaStore};

const PERIOD: Duration = Duration::from_secs(1);

pub struct QuotaSync {
    store: QuotaStore,
    mirror: Mutex<Mirror>,
    /// Held from reading the copy until that is on the disk.
    saving: Mutex<()>,
    status: Mutex<QuotaStatus>,
    unrestored: Unrestored,
}

impl SwitchObserver for QuotaSync {
    fn before_switch(&self, next: &View) -> Result<()> {
        let mut mirror = self.mirror();
        mirror.is_switching = true;
        let restored = mirror.restore(&self.store, next, moment());
        // Whoever adds the first quota is there to hear why it fails. All else goes on without the file.
        if mirror.in_force.as_ref().is_some_and(|view| !view.policy.has_quotas()) {
            return restored;
        }
        self.unrestored.note(Stored::Quotas, restored.as_ref().err());
        Ok(())
    }

    fn after_switch(&self, in_force: Option<&Arc<View>>) {
        self.mirror().switch_to(in_force, moment());
    }
}

impl QuotaSync {
    pub fn new(run_dir: &Path, data_dir: &Path, unrestored: Unrestored) -> Result<Self> {
        Ok(Self {
            store: QuotaStore::new(run_dir, data_dir)?,
            mirror: Mutex::default(),
            saving: Mutex::default(),
            status: Mutex::default(),
            unrestored,
        })
    }

    pub fn status(&self) -> QuotaStatus {
        lock(&self.status).clone()
    }

    /// Writes what has changed since the last time, and returns once that is on the disk.
    pub fn save(&self) -> Result<()> {
        let (_saving, mut mirror, now) = (lock(&self.saving), self.mirror(), moment());
        if let Some(view) =
            mirror.in_force.clone().filter(|it| mirror.records.is_none() && it.policy.has_quotas())
        {
            let restored = mirror.restore(&self.store, &view, now);
            self.unrestored.track(Stored::Quotas, restored).context(NotSaved::QUOTAS)?;
            mirror.follow_calendar(now);
        }
        mirror.read_kernel(now.ticks);
        mirror.sweep(now.ticks);
        let unsaved = std::mem::take(&mut mirror.unsaved);
        let record_of = |name| mirror.records.as_ref()?.get(&name).copied();
        let changes = Vec::from_iter(unsaved.iter().map(|name| (*name, record_of(*name))));
        let ids: HashSet<_> =
            unsaved.iter().map(|name| name.label.get(Field::INTERFACE) as u32).collect();
        let name_of = |id| Some((id, mirror.in_force.as_ref()?.memory.names.of(id)?));
        let interfaces = Vec::from_iter(ids.into_iter().filter_map(name_of));
        mirror.is_writing = true;
        drop(mirror);
        let saved = match changes.is_empty() {
            true => Ok(()),
            false => self.store.save(&changes, &interfaces, now.ticks),
        };
        let mirror = &mut *self.mirror();
        mirror.is_writing = false;
        if let Err(error) = &saved {
            mirror.unsaved.extend(unsaved);
            // The file that takes the place of a damaged one needs every record.
            let lost = mirror.records.iter().filter(|_| error.is::<Damaged>());
            mirror.unsaved.extend(lost.flat_map(|records| records.keys()));
        }
        saved.context(NotSaved::QUOTAS)
    }

    /// Saves once a second for as long as the process lives. `refresh_calendar` has to compile the
    /// policy again.
    pub fn keep_saving(&self, refresh_calendar: impl Fn()) {
        let (mut slept, mut homeless) = (clock::time_suspended(), None);
        loop {
            thread::sleep(PERIOD);
            // The buckets' clock stands still in a suspend, and periods must not.
            let suspension = clock::time_suspended().saturating_sub(slept);
            if suspension > PERIOD {
                slept += suspension;
                self.mirror().skip(ticks_in(suspension), clock::now());
            }
            let view = self.mirror().in_force.clone();
            if view.as_ref().is_some_and(|view| calendar::is_stale(view, moment())) {
                refresh_calendar();
            }
            let save_error = self.save().err().map(|error| format!("{error:#}"));
            let before = std::mem::replace(
                &mut homeless,
                view.as_ref().map(|it| it.host_count(HostCounter::NoQuotaSlot)),
            );
            let table_full = before.is_some_and(|it| Some(it) != homeless)
                || view.is_some_and(|it| it.is_quota_table_full());
            self.report(QuotaStatus { save_error, table_full });
        }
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
