//! Takes the list to the disk, and back.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use shaper_engine::{clock::moment, report::status::Stored};
use shaper_policy::model::calendar::Moment;

use super::{Bans, table::Table};
use crate::{
    daemon::{journal, mutex::lock, not_saved::NotSaved, unrestored::Unrestored},
    state::{
        ban_store::{BanStore, Contents},
        database::Damaged,
        unban_log::{CAPACITY, Unban, UnbanLog},
    },
};

/// A smaller step of the wall clock is not worth writing the bans again.
const LEAST_STEP: Duration = Duration::from_secs(2);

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
    /// Nothing is written to the store before it has been read.
    pub is_unread: bool,
    unrestored: Unrestored,
    /// How the two clocks stood when the saved deadlines were written.
    clocks: Moment,
}

impl SavedBans {
    pub fn load(data_dir: &Path, unrestored: &Unrestored) -> Result<Self> {
        let (store, log) = (BanStore::new(data_dir)?, UnbanLog::new(data_dir));
        let bans = unrestored.track(Stored::Bans, store.load(moment()));
        let (is_unread, bans) = (bans.is_err(), bans.unwrap_or_default());
        let unbans = unrestored.track(Stored::Unbans, log.load()).unwrap_or_default();
        let next_to_log = unbans.last().map_or(0, |it| it.number + 1);
        let disk = Disk {
            store,
            log,
            next_to_store: bans.next_unban,
            next_to_log,
            is_unread,
            unrestored: unrestored.clone(),
            clocks: moment(),
        };
        Ok(Self { disk, bans, unbans })
    }
}

impl Bans {
    pub(super) fn save(&self) -> Result<()> {
        let mut disk = lock(&self.disk);
        let read = if disk.is_unread { self.read_late(&mut disk) } else { Ok(()) };
        let has_log = disk.log.exists();
        let mut list = lock(&self.list);
        // After a reboot, only the wall clock tells what is left of a ban.
        let now = moment();
        if has_stepped(disk.clocks, now) {
            disk.clocks = now;
            list.tables_mut().into_iter().for_each(Table::mark_timed_unsaved);
        }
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
            stored = read.and_then(|()| disk.store.save(&mut changes, next_unban, moment()));
        }
        if let Err(error) = &stored {
            let mut list = lock(&self.list);
            list.keep_unsaved(changes);
            // The file that takes the place of a damaged one needs every ban.
            if error.is::<Damaged>() {
                list.tables_mut().into_iter().for_each(Table::mark_all_unsaved);
            }
        } else if !disk.is_unread {
            disk.next_to_store = next_unban;
        }
        let saved = stored.and(logged).context(NotSaved::BANS);
        let failure = saved.as_ref().err().map(|error| format!("{error:#}"));
        let last = std::mem::replace(&mut lock(&self.status).save_error, failure.clone());
        journal::save(&last, &failure, "the bans are saved again");
        saved
    }

    /// Tries the store again that the start could not read.
    fn read_late(&self, disk: &mut Disk) -> Result<()> {
        let loaded = disk.store.load(moment());
        let contents = loaded.inspect_err(|it| disk.unrestored.note(Stored::Bans, Some(it)))?;
        (disk.is_unread, disk.next_to_store) = (false, contents.next_unban);
        let mut list = lock(&self.list);
        list.merge(contents, moment());
        self.count(&list);
        disk.unrestored.note(Stored::Bans, None);
        Ok(())
    }

    /// Whether each unban so far is in the store or in the log.
    pub(super) fn are_unbans_safe(&self) -> bool {
        let Disk { next_to_store, next_to_log, .. } = *lock(&self.disk);
        let next = lock(&self.list).unbans.next_number;
        next_to_store == next || next_to_log == next && next - next_to_store <= CAPACITY as u64
    }
}

fn has_stepped(before: Moment, now: Moment) -> bool {
    now.step_since(before).unsigned_abs() >= LEAST_STEP
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use shaper_common::abi::time::TICKS_PER_SECOND;

    use super::*;

    #[test]
    fn a_step_of_the_wall_clock_is_noticed_either_way() {
        let at = |seconds: u64, wall| Moment {
            ticks: seconds * TICKS_PER_SECOND,
            wall: Timestamp::from_second(wall).unwrap(),
        };
        let stepped = [5060, 5061, 9000, 5000].map(|it| has_stepped(at(10, 5000), at(70, it)));
        assert_eq!(stepped, [false, false, true, true]);
    }
}
