//! Who is banned, and why.

use std::{cmp::Reverse, fmt, sync::Arc, time::Duration};

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    ban::{Ban, Network, Origin, Prefix},
    time::{TICKS_PER_NS, TICKS_PER_SECOND, Ticks},
};
use shaper_policy::{
    Policy,
    model::calendar::Moment,
    syntax::{
        ranges::{halves, locate, net_at},
        values::Net,
    },
};

use super::Count;
use crate::{memory::bans::BanReading, text::counted};

/// Who wants a ban. A prefix stays banned while anybody does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    Person,
    /// A jail of fail2ban, or whoever else bans with `--keep-longer`. Its reason names it.
    Jail,
    /// A rule of this host.
    Rule,
    /// A rule of another node of the fleet.
    Node(Arc<str>),
}

/// One owner's ban on a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedBan {
    pub owner: Owner,
    /// The reason for a ban by hand, or the rule that has made an automatic one.
    pub text: Arc<str>,
    /// True if it has come from the fleet, or has been sent there.
    pub is_shared: bool,
    pub since: Timestamp,
    pub until: Ticks,
    /// The prefix's packets and bytes, as they were when they were last read.
    pub dropped: [u64; 2],
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Bans {
    pub bans: Vec<BanReport>,
    /// How many there are, listed or not.
    #[serde(rename = "ban_count")]
    pub count: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BanReport {
    pub address: String,
    /// The only network in which it holds. There is none for a ban that holds in all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkName>,
    pub reason: String,
    /// The rule that has made it. There is none for a ban by hand.
    pub rule: Option<String>,
    /// The other node of the fleet whose rule that is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub since: Timestamp,
    /// There is none for a ban that lasts until it is lifted.
    pub seconds_left: Option<f64>,
    pub dropped: Count,
}

/// A single [`Network`], as reports and messages have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkName {
    Untagged,
    Vlan(u32),
    Vni(u32),
}

/// The answer to `ban` and `unban`.
#[derive(Debug, Serialize, Deserialize)]
pub struct BanChange {
    pub changed: bool,
    pub count: usize,
    /// In words.
    #[serde(default)]
    pub changes: Vec<String>,
    #[serde(default)]
    pub dry_run: bool,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BanStatus {
    pub manual: usize,
    pub automatic: usize,
    /// True if the table of automatic bans is full, so that rules can ban nobody else.
    pub table_full: bool,
    /// Saved bans that found no room at the start, and still wait for it.
    #[serde(default)]
    pub not_restored: usize,
    /// Why the last save has failed.
    pub save_error: Option<String>,
}

impl BanStatus {
    pub const TABLE_FULL: &str =
        "there is no room for more automatic bans, so offenders meet only their limits";

    pub fn restore_warning(&self) -> Option<String> {
        let bans = counted(self.not_restored as u64, "saved ban");
        (self.not_restored > 0).then(|| format!("the kernel had no room for {bans} at the start"))
    }
}

impl Owner {
    pub fn origin(&self) -> Origin {
        match self {
            Self::Person | Self::Jail => Origin::Manual,
            Self::Rule | Self::Node(_) => Origin::Automatic,
        }
    }

    pub fn node(&self) -> Option<&str> {
        if let Self::Node(node) = self { Some(node) } else { None }
    }
}

impl SavedBan {
    pub fn new(owner: Owner, text: Arc<str>, since: Timestamp, until: Ticks) -> Self {
        Self { owner, text, is_shared: false, since, until, dropped: [0; 2] }
    }

    /// Whether both are one owner's, so that the later takes the place of the earlier.
    pub fn has_owner_of(&self, other: &Self) -> bool {
        match (&self.owner, &other.owner) {
            (Owner::Person, Owner::Person) => true,
            (Owner::Person, Owner::Jail) | (Owner::Jail, Owner::Person) => self.text == other.text,
            (ours, theirs) => ours == theirs && self.text == other.text,
        }
    }
}

impl NetworkName {
    pub fn of(network: Network) -> Option<Self> {
        match network {
            Network::ALL => None,
            Network { kind: Network::VLAN, id } => Some(Self::Vlan(id)),
            Network { kind: Network::VNI, id } => Some(Self::Vni(id)),
            _ => Some(Self::Untagged),
        }
    }
}

impl From<NetworkName> for Network {
    fn from(name: NetworkName) -> Self {
        match name {
            NetworkName::Untagged => Self::UNTAGGED,
            NetworkName::Vlan(id) => Self { kind: Self::VLAN, id },
            NetworkName::Vni(id) => Self { kind: Self::VNI, id },
        }
    }
}

/// An address, with its VLAN or VNI if it has one.
pub fn placed(address: impl fmt::Display, network: Option<NetworkName>) -> String {
    match network {
        None | Some(NetworkName::Untagged) => address.to_string(),
        Some(NetworkName::Vlan(id)) => format!("{address} in VLAN {id}"),
        Some(NetworkName::Vni(id)) => format!("{address} in VNI {id}"),
    }
}

impl Bans {
    /// Those that have dropped most come first.
    pub fn of(mut bans: Vec<(Prefix, SavedBan)>, top: usize, now: Moment) -> Self {
        bans.sort_unstable_by_key(|(prefix, ban)| {
            (Reverse(ban.dropped), *prefix, Reverse(ban.until))
        });
        let listed = bans.iter().take(top).map(|(prefix, ban)| BanReport::new(*prefix, ban, now));
        Self { bans: listed.collect(), count: bans.len() }
    }
}

impl BanReport {
    pub fn new(prefix: Prefix, ban: &SavedBan, now: Moment) -> Self {
        let (text, [packets, bytes]) = (ban.text.to_string(), ban.dropped);
        let left = ban.until.saturating_sub(now.ticks) as f64 / TICKS_PER_SECOND as f64;
        let place = ban.owner.node().map(|node| format!(" on {node}")).unwrap_or_default();
        let (reason, rule) = match ban.owner.origin() {
            Origin::Manual => (text, None),
            Origin::Automatic => (format!("too many drops under rule `{text}`{place}"), Some(text)),
        };
        Self {
            address: net_of(prefix).to_string(),
            network: NetworkName::of(prefix.network()),
            reason,
            rule,
            node: ban.owner.node().map(String::from),
            since: ban.since,
            seconds_left: (ban.until != Ban::FOREVER).then_some((left * 1000.0).ceil() / 1000.0),
            dropped: Count { packets, bytes },
        }
    }
}

/// Describes the bans that the kernel has made.
pub fn automatic(policy: &Policy, now: Moment) -> impl Fn(BanReading) -> SavedBan {
    let names = HashMap::from_iter(
        policy.rules.iter().map(|rule| (rule.id.0, Arc::<str>::from(&*rule.name))),
    );
    move |BanReading { since, until, rule, dropped }| SavedBan {
        owner: Owner::Rule,
        text: names.get(&rule).cloned().unwrap_or_else(|| "(removed)".into()),
        // One with no rule was written by a daemon, which had it from the disk or from the fleet.
        is_shared: rule == 0,
        since: now.wall - Duration::from_nanos(now.ticks.saturating_sub(since) / TICKS_PER_NS),
        until,
        dropped,
    }
}

pub fn prefix_of(Net(net): Net) -> Prefix {
    let (family, point) = locate(net.network());
    Prefix::new(family as u64, halves(point), net.prefix_len().into())
}

pub fn net_of(Prefix { family, len, address, .. }: Prefix) -> Net {
    Net(net_at(family.into(), address, len.into()).unwrap_or_default())
}
