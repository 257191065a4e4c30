//! `shaper usage`.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use shaper_engine::{
    report::{
        quality::Tcp,
        usage::{Account, Amounts, PastRate, Usage},
    },
    text::Printable,
};
use shaper_policy::refuse;

use super::{
    global::Global,
    output::{Table, cells, lines, print_bytes, say},
    quality,
};
use crate::api::{client::Request, history::UsageQuery};

const COUNTS: [&str; 4] = [">PASSED", ">BYTES", ">DROPPED", ">BYTES"];
const ADAPTIVE: [&str; 3] = [">MEAN RATE", ">LOWEST", "WHY"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    query: UsageQuery,
    /// Report as CSV, in whole bytes
    #[arg(long)]
    csv: bool,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let Self { query, csv } = self;
        if csv && global.json {
            refuse!("--csv does not go with --json: choose one");
        }
        let usage: Usage = global.ask(Request::get("usage").query(&query)?)?;
        usage.warnings.iter().for_each(|warning| say(format!("warning: {warning}")));
        if csv { print_bytes(&as_csv(&usage)?) } else { global.report(&usage, describe) }
    }
}

fn describe(usage: &Usage) -> String {
    // Days are those of UTC, and in another zone they would seem to start at an odd hour.
    let (zone, format) = match usage.is_by_day() {
        true => (TimeZone::UTC, "%F %Z"),
        false => (TimeZone::system(), "%F %R %Z"),
    };
    let time = |time: Timestamp| time.to_zoned(zone.clone()).strftime(format).to_string();
    let span = format!("from {} until {}", time(usage.since), time(usage.until));
    match &usage.accounts[..] {
        [] => format!("nothing was counted {span}"),
        [Account { name, kind, directions, tcp, periods: Some(periods) }] => {
            let rows = periods.iter().map(|it| (vec![time(it.start)], &it.directions, &it.tcp));
            let table = table(&["FROM"], rows.chain([(vec!["total".into()], directions, tcp)]));
            let subject = format!("{} `{name}`", kind.name());
            match periods.is_empty() {
                true => lines([format!("{subject} has counted nothing {span}")]),
                false => format!("{}\n{table}", lines([format!("{subject}, {span}")])),
            }
        }
        accounts => {
            let rows = accounts.iter();
            let rows = rows
                .map(|it| (vec![it.name.clone(), it.kind.name().into()], &it.directions, &it.tcp));
            format!("{span}\n\n{}", table(&["NAME", "KIND"], rows))
        }
    }
}

/// A row for each direction. The columns of TCP and of `adapt` are there only if any row has those.
fn table<'a>(
    first: &[&str],
    rows: impl Iterator<Item = (Vec<String>, &'a [Amounts; 2], &'a Tcp)> + Clone,
) -> Table {
    let has_tcp = rows.clone().any(|(.., tcp)| tcp.rtt.has_samples());
    let adapts = rows.clone().flat_map(|it| it.1).any(|it| it.adaptive.is_some());
    let headings = first.iter().copied().chain(["DIRECTION"]).chain(COUNTS);
    let headings = headings.chain(quality::HEADINGS.into_iter().filter(|_| has_tcp));
    let mut table = Table::new(headings.chain(ADAPTIVE.into_iter().filter(|_| adapts)));
    for (first, directions, tcp) in rows {
        for Amounts { direction, passed, dropped, adaptive } in
            directions.iter().filter(|it| !it.is_empty())
        {
            let resent = tcp.each_way().find(|it| it.0 == direction).map(|it| it.1.share);
            let [near, far, _] = quality::cells(tcp);
            let of_tcp = [near, far, quality::percent(resent)].into_iter().filter(|_| has_tcp);
            let rates = adaptive.iter().flat_map(|PastRate { mean, lowest, queue_ms }| {
                let why = (*queue_ms > 0).then(|| format!("round trips rose by {queue_ms} ms"));
                [mean.to_string(), lowest.to_string(), why.unwrap_or_default()]
            });
            let labels = first.iter().cloned().chain([direction.to_string()]);
            table.row(
                labels.chain(cells(*passed)).chain(cells(*dropped)).chain(of_tcp).chain(rates),
            );
        }
    }
    table
}

/// No row is a sum of others, so a column adds up.
fn as_csv(usage: &Usage) -> Result<Vec<u8>> {
    // The quotes keep a name in one cell where spreadsheets part cells at semicolons.
    let needs_quotes = usage.accounts.iter().any(|it| it.name.contains(';'));
    let style = if needs_quotes { csv::QuoteStyle::NonNumeric } else { csv::QuoteStyle::Necessary };
    let mut csv = csv::WriterBuilder::new().quote_style(style).from_writer(Vec::new());
    let counts = ["passed_bytes", "passed_packets", "dropped_bytes", "dropped_packets"];
    csv.write_record(["name", "kind", "direction", "since", "until"].into_iter().chain(counts))?;
    for Account { name, kind, directions, periods, .. } in &usage.accounts {
        let length = SignedDuration::from_secs(usage.period_seconds);
        let spans = match periods {
            Some(periods) => {
                periods.iter().map(|it| (it.start, it.start + length, &it.directions)).collect()
            }
            None => vec![(usage.since, usage.until, directions)],
        };
        for (since, until, directions) in spans {
            for Amounts { direction, passed, dropped, .. } in directions {
                let counts = [passed.bytes, passed.packets, dropped.bytes, dropped.packets];
                csv.serialize((text_cell(name), kind.name(), direction, since, until, counts))?;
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
