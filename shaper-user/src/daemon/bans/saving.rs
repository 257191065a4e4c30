//! Takes the list to the disk, and back.

use std::path::Path;

use anyhow::{Context, Result};
use shaper_engine::{clock::moment, report::status::Stored};

use super::Bans;
use crate::{
    daemon::{journal, mutex::lock, not_saved::NotSaved, unrestored::Unrestored},
    state::{
        ban_store::{BanStore, Contents},
        unban_log::{CAPACITY, Unban, UnbanLog},
    },
};

/// What was saved, as far as it can be read.
pub struct SavedBans {
    pub(super) disk: Disk,
    pub(super) bans: Contents,
    pub(super) unbans: Vec<Unban>,
}

pub(super) struct Disk {
    store: BanStore,
    log: UnbanLog,
    /// The numbers of the first unbans that the store, and the log, do not have.
    next_to_store: u64,
    next_to_log: u64,
}

impl SavedBans {
    pub fn load(data_dir: &Path, unrestored: &Unrestored) -> Result<Self> {
        let (store, log) = (BanStore::new(data_dir)?, UnbanLog::new(data_dir));
        let bans = unrestored.track(Stored::Bans, store.load(moment())).unwrap_or_default();
        let unbans = unrestored.track(Stored::Unbans, log.load()).unwrap_or_default();
        let next_to_log = unbans.last().map_or(0, |it| it.number + 1);
        let disk = Disk { store, log, next_to_store: bans.next_unban, next_to_log };
        Ok(Self { disk, bans, unbans })
    }
}

impl Bans {
    pub(super) fn save(&self) -> Result<()> {
        let mut disk = lock(&self.disk);
        let has_log = disk.log.exists();
        let mut list = lock(&self.list);
        let next_unban = list.unbans.next_number;
        let first = if has_log { disk.next_to_log } else { 0 };
        let unbans = Vec::from_iter(list.unbans.starting_at(first).copied());
        // The log gets its room as soon as there is a ban to lift.
        let needs_log = !has_log && list.tables().iter().any(|table| table.count() > 0);
        let mut changes = list.take_unsaved();
        drop(list);

        let mut logged = Ok(());
        if needs_log || !unbans.is_empty() {
            logged = disk.log.write(&unbans).map(|()| disk.next_to_log = next_unban);
        }
        let mut stored = Ok(());
        if !changes.is_empty() {
            stored = disk.store.save(&mut changes, next_unban, moment());
        }
        if stored.is_ok() {
            disk.next_to_store = next_unban;
        } else {
            lock(&self.list).keep_unsaved(changes);
        }
        let saved = stored.and(logged).context(NotSaved::BANS);
        let failure = saved.as_ref().err().map(|error| format!("{error:#}"));
        let last = std::mem::replace(&mut lock(&self.status).save_error, failure.clone());
        journal::save(&last, &failure, "the bans are saved again");
        saved
    }

    /// Whether each unban so far is in the store or in the log.
    pub(super) fn are_unbans_safe(&self) -> bool {
        let Disk { next_to_store, next_to_log, .. } = *lock(&self.disk);
        let next = lock(&self.list).unbans.next_number;
        next_to_store == next || next_to_log == next && next - next_to_store <= CAPACITY as u64
    }
}
