//! `shaper usage`.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use shaper_engine::{
    report::{
        quality::Tcp,
        usage::{Account, Amounts, PastRate, Usage, export::as_csv},
    },
    text::scaled,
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
