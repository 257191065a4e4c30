//! `shaper fleet`.

use std::{
    collections::BTreeMap,
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use serde::{Deserialize, Serialize};

use super::{
    change::{self, Change},
    global::Global,
    output::{Reported, Table, cells, say},
    subscriber,
};
use crate::{
    api::{
        ReportQuery,
        client::{Request, block_on},
    },
    daemon::desired_state::Outcome,
    fleet::{
        broker::Broker,
        message::{Answer, NodeEvent, Reply},
        operator::{Call, Subscription},
    },
    policy::{
        Source,
        model::fleet::{BrokerUrl, Topic},
        syntax::{
            files::Missing,
            problems::{Place, Problems},
            quantity::Time,
        },
    },
    report::{
        Count,
        events::Event,
        stats::{Counters, Stats},
        status::Status,
        subscribers::{Busiest, Subscribers},
    },
    text::{counted, duration},
};

/// RabbitMQ refuses a time to live of 50 days.
const LONGEST_EXPIRY: Duration = Duration::from_secs(30 * 86_400);

#[derive(clap::Args)]
pub struct Arguments {
    /// The broker, such as amqps://USER:PASSWORD@HOST [default: $SHAPER_FLEET_URL]
    #[arg(long, global = true)]
    url: Option<String>,
    /// Also trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Who gets the command: a node's name, or a topic that nodes subscribe to, such as `all`
    #[arg(long, global = true)]
    topic: Option<Topic>,
    /// Return once so many nodes have answered, and fail if fewer do
    #[arg(long, global = true, value_name = "N")]
    expect: Option<NonZero<usize>>,
    /// How long to wait for answers
    #[arg(long, global = true, value_name = "TIME", default_value = "5s")]
    timeout: Time,
    /// How long a change waits for a node that is away
    #[arg(long, global = true, value_name = "TIME", default_value = "1h")]
    expires: Time,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Change(Box<Change>),
    /// Add, remove and list the subscribers of each node
    #[command(subcommand)]
    Subscriber(subscriber::Command),
    /// Show what is in force on each node
    Status,
    /// Show what each node has passed and dropped, and the totals
    Stats {
        /// Only this rule or subscriber
        rule: Option<String>,
    },
    /// Follow the events of all nodes
    Events {
        /// Events go under NODE.KIND; * stands for one word, and # for any number
        #[arg(default_value = "#")]
        pattern: Topic,
        /// Share this durable queue with other readers; it keeps events while none is there
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        queue: Option<String>,
        /// How many events to take ahead [default: 1 with --queue, else 256]
        #[arg(long, value_name = "N")]
        prefetch: Option<NonZero<u16>>,
    },
}

#[derive(Serialize)]
struct Report {
    nodes: Vec<Reply>,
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

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        // Not through clap, whose errors repeat the value.
        let url = self.url.as_deref().map(BrokerUrl::parse).transpose();
        let url = url.map_err(|why| Problems::of(format!("--url: {why}")))?;
        let broker = Broker::new(url, self.ca_file.as_deref())?;
        let (request, describe): (_, fn(&Report) -> String) = match self.command {
            Command::Change(change) => {
                if let Change::Apply { file, .. } = &*change {
                    refuse_a_password(file)?;
                }
                (change.request()?, describe_changes)
            }
            Command::Subscriber(command) => {
                let describe = match command {
                    subscriber::Command::List { unlisted: true, .. } => describe_unlisted,
                    subscriber::Command::List { .. } => describe_subscribers,
                    _ => describe_changes,
                };
                (command.request()?, describe)
            }
            Command::Status => (Request::get("status"), describe_statuses),
            Command::Stats { ref rule } => {
                let query = ReportQuery { rule: rule.clone(), top: None };
                (Request::get("stats").query(&query)?, describe_stats)
            }
            Command::Events { pattern, queue, prefetch } => {
                let prefetch = prefetch.map_or(if queue.is_some() { 1 } else { 256 }, NonZero::get);
                return follow(&broker, Subscription { pattern, queue, prefetch }, global);
            }
        };
        if self.expires.0 > LONGEST_EXPIRY {
            return Err(Problems::of("--expires is at most 30d").into());
        }
        let call = Call {
            topic: self.topic.ok_or(Problems::of("say who gets it, as with --topic all"))?,
            expect: self.expect.map(NonZero::get),
            timeout: self.timeout.0,
            expires_after: self.expires.0,
        };
        let is_change = request.method != "GET";
        let nodes = block_on(call.make(&broker, request))?;
        let report = Report { total: total_of(&nodes), nodes };
        global.output().report(&report, describe)?;
        judge(&report.nodes, &call, is_change)
    }
}

fn judge(replies: &[Reply], call: &Call, is_change: bool) -> Result<()> {
    let refusals = replies.iter().filter(|it| matches!(it.result, Answer::Refused(_))).count();
    let (answers, expected) = (replies.len(), call.expect.unwrap_or(1));
    if refusals > 0 {
        say(format!("error: {} refused", counted(refusals as u64, "node")));
    }
    if answers < expected {
        let of = call.expect.map_or(String::new(), |expected| format!(" of {expected}"));
        let time = Time(call.timeout);
        say(format!("error: {}{of} answered within {time}", counted(answers as u64, "node")));
        if is_change {
            say(format!("a node that returns within {} still gets it", Time(call.expires_after)));
        }
    }
    if refusals > 0 || answers < expected { Err(Reported.into()) } else { Ok(()) }
}

/// A policy travels as it is written, into every node's queue.
fn refuse_a_password(file: &Path) -> Result<(), Problems> {
    let (policy, _) = Source::open(file)?.check(Missing::ReadFromDisk)?;
    if policy.fleet.and_then(|fleet| fleet.url).is_some_and(|url| url.has_password()) {
        let cure = "every node would get the password in [fleet]: leave that section out";
        return Err(Problems::at(Place::new(file, None), cure));
    }
    Ok(())
}

fn follow(broker: &Broker, subscription: Subscription, global: &Global) -> Result<()> {
    let output = global.output();
    let describe = |NodeEvent { node, event, .. }: &NodeEvent| {
        Event { message: format!("{node}: {}", event.message), ..event.clone() }.to_string()
    };
    // On another thread, so that a full pipe does not stop the heartbeats.
    let write =
        async |event| tokio::task::spawn_blocking(move || output.report(&event, describe)).await?;
    block_on(subscription.follow(broker, write)).map(|never| match never {})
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

fn describe_changes(report: &Report) -> String {
    let row = |mut outcome: Outcome| {
        let warnings = Vec::from_iter(outcome.warnings.0.drain(..).map(|it| it.to_string()));
        let said = change::sentences(&outcome, 3).into_iter().chain(warnings.into_iter().take(3));
        vec![Vec::from_iter(said).join("; ")]
    };
    table(&report.nodes, &["RESULT"], row).to_string()
}

fn describe_subscribers(report: &Report) -> String {
    let rows = |all: Subscribers| all.subscribers.iter().map(subscriber::row).collect();
    long_table(&report.nodes, &subscriber::HEADINGS, rows).to_string()
}

fn describe_unlisted(report: &Report) -> String {
    let rows = |all: Busiest| all.unlisted.iter().map(subscriber::stranger_row).collect();
    long_table(&report.nodes, &subscriber::STRANGER_HEADINGS, rows).to_string()
}

fn describe_statuses(report: &Report) -> String {
    let headings = ["VERSION", ">UP", ">INTERFACES", ">RULES", ">SUBSCRIBERS", "REMARKS"];
    let row = |status: Status| {
        let failed = status.interfaces.iter().filter(|it| it.error.is_some());
        let remarks = (failed.map(|it| format!("{} FAILED", it.name)))
            .chain(status.waiting_for.iter().map(|name| format!("no {name} yet")))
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

fn describe_stats(report: &Report) -> String {
    fn row<'a>(all: impl Iterator<Item = &'a Counters>) -> Vec<String> {
        let mut sum = Counters::default();
        all.for_each(|counters| sum.add(counters));
        let counts = [sum.passed, sum.dropped].into_iter().flat_map(cells);
        counts.chain([super::stats::remarks(&sum)]).collect()
    }
    let headings = [">PASSED", ">BYTES", ">DROPPED", ">BYTES", "WHY"];
    let mut table =
        table(&report.nodes, &headings, |it: Stats| row(it.rules.iter().map(|rule| &rule.total)));
    let rules = report.total.iter().flat_map(|total| &total.rules);
    table.row(["total".into()].into_iter().chain(row(rules.map(|rule| &rule.counters))));
    table.to_string()
}
