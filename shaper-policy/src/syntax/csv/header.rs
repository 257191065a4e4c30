//! Finds the header of a subscriber file, below any titles.

use foldhash::HashMap;

use super::columns::{Column, Layout, is_soft_minimum, meanings, spaced};
use crate::syntax::files::{Provenance, lines};

const DELIMITERS: [u8; 4] = *b",;\t|";
const MOST_TITLE_LINES: usize = 100;
/// Room for the titles and the header of the widest spreadsheet.
const LONGEST_HEAD: usize = 1 << 20;

pub struct Header {
    pub delimiter: u8,
    pub headings: Vec<String>,
    pub columns: Vec<Column>,
    pub is_libreqos: bool,
    /// Its minimums are headed as LibreQoS does it.
    pub has_soft_minimums: bool,
    pub line: usize,
    /// Where the rows begin in the text.
    pub end: usize,
}

impl Header {
    /// The header is the first line that names both subscribers and addresses. That also settles
    /// the delimiter, which counting characters could get wrong.
    pub fn find(text: &str, provenance: Provenance) -> Option<Self> {
        let (head, mut end) = (&text[..text.floor_char_boundary(LONGEST_HEAD)], 0);
        lines(head).zip(1..=MOST_TITLE_LINES).find_map(|(text, line)| {
            end += text.len();
            let mut delimiters = DELIMITERS.into_iter().filter(|it| text.as_bytes().contains(it));
            delimiters.find_map(|delimiter| Self::read(text, delimiter, line, end, provenance))
        })
    }

    fn read(
        text: &str,
        delimiter: u8,
        line: usize,
        end: usize,
        provenance: Provenance,
    ) -> Option<Self> {
        let record = reader(delimiter).from_reader(text.as_bytes()).into_records().next()?.ok()?;
        let headings = Vec::from_iter(record.iter().map(|it| it.trim().to_owned()));
        let words = match provenance {
            Provenance::SavedByVersion01 => headings.clone(),
            _ => headings.iter().map(|heading| spaced(heading)).collect(),
        };
        let layout = Layout::of(&words);
        let (columns, is_libreqos) = (meanings(&words, layout), layout.is_some());
        let has_soft_minimums = (words.iter().zip(&columns))
            .any(|(it, column)| matches!(column, Column::Minimum(..)) && is_soft_minimum(it));
        let is_header = columns.contains(&Column::Name) && columns.contains(&Column::Addresses);
        is_header.then_some(Self {
            delimiter,
            headings,
            columns,
            is_libreqos,
            has_soft_minimums,
            line,
            end,
        })
    }

    pub fn leave_unused(&mut self, is_unwanted: impl Fn(&str) -> bool) {
        for column in &mut self.columns {
            if matches!(column, Column::Field(field) if is_unwanted(field)) {
                *column = Column::Unused;
            }
        }
    }

    fn pairs(&self) -> impl Iterator<Item = (&str, &Column)> {
        self.headings.iter().map(String::as_str).zip(&self.columns)
    }

    pub fn unused(&self) -> Vec<&str> {
        let unused =
            self.pairs().filter(|(it, column)| **column == Column::Unused && !it.is_empty());
        unused.map(|(heading, _)| heading).collect()
    }

    /// Two headings for something of which a subscriber has one.
    pub fn duplicate(&self) -> Option<(&str, &str)> {
        let mut seen = HashMap::default();
        self.pairs()
            .filter(|(_, column)| !matches!(column, Column::Addresses | Column::Unused))
            .find_map(|(it, column)| Some((seen.insert(column.without_unit(), it)?, it)))
    }
}

pub fn reader(delimiter: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}
