//! Reads the rows of a subscriber file, as spreadsheets, billing systems and LibreQoS write them.

use std::path::Path;

use csv::StringRecord;
use foldhash::HashMap;
use shaper_common::abi::side::Side;

use super::{
    columns::{Column, MINIMUMS, is_about_shares},
    header::{Header, reader},
    row::Row,
    uneven::UnevenRows,
};
use crate::syntax::{
    files::{File, LineIndex, NOT_UTF8, Provenance, lines},
    mac,
    problems::{Place, Problems},
    quantity::Rate,
    values::{Net, check_name, items},
};

const MOST_CELLS: usize = 1 << 20;
const MOST_FAULTS_IN_A_CELL: usize = 10;

/// Hands each sound row to `take`, until that gives `false`.
pub fn read(
    path: &Path,
    file: &File,
    (provenance, has_plans): (Provenance, bool),
    problems: &mut Problems,
    mut take: impl FnMut(Row, &mut Problems) -> bool,
) {
    let (text, at) = (&file.text, |line| Place::new(path, Some(line)));
    let Some(mut header) = Header::find(text, provenance) else {
        let advice = "found no header: it needs the columns name, addresses, download and upload";
        return problems.error(at(1), advice);
    };
    // Exports had columns with these names before shaper knew them.
    header.leave_unused(|field| match field {
        "plan" => !has_plans,
        _ => {
            provenance == Provenance::SavedByVersion01
                && (field == "suspended" || field.starts_with("burst"))
        }
    });
    if let Some((first, second)) = header.duplicate() {
        return problems.error(
            at(header.line),
            format!("columns `{first}` and `{second}` mean the same: keep one"),
        );
    }
    if let unused @ [_, ..] = header.unused().as_slice() {
        problems.note(at(header.line), format!("columns not used: {}", unused.join(", ")));
    }
    // The CSV reader ends a comment only at a line feed.
    let body =
        lines(&text[header.end..]).flat_map(|line| [line.trim_end_matches(['\r', '\n']), "\n"]);
    let body = &body.collect::<String>();
    let cells = |line: &str| line.matches(char::from(header.delimiter)).count();
    if let Some(row) = lines(body).position(|it| it.len() > MOST_CELLS && cells(it) > MOST_CELLS) {
        let advice = "the row has over a million cells: put each subscriber on a line of its own";
        return problems.error(at(header.line + 1 + row), advice);
    }
    if let Some(line) = commented_row(&header, body) {
        problems.warn(
            at(line),
            "lines that start with # are comments; put a name that starts with # in quotes",
        );
    }

    let index = LineIndex::new(body);
    let mut cells = Cells { file, header: &header, rates: Default::default() };
    let mut uneven = UnevenRows::new(&header, provenance);
    let Header { has_soft_minimums, is_libreqos, .. } = header;
    let mut has_garbled_circuits = false;
    let mut records = reader(header.delimiter).comment(Some(b'#')).from_reader(body.as_bytes());
    let mut record = StringRecord::new();
    // Text in memory, in rows of any length, cannot fail to be read.
    while let Ok(true) = records.read_record(&mut record)
        && !problems.are_too_many()
    {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let skipped = lines(&body[start..]).take_while(|line| line.starts_with(['#', '\n']));
        let line = header.line + index.line_of(start + skipped.map(str::len).sum::<usize>());
        let is_header = record.iter().map(str::trim).eq(&header.headings);
        if is_header || record.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        if cells.has_open_quote(&record) {
            problems.error(at(line), "a quote opens here and swallows the rows below: close it");
            continue;
        }
        match uneven.judge(&record, line, cells.row(&record)) {
            Ok(mut row) => {
                let is_garbled = row.circuit.as_ref().is_some_and(|it| file.has_garbled(it));
                if is_garbled && !std::mem::replace(&mut has_garbled_circuits, true) {
                    problems
                        .warn(at(line), format!("circuit names lose letters, since {NOT_UTF8}"));
                }
                row.warnings.drain(..).for_each(|why| problems.warn(at(line), why));
                if !take(Row { line, has_soft_minimums, is_libreqos, ..row }, problems) {
                    return;
                }
            }
            Err(faults) => faults.into_iter().for_each(|why| problems.error(at(line), why)),
        }
    }
    uneven.report(path, problems);
}

/// The first comment that looks like a subscriber, in a format where it may have been meant as one.
fn commented_row(header: &Header, body: &str) -> Option<usize> {
    let has_address = |line: &str| {
        line.split([',', ';', '\t', '|', ' ', '"']).any(|it| Net::parse(it.trim()).is_some())
    };
    let position = lines(body).position(|line| line.starts_with('#') && has_address(line))?;
    (!header.is_libreqos).then_some(header.line + 1 + position)
}

struct Cells<'a> {
    file: &'a File,
    header: &'a Header,
    /// A few plans fill most rows.
    rates: [HashMap<String, Rate>; 2],
}

impl Cells<'_> {
    fn has_open_quote(&self, record: &StringRecord) -> bool {
        let Header { columns, delimiter, .. } = self.header;
        let is_row = |line: &str| line.matches(char::from(*delimiter)).count() + 1 >= columns.len();
        record.iter().any(|cell| lines(cell).skip(1).any(is_row))
    }

    fn row(&mut self, record: &StringRecord) -> Result<Row, Vec<String>> {
        let Header { columns, headings, is_libreqos, .. } = self.header;
        let (mut row, mut faults) = (Row::default(), Vec::new());
        for ((column, heading), cell) in
            columns.iter().zip(headings).zip(record.iter().map(str::trim))
        {
            let mut fault = |why: String| faults.push(format!("{heading}: {why}"));
            match column {
                Column::Unused => {}
                Column::Circuit => row.circuit = (!cell.is_empty()).then(|| cell.into()),
                Column::DeviceName => row.devices.extend((!cell.is_empty()).then(|| cell.into())),
                Column::Mac => row.devices.extend(items(cell).map(mac::spelled_out)),
                Column::Parent => row.parent = cell.into(),
                Column::ParentId => row.parent_id = cell.into(),
                Column::AnchorId => row.anchor_id = cell.into(),
                Column::Minimum(..) if cell.replace(',', ".").parse() == Ok(0.0) => {}
                Column::Minimum(side, unit) if !cell.is_empty() => {
                    let text = self.with_unit(cell, unit.as_deref());
                    row.add_share(heading, MINIMUMS[*side], text);
                }
                Column::Field(field) if is_about_shares(field) && !cell.is_empty() => {
                    row.add_share(heading, field, Ok(cell.into()));
                }
                _ if self.file.has_garbled(cell) => fault(NOT_UTF8.into()),
                Column::Name => row.name = cell.into(),
                Column::Addresses => {
                    let nets =
                        items(cell).map(|item| item.parse().map(|net| row.addresses.push(net)));
                    nets.filter_map(Result::err).take(MOST_FAULTS_IN_A_CELL).for_each(fault);
                }
                Column::Rate(side, unit) if !cell.is_empty() => {
                    row.rates[*side] = self.rate(cell, *side, unit.as_deref()).map_err(fault).ok();
                }
                Column::Field(field @ "suspended") if !cell.is_empty() => {
                    row.extras
                        .extend(yes_or_no(cell).map_err(fault).map(|it| (*field, it.to_string())));
                }
                Column::Field(
                    field @ ("quota" | "quota_then" | "burst_download" | "burst_upload"
                    | "burst_amount"),
                ) if !cell.is_empty() => {
                    row.extras.extend(
                        self.with_decimal_point(cell).map_err(fault).map(|cell| (*field, cell)),
                    );
                }
                Column::Field(field) if !cell.is_empty() => row.extras.push((field, cell.into())),
                Column::Rate(..) | Column::Minimum(..) | Column::Field(_) => {}
            }
        }
        if row.name.is_empty() && *is_libreqos {
            let circuit = row.circuit.clone().filter(|it| !self.file.has_garbled(it));
            let address = || Some(row.addresses.first()?.to_string());
            (row.name, row.has_no_id) = (circuit.or_else(address).unwrap_or_default(), true);
        }
        row.addresses.shrink_to_fit();
        if faults.is_empty() {
            faults.extend(check_name(&row.name).err());
        }
        if faults.is_empty() { Ok(row) } else { Err(faults) }
    }

    fn rate(&mut self, cell: &str, side: Side, unit: Option<&str>) -> Result<Rate, String> {
        if let Some(rate) = self.rates[side].get(cell) {
            return Ok(*rate);
        }
        let rate = self.with_unit(cell, unit)?.parse()?;
        self.rates[side].insert(cell.into(), rate);
        Ok(rate)
    }

    /// `unit` is for a bare number.
    fn with_unit(&self, cell: &str, unit: Option<&str>) -> Result<String, String> {
        let text = self.with_decimal_point(cell)?;
        let is_bare = text.ends_with(|c: char| c.is_ascii_digit());
        Ok(text + unit.filter(|_| is_bare).unwrap_or_default())
    }

    fn with_decimal_point(&self, cell: &str) -> Result<String, String> {
        let end =
            cell.find(|c: char| !c.is_ascii_digit() && !".,".contains(c)).unwrap_or(cell.len());
        let (number, unit) = cell.split_at(end);
        if let Some(plain) = without_exponent(number, unit) {
            return Ok(plain);
        }
        // In 1,500 the comma is in doubt anywhere; in 1.500 the point is, where cells hold commas.
        let marks: &[char] = if self.header.delimiter == b';' { &[',', '.'] } else { &[','] };
        if let Some((whole, tail)) = number.split_once(marks)
            && (1..=3).contains(&whole.len())
            && !whole.starts_with('0')
            && tail.len() == 3
        {
            return Err(format!(
                "`{cell}` is ambiguous: write {whole}{tail} for thousands, or {whole}.{tail}0 for decimals"
            ));
        }
        Ok(number.replacen(',', ".", 1) + unit)
    }
}

/// As databases and spreadsheets export a switch.
fn yes_or_no(cell: &str) -> Result<bool, String> {
    match cell.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" | "x" => Ok(true),
        "false" | "f" | "no" | "n" | "0" => Ok(false),
        _ => Err(format!("`{cell}` is neither yes nor no")),
    }
}

/// Spreadsheets may write 25 as `2.5E+01`. `rest` is what follows the digits of `number`.
fn without_exponent(number: &str, rest: &str) -> Option<String> {
    let rest = rest.strip_prefix(['e', 'E'])?;
    let unit = rest.trim_start_matches(|c: char| c.is_ascii_digit() || "+-".contains(c));
    let exponent: i8 = rest[..rest.len() - unit.len()].parse().ok()?;
    let value: f64 = format!("{}e{exponent}", number.replacen(',', ".", 1)).parse().ok()?;
    Some(format!("{value}{unit}"))
}
