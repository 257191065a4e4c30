//! Bans on disk.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use bytemuck::{Pod, Zeroable, cast};
use foldhash::HashSet;
use jiff::Timestamp;
use redb::{
    Key, ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition, TableError, Value,
};
use shaper_common::abi::ban::Prefix;
use shaper_engine::report::bans::{Owner, SavedBan};
use shaper_policy::model::calendar::Moment;

use super::{
    database::Database,
    deadline::{Deadline, this_boot},
};

const FORMAT_VERSION: u32 = 1;
/// By prefix: the ban of its first owner, and those of any others. Only the first table must exist.
const BANS: TableDefinition<[u64; 3], Columns> = TableDefinition::new("bans");
const OTHER_BANS: TableDefinition<[u64; 3], Vec<Columns>> = TableDefinition::new("other_bans");
const NEXT_UNBAN: TableDefinition<(), u64> = TableDefinition::new("next_unban");

/// A [`Row`], the text of its ban, and its node.
type Columns<'a> = ([u64; 8], &'a str, Option<&'a str>);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Row {
    is_automatic: u32,
    is_shared: u16,
    is_jails: u16,
    since_ms: i64,
    until: Deadline,
    dropped: [u64; 2],
}

/// A prefix, and the ban of each of its owners. With none, it is not banned.
pub type Entry = (Prefix, Vec<SavedBan>);

#[derive(Default)]
pub struct Contents {
    pub entries: Vec<Entry>,
    /// The number of the first unban that they do not reflect.
    pub next_unban: u64,
}

pub struct BanStore {
    boot: u64,
    path: PathBuf,
    database: Database,
}

impl BanStore {
    pub fn new(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join("bans.redb");
        let database =
            Database::new(path.clone(), FORMAT_VERSION, |it| Ok(it.open_table(BANS).map(drop)?));
        Ok(Self { boot: this_boot()?, path, database })
    }

    /// A host that has never banned anybody gets no file.
    pub fn load(&self, now: Moment) -> Result<Contents> {
        if !self.path.exists() {
            return Ok(Contents::default());
        }
        let mut texts = Texts::default();
        self.database.read(|transaction| {
            let mut contents = Contents::default();
            if let Some(table) = optional(transaction, NEXT_UNBAN)? {
                contents.next_unban = table.get(())?.map_or(0, |it| it.value());
            }
            let others = optional(transaction, OTHER_BANS)?;
            for entry in transaction.open_table(BANS)?.iter()? {
                let (prefix, first) = entry?;
                let mut bans = vec![self.ban(first.value(), &mut texts, now)?];
                let others =
                    others.as_ref().map(|it| it.get(prefix.value())).transpose()?.flatten();
                for other in others.iter().flat_map(|it| it.value()) {
                    bans.push(self.ban(other, &mut texts, now)?);
                }
                contents.entries.push((cast(prefix.value()), bans));
            }
            Ok(contents)
        })
    }

    /// Writes entries, and returns once that is on the disk.
    pub fn save(&self, changes: &mut [Entry], next_unban: u64, now: Moment) -> Result<()> {
        // The database is much faster in the order of its keys.
        changes.sort_unstable_by_key(|(prefix, _)| cast::<_, [u64; 3]>(*prefix));
        self.database.write(|transaction| {
            transaction.open_table(NEXT_UNBAN)?.insert((), next_unban)?;
            let mut firsts = transaction.open_table(BANS)?;
            let mut others = transaction.open_table(OTHER_BANS)?;
            for (prefix, bans) in &*changes {
                let prefix: [u64; 3] = cast(*prefix);
                let mut rows = bans.iter().map(|ban| self.columns(ban, now));
                match rows.next() {
                    Some(first) => firsts.insert(prefix, first)?,
                    None => firsts.remove(prefix)?,
                };
                match rows.len() {
                    0 => others.remove(prefix)?,
                    _ => others.insert(prefix, Vec::from_iter(rows))?,
                };
            }
            Ok(())
        })
    }

    fn columns<'a>(&self, ban: &'a SavedBan, now: Moment) -> Columns<'a> {
        let row = Row {
            is_automatic: matches!(ban.owner, Owner::Rule | Owner::Node(_)).into(),
            is_shared: ban.is_shared.into(),
            is_jails: (ban.owner == Owner::Jail).into(),
            since_ms: ban.since.as_millisecond(),
            until: Deadline::new(ban.until, self.boot, now),
            dropped: ban.dropped,
        };
        (cast(row), &ban.text, ban.owner.node())
    }

    fn ban(&self, (row, text, node): Columns, texts: &mut Texts, now: Moment) -> Result<SavedBan> {
        let Row { is_automatic, is_shared, is_jails, since_ms, until, dropped } = cast(row);
        let owner = match node {
            Some(node) => Owner::Node(texts.intern(node)),
            None if is_automatic != 0 => Owner::Rule,
            // In the rows of version 0.1, only the reason that our action gives tells a jail.
            None if is_jails != 0 || text.starts_with("fail2ban: ") => Owner::Jail,
            None => Owner::Person,
        };
        Ok(SavedBan {
            owner,
            text: texts.intern(text),
            is_shared: is_shared != 0,
            since: Timestamp::from_millisecond(since_ms)?,
            until: until.ticks(self.boot, now),
            dropped,
        })
    }
}

fn optional<K: Key, V: Value>(
    transaction: &ReadTransaction,
    table: TableDefinition<K, V>,
) -> Result<Option<ReadOnlyTable<K, V>>> {
    match transaction.open_table(table) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// Keeps each text once, since a whole list has one reason.
#[derive(Default)]
struct Texts(HashSet<Arc<str>>);

impl Texts {
    fn intern(&mut self, text: &str) -> Arc<str> {
        let text = self.0.get(text).cloned().unwrap_or_else(|| text.into());
        self.0.insert(text.clone());
        text
    }
}
