//! Bans on disk.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use bytemuck::{Pod, Zeroable, cast};
use foldhash::HashSet;
use jiff::Timestamp;
use redb::{ReadableTable, TableDefinition};
use shaper_common::abi::ban::{Origin, Prefix};
use shaper_engine::report::bans::SavedBan;
use shaper_policy::model::calendar::Moment;

use super::{
    database::Database,
    deadline::{Deadline, this_boot},
};

const FORMAT_VERSION: u32 = 1;
/// By prefix.
const BANS: TableDefinition<[u64; 3], Value> = TableDefinition::new("bans");

/// A [`Row`], the text of its ban, and its node.
type Value = ([u64; 8], &'static str, Option<&'static str>);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Row {
    is_automatic: u32,
    is_shared: u32,
    since_ms: i64,
    until: Deadline,
    dropped: [u64; 2],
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
    pub fn load(&self, now: Moment) -> Result<Vec<(Prefix, SavedBan)>> {
        if !self.path.exists() {
            return Ok(Vec::new());
        }
        // A whole list has one reason.
        let mut texts = HashSet::<Arc<str>>::default();
        let mut intern = |text: &str| {
            let text = texts.get(text).cloned().unwrap_or_else(|| text.into());
            texts.insert(text.clone());
            text
        };
        self.database.read(|transaction| {
            let table = transaction.open_table(BANS)?;
            let bans = table.iter()?.map(|entry| {
                let (prefix, value) = entry?;
                let (row, text, node) = value.value();
                let Row { is_automatic, is_shared, since_ms, until, dropped } = cast(row);
                let (text, node) = (intern(text), node.map(&mut intern));
                let origin = if is_automatic == 0 { Origin::Manual } else { Origin::Automatic };
                let is_shared = is_shared != 0;
                let (since, until) =
                    (Timestamp::from_millisecond(since_ms)?, until.ticks(self.boot, now));
                Ok((
                    cast(prefix.value()),
                    SavedBan { origin, text, node, is_shared, since, until, dropped },
                ))
            });
            bans.collect()
        })
    }

    /// Writes bans, or removes them, and returns once that is on the disk.
    pub fn save(&self, changes: &[(Prefix, Option<SavedBan>)], now: Moment) -> Result<()> {
        self.database.write(|transaction| {
            let mut table = transaction.open_table(BANS)?;
            for (prefix, ban) in changes {
                let prefix: [u64; 3] = cast(*prefix);
                let Some(SavedBan { origin, text, node, is_shared, since, until, dropped }) = ban
                else {
                    table.remove(prefix)?;
                    continue;
                };
                let row = Row {
                    is_automatic: (*origin == Origin::Automatic).into(),
                    is_shared: (*is_shared).into(),
                    since_ms: since.as_millisecond(),
                    until: Deadline::new(*until, self.boot, now),
                    dropped: *dropped,
                };
                table.insert(prefix, (cast::<_, [u64; 8]>(row), &**text, node.as_deref()))?;
            }
            Ok(())
        })
    }
}
