//! A sheet holds what all accounts have counted in one period. Its rows are sorted by id and packed
//! into pages, since a record for each row would take several times the space and the time.

use std::ops::{Range, RangeInclusive};

use anyhow::Result;
use redb::{ReadableTable, Table};
use serde::{Serialize, de::DeserializeOwned};
use shaper_engine::history::Row;

/// The start of the period, and the last id on the page.
pub type PageKey = (i64, u64);

/// With its key, this fills one of redb's pages.
const PAGE_BYTES: usize = 4040;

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
    fn rows<T: DeserializeOwned>(&self, start: i64, only: Option<u64>) -> Result<Vec<Row<T>>> {
        self.rows_among(start, only.map_or(0..=u64::MAX, |id| id..=id))
    }

    fn rows_among<T: DeserializeOwned>(
        &self,
        start: i64,
        ids: RangeInclusive<u64>,
    ) -> Result<Vec<Row<T>>> {
        let mut rows = Vec::new();
        for page in self.range((start, *ids.start())..=(start, u64::MAX))? {
            let (key, page) = page?;
            let mut rest = page.value();
            while !rest.is_empty() {
                let row: Row<T>;
                (row, rest) = postcard::take_from_bytes(rest)?;
                rows.extend(ids.contains(&row.id).then_some(row));
            }
            if key.value().1 >= *ids.end() {
                break;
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
pub fn write<T: Serialize>(
    table: &mut Table<PageKey, &[u8]>,
    start: i64,
    rows: &[Row<T>],
) -> Result<()> {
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
