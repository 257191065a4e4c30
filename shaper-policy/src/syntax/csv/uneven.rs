//! Rows with more or fewer cells than their header.
//!
//! Exporters leave out empty cells at the end, and LibreQoS lets a comment run on over commas. But a
//! cell that is missing or split further left moves all later ones into the wrong columns.

use std::{collections::BTreeMap, path::Path};

use csv::StringRecord;

use super::{columns::Column, header::Header, row::Row};
use crate::syntax::{
    files::Provenance,
    problems::{Place, Problems},
    quantity::Rate,
    values::{Net, items},
};

const MOST_LINES_NAMED: usize = 20;

pub struct UnevenRows<'a> {
    header: &'a Header,
    provenance: Provenance,
    /// The lines of those that were read, by their number of cells.
    lines: BTreeMap<usize, Vec<usize>>,
}

impl<'a> UnevenRows<'a> {
    pub fn new(header: &'a Header, provenance: Provenance) -> Self {
        Self { header, provenance, lines: BTreeMap::new() }
    }

    /// Passes on what was made of `record`, unless its cells may be in the wrong columns.
    pub fn judge(
        &mut self,
        record: &StringRecord,
        line: usize,
        row: Result<Row, Vec<String>>,
    ) -> Result<Row, Vec<String>> {
        let (cells, columns) = (record.len(), self.header.columns.len());
        if cells == columns {
            return row;
        }
        // The first release read such a row, and a policy that it saved must still open.
        let is_strict = matches!(self.provenance, Provenance::New);
        let sign = row.as_ref().map_or_else(
            |faults| faults.first().cloned(),
            |row| self.sign_of_a_shift(record, row).filter(|_| is_strict),
        );
        if cells < columns {
            if let Some(sign) = sign {
                return Err(vec![format!(
                    "the row has only {cells} of the header's {columns} cells, so some may be in the \
                     wrong columns ({sign}): give it a cell for each column"
                )]);
            }
        } else {
            let has_surplus = record.iter().skip(columns).any(|cell| !cell.trim().is_empty());
            let is_refused = match (self.comment(record), has_surplus) {
                (Some(comment), true) => sign.is_some() || is_number(comment),
                (Some(comment), false) => sign.is_some() && is_number(comment),
                (None, _) => has_surplus,
            };
            if is_refused {
                let delimiter = char::from(self.header.delimiter);
                return Err(vec![format!(
                    "the row has more cells than the header: put a cell that holds {delimiter:?} in quotes"
                )]);
            } else if !has_surplus {
                return row;
            }
        }
        self.lines.entry(cells.min(columns + 1)).or_default().push(line);
        row
    }

    /// Names the rows that were read all the same.
    pub fn report(self, path: &Path, problems: &mut Problems) {
        let Header { headings, .. } = self.header;
        for (cells, lines) in self.lines {
            let columns = headings.len();
            let mut message = match headings.get(cells..) {
                Some(lacking) => format!(
                    "the row has only {cells} of the header's {columns} cells: it is read as lacking the last, `{}`",
                    lacking.join("`, `")
                ),
                None => "the row has more cells than the header: the last are not used".into(),
            };
            let others = lines[1..].iter().take(MOST_LINES_NAMED).map(usize::to_string);
            if lines.len() > 1 {
                message += &format!("; the same on line {}", Vec::from_iter(others).join(", "));
            }
            if let Some(more @ 1..) = lines.len().checked_sub(1 + MOST_LINES_NAMED) {
                message += &format!(" and {more} more");
            }
            problems.warn(Place::new(path, Some(lines[0])), message);
        }
    }

    /// In a file of LibreQoS, the cell after the last one in use. A shift to the right puts a rate there.
    fn comment<'r>(&self, record: &'r StringRecord) -> Option<&'r str> {
        let Header { columns, is_libreqos, .. } = self.header;
        let last = columns.iter().rposition(|column| *column != Column::Unused)?;
        record.get(last + 1).filter(|_| *is_libreqos && matches!(columns[last], Column::Rate(..)))
    }

    fn sign_of_a_shift(&self, record: &StringRecord, row: &Row) -> Option<String> {
        let Header { columns, headings, is_libreqos, .. } = self.header;
        let mut cells =
            columns.iter().zip(headings).zip(record.iter().chain(std::iter::repeat("")));
        let sign = cells.find_map(|((column, heading), cell)| {
            let address = items(cell).next().and_then(Net::parse);
            let is_misplaced = match column {
                Column::Addresses => {
                    *is_libreqos && heading.ends_with('6') && address?.0.addr().is_ipv4()
                }
                Column::Rate(..) => *is_libreqos && cell.trim().is_empty(),
                Column::Name => false,
                _ => address.is_some() && row.addresses.is_empty(),
            };
            is_misplaced.then(|| match cell.trim() {
                "" => format!("{heading} is empty"),
                cell => format!("{heading} is `{cell}`"),
            })
        });
        let warning = || row.warnings.first().cloned().or_else(|| rate_among_minimums(row));
        sign.or_else(|| warning().filter(|_| *is_libreqos))
    }
}

/// LibreQoS has the download right after the minimum upload, where a shift to the left puts it.
fn rate_among_minimums(row: &Row) -> Option<String> {
    let minimum: Rate = row.extras.iter().find(|it| it.0 == "min_upload")?.1.parse().ok()?;
    (minimum.per_second() > row.rates[0]?.per_second())
        .then(|| format!("its minimum upload, {minimum}, is above its download"))
}

fn is_number(cell: &str) -> bool {
    cell.trim().starts_with(|c: char| c.is_ascii_digit())
        && cell.trim().replace(',', ".").parse::<f64>().is_ok()
}
