//! Who is banned, and why.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    ban::{Ban, Origin, Prefix},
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedBan {
    pub origin: Origin,
    /// The reason for a ban by hand, or the rule that has made an automatic one.
    pub text: Arc<str>,
    /// The other node of the fleet that has made it.
    pub node: Option<Arc<str>>,
    /// True once it has been sent to the fleet.
    pub is_shared: bool,
    pub since: Timestamp,
    pub until: Ticks,
    /// Packets and bytes, as they were when it was last saved.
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

/// The answer to `ban` and `unban`.
#[derive(Debug, Serialize, Deserialize)]
pub struct BanChange {
    pub changed: bool,
    pub count: usize,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BanStatus {
    pub manual: usize,
    pub automatic: usize,
    /// True if the table of automatic bans is full, so that rules can ban nobody else.
    pub table_full: bool,
    /// Saved bans that found no room at the start.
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

impl SavedBan {
    pub fn manual(reason: &str, since: Timestamp, until: Ticks) -> Self {
        let (origin, text) = (Origin::Manual, reason.into());
        Self { origin, text, node: None, is_shared: false, since, until, dropped: [0; 2] }
    }
}

impl Bans {
    /// Those that have dropped most come first.
    pub fn of(mut bans: Vec<(Prefix, SavedBan)>, top: usize, now: Moment) -> Self {
        bans.sort_unstable_by_key(|(prefix, ban)| {
            (Reverse(ban.dropped), prefix.family, prefix.address, prefix.len)
        });
        let listed = bans.iter().take(top).map(|(prefix, ban)| BanReport::new(*prefix, ban, now));
        Self { bans: listed.collect(), count: bans.len() }
    }
}

impl BanReport {
    pub fn new(prefix: Prefix, ban: &SavedBan, now: Moment) -> Self {
        let (text, [packets, bytes]) = (ban.text.to_string(), ban.dropped);
        let left = ban.until.saturating_sub(now.ticks) as f64 / TICKS_PER_SECOND as f64;
        let place = ban.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        let (reason, rule) = match ban.origin {
            Origin::Manual => (text, None),
            Origin::Automatic => (format!("too many drops under rule `{text}`{place}"), Some(text)),
        };
        Self {
            address: net_of(prefix).to_string(),
            reason,
            rule,
            node: ban.node.as_deref().map(String::from),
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
        origin: Origin::Automatic,
        text: names.get(&rule).cloned().unwrap_or_else(|| "(removed)".into()),
        node: None,
        is_shared: false,
        since: now.wall - Duration::from_nanos(now.ticks.saturating_sub(since) / TICKS_PER_NS),
        until,
        dropped,
    }
}

pub fn prefix_of(Net(net): Net) -> Prefix {
    let (family, point) = locate(net.network());
    Prefix { family: family as u32, len: net.prefix_len().into(), address: halves(point) }
}

pub fn net_of(Prefix { family, len, address }: Prefix) -> Net {
    Net(net_at(family.into(), address, len).unwrap_or_default())
}
