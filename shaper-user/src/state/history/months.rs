//! Keeps the busiest steps of each account and month, for the 95th percentile. A step goes into them
//! in the transaction that deletes it, so each is in one place or the other.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::RangeInclusive,
};

use anyhow::Result;
use jiff::tz::TimeZone;
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use shaper_engine::history::{
    Row,
    peaks::Peaks,
    periods::{Resolution, Window},
};

use super::{STEPS, if_made, sheet::Sheets};

/// By a month's first day and an id: the [`Peaks`] of both sides.
const PEAKS: TableDefinition<(i64, u64), &[u8]> = TableDefinition::new("peaks");
const PROGRESS: TableDefinition<(), (i64, bool, i64)> = TableDefinition::new("progress of peaks");
/// Ids are hashes. Taking them in parts bounds the memory.
const PART_SHIFT: u32 = u64::BITS - 5;

struct Progress {
    /// The first step that is known.
    since: i64,
    /// Earlier ones may have been deleted before any peaks were kept.
    has_lost_steps: bool,
    /// The months before this day hold only their percentile.
    closed_until: i64,
}

impl Progress {
    fn of(stored: Option<(i64, bool, i64)>, steps: &impl Sheets, present: i64) -> Result<Self> {
        let (since, has_lost_steps, closed_until) = match stored {
            Some(stored) => stored,
            None => {
                let starts = steps.starts(i64::MIN..i64::MAX)?;
                let is_full = starts.len() as i64 >= Resolution::STEPS.kept;
                (starts.first().copied().unwrap_or(present), is_full, i64::MIN)
            }
        };
        Ok(Self { since, has_lost_steps, closed_until })
    }

    /// How many steps of a month are known, up to `until`.
    fn steps_in(&self, month: Window, until: i64, zone: &TimeZone) -> usize {
        let steps = month.in_steps(zone);
        ((steps.until.min(until) - steps.since.max(self.since)).max(0) / Resolution::STEPS.seconds)
            as usize
    }
}

pub struct Percentiles {
    /// Sorted. `None` if no step of the month is known.
    pub rows: Option<Vec<Row<[u64; 2]>>>,
    /// The first step that is known, if earlier ones of the month have been deleted.
    pub known_since: Option<i64>,
}

/// Takes in steps that are about to be deleted, oldest first. Each save has to call it, even with none.
pub fn fold(
    transaction: &WriteTransaction,
    starts: &[i64],
    (present, zone): (i64, &TimeZone),
) -> Result<()> {
    let (steps, mut peaks) = (transaction.open_table(STEPS)?, transaction.open_table(PEAKS)?);
    let mut table = transaction.open_table(PROGRESS)?;
    let mut progress = Progress::of(table.get(())?.map(|it| it.value()), &steps, present)?;
    let month_of = |step: &i64| Window::month_around(*step, zone);
    for starts in starts.chunk_by(|a, b| month_of(a) == month_of(b)) {
        let month = month_of(&starts[0]).since;
        for ids in parts(None) {
            for (id, sides) in with_steps(Some(&peaks), &steps, (month, starts), ids)? {
                peaks.insert((month, id), &*postcard::to_allocvec(&sides)?)?;
            }
        }
        // No step of an earlier month is left.
        let open = peaks.range((progress.closed_until.min(month), 0)..(month, 0))?;
        for key in open.map(|it| Ok(it?.0.value())).collect::<Result<Vec<_>>>()? {
            let earlier = Window::month_of(
                TimeZone::UTC.to_datetime(jiff::Timestamp::from_second(key.0)?).date(),
            );
            let mut sides = read(Some(&peaks), key)?;
            sides.iter_mut().for_each(|it| it.close(progress.steps_in(earlier, i64::MAX, zone)));
            peaks.insert(key, &*postcard::to_allocvec(&sides)?)?;
        }
        progress.closed_until = progress.closed_until.max(month);
        let oldest = month - (Resolution::DAYS.kept + 31) * Resolution::DAYS.seconds;
        peaks.retain_in(..(oldest, 0), |_, _| false)?;
    }
    table.insert((), (progress.since, progress.has_lost_steps, progress.closed_until))?;
    Ok(())
}

/// Of the steps of a month that have ended before the `present` one.
pub fn percentiles(
    transaction: &ReadTransaction,
    (month, only): (Window, Option<u64>),
    (present, zone): (i64, &TimeZone),
) -> Result<Percentiles> {
    let (steps, peaks) = (transaction.open_table(STEPS)?, if_made(transaction.open_table(PEAKS))?);
    let table = if_made(transaction.open_table(PROGRESS))?;
    let stored = table.as_ref().map(|it| it.get(())).transpose()?.flatten();
    let progress = Progress::of(stored.map(|it| it.value()), &steps, present)?;
    let (span, count) = (month.in_steps(zone), progress.steps_in(month, present, zone));
    let (starts, mut rows) = (steps.starts(span.since..span.until.min(present))?, Vec::new());
    let row = |id, sides: [Peaks; 2]| Row { id, totals: sides.map(|it| it.percentile(count)) };
    for ids in parts(only) {
        let mut all = with_steps(peaks.as_ref(), &steps, (month.since, &starts), ids.clone())?;
        if let Some(peaks) = &peaks {
            for record in peaks.range((month.since, *ids.start())..=(month.since, *ids.end()))? {
                let (key, value) = record?;
                if let Entry::Vacant(entry) = all.entry(key.value().1) {
                    entry.insert(postcard::from_bytes(value.value())?);
                }
            }
        }
        rows.extend(all.into_iter().map(|(id, sides)| row(id, sides)));
    }
    let is_cut_short = progress.has_lost_steps && progress.since > span.since;
    Ok(Percentiles {
        rows: (count > 0 || !is_cut_short).then_some(rows),
        known_since: is_cut_short.then_some(progress.since),
    })
}

fn parts(only: Option<u64>) -> Vec<RangeInclusive<u64>> {
    let part = |part: u64| part << PART_SHIFT..=part << PART_SHIFT | !(u64::MAX << PART_SHIFT);
    only.map_or_else(|| (0..=u64::MAX >> PART_SHIFT).map(part).collect(), |id| vec![id..=id])
}

/// The peaks of those among `ids` that have traffic in these steps of a month, with those steps added.
fn with_steps(
    peaks: Option<&impl ReadableTable<(i64, u64), &'static [u8]>>,
    steps: &impl Sheets,
    (month, starts): (i64, &[i64]),
    ids: RangeInclusive<u64>,
) -> Result<BTreeMap<u64, [Peaks; 2]>> {
    let mut all = BTreeMap::new();
    for start in starts {
        let rows: Vec<Row> = steps.rows_among(*start, ids.clone())?;
        for Row { id, totals } in rows {
            let sides = match all.entry(id) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(read(peaks, (month, id))?),
            };
            sides
                .iter_mut()
                .zip(totals.passed_bytes())
                .for_each(|(side, bytes)| side.insert(bytes));
        }
    }
    Ok(all)
}

fn read(
    peaks: Option<&impl ReadableTable<(i64, u64), &'static [u8]>>,
    key: (i64, u64),
) -> Result<[Peaks; 2]> {
    let record = peaks.map(|it| it.get(key)).transpose()?.flatten();
    Ok(record.map(|it| postcard::from_bytes(it.value())).transpose()?.unwrap_or_default())
}
