//! The answers of many nodes, as tables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shaper_engine::{
    report::{
        Count,
        bans::{BanChange, Bans},
        stats::{Counters, Stats},
        status::Status,
        subscribers::{Busiest, Subscribers},
    },
    text::duration,
};

use crate::{
    cli::{
        ban, change,
        output::{Table, cells},
        stats, subscriber,
    },
    daemon::outcome::Outcome,
    fleet::message::{Answer, Reply},
};

#[derive(Serialize)]
pub struct Report {
    pub nodes: Vec<Reply>,
    #[serde(skip_serializing_if = "Option::is_none")]
    total: Option<Total>,
}

/// Has the shape of one node's `stats`.
#[derive(Default, Serialize)]
struct Total {
    rules: Vec<RuleTotal>,
    unmatched: Count,
}

#[derive(Serialize)]
struct RuleTotal {
    name: String,
    #[serde(flatten)]
    counters: Counters,
}

impl Report {
    pub fn of(nodes: Vec<Reply>) -> Self {
        Self { total: total_of(&nodes), nodes }
    }
}

/// What a node has answered, or why that cannot be shown.
fn answer_of<'a, T: Deserialize<'a>>(reply: &'a Reply) -> Result<T, String> {
    match &reply.result {
        Answer::Done { answer } => T::deserialize(answer).map_err(|it| format!("unreadable: {it}")),
        Answer::Refused(failure) => Err(format!("REFUSED: {}", failure.error)),
    }
}

/// A row for each node. Its last column is for remarks, and takes a refusal.
fn table<'a, T: Deserialize<'a>>(
    replies: &'a [Reply],
    headings: &[&str],
    row: impl Fn(T) -> Vec<String>,
) -> Table {
    long_table(replies, headings, |answer| vec![row(answer)])
}

/// The same, with any number of rows for each node.
fn long_table<'a, T: Deserialize<'a>>(
    replies: &'a [Reply],
    headings: &[&str],
    rows: impl Fn(T) -> Vec<Vec<String>>,
) -> Table {
    let mut table = Table::new(["NODE"].iter().chain(headings).copied());
    for reply in replies {
        let remark = |text| vec![[vec![String::new(); headings.len() - 1], vec![text]].concat()];
        let rows = answer_of(reply).map_or_else(remark, &rows);
        for cells in if rows.is_empty() { remark("none".into()) } else { rows } {
            table.row([reply.node.clone()].into_iter().chain(cells));
        }
    }
    table
}

pub fn describe_changes(report: &Report) -> String {
    let row = |mut outcome: Outcome| {
        let warnings = Vec::from_iter(outcome.warnings.0.drain(..).map(|it| it.to_string()));
        let said = change::sentences(&outcome, 3).into_iter().chain(warnings.into_iter().take(3));
        vec![Vec::from_iter(said).join("; ")]
    };
    table(&report.nodes, &["RESULT"], row).to_string()
}

pub fn describe_subscribers(report: &Report) -> String {
    let rows = |all: Subscribers| all.subscribers.iter().map(subscriber::row).collect();
    long_table(&report.nodes, &subscriber::HEADINGS, rows).to_string()
}

pub fn describe_unlisted(report: &Report) -> String {
    let rows = |all: Busiest| all.unlisted.iter().map(subscriber::unlisted_row).collect();
    long_table(&report.nodes, &subscriber::UNLISTED_HEADINGS, rows).to_string()
}

pub fn describe_bans(report: &Report) -> String {
    let rows = |all: Bans| all.bans.iter().map(ban::row).collect();
    long_table(&report.nodes, &ban::HEADINGS, rows).to_string()
}

pub fn describe_ban_changes(report: &Report, wording: &ban::Wording) -> String {
    let row = |change: BanChange| {
        let warnings = change.warnings.iter().take(3).cloned();
        vec![Vec::from_iter([wording(&change)].into_iter().chain(warnings)).join("; ")]
    };
    table(&report.nodes, &["RESULT"], row).to_string()
}

pub fn describe_statuses(report: &Report) -> String {
    let headings = ["VERSION", ">UP", ">INTERFACES", ">RULES", ">SUBSCRIBERS", "REMARKS"];
    let row = |status: Status| {
        let failed = status.interfaces.iter().filter(|it| it.error.is_some());
        let stale = status.fleet.iter().flat_map(|it| &it.shared_pools).filter(|it| it.stale);
        let remarks = (failed.map(|it| format!("{} FAILED", it.name)))
            .chain(status.not_restored.first().map(|_| "saved data is MISSING".into()))
            .chain(status.waiting_for.iter().map(|name| format!("no {name} yet")))
            .chain(stale.map(|pool| format!("its part of `{}` is stale", pool.name)))
            .chain(
                status.confirm_within_seconds.map(|it| format!("goes back in {}", duration(it))),
            );
        let counts = [status.interfaces.len(), status.rules.len(), status.subscribers];
        ([status.version.clone(), duration(status.uptime_seconds as f64)].into_iter())
            .chain(counts.map(|count| count.to_string()))
            .chain([Vec::from_iter(remarks).join(", ")])
            .collect()
    };
    table(&report.nodes, &headings, row).to_string()
}

fn total_of(replies: &[Reply]) -> Option<Total> {
    let (mut rules, mut unmatched) = (BTreeMap::<_, Counters>::new(), None);
    for stats in replies.iter().filter_map(|reply| answer_of::<Stats>(reply).ok()) {
        *unmatched.get_or_insert_default() += stats.unmatched;
        for rule in stats.rules {
            rules.entry(rule.name).or_default().add(&rule.total);
        }
    }
    let rules = rules.into_iter().map(|(name, counters)| RuleTotal { name, counters });
    unmatched.map(|unmatched| Total { rules: rules.collect(), unmatched })
}

pub fn describe_stats(report: &Report) -> String {
    fn row<'a>(all: impl Iterator<Item = &'a Counters>) -> Vec<String> {
        let mut sum = Counters::default();
        all.for_each(|counters| sum.add(counters));
        let counts = [sum.passed, sum.dropped].into_iter().flat_map(cells);
        counts.chain([stats::remarks(&sum)]).collect()
    }
    let headings = [">PASSED", ">BYTES", ">DROPPED", ">BYTES", "WHY"];
    let mut table = table(&report.nodes, &headings, |it: Stats| row(it.totals()));
    let all = Vec::from_iter(report.nodes.iter().filter_map(|it| answer_of::<Stats>(it).ok()));
    table.row(["total".into()].into_iter().chain(row(all.iter().flat_map(Stats::totals))));
    table.to_string()
}
