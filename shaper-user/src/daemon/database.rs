//! Opens the embedded databases under the data directory.

use std::{
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition};

const FORMAT: TableDefinition<&str, u32> = TableDefinition::new("format");
const CACHE_BYTES: usize = 4 << 20;

/// Makes a database with `make_tables` if there is none. One that is damaged stays as it is.
pub fn open(
    path: &Path,
    version: u32,
    make_tables: impl FnOnce(&redb::WriteTransaction) -> Result<()>,
) -> Result<Database> {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    let create = || {
        let (folder, draft) =
            (path.parent().context("it has no folder")?, path.with_added_extension("new"));
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        fs::remove_file(&draft).ok();
        let database = builder.create(&draft)?;
        let transaction = database.begin_write()?;
        transaction.open_table(FORMAT)?.insert("version", version)?;
        make_tables(&transaction)?;
        transaction.commit()?;
        fs::rename(draft, path)?;
        anyhow::Ok(File::open(folder)?.sync_all()?)
    };
    if !path.exists() {
        create().with_context(|| {
            format!("cannot make {} (choose another folder with --data-dir)", path.display())
        })?;
    }
    let damaged = || {
        format!(
            "{} is damaged, and is kept as it is (restore it, or move it away to start from nothing)",
            path.display()
        )
    };
    let mut database = match builder.open(path) {
        Err(DatabaseError::DatabaseAlreadyOpen) => {
            bail!("another daemon uses {}: give each its own --data-dir", path.display())
        }
        opened => opened.with_context(damaged)?,
    };
    database.check_integrity().with_context(damaged)?;
    let stated = || {
        anyhow::Ok(
            database
                .begin_read()?
                .open_table(FORMAT)?
                .get("version")?
                .context("it has no version")?
                .value(),
        )
    };
    let stated = stated().with_context(damaged)?;
    ensure!(
        stated == version,
        "{} has version {stated}, and this shaper knows only {version}: upgrade it",
        path.display()
    );
    Ok(database)
}
