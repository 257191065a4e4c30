//! `shaper subscriber`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Arg;
use hyper::Method;
use serde_json::Value as Json;
use shaper_engine::{
    report::subscribers::{Busiest, Listed, State, Subscribers, UnlistedAddress},
    text::{duration, scaled},
};
use shaper_policy::syntax::{
    fields::{DEFINITIONS, Role},
    problems::Problems,
    quantity::Rate,
    values::{Action, check_name},
};

use super::{
    change::{self, SafetyFlags},
    flags::RuleFlags,
    global::Global,
    output::Table,
};
use crate::api::{
    client::Request,
    subscribers::{ListQuery, SubscriberBody},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a subscriber, until a file has a row for it; no file is written
    Add(Box<Add>),
    /// Remove a subscriber, until its row changes; no file is written
    Remove {
        /// Its name, or its circuit's id
        name: String,
        #[command(flatten)]
        safety: SafetyFlags,
    },
    /// List the subscribers, or the busiest addresses that belong to none
    List(ListQuery),
}

#[derive(clap::Args)]
#[command(mut_args = for_a_subscriber)]
pub struct Add {
    /// Its name, or its circuit's id
    name: String,
    /// Its addresses and prefixes
    #[arg(long, value_name = "NETS", required = true, help_heading = "Who it is")]
    addresses: Vec<String>,
    /// A name for people to read, such as the customer's
    #[arg(long, value_name = "TEXT", alias = "circuit", help_heading = "Who it is")]
    circuit_name: Option<String>,
    /// The name or the MAC of one of its devices, to find it by
    #[arg(long, value_name = "TEXT", help_heading = "Who it is")]
    device: Vec<String>,
    /// The node of network.json that it is connected to
    #[arg(long, value_name = "NODE", alias = "parent", help_heading = "Who it is")]
    parent_node: Option<String>,
    /// Among several files of subscribers, the one whose defaults it takes
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Take the place of a subscriber with this name, and keep its counters
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    safety: SafetyFlags,
    #[command(flatten)]
    flags: RuleFlags,
}

/// Hides the flags that only rules have. They are still read, so that the refusal can say why.
fn for_a_subscriber(flag: Arg) -> Arg {
    let field = DEFINITIONS.iter().find(|field| flag.get_id() == field.name);
    match field.map(|field| field.role) {
        Some(Role::Subscriber | Role::Plan) => flag.help_heading("Its plan"),
        Some(Role::Action) => flag,
        Some(_) => flag.hide(true),
        None if flag.get_id() == "unset" => flag.hide(true),
        None => flag,
    }
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        let Self::List(ListQuery { unlisted, .. }) = self else {
            return change::send(self.request()?, global);
        };
        let request = self.request()?;
        if unlisted {
            global.report(&global.ask(request)?, |all: &Busiest| match &all.unlisted[..] {
                [] => "no unlisted address has used a bucket yet".into(),
                all => Table::of(UNLISTED_HEADINGS, all.iter().map(unlisted_row)),
            })
        } else {
            global.report(&global.ask(request)?, |all: &Subscribers| match &all.subscribers[..] {
                [] => "there are no subscribers".into(),
                all => Table::of(HEADINGS, all.iter().map(row)),
            })
        }
    }

    pub fn request(self) -> Result<Request> {
        let named = |method, name: &str, safety: SafetyFlags| {
            check_name(name).map_err(Problems::of)?;
            Request::new(method, "subscribers").named(name).query(&safety.query())
        };
        match self {
            Self::Add(add) => {
                let file = add.file.map(|path| {
                    path.components().skip_while(|it| it.as_os_str() == ".").collect::<PathBuf>()
                });
                let file = file.map(|path| path.to_string_lossy().into_owned());
                let mut body =
                    SubscriberBody { replace: add.replace, keys: add.flags.body()?.fields };
                body.keys.0.insert("addresses".into(), add.addresses.into());
                if !add.device.is_empty() {
                    body.keys.0.insert("devices".into(), add.device.into());
                }
                let texts = [
                    ("circuit_name", add.circuit_name),
                    ("parent_node", add.parent_node),
                    ("file", file),
                ];
                for (key, text) in texts {
                    body.keys.0.extend(text.map(|text| (key.into(), Json::from(text))));
                }
                // Check here, so that a mistake is reported once and not by each node of a fleet.
                body.spec()?;
                named(Method::PUT, &add.name, add.safety)?.body(&body)
            }
            Self::Remove { name, safety } => named(Method::DELETE, &name, safety),
            Self::List(query) => Request::get("subscribers").query(&query),
        }
    }
}

pub const HEADINGS: [&str; 8] =
    ["NAME", "CIRCUIT", "ADDRESSES", "?PLAN", ">DOWNLOAD", ">UPLOAD", "POOL", "REMARKS"];

pub fn row(subscriber: &Listed) -> Vec<String> {
    let rate = |rate: Option<Rate>| match subscriber.action {
        Action::Pass | Action::Drop => subscriber.action.to_string(),
        _ => rate.map_or("-".into(), |rate| rate.to_string()),
    };
    let remark = match subscriber.state {
        State::File => "",
        State::Changed => "differs from its row",
        State::Added => "added",
    };
    let remarks = [
        subscriber.suspended.then(|| "suspended".into()),
        (!remark.is_empty()).then(|| remark.into()),
        subscriber.seconds_left.map(|it| format!("a change ends in {}", duration(it))),
    ];
    vec![
        subscriber.name.clone(),
        subscriber.circuit_name.clone().unwrap_or_default(),
        subscriber.addresses.join(" "),
        subscriber.plan.clone().unwrap_or_default(),
        rate(subscriber.download),
        rate(subscriber.upload),
        subscriber.pool.clone().unwrap_or_default(),
        Vec::from_iter(remarks.into_iter().flatten()).join(", "),
    ]
}

pub const UNLISTED_HEADINGS: [&str; 6] =
    ["ADDRESS", ">DOWNLOADED", ">DROPPED", ">UPLOADED", ">DROPPED", "REMARKS"];

pub fn unlisted_row(
    UnlistedAddress { address, active, download, upload, .. }: &UnlistedAddress,
) -> Vec<String> {
    let counts = [download, upload].into_iter().flat_map(|side| [side.passed, side.dropped]);
    let amounts = counts.map(|count| scaled(count.bytes as f64, "B"));
    let remark = if *active { "" } else { "quiet" };
    [address.clone()].into_iter().chain(amounts).chain([remark.into()]).collect()
}
