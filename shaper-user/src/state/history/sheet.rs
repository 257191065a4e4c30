//! A sheet holds what all accounts have counted in one period. Its rows are sorted by id and packed
//! into pages, since a record for each row would take several times the space and the time.

use std::ops::{AddAssign, Range};

use anyhow::Result;
use redb::{ReadableTable, Table};
use serde::{Deserialize, Serialize};

/// The start of the period, and the last id on the page.
pub type PageKey = (i64, u64);

/// With its key, this fills one of redb's pages.
const PAGE_BYTES: usize = 4040;

/// For each side: the packets and bytes that passed, then those that were dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals(pub [u64; 8]);

impl Totals {
    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    /// Whether this can be a later reading of the same counters.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.0.iter().zip(earlier.0).all(|(now, then)| *now >= then)
    }

    /// Counters that have gone back have started again from zero.
    pub fn since(self, earlier: Self) -> Self {
        let earlier = if self.follows(&earlier) { earlier } else { Self::default() };
        Self(std::array::from_fn(|index| self.0[index] - earlier.0[index]))
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum = sum.saturating_add(more));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// That of a rule, a subscriber or a pool.
    #[serde(with = "postcard::fixint::le")]
    pub id: u64,
    pub totals: Totals,
}

/// Sorts rows, and makes one of those with the same id.
pub fn merged(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by_key(|row| row.id);
    rows.dedup_by(|row, kept| {
        let is_same = row.id == kept.id;
        if is_same {
            kept.totals += row.totals;
        }
        is_same
    });
    rows
}

/// Among sorted rows.
pub fn find(rows: &[Row], id: u64) -> Option<usize> {
    rows.binary_search_by_key(&id, |row| row.id).ok()
}

pub trait Sheets: ReadableTable<PageKey, &'static [u8]> {
    /// The starts of the sheets within a span.
    fn starts(&self, mut span: Range<i64>) -> Result<Vec<i64>> {
        let mut starts = Vec::new();
        while !span.is_empty()
            && let Some(page) = self.range((span.start, 0)..(span.end, 0))?.next()
        {
            let (start, _) = page?.0.value();
            starts.push(start);
            span.start = start + 1;
        }
        Ok(starts)
    }

    /// The rows of a sheet, or only that of one id.
    fn rows(&self, start: i64, only: Option<u64>) -> Result<Vec<Row>> {
        let pages = self.range((start, only.unwrap_or(0))..=(start, u64::MAX))?;
        let mut rows = Vec::new();
        for page in pages.take(only.map_or(usize::MAX, |_| 1)) {
            let (_, page) = page?;
            let mut rest = page.value();
            while !rest.is_empty() {
                let row: Row;
                (row, rest) = postcard::take_from_bytes(rest)?;
                rows.extend(only.is_none_or(|id| id == row.id).then_some(row));
            }
        }
        Ok(rows)
    }
}

impl<T: ReadableTable<PageKey, &'static [u8]>> Sheets for T {}

pub fn remove(table: &mut Table<PageKey, &[u8]>, start: i64) -> Result<()> {
    Ok(table.retain_in((start, 0)..=(start, u64::MAX), |_, _| false)?)
}

/// Replaces a sheet. The rows are sorted.
pub fn write(table: &mut Table<PageKey, &[u8]>, start: i64, rows: &[Row]) -> Result<()> {
    remove(table, start)?;
    let (mut page, mut last) = (Vec::new(), 0);
    for row in rows {
        let before = page.len();
        page = postcard::to_extend(row, page)?;
        if page.len() > PAGE_BYTES {
            table.insert((start, last), page.drain(..before).as_slice())?;
        }
        last = row.id;
    }
    if !page.is_empty() {
        table.insert((start, last), page.as_slice())?;
    }
    Ok(())
}
