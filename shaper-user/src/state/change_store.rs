//! The log of changes, on the disk.

use std::path::{Path, PathBuf};

use anyhow::Result;
use redb::{ReadableTable, ReadableTableMetadata, TableDefinition, WriteTransaction};
use shaper_engine::report::changes::Record;

use super::database::Database;

const FORMAT_VERSION: u32 = 1;
/// As JSON, by rising numbers.
const RECORDS: TableDefinition<u64, &[u8]> = TableDefinition::new("records");
/// The numbers of the records of bans.
const OF_BANS: TableDefinition<u64, ()> = TableDefinition::new("of_bans");
pub const MOST_RECORDS: usize = 20_000;
/// So that a busy fail2ban does not push out what people have changed.
const MOST_OF_BANS: u64 = 10_000;
/// The log is seldom read, and only its two ends change.
const CACHE_BYTES: usize = 64 << 10;

pub struct ChangeStore {
    path: PathBuf,
    database: Database,
}

impl ChangeStore {
    pub fn new(data_dir: &Path) -> Self {
        let path = data_dir.join("changes.redb");
        let make_tables = |it: &WriteTransaction| Ok(it.open_table(RECORDS).map(drop)?);
        let database = Database::with_cache(path.clone(), FORMAT_VERSION, make_tables, CACHE_BYTES);
        Self { path, database }
    }

    pub fn append(&self, records: &[Record]) -> Result<()> {
        self.database.write(|transaction| {
            let mut table = transaction.open_table(RECORDS)?;
            let mut of_bans = transaction.open_table(OF_BANS)?;
            let next = table.last()?.map_or(0, |it| it.0.value() + 1);
            for (number, record) in (next..).zip(records) {
                table.insert(number, &*serde_json::to_vec(record)?)?;
                record.of_bans.then(|| of_bans.insert(number, ())).transpose()?;
            }
            while of_bans.len()? > MOST_OF_BANS
                && let Some((oldest, _)) = of_bans.pop_first()?
            {
                table.remove(oldest.value())?;
            }
            while table.len()? > MOST_RECORDS as u64 {
                table.pop_first()?;
            }
            Ok(())
        })
    }

    /// Up to `count` of those that are wanted, the latest first.
    pub fn latest(&self, count: usize, is_wanted: impl Fn(&Record) -> bool) -> Result<Vec<Record>> {
        if !self.path.exists() {
            return Ok(Vec::new());
        }
        self.database.read(|transaction| {
            let table = transaction.open_table(RECORDS)?;
            let all = table.iter()?.rev().map(|row| Ok(serde_json::from_slice(row?.1.value())?));
            all.filter(|it| it.as_ref().map_or(true, &is_wanted)).take(count).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_records_make_room() {
        let folder = tempfile::tempdir().unwrap();
        let store = ChangeStore::new(folder.path());
        let all = (0..MOST_RECORDS + 2).map(|count| Record { count, ..Record::default() });
        Vec::from_iter(all).chunks(9000).for_each(|some| store.append(some).unwrap());
        let kept = store.latest(3, |it| it.count % 10_000 < 3).unwrap();
        assert_eq!(Vec::from_iter(kept.iter().map(|it| it.count)), [20_001, 20_000, 10_002]);
        assert_eq!(store.latest(9, |it| it.count < 3).unwrap().len(), 1);

        let bans = vec![Record { of_bans: true, ..Record::default() }; 9000];
        (0..3).for_each(|_| store.append(&bans).unwrap());
        assert_eq!(store.latest(usize::MAX, |it| !it.of_bans).unwrap().len(), 10_000);
    }
}
