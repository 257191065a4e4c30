//! What the headings of a subscriber file mean.

use foldhash::HashSet;
use shaper_common::abi::side::Side;

use crate::syntax::quantity::Rate;

const FIELDS: [&str; 15] = [
    "plan",
    "suspended",
    "burst_download",
    "burst_upload",
    "burst_for",
    "burst_amount",
    "pool",
    "priority",
    "weight",
    "fair",
    "clamp_window",
    "quota",
    "quota_then",
    "quota_reset_day",
    "quota_timezone",
];
pub const MINIMUMS: [&str; 2] = ["min_download", "min_upload"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Column {
    Name,
    Addresses,
    /// Download or upload, with the unit that the heading gives to bare numbers.
    Rate(Side, Option<String>),
    /// The same for the least that it gets of its pool.
    Minimum(Side, Option<String>),
    Field(&'static str),
    Circuit,
    DeviceName,
    Mac,
    Parent,
    ParentId,
    AnchorId,
    Unused,
}

impl Column {
    /// Equal for two columns that say the same thing, in whatever unit.
    pub(super) fn without_unit(&self) -> Self {
        match self {
            Self::Rate(side, _) => Self::Rate(*side, None),
            Self::Minimum(side, _) => Self::Minimum(*side, None),
            other => other.clone(),
        }
    }
}

/// The files of LibreQoS. Their rates are in Mbit/s, whether or not the headings say so.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// Up to version 1.1, with a row for each host.
    Hosts,
    Circuits,
}

/// Whether a field has to do with shares. The first release left such columns unused, so a file
/// may mean something else by them, and must still load.
pub fn is_about_shares(field: &str) -> bool {
    ["weight", "fair"].contains(&field) || MINIMUMS.contains(&field)
}

impl Layout {
    pub(super) fn of(headings: &[String]) -> Option<Self> {
        let has = |wanted: &str| headings.iter().any(|heading| words(heading) == wanted);
        if has("circuit id") {
            Some(Self::Circuits)
        } else {
            (has("id") && has("hostname") && has("ipv4") && !has("name")).then_some(Self::Hosts)
        }
    }
}

/// Whether a heading has `min` where LibreQoS puts it, as in `Download Min Mbps`.
pub(super) fn is_soft_minimum(heading: &str) -> bool {
    words(heading).split(' ').skip(1).any(|word| word == "min")
}

pub(super) fn meanings(headings: &[String], layout: Option<Layout>) -> Vec<Column> {
    let mut columns = Vec::from_iter(headings.iter().map(|heading| meaning(heading)));
    // Beside `addresses`, a column `address` is where the bill goes.
    let has_addresses = columns.contains(&Column::Addresses);
    for (column, heading) in columns.iter_mut().zip(headings) {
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
    ignore_harmless_repeats(&mut columns, headings);
    columns
}

/// The first release left some columns unused, so it read files that have them twice. Such a column
/// gives way to another that means the same.
fn ignore_harmless_repeats(columns: &mut [Column], headings: &[String]) {
    let gives_way = |column: &Column, heading: &str| match column {
        Column::Minimum(..) => is_soft_minimum(heading),
        _ => {
            matches!(
                column,
                Column::Circuit
                    | Column::DeviceName
                    | Column::Mac
                    | Column::Parent
                    | Column::ParentId
                    | Column::AnchorId
            )
        }
    };
    let others = columns.iter().zip(headings).filter(|(column, it)| !gives_way(column, it));
    let mut taken = HashSet::from_iter(others.map(|(column, _)| column.without_unit()));
    for (column, heading) in columns.iter_mut().zip(headings) {
        if gives_way(column, heading) && !taken.insert(column.without_unit()) {
            *column = Column::Unused;
        }
    }
}

fn meaning(heading: &str) -> Column {
    let lower = words(heading);
    let leads_with_min = lower.starts_with("min ");
    let is_minimum = leads_with_min || is_soft_minimum(heading);
    let column = if is_minimum { Column::Minimum } else { Column::Rate };
    let side = match lower.split(' ').nth(leads_with_min.into()) {
        Some("download") => Side::In,
        Some("upload") => Side::Out,
        _ => {
            return match lower.as_str() {
                "name" | "circuit id" => Column::Name,
                "circuit name" => Column::Circuit,
                "device name" => Column::DeviceName,
                "mac" | "mac address" => Column::Mac,
                "parent node" => Column::Parent,
                "parent node id" => Column::ParentId,
                "anchor node id" => Column::AnchorId,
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

/// Puts spaces between known words that run together, in any case: `downloadMaxMbps` becomes
/// `download Max Mbps`. A split at capitals would miss `CIRCUITID`, and break `kB/s`.
pub(super) fn spaced(heading: &str) -> String {
    // A word stands ahead of any that it starts with.
    const WORDS: &str = "addresses address anchor burst circuit clamp day device download id ipv4 ipv6 ip mac max min name \
        node parent quota rate reset speed then timezone upload window";
    let mut words = Vec::new();
    for mut rest in tokens(heading) {
        while !rest.is_empty() {
            let leads = |word: &&str| {
                rest.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word))
            };
            let (word, tail) =
                rest.split_at(WORDS.split(' ').find(leads).map_or(rest.len(), str::len));
            words.push(word);
            rest = tail;
        }
    }
    words.join(" ")
}

fn tokens(heading: &str) -> impl Iterator<Item = &str> {
    heading.split(|c: char| !c.is_alphanumeric() && c != '/').filter(|word| !word.is_empty())
}

fn words(heading: &str) -> String {
    tokens(heading).collect::<Vec<_>>().join(" ").to_lowercase()
}
