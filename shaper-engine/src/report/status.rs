//! What is in force, and where.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_common::abi::counters::HostCounter;
use shaper_policy::{
    Policy,
    check::live::LiveCounts,
    model::rule::Rule,
    syntax::{
        fields::{Fields, Patch},
        problems::Problems,
        quota::Then,
        values::{Action, Directions, Switch},
    },
};

use super::{
    attacks::{Attack, DefenceStatus},
    bans::BanStatus,
    clamping::ClampingStatus,
    containers::ContainerStatus,
    limit::Limit,
    pools::Speed,
    quality::AdaptiveRate,
    warnings::Warning,
};
use crate::{report::attachment::Attachment, view::View};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// `running`. With no daemon the command line reports `orphaned` or `detached`.
    pub state: String,
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    /// Whether the limits would outlast a crash.
    pub pinned: bool,
    pub max_flows: u32,
    pub interfaces: Vec<Attachment>,
    /// Of all bridges together. Only if the policy asks for a bypass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bypassed: Option<Bypassed>,
    /// Names and globs that no interface matches now.
    pub waiting_for: Vec<String>,
    pub rules: Vec<RuleStatus>,
    pub subscribers: usize,
    pub containers: Vec<ContainerStatus>,
    pub temporary: Vec<TemporaryStatus>,
    /// The lasting changes to subscribers and plans, which a reload keeps.
    #[serde(default)]
    pub live_changes: LiveCounts,
    /// Until a later one succeeds.
    #[serde(default)]
    pub refused_reload: Option<Refusal>,
    /// Why the policy cannot be saved for the next boot.
    #[serde(default)]
    pub policy_save_error: Option<String>,
    /// The time left to confirm a change.
    pub confirm_within_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetStatus>,
    pub quotas: QuotaStatus,
    pub history: HistoryStatus,
    pub bans: BanStatus,
    #[serde(default)]
    pub clamping: ClampingStatus,
    #[serde(default)]
    pub adaptive: Vec<AdaptiveRate>,
    /// The floods that are going on.
    pub attacks: Vec<Attack>,
    #[serde(default)]
    pub defence: DefenceStatus,
    /// What was saved and cannot be read. The limits are in force without it.
    #[serde(default)]
    pub not_restored: Vec<NotRestored>,
    /// Why the log of changes cannot be saved, and the same for the tokens.
    pub changes_save_error: Option<String>,
    pub tokens_save_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub web: Option<WebStatus>,
    /// What the other fields tell of trouble, in words.
    #[serde(default)]
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WebStatus {
    pub url: String,
    /// Why a new certificate cannot be used.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub at: Timestamp,
    pub error: String,
    /// It was a start, which enforces the last good policy instead.
    pub at_start: bool,
}

impl Refusal {
    /// It keeps the first error, since a broken export may have thousands.
    pub fn of(error: &anyhow::Error, at_start: bool) -> Self {
        let first = error.downcast_ref().map(Problems::to_string).filter(|it| !it.is_empty());
        Self {
            at: Timestamp::now(),
            error: first.unwrap_or_else(|| format!("{error:#}")),
            at_start,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bypassed {
    pub frames: u64,
    /// Of those, the ones that a driver could not send.
    pub lost: u64,
}

impl Bypassed {
    pub fn read(view: &View) -> Option<Self> {
        let [frames, lost] =
            [HostCounter::Bypassed, HostCounter::BypassLost].map(|it| view.host_count(it).packets);
        view.policy.has_bypass().then_some(Self { frames, lost })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotRestored {
    pub what: Stored,
    pub error: String,
}

/// The things that a daemon keeps in files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stored {
    Policy,
    LastGood,
    Containers,
    Quotas,
    Bans,
    Unbans,
    History,
    Departures,
    Shares,
    Spool,
    Attacks,
    Tokens,
}

impl std::fmt::Display for NotRestored {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let what = match self.what {
            Stored::Policy => "the live changes to the policy",
            Stored::LastGood => "the last good policy, and the live changes to subscribers in it",
            Stored::Containers => "the limits of containers, until those are started again",
            Stored::Quotas => "the saved use of quotas",
            Stored::Bans => "the saved bans",
            Stored::Unbans => "the latest unbans, which keep earlier bans from coming back",
            Stored::History => "the history",
            Stored::Departures => "the last minutes of history of what was removed",
            Stored::Shares => "this node's parts of shared pools",
            Stored::Attacks => "the stored attacks, and what defended pools have learned",
            Stored::Tokens => "the tokens of the web page",
            Stored::Spool => "the fleet's spool, which its events need",
        };
        write!(f, "{what}: {}", self.error)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HistoryStatus {
    /// Why the last save has failed.
    pub save_error: Option<String>,
    /// The disk has all that was counted until then.
    pub saved_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QuotaStatus {
    /// Why the last save has failed.
    pub save_error: Option<String>,
    /// New keys of some rule find no slot.
    pub table_full: bool,
}

impl QuotaStatus {
    pub const TABLE_FULL: &str = "the table of quotas is full, so new keys of a rule that has its part of it are not metered; raise max_quota_keys";
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FleetStatus {
    pub node: String,
    /// Without its password.
    pub url: String,
    pub accept_commands: bool,
    pub events: Connection,
    pub commands: Connection,
    /// This connection and the next are `None` until the node needs them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shares: Option<Connection>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bans: Option<Connection>,
    pub shared_pools: Vec<SharedPool>,
    /// Why the last save of what it knows of those has failed.
    pub save_error: Option<String>,
    /// Events that the broker has yet to confirm.
    pub spooled: u64,
    /// Events that had to make room in the spool.
    pub overflowed: u64,
}

/// One side of a pool that the fleet shares, as one node sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedPool {
    pub name: String,
    pub direction: String,
    /// The lowest in any node's policy.
    pub rate: Speed,
    pub demand: Speed,
    pub part: Speed,
    /// The number of nodes, including this one.
    pub nodes: usize,
    /// The node does not hear the broker, so its part no longer follows the demand.
    pub stale: bool,
    /// The nodes that it does not hear. Their parts are kept for them.
    pub silent: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Connection {
    pub connected: bool,
    pub error: Option<String>,
}

impl FleetStatus {
    pub fn connections(&self) -> impl Iterator<Item = (&'static str, &Connection)> {
        let optional = [("shares", &self.shares), ("bans", &self.bans)];
        let optional = optional.into_iter().filter_map(|(what, it)| Some((what, it.as_ref()?)));
        [("events", &self.events), ("commands", &self.commands)].into_iter().chain(optional)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleStatus {
    pub name: String,
    pub action: Action,
    pub observe: bool,
    pub direction: Directions,
    pub scope: Option<String>,
    #[serde(flatten)]
    pub limit: Option<Limit>,
    /// As they were written.
    pub fields: Fields,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TemporaryStatus {
    pub rule: String,
    /// It is one of a subscriber or a plan.
    #[serde(default)]
    pub outlasts_reload: bool,
    pub fields: Patch,
    pub seconds_left: f64,
}

impl From<&Rule> for RuleStatus {
    fn from(rule: &Rule) -> Self {
        let config = &rule.config;
        Self {
            name: rule.name.clone(),
            action: config.action,
            observe: config.observe,
            direction: rule.conditions.direction,
            scope: (config.buckets.is_some() || config.extras.quota.is_some())
                .then(|| config.scope.to_string()),
            limit: config.buckets.map(|[first, _]| first.into()),
            fields: rule.fields.clone(),
        }
    }
}

impl std::fmt::Display for RuleStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.action, self.direction)?;
        self.limit
            .iter()
            .try_for_each(|it| write!(f, " at {}, capacity {}", it.rate, it.capacity))?;
        let fields = &self.fields;
        fields.egress_rate.iter().try_for_each(|rate| write!(f, ", {rate} on egress"))?;
        fields.packet_rate.iter().try_for_each(|rate| write!(f, ", at most {rate}"))?;
        fields.quota.iter().try_for_each(|quota| {
            write!(f, ", {quota} and then {}", fields.quota_then.unwrap_or(Then(None)))
        })?;
        self.scope.iter().try_for_each(|scope| write!(f, ", {scope}"))?;
        fields.pool.iter().try_for_each(|pool| write!(f, ", in pool `{}`", pool.0))?;
        fields.priority.iter().try_for_each(|score| write!(f, " at priority {score}"))?;
        if fields.adapt == Some(Switch(true)) {
            f.write_str(", following the link")?;
        }
        if fields.clamp_window == Some(Switch(false)) {
            f.write_str(", with no window clamping")?;
        }
        write!(f, "{}", if self.observe { ", only observing" } else { "" })
    }
}

pub fn waiting_for(policy: &Policy, attachments: &[Attachment]) -> Vec<String> {
    let globs = policy.interfaces.iter().map(|interface| &interface.name);
    globs
        .filter(|glob| !attachments.iter().any(|it| it.names().any(|name| glob.matches(name))))
        .map(ToString::to_string)
        .collect()
}
