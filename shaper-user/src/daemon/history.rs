//! Saves the kernel's counters at the end of each step, and answers questions about the past.
//!
//! Only its own thread and those who ask wait for the disk. Shaping and changes never do.

mod accounts;
mod backlog;
mod meter;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    ops::AddAssign,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use foldhash::HashSet;
use jiff::Timestamp;
use shaper_datapath::{SwitchObserver, host};
use shaper_engine::{
    clock,
    history::{
        Label, Row, Totals, merged,
        periods::{Window, step_of},
    },
    quality::{Monitor, Quality},
    report::status::{HistoryStatus, Stored},
    view::View,
};
use shaper_policy::Policy;

pub use self::meter::read_counters;
use self::{backlog::Backlog, meter::Meter};
use super::{journal, mutex::lock, not_saved::NotSaved, unrestored::Unrestored};
use crate::state::{
    departures::Departures,
    history::{HistoryStore, Reading},
};

const TICK: Duration = Duration::from_secs(1);
/// After a failure the whole file is verified again, so a retry waits this many times as long as the try took.
const RETRY_FACTOR: u32 = 20;

pub struct History {
    /// Held from reading the counters until they have been compared with their last saved values.
    store: Mutex<HistoryStore>,
    meter: Mutex<Meter>,
    backlog: Mutex<Backlog>,
    pub monitor: Mutex<Monitor>,
    /// What the monitor has handed over and a failure has kept from the disk.
    unsaved_quality: Mutex<Vec<Row<Quality>>>,
    status: Mutex<HistoryStatus>,
    unrestored: Unrestored,
}

impl SwitchObserver for History {
    fn before_switch(&self, next: &View) -> Result<()> {
        lock(&self.meter).before_switch(next);
        Ok(())
    }

    fn after_switch(&self, in_force: Option<&Arc<View>>) {
        in_force.inspect(|view| lock(&self.meter).after_switch(view));
    }
}

impl History {
    pub fn new(
        run_dir: &Path,
        data_dir: &Path,
        last_policy: Option<Arc<Policy>>,
        unrestored: Unrestored,
    ) -> Self {
        let departures = unrestored.track(Stored::Departures, Departures::load(run_dir));
        Self {
            store: HistoryStore::new(run_dir, data_dir).into(),
            meter: Meter::new(run_dir.into(), departures.unwrap_or_default(), last_policy).into(),
            backlog: Mutex::default(),
            monitor: Mutex::default(),
            unsaved_quality: Mutex::default(),
            status: Mutex::default(),
            unrestored,
        }
    }

    /// With the time zone of the policy in force.
    pub fn store(&self) -> MutexGuard<'_, HistoryStore> {
        let mut store = lock(&self.store);
        let view = lock(&self.meter).in_force.clone();
        view.inspect(|view| store.zone = view.policy.settings.zone());
        store
    }

    pub fn status(&self) -> HistoryStatus {
        lock(&self.status).clone()
    }

    /// Leaves what has been counted so far out of the history, for when nobody knows in which
    /// period it was counted.
    pub fn start_from_here(&self) {
        lock(&self.meter).start_from_here();
    }

    /// Counts all that is new for the step of `at`, and returns once that is on the disk.
    pub fn save(&self, at: Timestamp) -> Result<()> {
        let (store, mut backlog) = (self.store(), lock(&self.backlog));
        let (view, reading) = self.read(None);
        backlog.push(at, &store.zone, reading);
        let mut quality = lock(&self.unsaved_quality);
        quality.append(&mut lock(&self.monitor).end_step(clock::now()));
        *quality = merged(std::mem::take(&mut quality));
        while let Some((at, reading)) = backlog.0.front() {
            let saved = store.save(reading, *at, |ids| self.labels_at_hand(view.as_deref(), ids));
            let unread = saved.as_ref().err().filter(|_| store.is_unread());
            self.unrestored.note(Stored::History, unread);
            saved.context(NotSaved::HISTORY)?;
            lock(&self.meter).forget(reading);
            backlog.0.pop_front();
        }
        if !quality.is_empty() {
            store.save_quality(&quality, at).context(NotSaved::HISTORY)?;
            *quality = Vec::new();
        }
        Ok(())
    }

    /// Saves now, and then whenever a step has ended, for as long as the process lives.
    pub fn keep_saving(&self) {
        let (mut last_tick, mut retry_at) = (Timestamp::now(), Some(Instant::now()));
        loop {
            // A short sleep also notices a clock that is set.
            let (now, began) = (Timestamp::now(), Instant::now());
            let [was, is] = [last_tick, now].map(step_of);
            if was != is || retry_at.is_some_and(|time| time <= began) {
                let saved = self.save(last_tick);
                retry_at = saved.is_err().then(|| Instant::now() + began.elapsed() * RETRY_FACTOR);
                host::trim_heap();
                self.report(saved, now);
            }
            last_tick = now;
            let past_the_second = now.subsec_nanosecond().unsigned_abs();
            thread::sleep(TICK - Duration::from_nanos(past_the_second.into()));
        }
    }

    /// What one account has counted, by the start of each period in which it has.
    pub fn periods(
        &self,
        id: u64,
        window: Window,
        now: Timestamp,
    ) -> Result<BTreeMap<i64, Totals>> {
        let (store, mut periods) = (self.store(), BTreeMap::new());
        store.visit((window, Some(id)), (&self.read(Some(id)).1, now), by_period(&mut periods))?;
        Ok(periods)
    }

    /// What each account has counted in all.
    pub fn totals(&self, window: Window, now: Timestamp) -> Result<Vec<Row>> {
        let (store, mut sums) = (self.store(), Vec::new());
        store.visit((window, None), (&self.read(None).1, now), by_account(&mut sums))?;
        Ok(sums)
    }

    pub fn quality_of_periods(
        &self,
        id: u64,
        window: Window,
        now: Timestamp,
    ) -> Result<BTreeMap<i64, Quality>> {
        let mut periods = BTreeMap::new();
        self.visit_quality((window, Some(id)), now, by_period(&mut periods))?;
        Ok(periods)
    }

    pub fn quality_of_all(&self, window: Window, now: Timestamp) -> Result<Vec<Row<Quality>>> {
        let mut sums = Vec::new();
        self.visit_quality((window, None), now, by_account(&mut sums))?;
        Ok(sums)
    }

    fn visit_quality(
        &self,
        (window, only): (Window, Option<u64>),
        now: Timestamp,
        mut take: impl FnMut(i64, Vec<Row<Quality>>),
    ) -> Result<()> {
        let store = self.store();
        let present = window.resolution.start_of(now, &store.zone);
        store.visit_quality((window, only), &mut take)?;
        if (window.since..window.until).contains(&present) {
            let mut rows = lock(&self.monitor).step(only);
            let unsaved = lock(&self.unsaved_quality);
            rows.extend(unsaved.iter().filter(|row| only.is_none_or(|id| id == row.id)));
            take(present, rows);
        }
        Ok(())
    }

    /// The labels of the accounts that are in the policy or in the history.
    pub fn labels(&self, ids: impl IntoIterator<Item = u64>) -> Result<BTreeMap<u64, Label>> {
        let (store, wanted) = (self.store(), HashSet::from_iter(ids));
        let view = lock(&self.meter).in_force.clone();
        let mut labels = BTreeMap::from_iter(self.labels_at_hand(view.as_deref(), &wanted));
        let stored = store.labels(wanted.into_iter().filter(|id| !labels.contains_key(id)))?;
        labels.extend(stored);
        Ok(labels)
    }

    fn labels_at_hand(&self, view: Option<&View>, wanted: &HashSet<u64>) -> Vec<(u64, Label)> {
        let mut labels = lock(&self.meter).labels_of_departed(wanted);
        labels.extend(view.iter().flat_map(|view| accounts::labels(&view.policy, wanted)));
        labels
    }

    /// Many counters take a while to read, so a change waits for that only if it is the second to interfere.
    fn read(&self, only: Option<u64>) -> (Option<Arc<View>>, Reading) {
        let counters_of =
            |view: &Option<Arc<View>>| view.as_ref().map(|it| read_counters(it, only));
        let mut view = lock(&self.meter).in_force.clone();
        let mut counters = counters_of(&view);
        let mut meter = lock(&self.meter);
        if meter.in_force.as_ref().map(Arc::as_ptr) != view.as_ref().map(Arc::as_ptr) {
            view = meter.in_force.clone();
            counters = counters_of(&view);
        }
        let reading = meter.reading(counters.unwrap_or_default());
        drop(meter);
        (view, Reading { current: merged(reading.current), ..reading })
    }

    fn report(&self, saved: Result<()>, at: Timestamp) {
        let (mut status, save_error) =
            (lock(&self.status), saved.err().map(|it| format!("{it:#}")));
        journal::save(&status.save_error, &save_error, "the history is saved again");
        let saved_at = if save_error.is_none() { Some(at) } else { status.saved_at };
        *status = HistoryStatus { save_error, saved_at };
    }
}

fn by_period<T: AddAssign + Default>(
    periods: &mut BTreeMap<i64, T>,
) -> impl FnMut(i64, Vec<Row<T>>) {
    |start, rows| rows.into_iter().for_each(|row| *periods.entry(start).or_default() += row.totals)
}

fn by_account<T: AddAssign + Copy>(sums: &mut Vec<Row<T>>) -> impl FnMut(i64, Vec<Row<T>>) {
    |_, rows| {
        sums.extend(rows);
        *sums = merged(std::mem::take(sums));
    }
}
