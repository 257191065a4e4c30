//! Finds the header of a subscriber file, and what its columns mean.

use crate::policy::syntax::{files::lines, quantity::Rate};

const DELIMITERS: [u8; 4] = *b",;\t|";
const FIELDS: [&str; 8] = [
    "pool",
    "priority",
    "weight",
    "fair",
    "quota",
    "quota_then",
    "quota_reset_day",
    "quota_timezone",
];
pub const MINIMUMS: [&str; 2] = ["min_download", "min_upload"];
const MOST_TITLE_LINES: usize = 100;
/// Room for the titles and the header of the widest spreadsheet.
const LONGEST_HEAD: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Column {
    Name,
    Addresses,
    /// Download (0) or upload (1), with the unit that the heading gives to bare numbers.
    Rate(usize, Option<String>),
    /// The same for the least that it gets of its pool.
    Minimum(usize, Option<String>),
    Field(&'static str),
    Circuit,
    Parent,
    ParentId,
    Unused,
}

impl Column {
    fn rivals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Rate(a, _), Self::Rate(b, _)) | (Self::Minimum(a, _), Self::Minimum(b, _)) => {
                a == b
            }
            _ => self == other,
        }
    }
}

/// The files of LibreQoS. Their rates are in Mbit/s, whether or not the headings say so.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// Up to version 1.1, with a row for each host.
    Hosts,
    Circuits,
}

/// Whether a field has to do with shares. The first release left such columns unused, so a file
/// may mean something else by them, and must still load.
pub fn is_about_shares(field: &str) -> bool {
    ["weight", "fair"].contains(&field) || MINIMUMS.contains(&field)
}

pub struct Header {
    pub delimiter: u8,
    pub headings: Vec<String>,
    pub columns: Vec<Column>,
    pub is_libreqos: bool,
    pub line: usize,
    /// Where the rows begin in the text.
    pub end: usize,
}

impl Header {
    /// The header is the first line that names both subscribers and addresses. That also settles
    /// the delimiter, which counting characters could get wrong.
    pub fn find(text: &str) -> Option<Self> {
        let mut end = 0;
        lines(&text[..text.floor_char_boundary(LONGEST_HEAD)]).zip(1..=MOST_TITLE_LINES).find_map(
            |(text, line)| {
                end += text.len();
                // A CSV reader is slow to make, so only a line with the right words gets one.
                let is_likely =
                    |delimiter: &u8| is_header(&meanings(text.split(char::from(*delimiter))));
                DELIMITERS.into_iter().filter(is_likely).find_map(|delimiter| {
                    let record = reader(delimiter)
                        .from_reader(text.as_bytes())
                        .into_records()
                        .next()?
                        .ok()?;
                    let headings = Vec::from_iter(record.iter().map(|it| it.trim().to_owned()));
                    let columns = meanings(record.iter());
                    let is_libreqos = layout(record.iter()).is_some();
                    let header = Self { delimiter, headings, columns, is_libreqos, line, end };
                    is_header(&header.columns).then_some(header)
                })
            },
        )
    }

    /// Whether its minimums are headed as LibreQoS does it.
    pub fn has_soft_minimums(&self) -> bool {
        let mut pairs = self.headings.iter().zip(&self.columns);
        pairs.any(|(it, column)| {
            matches!(column, Column::Minimum(..)) && is_soft_minimum(&words(it))
        })
    }

    pub fn unused(&self) -> Vec<&str> {
        let pairs = self.headings.iter().zip(&self.columns);
        pairs
            .filter(|(it, column)| **column == Column::Unused && !it.is_empty())
            .map(|it| it.0.as_str())
            .collect()
    }

    /// Two headings for something of which a subscriber has one.
    pub fn rivals(&self) -> Option<(&str, &str)> {
        let is_single = |column: &Column| !matches!(column, Column::Addresses | Column::Unused);
        self.columns.iter().enumerate().filter(|it| is_single(it.1)).find_map(|(later, column)| {
            let earlier = self.columns[..later].iter().position(|other| column.rivals(other))?;
            Some((self.headings[earlier].as_str(), self.headings[later].as_str()))
        })
    }
}

pub fn reader(delimiter: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

fn is_header(columns: &[Column]) -> bool {
    columns.contains(&Column::Name) && columns.contains(&Column::Addresses)
}

fn layout<'a>(headings: impl Iterator<Item = &'a str>) -> Option<Layout> {
    const SIGNS: [&str; 5] = ["circuit id", "id", "hostname", "ipv4", "name"];
    let found = headings.map(words).fold([false; SIGNS.len()], |found, heading| {
        std::array::from_fn(|sign| found[sign] || heading == SIGNS[sign])
    });
    match found {
        [true, ..] => Some(Layout::Circuits),
        [_, true, true, true, false] => Some(Layout::Hosts),
        _ => None,
    }
}

fn is_soft_minimum(heading: &str) -> bool {
    heading.split(' ').skip(1).any(|word| word == "min")
}

fn meanings<'a>(headings: impl Iterator<Item = &'a str>) -> Vec<Column> {
    let headings = Vec::from_iter(headings);
    let mut columns = Vec::from_iter(headings.iter().map(|heading| meaning(heading)));
    // Beside `addresses`, a column `address` is where the bill goes.
    let (has_addresses, layout) =
        (columns.contains(&Column::Addresses), layout(headings.iter().copied()));
    for (column, heading) in columns.iter_mut().zip(&headings) {
        match (&mut *column, words(heading).as_str(), layout) {
            (_, "address", _) if !has_addresses => *column = Column::Addresses,
            (_, "id", Some(Layout::Hosts)) => *column = Column::Name,
            (_, "hostname", Some(Layout::Hosts)) => *column = Column::Circuit,
            (_, "ap", Some(Layout::Hosts)) => *column = Column::Parent,
            (Column::Rate(_, unit @ None) | Column::Minimum(_, unit @ None), _, Some(_)) => {
                *unit = Some("mbit".into());
            }
            _ => {}
        }
    }
    // The first release left these unused, so they give way to a column that means the same.
    let gives_way = |column: &Column, heading: &str| match column {
        Column::Minimum(..) => is_soft_minimum(&words(heading)),
        _ => matches!(column, Column::Circuit | Column::Parent | Column::ParentId),
    };
    let mut taken = Vec::new();
    for is_late in [false, true] {
        for (column, heading) in columns.iter_mut().zip(&headings) {
            if gives_way(column, heading) != is_late {
                continue;
            } else if !taken.iter().any(|other| column.rivals(other)) {
                taken.push(column.clone());
            } else if is_late {
                *column = Column::Unused;
            }
        }
    }
    columns
}

fn meaning(heading: &str) -> Column {
    let lower = words(heading);
    let leads_with_min = lower.starts_with("min ");
    let is_minimum = leads_with_min || is_soft_minimum(&lower);
    let column = if is_minimum { Column::Minimum } else { Column::Rate };
    let side = match lower.split(' ').nth(leads_with_min.into()) {
        Some("download") => 0,
        Some("upload") => 1,
        _ => {
            return match lower.as_str() {
                "name" | "circuit id" => Column::Name,
                "circuit name" => Column::Circuit,
                "parent node" => Column::Parent,
                "parent node id" => Column::ParentId,
                "addresses" | "ip" | "ip address" | "ip addresses" | "ipv4" | "ipv6" => {
                    Column::Addresses
                }
                _ => FIELDS
                    .into_iter()
                    .find(|field| field.split('_').eq(lower.split(' ')))
                    .map_or(Column::Unused, Column::Field),
            };
        }
    };
    let rest = tokens(heading)
        .skip(1 + usize::from(leads_with_min))
        .filter(|word| !["min", "max", "rate", "speed"].contains(&&*word.to_lowercase()));
    match rest.collect::<Vec<_>>().as_slice() {
        [] => column(side, None),
        // Headings come in any letter case, and no billing system sells megabytes a second.
        [unit] if unit.to_lowercase().ends_with("bps") => {
            column(side, Some(unit.to_lowercase().replace("bps", "bit")))
        }
        [unit] if format!("1{unit}").parse::<Rate>().is_ok() => column(side, Some((*unit).into())),
        _ => Column::Unused,
    }
}

fn tokens(heading: &str) -> impl Iterator<Item = &str> {
    heading.split(|c: char| !c.is_alphanumeric() && c != '/').filter(|word| !word.is_empty())
}

fn words(heading: &str) -> String {
    tokens(heading).collect::<Vec<_>>().join(" ").to_lowercase()
}
