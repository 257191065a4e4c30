//! The history as CSV, for billing.

use anyhow::Result;

use super::{Account, Amounts, Usage};
use crate::text::Printable;

/// No row is a sum of others, so a column adds up. A month has one row for each name and direction.
pub fn as_csv(usage: &Usage, is_month: bool) -> Result<Vec<u8>> {
    // The quotes keep a name in one cell where spreadsheets part cells at semicolons.
    let circuits = usage.accounts.iter().filter_map(|it| it.circuit.as_ref().filter(|_| is_month));
    let needs_quotes =
        usage.accounts.iter().map(|it| &it.name).chain(circuits).any(|it| it.contains(';'));
    let style = if needs_quotes { csv::QuoteStyle::NonNumeric } else { csv::QuoteStyle::Necessary };
    let mut csv = csv::WriterBuilder::new().quote_style(style).from_writer(Vec::new());
    let counts = ["passed_bytes", "passed_packets", "dropped_bytes", "dropped_packets"];
    let of_month = ["p95_bits_per_second", "circuit_name"].into_iter().filter(|_| is_month);
    csv.write_record(
        ["name", "kind", "direction", "since", "until"].into_iter().chain(counts).chain(of_month),
    )?;
    for Account { name, circuit, kind, directions, periods, .. } in &usage.accounts {
        let spans = match periods.as_ref().filter(|_| !is_month) {
            Some(periods) => periods.iter().map(|it| (it.start, it.end, &it.directions)).collect(),
            None => vec![(usage.since, usage.until, directions)],
        };
        for (since, until, directions) in spans {
            for Amounts { direction, passed, dropped, p95_bits_per_second, .. } in directions {
                let counts = [passed.bytes, passed.packets, dropped.bytes, dropped.packets];
                let of_month =
                    is_month.then(|| (p95_bits_per_second, circuit.as_deref().map(text_cell)));
                csv.serialize((
                    text_cell(name),
                    kind.name(),
                    direction,
                    since,
                    until,
                    counts,
                    of_month.as_slice(),
                ))?;
            }
        }
    }
    Ok(csv.into_inner()?)
}

/// An apostrophe keeps a spreadsheet from running a name as a formula, or turning it into a number or
/// a date. A short whole number shows as it is written, and needs none.
fn text_cell(name: &str) -> String {
    let is_plain_number = name.parse::<u32>().is_ok_and(|number| number.to_string() == name);
    let is_safe = is_plain_number || name.starts_with(char::is_alphabetic);
    format!("{}{}", if is_safe { "" } else { "'" }, Printable(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_a_spreadsheet() {
        for name in
            ["=1+1", "+31 20", "-x", "@a", " =1", "007", "1e5", "3-4", "'a", "12345678901234567"]
        {
            assert_eq!(text_cell(name), format!("'{name}"));
        }
        for name in ["ann", "Zoë = 1", "1001"] {
            assert_eq!(text_cell(name), name);
        }
        assert_eq!(text_cell("\t=1\x1b"), r"'\t=1\u{1b}");
    }
}
