//! What keys have used of their quotas, on disk.

use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;
use redb::{ReadableTable, TableDefinition};
use shaper_common::{
    abi::{
        id::Id,
        key::Key,
        time::{TICKS_PER_MS, Ticks},
    },
    limiter::usage::Reading,
};

use super::database::Database;
use crate::{host, policy::model::calendar::Moment};

const FORMAT_VERSION: u32 = 1;
const USAGES: TableDefinition<[u64; 7], [u64; 7]> = TableDefinition::new("usages");
const INTERFACES: TableDefinition<u32, &str> = TableDefinition::new("interfaces");

/// A rule or subscriber, and the label of one of its keys. Both follow from names.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Name {
    id: u64,
    pub label: Key,
}

impl Name {
    pub fn new(id: Id, label: Key) -> Self {
        Self { id: id.0, label }
    }

    pub fn id(&self) -> Id {
        Id(self.id)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    used: u64,
    granted: u64,
    schedule: u64,
    ends_at: Ticks,
    /// A digest of the boot whose clock the ticks are on.
    boot: u64,
    saved_at: Ticks,
    saved_at_wall_ms: u64,
}

impl Record {
    /// After a reboot only the wall clock tells how long ago it was saved. One that has been set
    /// back is not believed.
    fn end(&self, boot: u64, now: Moment) -> Ticks {
        if self.boot == boot {
            return self.ends_at;
        }
        let since = wall_ms(now).saturating_sub(self.saved_at_wall_ms).saturating_mul(TICKS_PER_MS);
        now.ticks + self.ends_at.saturating_sub(self.saved_at).saturating_sub(since)
    }
}

fn wall_ms(now: Moment) -> u64 {
    now.wall.as_millisecond().max(0) as u64
}

pub struct Saved {
    pub records: HashMap<Name, Reading>,
    /// The names of those that keys have.
    pub interfaces: Vec<String>,
}

pub struct QuotaStore {
    boot: u64,
    database: Database,
}

impl QuotaStore {
    pub fn new(data_dir: &Path) -> Result<Self> {
        let database = Database::new(data_dir.join("quotas.redb"), FORMAT_VERSION, |transaction| {
            transaction.open_table(USAGES)?;
            transaction.open_table(INTERFACES)?;
            Ok(())
        });
        Ok(Self { boot: xxhash_rust::xxh3::xxh3_64(host::boot_id()?.as_bytes()), database })
    }

    pub fn load(&self, now: Moment) -> Result<Saved> {
        self.database.read(|transaction| {
            let (usages, interfaces) =
                (transaction.open_table(USAGES)?, transaction.open_table(INTERFACES)?);
            let records = usages.iter()?.map(|row| {
                let (name, record) = row?;
                let record @ Record { used, granted, schedule, .. } =
                    bytemuck::cast(record.value());
                Ok((
                    bytemuck::cast(name.value()),
                    Reading { used, granted, schedule, ends_at: record.end(self.boot, now) },
                ))
            });
            let names = interfaces.iter()?.map(|row| Ok(row?.1.value().to_owned()));
            Ok(Saved {
                records: records.collect::<Result<_>>()?,
                interfaces: names.collect::<Result<_>>()?,
            })
        })
    }

    /// Writes records, or removes them, and returns once that is on the disk.
    pub fn save(
        &self,
        changes: &[(Name, Option<Reading>)],
        interfaces: &[(u32, String)],
        now: Moment,
    ) -> Result<()> {
        let (boot, saved_at, saved_at_wall_ms) = (self.boot, now.ticks, wall_ms(now));
        self.database.write(|transaction| {
            let mut usages = transaction.open_table(USAGES)?;
            for &(name, reading) in changes {
                let name: [u64; 7] = bytemuck::cast(name);
                let Some(Reading { used, granted, schedule, ends_at }) = reading else {
                    usages.remove(name)?;
                    continue;
                };
                let record =
                    Record { used, granted, schedule, ends_at, boot, saved_at, saved_at_wall_ms };
                usages.insert(name, bytemuck::cast::<_, [u64; 7]>(record))?;
            }
            let mut names = transaction.open_table(INTERFACES)?;
            Ok(interfaces.iter().try_for_each(|(id, name)| names.insert(id, &**name).map(drop))?)
        })
    }
}

#[cfg(test)]
mod tests {
    use shaper_common::abi::time::TICKS_PER_SECOND;

    use super::*;

    #[test]
    fn a_period_goes_on_after_a_reboot_whatever_the_wall_clock_says() {
        let record = Record {
            used: 1,
            granted: 0,
            schedule: 0,
            ends_at: 1060 * TICKS_PER_SECOND,
            boot: 1,
            saved_at: 1000 * TICKS_PER_SECOND,
            saved_at_wall_ms: 5_000_000,
        };
        let end = |boot, wall| {
            record.end(boot, Moment { ticks: 0, wall: jiff::Timestamp::from_second(wall).unwrap() })
                / TICKS_PER_SECOND
        };
        assert_eq!([end(2, 5010), end(2, 5060), end(2, 0), end(1, 9999)], [50, 0, 60, 1060]);
    }
}
