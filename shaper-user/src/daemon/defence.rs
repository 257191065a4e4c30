//! Looks after defended pools, and stores their attacks. With no daemon they still serve by rank.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use shaper_common::abi::time::TICKS_PER_NS;
use shaper_engine::{
    attacks::{PERIOD, Record, Tracker},
    clock::moment,
    report::{
        attacks::{Attack, Attacks, DefenceStatus},
        status::Stored,
    },
    view::View,
};
use tracing::{error, warn};

use super::{handle::Handle, mutex::lock, unrestored::Unrestored};
use crate::state::attack_store::{AttackStore, Normals};

/// A crash loses no more of an attack than so many seconds.
const SAVED_EVERY: f64 = 5.0;

pub struct Defence {
    tracker: Mutex<Tracker>,
    store: AttackStore,
    saved: Mutex<Saved>,
    save_error: Mutex<Option<String>>,
    unrestored: Unrestored,
}

/// What the disk has.
#[derive(Default)]
struct Saved {
    /// It has been read, so that saving overwrites nothing.
    is_loaded: bool,
    /// By id: whether it was active, and its length.
    attacks: BTreeMap<u64, (bool, f64)>,
    normals: Normals,
}

impl Defence {
    pub(super) fn restore(data_dir: &Path, unrestored: &Unrestored) -> Self {
        let defence = Self {
            tracker: Mutex::default(),
            store: AttackStore::new(data_dir),
            saved: Mutex::default(),
            save_error: Mutex::default(),
            unrestored: unrestored.clone(),
        };
        if defence.load(&mut lock(&defence.saved)).is_err() {
            // The file may come back, and no id in it is as high as this.
            defence.tracker().last_id = Timestamp::now().as_second().unsigned_abs();
        }
        defence
    }

    fn load(&self, saved: &mut Saved) -> Result<()> {
        let (last_id, normals) = self.unrestored.track(Stored::Attacks, self.store.load())?;
        let mut tracker = self.tracker();
        tracker.last_id = tracker.last_id.max(last_id);
        tracker.normals.extend(normals.clone());
        (saved.is_loaded, saved.normals) = (true, normals);
        Ok(())
    }

    pub fn tracker(&self) -> MutexGuard<'_, Tracker> {
        lock(&self.tracker)
    }

    pub fn status(&self, view: &View) -> DefenceStatus {
        let save_error = lock(&self.save_error).clone();
        DefenceStatus { learned: self.tracker().learned(view), save_error }
    }

    /// Those that go on, and then the latest of the others.
    pub fn attacks(&self, last: usize) -> Result<Attacks> {
        let Attacks { attacks: mut known, .. } = self.tracker().attacks();
        let active = known.iter().filter(|it| it.active).count();
        // `status` says why the rest is missing.
        let is_readable = last > 0 && !self.unrestored.has(Stored::Attacks);
        let stored = is_readable.then(|| self.store.latest(last + active, Timestamp::now()));
        let Attacks { mut attacks, more } = stored.transpose()?.unwrap_or_default();
        attacks.retain(|stored| known.iter().all(|it| it.id != stored.id));
        known.append(&mut attacks);
        known.sort_by_key(|it| std::cmp::Reverse((it.active, it.id)));
        let count = known.len();
        known.truncate(active + last);
        Ok(Attacks { more: more.max((count - known.len()) as u64), attacks: known })
    }

    pub fn record(&self, id: u64) -> Result<Option<Record>> {
        let known = self.tracker().record(id);
        known.map_or_else(|| self.store.find(id, Timestamp::now()), |it| Ok(Some(it)))
    }

    /// Writes what has changed much, or `is_last` what has changed at all.
    pub(super) fn save(&self, is_last: bool) {
        let failure = self.try_to_save(is_last).err();
        let failure = failure.map(|why| format!("cannot save the attacks: {why:#}"));
        let mut last_failure = lock(&self.save_error);
        failure.iter().filter(|_| last_failure.is_none()).for_each(|why| error!("{why}"));
        *last_failure = failure;
    }

    fn try_to_save(&self, is_last: bool) -> Result<()> {
        let saved = &mut *lock(&self.saved);
        let is_due = |attack: &&Attack| match saved.attacks.get(&attack.id) {
            Some((true, seconds)) if attack.active && !is_last => {
                attack.seconds >= seconds + SAVED_EVERY
            }
            known => known != Some(&(attack.active, attack.seconds)),
        };
        let tracker = self.tracker();
        let attacks = tracker.attacks().attacks;
        let records =
            Vec::from_iter(attacks.iter().filter(is_due).filter_map(|it| tracker.record(it.id)));
        let has_learned = !tracker.normals.keys().eq(saved.normals.keys())
            || tracker
                .normals
                .values()
                .zip(saved.normals.values())
                .any(|(new, old)| new.differs_from(old));
        drop(tracker);
        if records.is_empty() && !has_learned {
            return Ok(());
        }
        if !saved.is_loaded {
            self.load(saved)?;
        }
        let normals = self.tracker().normals.clone();
        self.store.save(&records, &normals, Timestamp::now())?;
        saved.normals = normals;
        saved
            .attacks
            .extend(records.iter().map(|it| (it.attack.id, (it.attack.active, it.attack.seconds))));
        saved.attacks.retain(|id, _| attacks.iter().any(|it| it.id == *id));
        Ok(())
    }
}

pub async fn watch(mut daemon: Handle) {
    // A slow disk must not hold the signatures up.
    let (nudge, nudges) = std::sync::mpsc::sync_channel(1);
    let defence = Arc::clone(&daemon.defence);
    std::thread::spawn(move || {
        for () in nudges {
            defence.save(false);
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    loop {
        if daemon.defence.tracker().is_idle() {
            daemon.wait_for_pool(|pool| pool.is_defended()).await;
        }
        let events = daemon.defence.tracker().look(&daemon.snapshot().view, moment());
        for event in events {
            warn!("{}", event.message);
            daemon.announce(event);
        }
        nudge.try_send(()).ok();
        tokio::time::sleep(Duration::from_nanos(PERIOD / TICKS_PER_NS)).await;
    }
}
