//! What a node of a fleet keeps on disk: the events that the broker has not confirmed, and the commands that
//! it has carried out.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Mutex, MutexGuard},
};

use anyhow::Result;
use jiff::Timestamp;
use redb::{ReadableTable, ReadableTableMetadata, TableDefinition};
use serde::{Serialize, de::DeserializeOwned};
use tracing::warn;

use super::database::Database;

const FORMAT_VERSION: u32 = 1;
/// As JSON, by a running number.
const EVENTS: TableDefinition<u64, &[u8]> = TableDefinition::new("events");
/// By the second in which each expires, and its id. After that second it would be refused anyway.
const COMMANDS: TableDefinition<(i64, &str), ()> = TableDefinition::new("commands");
const COUNTERS: TableDefinition<&str, u64> = TableDefinition::new("counters");
const OVERFLOWED: &str = "overflowed";

pub struct Spool {
    database: Database,
    capacity: u64,
    /// The commands that the file could not take.
    unsaved: Mutex<BTreeSet<(i64, String)>>,
}

impl Spool {
    pub fn new(data_dir: &Path, capacity: u32) -> Self {
        let database = Database::new(data_dir.join("fleet.redb"), FORMAT_VERSION, |transaction| {
            transaction.open_table(EVENTS)?;
            transaction.open_table(COMMANDS)?;
            transaction.open_table(COUNTERS)?;
            Ok(())
        });
        Self { database, capacity: capacity.into(), unsaved: Mutex::default() }
    }

    /// The oldest events make room, and are counted.
    pub fn push(&self, events: &[impl Serialize]) -> Result<()> {
        self.database.write(|transaction| {
            let mut table = transaction.open_table(EVENTS)?;
            let next = table.last()?.map_or(0, |(number, _)| number.value() + 1);
            for (number, event) in (next..).zip(events) {
                table.insert(number, &*serde_json::to_vec(event)?)?;
            }
            let excess = table.len()?.saturating_sub(self.capacity);
            for _ in 0..excess {
                table.pop_first()?;
            }
            let mut counters = transaction.open_table(COUNTERS)?;
            let overflowed = counters.get(OVERFLOWED)?.map_or(0, |count| count.value());
            counters.insert(OVERFLOWED, overflowed + excess)?;
            Ok(())
        })
    }

    pub fn oldest<T: DeserializeOwned>(&self, count: usize) -> Result<Vec<(u64, T)>> {
        self.database.read(|transaction| {
            let table = transaction.open_table(EVENTS)?;
            let rows = table.iter()?.take(count).map(|row| {
                let (number, json) = row?;
                Ok((number.value(), serde_json::from_slice(json.value())?))
            });
            rows.collect()
        })
    }

    pub fn forget_up_to(&self, number: u64) -> Result<()> {
        self.database.write(|it| Ok(it.open_table(EVENTS)?.retain_in(..=number, |_, _| false)?))
    }

    /// How many events wait, and how many have ever overflowed.
    pub fn counts(&self) -> Result<(u64, u64)> {
        self.database.read(|transaction| {
            let overflowed =
                transaction.open_table(COUNTERS)?.get(OVERFLOWED)?.map(|it| it.value());
            Ok((transaction.open_table(EVENTS)?.len()?, overflowed.unwrap_or(0)))
        })
    }

    /// Without the file it goes by memory alone, since a refusal would lose the command for good.
    pub fn has_seen(&self, command: &str, expires: Timestamp) -> bool {
        let key = (expires.as_second(), command);
        if self.unsaved().contains(&(key.0, command.into())) {
            return true;
        }
        let saved = self.database.read(|it| Ok(it.open_table(COMMANDS)?.get(key)?.is_some()));
        saved.inspect_err(|error| warn!("fleet: {error:#}")).unwrap_or(false)
    }

    pub fn remember(&self, command: &str, expires: Timestamp, now: Timestamp) -> Result<()> {
        let saved = self.database.write(|transaction| {
            let mut table = transaction.open_table(COMMANDS)?;
            table.retain_in(..(now.as_second(), ""), |_, ()| false)?;
            table.insert((expires.as_second(), command), ())?;
            Ok(())
        });
        let mut unsaved = self.unsaved();
        *unsaved = unsaved.split_off(&(now.as_second(), String::new()));
        unsaved.extend(saved.is_err().then(|| (expires.as_second(), command.into())));
        saved
    }

    fn unsaved(&self) -> MutexGuard<'_, BTreeSet<(i64, String)>> {
        self.unsaved.lock().expect("no work on the set panics")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_newest_in_order_over_a_restart_and_counts_the_rest() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Spool::new(folder.path(), 3);
        for number in 0..5 {
            open().push(&[number]).unwrap();
        }
        let spool = open();
        let waiting = spool.oldest::<u32>(9).unwrap();
        assert_eq!(Vec::from_iter(waiting.iter().map(|it| it.1)), [2, 3, 4]);
        spool.forget_up_to(waiting[1].0).unwrap();
        assert_eq!(spool.counts().unwrap(), (1, 2));
    }

    #[test]
    fn a_command_is_remembered_until_it_expires() {
        let folder = tempfile::tempdir().unwrap();
        let spool = Spool::new(folder.path(), 1);
        let at = |second| Timestamp::from_second(second).unwrap();
        spool.remember("early", at(10), at(0)).unwrap();
        for (now, is_known) in [(10, true), (11, false)] {
            spool.remember("late", at(20), at(now)).unwrap();
            assert_eq!(spool.has_seen("early", at(10)), is_known);
        }
    }

    #[test]
    fn with_a_damaged_file_a_command_is_new_once() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("fleet.redb"), "damaged").unwrap();
        let spool = Spool::new(folder.path(), 1);
        let at = |second| Timestamp::from_second(second).unwrap();
        assert!(!spool.has_seen("early", at(10)));
        spool.remember("early", at(10), at(0)).unwrap_err();
        for (now, is_known) in [(10, true), (11, false)] {
            spool.remember("late", at(20), at(now)).unwrap_err();
            assert_eq!(spool.has_seen("early", at(10)), is_known);
        }
    }
}
