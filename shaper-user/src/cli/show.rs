//! `shaper show`.

use anyhow::Result;
use jiff::tz::TimeZone;
use serde_json::Value as Json;
use shaper_engine::{
    report::{
        pools::Speed,
        show::{
            Level, Overview, Present,
            cause::{Cause, load_here},
        },
        status::TemporaryStatus,
        tree::PoolSide,
        usage::Usage,
    },
    text::{duration, grouped, scaled},
};
use shaper_policy::{
    diff::plain,
    syntax::{
        problems::first_few,
        quantity::{Time, Unit},
    },
};

use super::{
    flows,
    global::Global,
    output::{Table, lines},
    quality, quota,
    stats::tallies,
    tree::{speeds, text},
};
use crate::api::{client::Request, history::ShowQuery};

const MOST_ADDRESSES: usize = 8;
/// Each bar of the chart is so many seconds.
const BAR_SECONDS: i64 = 1800;
const BARS: i64 = 48;

#[derive(clap::Args)]
pub struct Arguments {
    /// A subscriber, a rule or a pool; or an address, a MAC, or part of a circuit's or a device's name
    #[arg(value_name = "NAME|ADDRESS")]
    name: String,
    /// How many flows, members, pools below it and quotas to show [default: 5]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// The time over which rates are measured [default: 1s]
    #[arg(long, value_name = "TIME")]
    interval: Option<Time>,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let query =
            ShowQuery { name: self.name, interval: self.interval, top: self.top, brief: false };
        global.report(&global.ask(Request::get("show").query(&query)?)?, describe)
    }
}

fn describe(overview: &Overview) -> String {
    let first = [heading(overview), lines([overview.answer.clone()]), present(overview)];
    let parts = [
        (!overview.path.is_empty()).then(|| pools("ABOVE IT", &overview.path)),
        (overview.child_count > 0).then(|| children(overview)),
        (!overview.busiest.is_empty()).then(|| members(overview)),
        (!overview.flows.is_empty()).then(|| buckets(overview)),
        (!overview.sampled_flows.is_empty()).then(|| sampled_flows(overview)),
        (!overview.quotas.is_empty())
            .then(|| quota::listed(&overview.quotas, overview.quotas.len())),
        overview.last_day.as_ref().map(chart),
        Some(lines(overview.warnings.iter().map(|it| format!("warning: {it}")))),
    ];
    let first = first.into_iter().chain(quality::tables(&overview.tcp));
    Vec::from_iter(first.chain(parts.into_iter().flatten())).join("\n")
}

fn heading(Overview { name, kind, circuit, addresses, plan, temporary, .. }: &Overview) -> String {
    let circuit = circuit.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
    let addresses = first_few(addresses, MOST_ADDRESSES, String::clone);
    let setting = |(key, value): (&String, &Json)| format!("{key} {}", plain(value));
    let plan = first_few(plan, usize::MAX, setting);
    let temporary = temporary.iter().map(|TemporaryStatus { fields, seconds_left, .. }| {
        let changes = first_few(&fields.0, usize::MAX, setting);
        let changes = changes.unwrap_or_else(|| "the whole rule".into());
        ("for a time", Some(format!("{changes}, for another {}", duration(*seconds_left))))
    });
    let details = [("addresses", addresses), ("plan", plan)].into_iter().chain(temporary);
    let details = details.filter_map(|(what, items)| Some(format!("{what}: {}", items?)));
    lines([format!("{} `{name}`{circuit}", kind.name())].into_iter().chain(details))
}

fn unit_of(present: &Present) -> Unit {
    present.rate.map_or(Unit::Bits, |rate| rate.unit)
}

fn present(overview: &Overview) -> String {
    let mut table =
        Table::new(["NOW", ">RATE", ">PASSING", ">DROPPING", ">WAIT", "HELD BACK BY", "WHY"]);
    for it in &overview.directions {
        let cause = match &it.held_by {
            None => "nothing".into(),
            Some(Cause::OwnRate) => "its own rate".into(),
            Some(Cause::Quota) => "its quota".into(),
            Some(Cause::Action) => "its action, drop".into(),
            Some(Cause::Suspended) => "its suspension".into(),
            Some(Cause::FullTable) => "a full table".into(),
            Some(Cause::Pool(name)) => format!("pool `{name}`"),
            Some(Cause::NearSide) => "the near side".into(),
            Some(Cause::FarSide) => "the far side".into(),
            Some(Cause::Link(name)) => format!("the link of `{name}`"),
        };
        let reasons = it.reasons.iter().map(|(reason, packets)| (reason.as_str(), *packets));
        let reasons = tallies(reasons.chain([("marked", it.marked), ("clamped", it.clamped)]));
        let [passing, dropping] = speeds(it.traffic, unit_of(it));
        let wait = format!("{:.0} ms", it.wait_seconds * 1000.0);
        let rate = it.lowered_to.map_or(text(it.rate), |now| format!("{now} of {}", text(it.rate)));
        table.row([it.way().into(), rate, passing, dropping, wait, cause, reasons]);
    }
    table.to_string()
}

fn children(Overview { children, child_count, .. }: &Overview) -> String {
    let table = pools("BELOW IT", children);
    match child_count - children.len() {
        0 => table,
        more => format!("{table}and {} more, which --top shows\n", grouped(more as u64)),
    }
}

fn pools(heading: &str, pools: &[Level]) -> String {
    let mut table =
        Table::new([heading, "DIRECTION", ">RATE", ">PASSING", ">DROPPING", ">SHARE", "USED"]);
    for direction @ PoolSide { stats, traffic, .. } in pools.iter().flat_map(|it| &it.directions) {
        let [passing, dropping] = speeds(*traffic, stats.unit());
        let (share, load) = (stats.share_text(), flows::level(load_here(direction)));
        table.add(&[
            &stats.name,
            &stats.way(),
            &stats.rate_here_text(),
            &passing,
            &dropping,
            &share,
            &load,
        ]);
    }
    table.to_string()
}

fn members(overview: &Overview) -> String {
    let unit = overview.directions.first().map_or(Unit::Bits, unit_of);
    let mut table = Table::new(["MEMBER", "?CIRCUIT", "DIRECTION", ">PASSING", ">DROPPING"]);
    for it in &overview.busiest {
        let [passing, dropping] = speeds(it.traffic, unit);
        table.add(&[&it.name, &text(it.circuit.as_ref()), &it.direction, &passing, &dropping]);
    }
    table.to_string()
}

fn buckets(overview: &Overview) -> String {
    Table::of(flows::HEADINGS, overview.flows.iter().map(flows::row))
}

fn sampled_flows(overview: &Overview) -> String {
    let mut table = Table::new(["FLOW", "DIRECTION", "SHARE"]);
    for it in &overview.sampled_flows {
        table.row([it.key.to_string(), it.direction.clone(), flows::level(it.share)]);
    }
    table.to_string()
}

/// A line of bars for each direction, up to its own peak.
fn chart(usage: &Usage) -> String {
    let Some(account) = usage.accounts.first() else { return String::new() };
    let (periods, end) = (account.periods.as_deref().unwrap_or_default(), usage.until.as_second());
    if periods.is_empty() {
        return "it has counted nothing in the last day\n".into();
    }
    let [since, until] = [usage.since, usage.until]
        .map(|it| it.to_zoned(TimeZone::system()).strftime("%a %R").to_string());
    let axis = format!("{since}{until:>width$}", width = BARS as usize - since.len());
    let mut table = Table::new(["LAST DAY", &axis, ">PASSED", ">DROPPED", ">PEAK"]);
    for (side, total) in account.directions.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
        let (mut sums, mut peak) = ([0; BARS as usize], 0);
        for period in periods {
            let age = ((end - 1 - period.start.as_second()) / BAR_SECONDS).clamp(0, BARS - 1);
            let bytes = period.directions[side].passed.bytes;
            sums[(BARS - 1 - age) as usize] += bytes;
            peak = bytes.max(peak);
        }
        let peak = Speed::new(peak as f64 / usage.period_seconds as f64, Unit::Bits).to_string();
        let [passed, dropped] =
            [total.passed, total.dropped].map(|it| scaled(it.bytes as f64, "B"));
        table.row([total.direction.to_string(), bars(&sums), passed, dropped, peak]);
    }
    table.to_string()
}

fn bars(values: &[u64]) -> String {
    const HEIGHTS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let most = values.iter().fold(1, |most, it| u128::from(*it).max(most));
    values.iter().map(|it| HEIGHTS[(u128::from(*it) * 8).div_ceil(most) as usize]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_little_shows_apart_from_nothing() {
        assert_eq!(super::bars(&[0, 1, 500, 1000]), "·▁▄█");
        assert_eq!(super::bars(&[0, 0]), "··");
    }
}
