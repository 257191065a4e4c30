//! The queries and bodies that both ends of the socket know. Where a command's flags are just its
//! query, one struct is both, and its comments are the help.

use serde::{Deserialize, Serialize};
use shaper_policy::syntax::{
    fields::Patch, files::Files, percent::Percent, problems::Problems, quantity::Time,
    quota::Amount, values::Net,
};

/// Marks a request that a node passes on for the fleet.
pub(super) const REMOTE_HEADER: &str = "shaper-remote";

/// The query of a request that changes something.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChangeQuery {
    #[serde(default)]
    pub dry_run: bool,
    pub confirm_within: Option<Time>,
    #[serde(rename = "for")]
    pub lasts: Option<Time>,
    pub before: Option<String>,
    /// Nodes of version 0.1 refuse this key and the next.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub discard_live: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuotaQuery {
    pub rule: Option<String>,
    pub key: Option<String>,
    pub top: Option<usize>,
    pub amount: Option<Amount>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DryRunQuery {
    #[serde(default)]
    pub dry_run: bool,
}

/// Refuses any query, so that a `dry_run` cannot pass as one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoQuery {}

#[derive(Deserialize)]
pub struct StatusQuery {
    /// Leaves the lists of rules and containers empty.
    #[serde(default)]
    pub brief: bool,
}

#[derive(Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct TextQuery {
    /// Only those that mention this name, address or author
    pub text: Option<String>,
    /// How many to list [default: 20]
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct InjectQuery {
    /// How overloaded it is, from 0 to 100; 0 ends an earlier `inject`
    #[arg(long, value_name = "PERCENT")]
    pub overload: Percent,
    /// How long it lasts, even if this command or the daemon stops
    #[arg(long = "for", value_name = "TIME")]
    #[serde(rename = "for")]
    pub lasts: Time,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BanBody {
    pub addresses: Vec<Net>,
    #[serde(rename = "for")]
    pub lasts: Option<Time>,
    /// Some of `addresses`, each with a time of its own in place of `for`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeouts: Vec<(Net, Time)>,
    pub reason: Option<String>,
    /// It shortens no ban, and its reason counts as an owner of its own.
    #[serde(default)]
    pub keep_longer: bool,
    /// Also ban prefixes that cover an address of the host. Nodes of version 0.1 refuse this key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnbanBody {
    #[serde(default)]
    pub addresses: Vec<Net>,
    /// In place of `addresses`.
    #[serde(default)]
    pub all: bool,
    /// Only bans with this reason, or those that the rule of this name has made.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct BanQuery {
    /// Only those that cover this address, or lie in this prefix
    pub address: Option<Net>,
    /// Only the N that have dropped most
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct AttackQuery {
    /// List so many past attacks, beside those that go on [default: 100]
    #[arg(long, value_name = "N")]
    pub last: Option<u32>,
}

/// The query of a request for counters or flows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReportQuery {
    pub rule: Option<String>,
    pub top: Option<usize>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TreeQuery {
    /// Between the two readings.
    pub interval: Option<Time>,
    /// How many members of each pool.
    pub top: Option<usize>,
}

/// Rule fields, with the texts of the lists that they name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RuleBody {
    #[serde(default)]
    pub files: Files,
    #[serde(flatten)]
    pub fields: Patch,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Config {
    pub toml: String,
    pub policy: serde_json::Value,
}

/// The body of every answer that is no success.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub error: String,
    /// Given if the request was at fault, not the daemon.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problems: Option<Problems>,
}

impl From<&anyhow::Error> for Failure {
    fn from(error: &anyhow::Error) -> Self {
        Self { error: format!("{error:#}"), problems: error.downcast_ref().cloned() }
    }
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        failure.problems.map_or_else(|| Self::msg(failure.error), Self::new)
    }
}
