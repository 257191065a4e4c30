//! `shaper fleet`.

mod answers;
mod tree;

use std::{
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use shaper_engine::{report::events::Event, text::counted};
use shaper_policy::{
    Source,
    model::fleet::{BrokerUrl, Topic},
    refuse,
    syntax::{
        problems::{Place, Problems},
        quantity::Time,
    },
};

use self::answers::{
    Report, describe_ban_changes, describe_bans, describe_changes, describe_stats,
    describe_statuses, describe_subscribers, describe_unlisted,
};
use super::{
    ban,
    change::Change,
    global::Global,
    output::{Reported, say},
    subscriber,
};
use crate::{
    api::{
        ReportQuery,
        client::{Request, block_on},
        subscribers::ListQuery,
    },
    fleet::{
        broker::Broker,
        message::{Answer, NodeEvent, Reply},
        operator::{Call, Subscription},
    },
};

type Describe = Box<dyn Fn(&Report) -> String>;

const USUAL_EXPIRY: Duration = Duration::from_hours(1);
/// RabbitMQ refuses a time to live of 50 days.
const LONGEST_EXPIRY: Duration = Duration::from_secs(30 * 86_400);

#[derive(clap::Args)]
pub struct Arguments {
    /// The broker, such as amqps://USER:PASSWORD@HOST [default: $SHAPER_FLEET_URL]
    #[arg(long, global = true, help_heading = "The broker")]
    url: Option<String>,
    /// Also trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE", help_heading = "The broker")]
    ca_file: Option<PathBuf>,
    /// Who gets the command: a node's name, or a topic that nodes subscribe to, such as `all`
    #[arg(long, global = true, help_heading = "The nodes")]
    topic: Option<Topic>,
    /// Return once so many nodes have answered, and fail if fewer do
    #[arg(long, global = true, value_name = "N", help_heading = "The nodes")]
    expect: Option<NonZero<usize>>,
    /// How long to wait for answers
    #[arg(
        long,
        global = true,
        value_name = "TIME",
        default_value = "5s",
        help_heading = "The nodes"
    )]
    timeout: Time,
    /// How long a change waits for a node that is away [default: 1h, and 30d for unban]
    #[arg(long, global = true, value_name = "TIME", help_heading = "The nodes")]
    expires: Option<Time>,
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
    #[command(flatten)]
    Ban(ban::Command),
    /// Show each shared pool, with every node's demand and part
    Tree,
    /// Free what the shared pools keep for a node that has gone without a clean stop
    Forget {
        /// Its name
        node: Topic,
    },
    /// Show what is in force on each node
    Status,
    /// Show what each node has passed and dropped, and the totals
    Stats {
        /// Only this rule or subscriber
        rule: Option<String>,
    },
    /// Follow the events of all nodes
    Events {
        /// Which events, as NODE.KIND; * stands for one word, and # for any number
        #[arg(default_value = "#")]
        pattern: Topic,
        /// Share this durable queue with other readers; it keeps events while none is there
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        queue: Option<String>,
        /// How many events the broker may send before any is acknowledged [default: 1 with --queue, else 256]
        #[arg(long, value_name = "N")]
        prefetch: Option<NonZero<u16>>,
    },
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        // Not through clap, whose errors repeat the value.
        let url = self.url.as_deref().map(BrokerUrl::parse).transpose();
        let url = url.map_err(|why| Problems::of(format!("--url: {why}")))?;
        let broker = Broker::new(url, self.ca_file.as_deref())?;
        // An unban must reach a node for as long as a shared ban can.
        let is_unban = matches!(self.command, Command::Ban(ban::Command::Unban { .. }));
        let default_expiry = if is_unban { LONGEST_EXPIRY } else { USUAL_EXPIRY };
        let expires_after = self.expires.map_or(default_expiry, |time| time.0);
        let (request, describe): (_, Describe) = match self.command {
            Command::Change(change) => {
                let request = match *change {
                    Change::Apply { file, flags } => flags.request(&source_for_all(&file)?)?,
                    change => change.request()?,
                };
                (request, Box::new(describe_changes))
            }
            Command::Subscriber(command) => {
                let describe = match command {
                    subscriber::Command::List(ListQuery { unlisted: true, .. }) => {
                        describe_unlisted
                    }
                    subscriber::Command::List(_) => describe_subscribers,
                    _ => describe_changes,
                };
                (command.request()?, Box::new(describe))
            }
            Command::Ban(command) => match command.request()? {
                (request, Some(wording)) => {
                    (request, Box::new(move |it| describe_ban_changes(it, &wording)))
                }
                (request, None) => (request, Box::new(describe_bans)),
            },
            Command::Status => (Request::get("status"), Box::new(describe_statuses)),
            Command::Stats { ref rule } => {
                // The table has only sums.
                let query = ReportQuery { rule: rule.clone(), top: (!global.json).then_some(0) };
                (Request::get("stats").query(&query)?, Box::new(describe_stats))
            }
            Command::Tree => return tree::show(&broker, self.expect, self.timeout, global),
            Command::Forget { node } => return tree::forget(&broker, &node, self.timeout, global),
            Command::Events { pattern, queue, prefetch } => {
                let prefetch = prefetch.map_or(if queue.is_some() { 1 } else { 256 }, NonZero::get);
                return follow(&broker, Subscription { pattern, queue, prefetch }, global);
            }
        };
        if expires_after > LONGEST_EXPIRY {
            refuse!("--expires is at most 30d");
        }
        let call = Call {
            topic: self.topic.ok_or(Problems::of("say who gets it, as with --topic all"))?,
            expect: self.expect.map(NonZero::get),
            timeout: self.timeout.0,
            expires_after,
        };
        let is_change = request.method != "GET";
        let report = Report::of(block_on(call.make(&broker, request))?);
        global.report(&report, describe)?;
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
fn source_for_all(file: &Path) -> Result<Source, Problems> {
    let source = Source::open(file)?;
    let (policy, _) = source.check_for_fleet()?;
    if policy.fleet.and_then(|fleet| fleet.url).is_some_and(|url| url.has_password()) {
        let advice = "every node would get the password in [fleet]: leave that section out";
        return Err(Problems::at(Place::new(file, None), advice));
    }
    Ok(Source { files: policy.files, ..source })
}

fn follow(broker: &Broker, subscription: Subscription, global: &Global) -> Result<()> {
    let describe = |NodeEvent { node, event, .. }: &NodeEvent| {
        Event { message: format!("{node}: {}", event.message), ..event.clone() }.to_string()
    };
    // On another thread, so that a full pipe does not stop the heartbeats.
    let write = async |event| {
        let global = global.clone();
        tokio::task::spawn_blocking(move || global.report(&event, describe)).await?
    };
    block_on(subscription.follow(broker, write)).map(|never| match never {})
}
