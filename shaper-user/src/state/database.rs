//! The embedded databases under the data directory.
//!
//! redb keeps its last two commits, and takes the older one when the newer looks torn by a crash.
//! Damage looks the same, and must not bring old data back in silence. So we commit in two phases,
//! which leaves nothing torn, and refuse a file whose last commit does not verify. No checksum
//! covers the bit that says which commit is the last, so we also make both hold the same data.

mod one_phase;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Seek},
    ops::Bound::Unbounded,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, LazyLock, Mutex, Weak,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redb::{
    DatabaseError, ReadTransaction, ReadableDatabase, ReadableTable, StorageBackend,
    TableDefinition, WriteTransaction, backends::FileBackend,
};
use shaper_datapath::host::folder;
use tracing::{error, warn};

const FORMAT: TableDefinition<&str, u32> = TableDefinition::new("format");
/// Whoever can read a file can lock it.
const OWNER_ONLY: u32 = 0o600;
const CACHE_BYTES: usize = 4 << 20;
const LOOK_FOR_FILE_EVERY: Duration = Duration::from_secs(1);

type MakeTables = fn(&WriteTransaction) -> Result<()>;

/// Its file is made or opened at the first use. One that is damaged stays as it is, and one that
/// vanishes afterwards is put back.
pub struct Database(Arc<Mutex<Storage>>);

struct Storage {
    path: PathBuf,
    version: u32,
    make_tables: MakeTables,
    cache_bytes: usize,
    /// Closed after a failure, since that is the only way for it to recover from a full disk.
    open: Option<redb::Database>,
    /// Keeps the data within reach if the file loses its name.
    file: Option<File>,
    /// The watcher has logged that it cannot restore the file.
    is_failing: bool,
}

#[derive(Debug)]
pub struct Damaged(PathBuf);

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cure = "restore it, or move it away to start from nothing";
        write!(f, "{} is damaged, and is kept as it is ({cure})", self.0.display())
    }
}

/// Fails if another process has one of the folder's databases. Call it before opening any.
pub fn ensure_unused(data_dir: &Path) -> Result<()> {
    for name in folder::names(data_dir).filter(|name| name.ends_with(".redb")) {
        let path = data_dir.join(name);
        let Ok(file) = File::open(&path) else { continue };
        if let Ok(false) = FileBackend::new(file).try_lock_shared_range(Unbounded, Unbounded) {
            return Err(in_use(&path));
        }
    }
    Ok(())
}

fn in_use(path: &Path) -> anyhow::Error {
    anyhow!("another daemon uses {}: give each its own --data-dir", path.display())
}

impl Database {
    pub fn new(path: PathBuf, version: u32, make_tables: MakeTables) -> Self {
        Self::with_cache(path, version, make_tables, CACHE_BYTES)
    }

    pub fn with_cache(path: PathBuf, version: u32, make_tables: MakeTables, bytes: usize) -> Self {
        let storage = Storage {
            path,
            version,
            make_tables,
            cache_bytes: bytes,
            open: None,
            file: None,
            is_failing: false,
        };
        let storage = Arc::new(Mutex::new(storage));
        WATCHER.send(Arc::downgrade(&storage)).ok();
        Self(storage)
    }

    pub fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        self.with(|database| work(&database.begin_read()?))
    }

    /// Returns once the change is on the disk.
    pub fn write(&self, work: impl FnOnce(&WriteTransaction) -> Result<()>) -> Result<()> {
        self.with(|database| commit(database, work))
    }

    fn with<T>(&self, work: impl FnOnce(&redb::Database) -> Result<T>) -> Result<T> {
        let mut storage = self.0.lock().expect("no work on a database panics");
        storage.restore_file()?;
        let opened = storage.open.take().map_or_else(|| storage.open(), Ok);
        // Or a damaged file would come back after it has been moved away.
        storage.file.take_if(|_| opened.as_ref().is_err_and(anyhow::Error::is::<Damaged>));
        let database = opened?;
        let result =
            work(&database).with_context(|| format!("cannot use {}", storage.path.display()))?;
        storage.open = Some(database);
        Ok(result)
    }
}

impl Drop for Database {
    /// Closes the file now, even if the watcher has just woken.
    fn drop(&mut self) {
        if let Ok(mut storage) = self.0.lock() {
            storage.restore_file().unwrap_or_else(|error| error!("{error:#}"));
            (storage.open, storage.file) = (None, None);
        }
    }
}

/// One thread looks after all files. A database that is not used for a while must not stay
/// nameless until the process ends.
static WATCHER: LazyLock<Sender<Weak<Mutex<Storage>>>> = LazyLock::new(|| {
    let (sender, added) = mpsc::channel();
    thread::spawn(move || watch(&added));
    sender
});

fn watch(added: &Receiver<Weak<Mutex<Storage>>>) {
    let mut all = Vec::new();
    loop {
        thread::sleep(LOOK_FOR_FILE_EVERY);
        all.extend(added.try_iter());
        all.retain(|storage| storage.strong_count() > 0);
        for storage in all.iter().filter_map(Weak::upgrade) {
            // One that is in use has just looked for itself, and must not hold the others up.
            let Ok(mut storage) = storage.try_lock() else { continue };
            let restored = storage.restore_file();
            if !storage.is_failing
                && let Err(error) = &restored
            {
                error!("{error:#}");
            }
            storage.is_failing = restored.is_err();
        }
    }
}

impl Storage {
    fn restore_file(&mut self) -> Result<()> {
        let (Some(mut file), path) = (self.file.as_ref(), self.path.display()) else {
            return Ok(());
        };
        if let Ok(there) = fs::metadata(&self.path) {
            let ours = file.metadata()?;
            ensure!(
                (there.dev(), there.ino()) == (ours.dev(), ours.ino()),
                "{path} was replaced while in use: remove it to go on with the daemon's data, or restart to use it"
            );
            return Ok(());
        }
        self.open = None;
        file.rewind()?;
        self.install(|mut draft| Ok(io::copy(&mut file, &mut draft).and(draft.sync_all())?))
            .with_context(|| format!("{path} has vanished, and cannot be restored"))?;
        warn!("{path} had vanished, and is restored");
        self.file = Some(File::open(&self.path)?);
        self.open = Some(self.open()?);
        Ok(())
    }

    fn open(&mut self) -> Result<redb::Database> {
        let path = self.path.display();
        if !self.path.exists() {
            self.install(|draft| self.initialize(draft)).with_context(|| {
                format!("cannot make {path} (choose another folder with --data-dir)")
            })?;
        }
        let damaged = || Damaged(self.path.clone());
        let file = File::open(&self.path).with_context(|| format!("cannot open {path}"))?;
        // The first release left its files open to all, and each later one closes them.
        if file.metadata()?.mode() & 0o777 != OWNER_ONLY {
            one_phase::verify_header(&file).with_context(damaged)?;
        }
        let mut builder = redb::Builder::new();
        builder.set_cache_size(self.cache_bytes).set_check_integrity_on_open(true);
        builder.set_repair_callback(one_phase::refuse_older_commit);
        let database = match builder.open(&self.path) {
            Err(DatabaseError::DatabaseAlreadyOpen) => return Err(in_use(&self.path)),
            Err(DatabaseError::RepairAborted) => {
                return Err(anyhow!("its last commit has a wrong checksum").context(damaged()));
            }
            Err(DatabaseError::Storage(redb::StorageError::Io(error)))
                if error.raw_os_error().is_some() =>
            {
                bail!("cannot open {path}: {error}")
            }
            opened => opened.with_context(damaged)?,
        };
        let (stated, known) = (version_of(&database).with_context(damaged)?, self.version);
        ensure!(
            stated == known,
            "{path} has version {stated}, and this shaper knows only {known}: upgrade it"
        );
        file.set_permissions(Permissions::from_mode(OWNER_ONLY)).ok();
        self.file = Some(file);
        Ok(database)
    }

    fn initialize(&self, file: File) -> Result<()> {
        commit(&redb::Builder::new().create_with_backend(FileBackend::new(file))?, |transaction| {
            transaction.open_table(FORMAT)?.insert("version", self.version)?;
            (self.make_tables)(transaction)
        })
    }

    /// Fills the file under another name first, so that a crash leaves nothing that looks damaged.
    fn install(&self, fill: impl FnOnce(File) -> Result<()>) -> Result<()> {
        let folder = self.path.parent().context("it has no folder")?;
        let draft = self.path.with_added_extension("new");
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        fs::remove_file(&draft).ok();
        fill(
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .mode(OWNER_ONLY)
                .open(&draft)?,
        )?;
        fs::rename(draft, &self.path)?;
        Ok(File::open(folder)?.sync_all()?)
    }
}

fn commit(
    database: &redb::Database,
    work: impl FnOnce(&WriteTransaction) -> Result<()>,
) -> Result<()> {
    let begin = || {
        let mut transaction = database.begin_write()?;
        transaction.set_two_phase_commit(true);
        anyhow::Ok(transaction)
    };
    let transaction = begin()?;
    work(&transaction)?;
    transaction.commit()?;
    // An empty one, so that the commit before the last has the change too.
    Ok(begin()?.commit()?)
}

fn version_of(database: &redb::Database) -> Result<u32> {
    let table = database.begin_read()?.open_table(FORMAT)?;
    Ok(table.get("version")?.context("it has no version")?.value())
}
