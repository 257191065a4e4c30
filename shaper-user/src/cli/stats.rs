//! `shaper stats`.

use std::{
    cmp::Reverse,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use shaper_engine::{
    report::{
        Count,
        attacks::Challenges,
        clamping::Handshakes,
        pools::PoolStats,
        stats::{Counters, DirectionStats, QueueStats, RuleStats, Stats},
    },
    text::{counted, grouped, scaled},
};
use shaper_policy::syntax::quantity::Time;

use super::{
    global::Global,
    output::{Table, cells, is_terminal, print, print_bytes},
};
use crate::api::{
    ReportQuery,
    client::{Request, block_on},
};

const MOST_SUBSCRIBERS_SHOWN: usize = 20;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this rule or subscriber
    rule: Option<String>,
    /// Go on reporting, with rates
    #[arg(short, long)]
    watch: bool,
    /// The time between reports
    #[arg(long, value_name = "TIME", default_value = "1s", requires = "watch")]
    interval: Time,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let top = (!global.json).then_some(MOST_SUBSCRIBERS_SHOWN);
        let request = Request::get("stats").query(&ReportQuery { rule: self.rule, top })?;
        let (client, mut last) = (global.client()?, None::<(Stats, Instant)>);
        let clear = if self.watch && is_terminal() { CLEAR_SCREEN } else { "" };
        loop {
            if global.json {
                block_on(client.stream(request.clone(), print_bytes))?;
                print("")?;
            } else {
                let (stats, now) = (client.ask::<Stats>(request.clone())?, Instant::now());
                let earlier = last.as_ref().map(|(stats, then)| (stats, now - *then));
                print(format!("{clear}{}", describe(&stats, earlier).trim_end()))?;
                last = Some((stats, now));
            }
            if !self.watch {
                return Ok(());
            }
            sleep(self.interval.0);
        }
    }
}

/// With `earlier` counters, and their age, it shows rates too.
pub fn describe(stats: &Stats, earlier: Option<(&Stats, Duration)>) -> String {
    let (mut subscribers, rules): (Vec<_>, Vec<_>) =
        stats.rules.iter().partition(|rule| rule.subscriber);
    subscribers.sort_by_key(|it| Reverse(it.total.passed.bytes + it.total.dropped.bytes));
    let not_listed = stats.other_subscribers.as_ref().map_or(0, |others| others.count);
    let not_shown = not_listed + subscribers.len().saturating_sub(MOST_SUBSCRIBERS_SHOWN);
    subscribers.truncate(MOST_SUBSCRIBERS_SHOWN);

    let rate_headings = earlier.map(|_| [">PASSING", ">DROPPING"]).into_iter().flatten();
    let headings = ["RULE", "?CIRCUIT", "DIRECTION", ">PASSED", ">BYTES", ">DROPPED", ">BYTES"];
    let mut table = Table::new(headings.into_iter().chain(rate_headings).chain(["WHY"]));
    let before = earlier.map(|(stats, _)| stats.by_name()).unwrap_or_default();
    let were_all_listed = earlier.is_some_and(|(stats, _)| stats.other_subscribers.is_none());
    for RuleStats { name, circuit, directions, subscriber, .. } in
        rules.into_iter().chain(subscribers)
    {
        // One that has just become heavy has no earlier reading, and has not started from zero.
        let has_rates = were_all_listed || !subscriber || before.contains_key(name.as_str());
        for DirectionStats { direction, counters, .. } in directions {
            let old = before
                .get(name.as_str())
                .and_then(|rule| rule.directions.iter().find(|it| it.direction == *direction));
            let changes = counters.growth(old.map(|it| &it.counters));
            let mut row =
                vec![name.clone(), circuit.clone().unwrap_or_default(), direction.to_string()];
            row.extend([counters.passed, counters.dropped].into_iter().flat_map(cells));
            let cell = |count, age| if has_rates { rates(count, age) } else { "-".into() };
            row.extend(earlier.iter().flat_map(|(_, age)| changes.map(|count| cell(count, *age))));
            row.push(remarks(counters));
            table.row(row);
        }
    }

    let mut text = format!("{table}\n");
    if !stats.pools.is_empty() {
        let mut pools = Table::new([
            "POOL",
            "DIRECTION",
            ">RATE",
            ">SHARE",
            ">OVERLOAD",
            "CAUSE",
            ">SHEDS ABOVE",
            ">PASSED",
            ">DROPPED",
        ]);
        for pool in &stats.pools {
            let PoolStats { overload, cause, threshold, .. } = pool;
            let mut row =
                vec![pool.label(), pool.way().into(), pool.rate_text(), pool.share_text()];
            let cause = cause.clone().unwrap_or_default();
            // A pool that holds TCP back by its windows is full, and has no overload.
            let overload = if *overload < 0.5 { "-".into() } else { format!("{overload:.0}%") };
            row.extend([overload, cause, format!("{threshold:.0}")]);
            row.extend([pool.passed, pool.dropped].map(|it| grouped(it.packets)));
            pools.row(row);
        }
        text += &format!("{pools}\n");
    }
    if let Challenges { sent: sent @ 1.., answered } = stats.challenges {
        text += &format!("{} challenged, {} answered\n", counted(sent, "SYN"), grouped(answered));
    }
    for QueueStats { device, direction, dropped, waiting } in &stats.queues {
        text += &format!(
            "{direction} queue on {device}: {} waiting, {} dropped\n",
            counted(*waiting, "packet"),
            grouped(*dropped)
        );
    }
    if not_shown > 0 {
        text += &format!(
            "{} not shown: name one, or use --json\n",
            counted(not_shown as u64, "lighter subscriber")
        );
    }
    let amount = |count: Count| {
        format!("{} ({})", counted(count.packets, "packet"), scaled(count.bytes as f64, "B"))
    };
    text += &format!("unmatched: {}", amount(stats.unmatched));
    for (what, count) in [
        ("banned", stats.banned),
        ("exempt", stats.exempt),
        ("malformed", stats.malformed),
        ("with no slot for a quota", stats.without_quota_slot),
    ]
    .iter()
    .filter(|it| it.1.packets > 0)
    {
        text += &format!(", {what}: {}", amount(*count));
    }
    if stats.handshakes != Handshakes::default() {
        let Handshakes { followed, one_way, without_slot } = stats.handshakes;
        let counts = [("followed", followed), ("one-way", one_way), ("with no slot", without_slot)];
        text += &format!("\nTCP handshakes: {}", tallies(counts));
    }
    if stats.evictions > 0 {
        text += &format!(
            "\n{} from a full flow table; a larger max_flows makes room",
            counted(stats.evictions, "eviction")
        );
    }
    text
}

fn rates(count: Count, time: Duration) -> String {
    let bits = scaled(count.bits_per_second(time.as_secs_f64()), "bit/s");
    format!("{bits}, {}", scaled(count.per_second(time.as_secs_f64()).packets as f64, "pps"))
}

pub fn remarks(counters: &Counters) -> String {
    let reasons = counters.reasons.iter().map(|(reason, packets)| (reason.as_ref(), *packets));
    let others = [
        ("would drop", counters.would_drop.packets),
        ("marked", counters.marked.packets),
        ("untracked", counters.untracked.packets),
        ("clamped", counters.clamped.packets),
        ("unclamped", counters.unclamped.packets),
    ];
    tallies(reasons.chain(others))
}

/// Such as `overflow 1,200, marked 3`. It leaves out each count of zero.
pub fn tallies<'a>(counts: impl IntoIterator<Item = (&'a str, u64)>) -> String {
    let all = counts.into_iter().filter(|(_, packets)| *packets > 0);
    Vec::from_iter(all.map(|(what, packets)| format!("{what} {}", grouped(packets)))).join(", ")
}
