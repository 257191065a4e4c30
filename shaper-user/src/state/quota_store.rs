//! What keys have used of their quotas, on disk.

use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use redb::{ReadableTable, TableDefinition};
use shaper_common::{
    abi::{id::Id, key::Key, time::Ticks},
    limiter::usage::Reading,
};
use shaper_policy::model::calendar::Moment;
use tracing::warn;

use super::{
    database::Database,
    deadline::{Deadline, this_boot},
    packed_file::PackedFile,
};

const FORMAT_VERSION: u32 = 1;
const NOTE_VERSION: u8 = 1;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub reading: Reading,
    /// When its period ends by the wall clock. A calendar period keeps this when that clock is set.
    pub due: Timestamp,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Row {
    used: u64,
    granted: u64,
    schedule: u64,
    ends_at: Deadline,
}

pub struct Saved {
    pub records: HashMap<Name, Record>,
    /// The names of those that keys have.
    pub interfaces: Vec<String>,
    /// Given if the file could not be read at first: the usages that the kernel had then. It has
    /// counted all others from zero since.
    pub counted_on: Option<HashSet<Name>>,
}

pub struct QuotaStore {
    boot: u64,
    database: Database,
    /// Holds [`Saved::counted_on`] for as long as the database cannot be read, through restarts too.
    note: PackedFile,
}

fn note_in(run_dir: &Path) -> PackedFile {
    PackedFile { path: run_dir.join("quotas-unread"), version: NOTE_VERSION }
}

impl QuotaStore {
    pub fn new(run_dir: &Path, data_dir: &Path) -> Result<Self> {
        let database = Database::new(data_dir.join("quotas.redb"), FORMAT_VERSION, |transaction| {
            transaction.open_table(USAGES)?;
            transaction.open_table(INTERFACES)?;
            Ok(())
        });
        Ok(Self { boot: this_boot()?, database, note: note_in(run_dir) })
    }

    /// For when the kernel's maps go.
    pub fn remove_note(run_dir: &Path) -> Result<()> {
        note_in(run_dir).remove()
    }

    /// `in_kernel` has the usages whose periods are running.
    pub fn load(&self, in_kernel: impl Iterator<Item = Name>, now: Moment) -> Result<Saved> {
        let saved = self.read(now);
        if saved.is_err() && !self.note.path.exists() {
            let names = Vec::from_iter(in_kernel.map(bytemuck::cast::<_, [u64; 7]>));
            self.note.write(&names).unwrap_or_else(|error| warn!("{error:#}"));
        }
        let saved = saved?;
        let names = self.note.read::<Vec<[u64; 7]>>().inspect_err(|error| warn!("{error:#}"));
        let counted_on =
            names.ok().flatten().map(|it| it.into_iter().map(bytemuck::cast).collect());
        // Now, so that no crash can have the saved use added twice.
        self.note.remove()?;
        Ok(Saved { counted_on, ..saved })
    }

    fn read(&self, now: Moment) -> Result<Saved> {
        self.database.read(|transaction| {
            let (usages, interfaces) =
                (transaction.open_table(USAGES)?, transaction.open_table(INTERFACES)?);
            let records = usages.iter()?.map(|row| {
                let (name, row) = row?;
                let Row { used, granted, schedule, ends_at } = bytemuck::cast(row.value());
                let (due, ends_at) = (ends_at.due()?, ends_at.ticks(self.boot, now));
                let reading = Reading { used, granted, schedule, ends_at };
                Ok((bytemuck::cast(name.value()), Record { reading, due }))
            });
            let names = interfaces.iter()?.map(|row| Ok(row?.1.value().to_owned()));
            Ok(Saved {
                records: records.collect::<Result<_>>()?,
                interfaces: names.collect::<Result<_>>()?,
                counted_on: None,
            })
        })
    }

    /// Writes records, or removes them, and returns once that is on the disk.
    pub fn save(
        &self,
        changes: &[(Name, Option<Record>)],
        interfaces: &[(u32, String)],
        now: Ticks,
    ) -> Result<()> {
        self.database.write(|transaction| {
            let mut usages = transaction.open_table(USAGES)?;
            for &(name, record) in changes {
                let name: [u64; 7] = bytemuck::cast(name);
                let Some(Record { reading, due }) = record else {
                    usages.remove(name)?;
                    continue;
                };
                let Reading { used, granted, schedule, ends_at } = reading;
                let ends_at = Deadline::with_due(ends_at, due, self.boot, now);
                let row = Row { used, granted, schedule, ends_at };
                usages.insert(name, bytemuck::cast::<_, [u64; 7]>(row))?;
            }
            let mut names = transaction.open_table(INTERFACES)?;
            Ok(interfaces.iter().try_for_each(|(id, name)| names.insert(id, &**name).map(drop))?)
        })
    }
}
