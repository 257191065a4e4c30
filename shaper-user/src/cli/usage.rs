//! `shaper usage`.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use shaper_engine::{
    report::{
        quality::Tcp,
        usage::{Account, Amounts, PastRate, Usage},
    },
    text::{Printable, scaled},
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
        if csv {
            print_bytes(&as_csv(&usage, query.month.is_some())?)
        } else {
            global.report(&usage, describe)
        }
    }
}

fn describe(usage: &Usage) -> String {
    let zone =
        TimeZone::get(&usage.timezone).ok().filter(|it| usage.is_by_day() || *it != TimeZone::UTC);
    let zone = zone.unwrap_or_else(TimeZone::system);
    let time = |time: Timestamp| match usage.is_by_day() {
        // By its noon, since an older day may have been cut in another zone.
        true => format!(
            "{} {}",
            zone.to_datetime(time.saturating_add(SignedDuration::from_hours(12)).unwrap_or(time))
                .date(),
            usage.timezone
        ),
        false => time.to_zoned(zone.clone()).strftime("%F %R %Z").to_string(),
    };
    let span = format!("from {} until {}", time(usage.since), time(usage.until));
    match &usage.accounts[..] {
        [] => format!("nothing was counted {span}"),
        [Account { name, circuit, kind, directions, tcp, periods: Some(periods) }] => {
            let rows = periods.iter().map(|it| (vec![time(it.start)], &it.directions, &it.tcp));
            let table = table(&["FROM"], rows.chain([(vec!["total".into()], directions, tcp)]));
            let circuit = circuit.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
            let subject = format!("{} `{name}`{circuit}", kind.name());
            match periods.is_empty() {
                true => lines([format!("{subject} has counted nothing {span}")]),
                false => format!("{}\n{table}", lines([format!("{subject}, {span}")])),
            }
        }
        accounts => {
            let rows = accounts.iter();
            let rows = rows.map(|it| {
                (
                    vec![
                        it.name.clone(),
                        it.circuit.clone().unwrap_or_default(),
                        it.kind.name().into(),
                    ],
                    &it.directions,
                    &it.tcp,
                )
            });
            format!("{span}\n\n{}", table(&["NAME", "?CIRCUIT", "KIND"], rows))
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
    let headings =
        first.iter().copied().chain(["DIRECTION"]).chain(COUNTS).chain(["?>95TH PERCENTILE"]);
    let headings = headings.chain(quality::HEADINGS.into_iter().filter(|_| has_tcp));
    let mut table = Table::new(headings.chain(ADAPTIVE.into_iter().filter(|_| adapts)));
    for (first, directions, tcp) in rows {
        for Amounts { direction, passed, dropped, p95_bits_per_second, adaptive } in
            directions.iter().filter(|it| !it.is_empty())
        {
            let resent = tcp.each_way().find(|it| it.0 == direction).map(|it| it.1.share);
            let [near, far, _] = quality::cells(tcp);
            let of_tcp = [near, far, quality::percent(resent)].into_iter().filter(|_| has_tcp);
            let rates = adaptive.iter().flat_map(|PastRate { mean, lowest, queue_ms }| {
                let why = (*queue_ms > 0).then(|| format!("round trips rose by {queue_ms} ms"));
                [mean.to_string(), lowest.to_string(), why.unwrap_or_default()]
            });
            let p95 = p95_bits_per_second.map(|it| scaled(it as f64, "bit/s")).unwrap_or_default();
            let labels = first.iter().cloned().chain([direction.to_string()]);
            table.row(
                labels
                    .chain(cells(*passed))
                    .chain(cells(*dropped))
                    .chain([p95])
                    .chain(of_tcp)
                    .chain(rates),
            );
        }
    }
    table
}

/// No row is a sum of others, so a column adds up. A month has one row for each name and direction.
fn as_csv(usage: &Usage, is_month: bool) -> Result<Vec<u8>> {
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
