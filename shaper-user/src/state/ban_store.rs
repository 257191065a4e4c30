//! Bans on disk.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, bail};
use bytemuck::{Pod, Zeroable, cast};
use foldhash::HashSet;
use jiff::Timestamp;
use redb::{ReadTransaction, ReadableTable, TableDefinition, TableError};
use shaper_common::abi::ban::{Origin, Prefix};
use shaper_engine::report::bans::{Owner, SavedBan};
use shaper_policy::model::calendar::Moment;

use super::{
    database::{Database, FORMAT},
    deadline::{Deadline, this_boot},
};

const FORMAT_VERSION: u32 = 2;
/// By origin: each prefix, with the ban of each of its owners.
const BANS: [TableDefinition<[u64; 3], Vec<Value>>; 2] =
    [TableDefinition::new("manual"), TableDefinition::new("automatic")];
/// The number of the first unban that the tables do not reflect.
const NEXT_UNBAN: TableDefinition<(), u64> = TableDefinition::new("next_unban");
/// Version 1 has only this, with one ban for each prefix. The first save replaces it, so that
/// reading needs no room on the disk.
const BANS_OF_VERSION_1: TableDefinition<[u64; 3], Value> = TableDefinition::new("bans");

/// A [`Row`], the text of its ban, and its node.
type Value = ([u64; 8], &'static str, Option<&'static str>);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Row {
    /// One of the constants below.
    owner: u32,
    is_shared: u32,
    since_ms: i64,
    until: Deadline,
    dropped: [u64; 2],
}

impl Row {
    const PERSON: u32 = 0;
    const RULE: u32 = 1;
    const JAIL: u32 = 2;
}

/// A prefix, and the ban of each of its owners. With none, it is not banned.
pub type Entry = (Prefix, Vec<SavedBan>);

#[derive(Default)]
pub struct Stored {
    /// By origin.
    pub entries: [Vec<Entry>; 2],
    /// The number of the first unban that they do not reflect.
    pub next_unban: u64,
    /// The file has an earlier version, and the next save must write every entry.
    pub is_outdated: bool,
}

pub struct BanStore {
    boot: u64,
    path: PathBuf,
    database: Database,
}

impl BanStore {
    pub fn new(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join("bans.redb");
        let database = Database::new(path.clone(), FORMAT_VERSION, |transaction| {
            BANS.into_iter().try_for_each(|table| transaction.open_table(table).map(drop))?;
            Ok(transaction.open_table(NEXT_UNBAN).map(drop)?)
        });
        Ok(Self { boot: this_boot()?, path, database })
    }

    /// A host that has never banned anybody gets no file.
    pub fn load(&self, now: Moment) -> Result<Stored> {
        if !self.path.exists() {
            return Ok(Stored::default());
        }
        let mut reader = Reader { boot: self.boot, now, texts: HashSet::default() };
        self.database.read(|transaction| match transaction.open_table(BANS_OF_VERSION_1) {
            Err(TableError::TableDoesNotExist(_)) => reader.tables(transaction),
            table => reader.table_of_version_1(&table?),
        })
    }

    /// Writes the entries of each origin, and returns once that is on the disk.
    pub fn save(&self, changes: &[Vec<Entry>; 2], next_unban: u64, now: Moment) -> Result<()> {
        self.database.write(|transaction| {
            if transaction.delete_table(BANS_OF_VERSION_1)? {
                transaction.open_table(FORMAT)?.insert("version", FORMAT_VERSION)?;
            }
            transaction.open_table(NEXT_UNBAN)?.insert((), next_unban)?;
            for (table, entries) in BANS.into_iter().zip(changes) {
                let mut table = transaction.open_table(table)?;
                // The database is much faster in the order of its keys.
                let mut entries =
                    Vec::from_iter(entries.iter().map(|it| (cast::<_, [u64; 3]>(it.0), &it.1)));
                entries.sort_unstable_by_key(|it| it.0);
                for (prefix, bans) in entries {
                    let values =
                        bans.iter().map(|it| (self.row(it, now), &*it.text, it.owner.node()));
                    match bans.is_empty() {
                        true => table.remove(prefix)?,
                        false => table.insert(prefix, Vec::from_iter(values))?,
                    };
                }
            }
            Ok(())
        })
    }

    fn row(&self, ban: &SavedBan, now: Moment) -> [u64; 8] {
        cast(Row {
            owner: match ban.owner {
                Owner::Person => Row::PERSON,
                Owner::Jail => Row::JAIL,
                Owner::Rule | Owner::Node(_) => Row::RULE,
            },
            is_shared: ban.is_shared.into(),
            since_ms: ban.since.as_millisecond(),
            until: Deadline::new(ban.until, self.boot, now),
            dropped: ban.dropped,
        })
    }
}

struct Reader {
    boot: u64,
    now: Moment,
    /// Each only once, since a whole list has one reason.
    texts: HashSet<Arc<str>>,
}

impl Reader {
    fn tables(&mut self, transaction: &ReadTransaction) -> Result<Stored> {
        let next_unban = transaction.open_table(NEXT_UNBAN)?.get(())?.map_or(0, |it| it.value());
        let mut stored = Stored { next_unban, ..Stored::default() };
        for (table, entries) in BANS.into_iter().zip(&mut stored.entries) {
            for entry in transaction.open_table(table)?.iter()? {
                let (prefix, values) = entry?;
                let values = values.value();
                let mut bans = Vec::with_capacity(values.len());
                for value in values {
                    bans.push(self.ban(value)?);
                }
                entries.push((cast(prefix.value()), bans));
            }
        }
        Ok(stored)
    }

    fn table_of_version_1(
        &mut self,
        table: &impl ReadableTable<[u64; 3], Value>,
    ) -> Result<Stored> {
        let mut stored = Stored { is_outdated: true, ..Stored::default() };
        for entry in table.iter()? {
            let (prefix, value) = entry?;
            let mut ban = self.ban(value.value())?;
            let origin = ban.owner.origin();
            // Only the reason that our action gives tells a jail from a person there.
            if origin == Origin::Manual && ban.text.starts_with("fail2ban: ") {
                ban.owner = Owner::Jail;
            }
            stored.entries[origin as usize].push((cast(prefix.value()), vec![ban]));
        }
        Ok(stored)
    }

    fn ban(&mut self, (row, text, node): ([u64; 8], &str, Option<&str>)) -> Result<SavedBan> {
        let Row { owner, is_shared, since_ms, until, dropped } = cast(row);
        Ok(SavedBan {
            owner: match (owner, node) {
                (Row::PERSON, _) => Owner::Person,
                (Row::JAIL, _) => Owner::Jail,
                (Row::RULE, None) => Owner::Rule,
                (Row::RULE, Some(node)) => Owner::Node(self.intern(node)),
                _ => bail!("a ban has an unknown owner"),
            },
            text: self.intern(text),
            is_shared: is_shared != 0,
            since: Timestamp::from_millisecond(since_ms)?,
            until: until.ticks(self.boot, self.now),
            dropped,
        })
    }

    fn intern(&mut self, text: &str) -> Arc<str> {
        let text = self.texts.get(text).cloned().unwrap_or_else(|| text.into());
        self.texts.insert(text.clone());
        text
    }
}
