//! Past attacks, and what pools with no rate have learned.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use redb::{
    ReadTransaction, ReadableTable, ReadableTableMetadata, TableDefinition, WriteTransaction,
};
use shaper_engine::{
    attacks::{Normal, Record},
    report::attacks::{Attack, Attacks},
};

use super::database::Database;

const FORMAT_VERSION: u32 = 1;
/// As JSON, by their ids.
const ATTACKS: TableDefinition<u64, &[u8]> = TableDefinition::new("attacks");
const CAPTURES: TableDefinition<u64, &[u8]> = TableDefinition::new("captures");
/// As JSON, by the pool's name and its side's.
const NORMALS: TableDefinition<(&str, &str), &[u8]> = TableDefinition::new("normals");
/// No id is given twice, even after its attack is gone.
const LAST_ID: TableDefinition<(), u64> = TableDefinition::new("last_id");

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(90 * 24);
const MOST_ATTACKS: u64 = 5000;
pub const MOST_CAPTURES: u64 = 1000;

pub type Normals = BTreeMap<(String, String), Normal>;

pub struct AttackStore {
    path: PathBuf,
    database: Database,
}

impl AttackStore {
    pub fn new(data_dir: &Path) -> Self {
        let path = data_dir.join("attacks.redb");
        let database = Database::new(path.clone(), FORMAT_VERSION, |it| {
            it.open_table(ATTACKS)?;
            it.open_table(CAPTURES)?;
            it.open_table(NORMALS)?;
            Ok(it.open_table(LAST_ID).map(drop)?)
        });
        Self { path, database }
    }

    /// A host that has never had anything to store gets no file.
    fn read<T: Default>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        if self.path.exists() { self.database.read(work) } else { Ok(T::default()) }
    }

    /// Gives the last id too.
    pub fn load(&self) -> Result<(u64, Normals)> {
        self.read(|transaction| {
            let mut normals = Normals::new();
            for row in transaction.open_table(NORMALS)?.iter()? {
                let (place, json) = row?;
                let (pool, side) = place.value();
                normals.insert((pool.into(), side.into()), serde_json::from_slice(json.value())?);
            }
            Ok((transaction.open_table(LAST_ID)?.get(())?.map_or(0, |id| id.value()), normals))
        })
    }

    /// The latest first.
    pub fn latest(&self, count: usize, now: Timestamp) -> Result<Attacks> {
        self.read(|transaction| {
            let (table, mut attacks) = (transaction.open_table(ATTACKS)?, Vec::new());
            for row in table.iter()?.rev().take(count) {
                attacks.push(past(row?.1.value())?);
            }
            let more = table.len()? - attacks.len() as u64;
            attacks.retain(|it| !has_expired(it, now));
            Ok(Attacks { attacks, more })
        })
    }

    /// Its capture is empty if that is no longer kept.
    pub fn find(&self, id: u64, now: Timestamp) -> Result<Option<Record>> {
        self.read(|transaction| {
            let attacks = transaction.open_table(ATTACKS)?;
            let Some(json) = attacks.get(id)? else { return Ok(None) };
            let pcap = transaction.open_table(CAPTURES)?.get(id)?.map(|it| it.value().to_vec());
            let record = Record { attack: past(json.value())?, pcap: pcap.unwrap_or_default() };
            Ok(Some(record).filter(|it| !has_expired(&it.attack, now)))
        })
    }

    pub fn save(&self, records: &[Record], normals: &Normals, now: Timestamp) -> Result<()> {
        self.database.write(|transaction| {
            for Record { attack, pcap } in records {
                transaction
                    .open_table(ATTACKS)?
                    .insert(attack.id, &*serde_json::to_vec(attack)?)?;
                transaction.open_table(CAPTURES)?.insert(attack.id, &**pcap)?;
                let mut last_id = transaction.open_table(LAST_ID)?;
                let last = last_id.get(())?.map_or(0, |id| id.value());
                last_id.insert((), last.max(attack.id))?;
            }
            let mut table = transaction.open_table(NORMALS)?;
            table.retain(|_, _| false)?;
            for ((pool, side), normal) in normals {
                table.insert((&**pool, &**side), &*serde_json::to_vec(normal)?)?;
            }
            prune(transaction, now)
        })
    }
}

/// Only the daemon that follows an attack knows that it goes on.
fn past(json: &[u8]) -> Result<Attack> {
    let mut attack: Attack = serde_json::from_slice(json)?;
    attack.end();
    Ok(attack)
}

fn has_expired(attack: &Attack, now: Timestamp) -> bool {
    now.duration_since(attack.ended_at) > KEPT_FOR
}

fn prune(transaction: &WriteTransaction, now: Timestamp) -> Result<()> {
    let (mut attacks, mut captures) =
        (transaction.open_table(ATTACKS)?, transaction.open_table(CAPTURES)?);
    loop {
        let Some(oldest) = attacks.first()?.map(|it| past(it.1.value())).transpose()? else {
            break;
        };
        if attacks.len()? <= MOST_ATTACKS && !has_expired(&oldest, now) {
            break;
        }
        attacks.remove(oldest.id)?;
        captures.remove(oldest.id)?;
    }
    while captures.len()? > MOST_CAPTURES {
        captures.pop_first()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(number * 86_400).unwrap()
    }

    /// As large as any.
    fn record(id: u64, ended_at: Timestamp) -> Record {
        let attack =
            Attack { id, ended_at, active: true, signature: "x".repeat(3500), ..Attack::default() };
        Record { attack, pcap: vec![1; 30_024] }
    }

    #[test]
    fn an_attack_is_kept_for_90_days_and_its_id_for_good() {
        let folder = tempfile::tempdir().unwrap();
        let store = AttackStore::new(folder.path());
        store.save(&[record(1, day(0)), record(2, day(5))], &Normals::new(), day(5)).unwrap();
        let ids =
            |now| Vec::from_iter(store.latest(9, now).unwrap().attacks.iter().map(|it| it.id));
        assert_eq!([ids(day(90)), ids(day(91))], [vec![2, 1], vec![2]]);
        assert!(!store.find(1, day(90)).unwrap().unwrap().attack.active);
        assert!(store.find(1, day(91)).unwrap().is_none());

        store.save(&[], &Normals::new(), day(96)).unwrap();
        assert_eq!((ids(day(0)), store.load().unwrap().0), (vec![], 2));
    }

    #[test]
    fn the_file_stays_within_its_size() {
        let folder = tempfile::tempdir().unwrap();
        let store = AttackStore::new(folder.path());
        for first in (0..7000).step_by(100) {
            let records = Vec::from_iter((first..first + 100).map(|id| record(id + 1, day(0))));
            store.save(&records, &Normals::new(), day(0)).unwrap();
        }
        let size = store.path.metadata().unwrap().size();
        assert!(size < 150_000_000, "{size}");
        assert_eq!(store.latest(1, day(0)).unwrap().more, MOST_ATTACKS - 1);
        let has_capture = |id| store.find(id, day(0)).unwrap().map(|it| !it.pcap.is_empty());
        assert_eq!(
            [2000, 2001, 6000, 6001].map(has_capture),
            [None, Some(false), Some(false), Some(true)]
        );
    }
}
