//! What each rule, subscriber and pool has passed and dropped, and how its TCP has done, by the
//! step and by the day.
//!
//! The kernel's counters only rise. A save adds what they have gained since their *marks*, and moves
//! the marks in the same transaction. So whenever a save fails or the daemon dies, the next save
//! counts exactly what is missing.
//!
//! A copy of the marks lies beside the pins. With it a new file starts where the last one ended, and
//! not with all that the kernel has ever counted.

pub mod months;
pub mod sheet;
#[cfg(test)]
mod tests;
mod zones;

use std::{
    ops::AddAssign,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::Result;
use foldhash::HashSet;
use jiff::{Timestamp, tz::TimeZone};
use redb::{ReadTransaction, ReadableTable, Table, TableDefinition, TableError, WriteTransaction};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shaper_engine::{
    history::{
        Label, Row, find, merged,
        periods::{Cut, Resolution, Window, step_of},
    },
    quality::Quality,
};
use tracing::warn;

use self::{
    months::Percentiles,
    sheet::{PageKey, Sheets},
};
use super::{
    database::{Damaged, Database},
    packed_file::PackedFile,
};

const FORMAT_VERSION: u32 = 1;
const COPY_VERSION: u8 = 1;
/// Each rewrites the peaks of all accounts, so old steps go eight hours at a time.
const STEPS_DELETED_AT_ONCE: usize = 96;
const STEPS: TableDefinition<PageKey, &[u8]> = TableDefinition::new("steps");
const DAYS: TableDefinition<PageKey, &[u8]> = TableDefinition::new("days");
/// The first save of quality makes these two. A reader that does not know them loses nothing else.
const QUALITY_OF_STEPS: TableDefinition<PageKey, &[u8]> = TableDefinition::new("quality of steps");
const QUALITY_OF_DAYS: TableDefinition<PageKey, &[u8]> = TableDefinition::new("quality of days");
/// One sheet, at time 0.
const MARKS: TableDefinition<PageKey, &[u8]> = TableDefinition::new("marks");
/// The maps that the marks are of, and the tags of the last readings that have been counted.
const SOURCE: TableDefinition<(), (u64, Vec<u64>)> = TableDefinition::new("source");
/// By id: the last day with traffic, and the [`Label`].
const LABELS: TableDefinition<u64, (i64, bool, &str)> = TableDefinition::new("labels");

/// What the kernel has counted. Accounts with nothing are left out.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Tells one life of the pinned maps from another.
    pub maps: u64,
    /// An earlier daemon has made them.
    pub are_taken_over: bool,
    /// What the maps had counted before any history was kept of them. Sorted.
    pub inherited: Vec<Row>,
    /// The last readings of counters that have been cleared since, oldest first, each with a tag of its own.
    pub cleared: Vec<(u64, Row)>,
    /// Sorted.
    pub current: Vec<Row>,
}

/// How much of a reading is in the history already.
#[derive(Serialize, Deserialize)]
struct Counted {
    marks: Vec<Row>,
    tags: Vec<u64>,
}

impl Reading {
    fn gains(&self, Counted { mut marks, tags }: Counted) -> Vec<Row> {
        let tags = HashSet::from_iter(tags);
        let cleared = self.cleared.iter().filter(|(tag, _)| !tags.contains(tag));
        let gains = cleared.map(|(_, row)| row).chain(&self.current).map(|&Row { id, totals }| {
            // A mark belongs to the oldest counters of its id.
            let mark = find(&marks, id).map(|at| std::mem::take(&mut marks[at].totals));
            Row { id, totals: totals.since(mark.unwrap_or_default()) }
        });
        merged(gains.filter(|row| !row.totals.is_zero()).collect())
    }

    fn tags(&self) -> Vec<u64> {
        self.cleared.iter().map(|(tag, _)| *tag).collect()
    }

    fn counted_by_none(&self) -> Counted {
        Counted { marks: self.inherited.clone(), tags: Vec::new() }
    }

    fn counted_whole(&self) -> Counted {
        Counted { marks: self.current.clone(), tags: self.tags() }
    }

    /// `None` if the file knows nothing of these maps.
    fn counted_in(&self, file: &ReadTransaction, only: Option<u64>) -> Result<Option<Counted>> {
        let source = file.open_table(SOURCE)?.get(())?.map(|it| it.value());
        let Some((_, tags)) = source.filter(|(maps, _)| *maps == self.maps) else {
            return Ok(None);
        };
        Ok(Some(Counted { marks: file.open_table(MARKS)?.rows(0, only)?, tags }))
    }
}

/// Its file is made when there is first something to keep.
pub struct HistoryStore {
    /// Where days begin.
    pub zone: TimeZone,
    path: PathBuf,
    database: Database,
    was_opened: AtomicBool,
    /// Holds the maps, and what has been [`Counted`] of them.
    copy: PackedFile,
}

fn copy_in(run_dir: &Path) -> PackedFile {
    PackedFile { path: run_dir.join("marks"), version: COPY_VERSION }
}

impl HistoryStore {
    pub fn new(run_dir: &Path, data_dir: &Path) -> Self {
        let path = data_dir.join("history.redb");
        let database = Database::new(path.clone(), FORMAT_VERSION, |transaction| {
            for sheets in [STEPS, DAYS, MARKS] {
                transaction.open_table(sheets)?;
            }
            transaction.open_table(SOURCE)?;
            transaction.open_table(LABELS)?;
            Ok(())
        });
        Self {
            zone: TimeZone::UTC,
            path,
            database,
            was_opened: AtomicBool::new(false),
            copy: copy_in(run_dir),
        }
    }

    /// For when the kernel's maps go.
    pub fn remove_copy(run_dir: &Path) -> Result<()> {
        copy_in(run_dir).remove()
    }

    /// Whether there is a file that this process has not been able to open.
    pub fn is_unread(&self) -> bool {
        !self.was_opened.load(Relaxed) && self.path.exists()
    }

    /// Adds what is new in `reading` to the step and the day of `at`. Returns once that is on the disk.
    pub fn save(
        &self,
        reading: &Reading,
        at: Timestamp,
        labels_of: impl FnOnce(&HashSet<u64>) -> Vec<(u64, Label)>,
    ) -> Result<()> {
        let written = self.write(reading, at, labels_of);
        let counted = match &written {
            Ok(true) => Some(reading.counted_whole()),
            _ if self.read_copy(reading).is_some() => None,
            Ok(false) => Some(reading.counted_whole()),
            // The last daemon kept no copy, and what it has counted is in the damaged file.
            Err(error) if reading.are_taken_over && error.is::<Damaged>() => {
                Some(reading.counted_whole())
            }
            Err(_) => (!reading.are_taken_over).then(|| reading.counted_by_none()),
        };
        if let Some(Err(error)) = counted.map(|it| self.copy.write(&(reading.maps, it))) {
            warn!("a new history would count some traffic again: {error:#}");
        }
        written.map(drop)
    }

    /// Tells whether there was anything to write.
    fn write(
        &self,
        reading: &Reading,
        at: Timestamp,
        labels_of: impl FnOnce(&HashSet<u64>) -> Vec<(u64, Label)>,
    ) -> Result<bool> {
        let counted = self.read(|it| reading.counted_in(it, None))?.flatten();
        let counted = counted.unwrap_or_else(|| self.counted_elsewhere(reading));
        let marks_have_moved = counted.marks != reading.current || !reading.inherited.is_empty();
        let gains = reading.gains(counted);
        if gains.is_empty() && !marks_have_moved {
            return Ok(false);
        }
        self.database.write(|transaction| {
            self.was_opened.store(true, Relaxed);
            sheet::write(&mut transaction.open_table(MARKS)?, 0, &reading.current)?;
            transaction.open_table(SOURCE)?.insert((), (reading.maps, reading.tags()))?;
            add_to_step(transaction, (at, &self.zone), &gains)?;
            add_to_day(transaction, (at, &self.zone), &gains, labels_of)
        })?;
        Ok(true)
    }

    /// Adds to the step and the day of `at`.
    pub fn save_quality(&self, rows: &[Row<Quality>], at: Timestamp) -> Result<()> {
        self.database.write(|transaction| {
            self.was_opened.store(true, Relaxed);
            for (sheets, resolution) in
                [(QUALITY_OF_STEPS, Resolution::STEPS), (QUALITY_OF_DAYS, Resolution::DAYS)]
            {
                add_and_prune(
                    &mut transaction.open_table(sheets)?,
                    resolution,
                    (at, &self.zone),
                    rows,
                )?;
            }
            Ok(())
        })
    }

    /// Hands `take` the saved rows of each period in the window, with its start.
    pub fn visit_quality(
        &self,
        (window, only): (Window, Option<u64>),
        take: impl FnMut(i64, Vec<Row<Quality>>),
    ) -> Result<()> {
        let sheets = [QUALITY_OF_STEPS, QUALITY_OF_DAYS];
        self.read(|transaction| visit(transaction, sheets, (window, only), take)).map(drop)
    }

    /// Hands `take` the rows of each period in the window, with its start. What has yet to be saved of
    /// `reading` comes last, as part of the period of `now`.
    pub fn visit(
        &self,
        (window, only): (Window, Option<u64>),
        (reading, now): (&Reading, Timestamp),
        mut take: impl FnMut(i64, Vec<Row>),
    ) -> Result<()> {
        let (span, present) =
            (window.since..window.until, window.resolution.start_of(now, &self.zone));
        let counted = self.read(|transaction| {
            visit(transaction, [STEPS, DAYS], (window, only), &mut take)?;
            reading.counted_in(transaction, only)
        })?;
        if span.contains(&present) {
            let counted = counted.flatten().unwrap_or_else(|| self.counted_elsewhere(reading));
            let mut gains = reading.gains(counted);
            gains.retain(|row| only.is_none_or(|id| id == row.id));
            take(present, gains);
        }
        Ok(())
    }

    pub fn cuts(&self) -> Result<Vec<Cut>> {
        Ok(self.read(|transaction| zones::cuts(transaction, &self.zone))?.unwrap_or_default())
    }

    pub fn percentiles(
        &self,
        month: Window,
        only: Option<u64>,
        now: Timestamp,
    ) -> Result<Percentiles> {
        let read =
            self.read(|it| months::percentiles(it, (month, only), (step_of(now), &self.zone)))?;
        Ok(read.unwrap_or(Percentiles { rows: Some(Vec::new()), known_since: None }))
    }

    /// Those that it has.
    pub fn labels(&self, ids: impl IntoIterator<Item = u64>) -> Result<Vec<(u64, Label)>> {
        let labels = self.read(|transaction| {
            let (table, mut labels) = (transaction.open_table(LABELS)?, Vec::new());
            for id in ids {
                let Some(record) = table.get(id)? else { continue };
                let (_, has_subscriber_sides, name) = record.value();
                labels.push((id, Label { name: name.into(), has_subscriber_sides }));
            }
            Ok(labels)
        });
        Ok(labels?.unwrap_or_default())
    }

    /// Gives `None` while there is no file.
    fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<Option<T>> {
        let read = || self.database.read(work).inspect(|_| self.was_opened.store(true, Relaxed));
        // A file that vanishes once it is open comes back.
        (self.was_opened.load(Relaxed) || self.path.exists()).then(read).transpose()
    }

    /// For a file that knows nothing of these maps.
    fn counted_elsewhere(&self, reading: &Reading) -> Counted {
        // A reading has inherited counts only until the first save.
        let copy = reading.inherited.is_empty().then(|| self.read_copy(reading));
        copy.flatten().unwrap_or_else(|| reading.counted_by_none())
    }

    fn read_copy(&self, reading: &Reading) -> Option<Counted> {
        let copy = self.copy.read::<(u64, Counted)>().inspect_err(|error| warn!("{error:#}"));
        let (maps, counted) = copy.ok()??;
        (maps == reading.maps).then_some(counted)
    }
}

fn visit<T: DeserializeOwned>(
    transaction: &ReadTransaction,
    [steps, days]: [TableDefinition<PageKey, &[u8]>; 2],
    (window, only): (Window, Option<u64>),
    mut take: impl FnMut(i64, Vec<Row<T>>),
) -> Result<()> {
    let sheets = if window.resolution == Resolution::STEPS { steps } else { days };
    let Some(sheets) = if_made(transaction.open_table(sheets))? else { return Ok(()) };
    for start in sheets.starts(window.since..window.until)? {
        take(start, sheets.rows(start, only)?);
    }
    Ok(())
}

/// For a table that the first save of its kind makes.
fn if_made<T>(opened: Result<T, TableError>) -> Result<Option<T>> {
    match opened {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// A time, and the zone in which its day begins.
type When<'a> = (Timestamp, &'a TimeZone);

/// Gives the rows that the sheet had before.
fn add<T: AddAssign + Copy + Serialize + DeserializeOwned>(
    sheets: &mut Table<PageKey, &'static [u8]>,
    start: i64,
    gains: &[Row<T>],
) -> Result<Vec<Row<T>>> {
    let before = sheets.rows(start, None)?;
    sheet::write(sheets, start, &merged([&before, gains].concat()))?;
    Ok(before)
}

fn add_and_prune<T: AddAssign + Copy + Serialize + DeserializeOwned>(
    sheets: &mut Table<PageKey, &'static [u8]>,
    resolution: Resolution,
    (at, zone): When,
    gains: &[Row<T>],
) -> Result<Vec<Row<T>>> {
    let before = add(sheets, resolution.start_of(at, zone), gains)?;
    expired(sheets, resolution, (at, zone))?
        .into_iter()
        .try_for_each(|old| sheet::remove(sheets, old))?;
    Ok(before)
}

/// Going by their number too keeps a clock that is far ahead from wiping the history.
fn expired(sheets: &impl Sheets, resolution: Resolution, (at, zone): When) -> Result<Vec<i64>> {
    let mut starts = sheets.starts(i64::MIN..i64::MAX)?;
    starts.truncate(starts.len().saturating_sub(resolution.kept as usize));
    starts.retain(|start| *start < resolution.horizon(at, zone));
    Ok(starts)
}

fn add_to_step(transaction: &WriteTransaction, (at, zone): When, gains: &[Row]) -> Result<()> {
    let mut old = expired(&transaction.open_table(STEPS)?, Resolution::STEPS, (at, zone))?;
    if old.len() < STEPS_DELETED_AT_ONCE {
        old.clear();
    }
    months::fold(transaction, &old, (step_of(at), zone))?;
    let mut steps = transaction.open_table(STEPS)?;
    old.into_iter().try_for_each(|old| sheet::remove(&mut steps, old))?;
    add(&mut steps, step_of(at), gains).map(drop)
}

/// A label is written once a day, and goes with the last day of its account.
fn add_to_day(
    transaction: &WriteTransaction,
    (at, zone): When,
    gains: &[Row],
    labels_of: impl FnOnce(&HashSet<u64>) -> Vec<(u64, Label)>,
) -> Result<()> {
    zones::note(transaction, zone)?;
    let (mut days, mut labels) = (transaction.open_table(DAYS)?, transaction.open_table(LABELS)?);
    let before = add_and_prune(&mut days, Resolution::DAYS, (at, zone), gains)?;
    let ids = gains.iter().map(|row| row.id).filter(|id| find(&before, *id).is_none());
    let mut newcomers = labels_of(&ids.collect());
    newcomers.sort_by_key(|(id, _)| *id);
    for (id, Label { name, has_subscriber_sides }) in newcomers {
        let last_day = labels.get(id)?.map_or(i64::MIN, |it| it.value().0);
        let last_day = last_day.max(Resolution::DAYS.start_of(at, zone));
        labels.insert(id, (last_day, has_subscriber_sides, &*name))?;
    }
    if before.is_empty()
        && let Some((oldest, _)) = days.first()?.map(|(key, _)| key.value())
    {
        labels.retain(|_, (last_day, ..)| last_day >= oldest)?;
    }
    Ok(())
}
