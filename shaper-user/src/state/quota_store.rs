//! What keys have used of their quotas, on disk.

use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;
use redb::{ReadableTable, TableDefinition};
use shaper_common::{
    abi::{id::Id, key::Key},
    limiter::usage::Reading,
};
use shaper_policy::model::calendar::Moment;

use super::{
    database::Database,
    deadline::{Deadline, this_boot},
};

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
    ends_at: Deadline,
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
        Ok(Self { boot: this_boot()?, database })
    }

    pub fn load(&self, now: Moment) -> Result<Saved> {
        self.database.read(|transaction| {
            let (usages, interfaces) =
                (transaction.open_table(USAGES)?, transaction.open_table(INTERFACES)?);
            let records = usages.iter()?.map(|row| {
                let (name, record) = row?;
                let Record { used, granted, schedule, ends_at } = bytemuck::cast(record.value());
                Ok((
                    bytemuck::cast(name.value()),
                    Reading { used, granted, schedule, ends_at: ends_at.ticks(self.boot, now) },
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
        self.database.write(|transaction| {
            let mut usages = transaction.open_table(USAGES)?;
            for &(name, reading) in changes {
                let name: [u64; 7] = bytemuck::cast(name);
                let Some(Reading { used, granted, schedule, ends_at }) = reading else {
                    usages.remove(name)?;
                    continue;
                };
                let record = Record {
                    used,
                    granted,
                    schedule,
                    ends_at: Deadline::new(ends_at, self.boot, now),
                };
                usages.insert(name, bytemuck::cast::<_, [u64; 7]>(record))?;
            }
            let mut names = transaction.open_table(INTERFACES)?;
            Ok(interfaces.iter().try_for_each(|(id, name)| names.insert(id, &**name).map(drop))?)
        })
    }
}
