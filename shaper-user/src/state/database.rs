//! The embedded databases under the data directory.

use std::{
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Mutex,
};

use anyhow::{Context, Result, bail, ensure};
use redb::{
    DatabaseError, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition,
    WriteTransaction,
};

const FORMAT: TableDefinition<&str, u32> = TableDefinition::new("format");
const CACHE_BYTES: usize = 4 << 20;

type MakeTables = fn(&WriteTransaction) -> Result<()>;

/// Its file is made or opened at the first use. One that is damaged stays as it is.
pub struct Database {
    path: PathBuf,
    version: u32,
    make_tables: MakeTables,
    /// Closed after a failure, since that is the only way for it to recover from a full disk.
    open: Mutex<Option<redb::Database>>,
}

impl Database {
    pub fn new(path: PathBuf, version: u32, make_tables: MakeTables) -> Self {
        Self { path, version, make_tables, open: Mutex::default() }
    }

    pub fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        self.with(|database| work(&database.begin_read()?))
    }

    /// Returns once the change is on the disk.
    pub fn write(&self, work: impl FnOnce(&WriteTransaction) -> Result<()>) -> Result<()> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            work(&transaction)?;
            Ok(transaction.commit()?)
        })
    }

    fn with<T>(&self, work: impl FnOnce(&redb::Database) -> Result<T>) -> Result<T> {
        let mut open = self.open.lock().expect("no work on a database panics");
        let database = open.take().map_or_else(|| self.open(), Ok)?;
        let result =
            work(&database).with_context(|| format!("cannot use {}", self.path.display()))?;
        *open = Some(database);
        Ok(result)
    }

    fn open(&self) -> Result<redb::Database> {
        let path = self.path.display();
        if !self.path.exists() {
            self.create().with_context(|| {
                format!("cannot make {path} (choose another folder with --data-dir)")
            })?;
        }
        let damaged = || {
            format!(
                "{path} is damaged, and is kept as it is (restore it, or move it away to start from nothing)"
            )
        };
        let mut database = match redb::Builder::new().set_cache_size(CACHE_BYTES).open(&self.path) {
            Err(DatabaseError::DatabaseAlreadyOpen) => {
                bail!("another daemon uses {path}: give each its own --data-dir")
            }
            opened => opened.with_context(damaged)?,
        };
        database.check_integrity().with_context(damaged)?;
        let (stated, known) = (version_of(&database).with_context(damaged)?, self.version);
        ensure!(
            stated == known,
            "{path} has version {stated}, and this shaper knows only {known}: upgrade it"
        );
        Ok(database)
    }

    /// Under another name first, so that a crash leaves nothing that looks damaged.
    fn create(&self) -> Result<()> {
        let folder = self.path.parent().context("it has no folder")?;
        let draft = self.path.with_added_extension("new");
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        fs::remove_file(&draft).ok();
        let database = redb::Database::create(&draft)?;
        let transaction = database.begin_write()?;
        transaction.open_table(FORMAT)?.insert("version", self.version)?;
        (self.make_tables)(&transaction)?;
        transaction.commit()?;
        fs::rename(draft, &self.path)?;
        Ok(File::open(folder)?.sync_all()?)
    }
}

fn version_of(database: &redb::Database) -> Result<u32> {
    let table = database.begin_read()?.open_table(FORMAT)?;
    Ok(table.get("version")?.context("it has no version")?.value())
}
