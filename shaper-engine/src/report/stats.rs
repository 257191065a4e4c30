//! The counters of rules, subscribers and the host.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    compiled_policy::CompiledEntry,
    counters::{Counter, HostCounter, Verdict},
    id::Id,
    side::Side,
    time::Ticks,
};
use shaper_policy::{
    PolicyEntry,
    syntax::{problems::Problems, quantity::Rate, values::Directions},
};

use super::{Count, attacks::Challenges, clamping::Handshakes, limit::Limit, pools::PoolStats};
use crate::view::{View, count::Counts};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// The rules in order, then the subscribers.
    pub rules: Vec<RuleStats>,
    /// Given if only the heaviest subscribers were asked for, and there are more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_subscribers: Option<OtherSubscribers>,
    pub unmatched: Count,
    /// No rule could apply: ARP, neighbour discovery and the like.
    pub exempt: Count,
    /// Dropped by bans, ahead of any rule.
    pub banned: Count,
    /// These are also counted where they matched.
    pub malformed: Count,
    /// Buckets that lost their slot before they were empty.
    pub evictions: u64,
    /// Packets whose key found no slot in the table of quotas.
    pub without_quota_slot: Count,
    #[serde(default)]
    pub handshakes: Handshakes,
    #[serde(default)]
    pub challenges: Challenges,
    pub pools: Vec<PoolStats>,
    pub queues: Vec<QueueStats>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OtherSubscribers {
    pub count: usize,
    #[serde(flatten)]
    pub total: Counters,
}

/// The counters of a qdisc in which delayed packets wait.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueStats {
    pub device: String,
    pub direction: Directions,
    /// Packets that it dropped, though their rules count them as passed.
    pub dropped: u64,
    pub waiting: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleStats {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub circuit: Option<String>,
    pub subscriber: bool,
    pub observe: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u32>,
    #[serde(flatten)]
    pub total: Counters,
    pub directions: Vec<DirectionStats>,
    /// Only a simulation knows this.
    #[serde(flatten)]
    pub need: Option<Need>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Need {
    #[serde(flatten)]
    pub limit: Limit,
    /// The least at which the rate would have dropped nothing.
    pub smallest_capacity: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectionStats {
    pub direction: Cow<'static, str>,
    pub rate: Option<Rate>,
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub passed: Count,
    pub dropped: Count,
    /// Dropped packets by reason.
    pub reasons: BTreeMap<Cow<'static, str>, u64>,
    pub would_drop: Count,
    pub untracked: Count,
    /// The passed packets that were marked with ECN.
    pub marked: Count,
    /// TCP data of the connections whose window is being lowered.
    #[serde(default)]
    pub clamped: Count,
    /// TCP data of the connections that cannot be clamped, and are only policed.
    #[serde(default)]
    pub unclamped: Count,
}

impl Counters {
    fn of(counts: Counts) -> Self {
        Self {
            passed: counts[Verdict::Pass],
            dropped: counts.dropped(),
            reasons: counts.reasons().map(|(reason, packets)| (reason.into(), packets)).collect(),
            would_drop: counts[Counter::WOULD_DROP],
            untracked: counts[Counter::UNTRACKED],
            marked: counts[Counter::MARKED],
            clamped: counts[Counter::CLAMPED],
            unclamped: counts[Counter::UNCLAMPED],
        }
    }

    /// What has passed and what has been dropped since an `earlier` reading, or else since the start.
    pub fn growth(&self, earlier: Option<&Self>) -> [Count; 2] {
        let [passed, dropped] = earlier.map_or_else(Default::default, |it| [it.passed, it.dropped]);
        [self.passed.since(passed), self.dropped.since(dropped)]
    }

    pub fn add(&mut self, other: &Self) {
        self.passed += other.passed;
        self.dropped += other.dropped;
        self.would_drop += other.would_drop;
        self.untracked += other.untracked;
        self.marked += other.marked;
        self.clamped += other.clamped;
        self.unclamped += other.unclamped;
        for (reason, packets) in &other.reasons {
            *self.reasons.entry(reason.clone()).or_default() += packets;
        }
    }
}

impl RuleStats {
    pub fn read(view: &View, entry: PolicyEntry, compiled: CompiledEntry) -> Self {
        let (mut total, mut directions) = (Counters::default(), Vec::new());
        for side in Side::BOTH {
            let counters = Counters::of(view.counts(compiled, side));
            total.add(&counters);
            // A direction that the rule has given up keeps what it counted.
            if entry.sides().any(|it| it == side) || counters != Counters::default() {
                directions.push(DirectionStats {
                    direction: entry.side_name(side).into(),
                    rate: entry.config.buckets.map(|sizes| sizes[side].rate),
                    counters,
                });
            }
        }
        let member = entry.config.extras.pool.as_ref();
        Self {
            name: entry.name.into(),
            circuit: view.policy.roster.circuit_of(entry.id),
            subscriber: entry.id.is_subscriber(),
            observe: entry.config.observe,
            pool: member.map(|it| it.name.clone()),
            priority: member.map(|it| it.score),
            total,
            directions,
            need: None,
        }
    }
}

impl Stats {
    pub fn by_name(&self) -> HashMap<&str, &RuleStats> {
        self.rules.iter().map(|rule| (rule.name.as_str(), rule)).collect()
    }

    pub fn read(view: &View, only: Option<&str>, now: Ticks) -> Result<Self, Problems> {
        let only = only.map(|name| view.policy.entry(name)).transpose()?;
        Ok(Self::of(view, |entry| only.is_none_or(|only| only.id == entry.id), now))
    }

    /// With all rules, but only the `top` subscribers by the bytes that they have offered.
    pub fn of_heaviest(view: &View, top: usize, now: Ticks) -> Self {
        let subscribers = || view.compiled_entries().filter(|it| Id(it.id).is_subscriber());
        let mut weights = Vec::from_iter(subscribers().zip(0u32..).map(|(compiled, place)| {
            let counts = view.total_counts(compiled);
            (Reverse(counts[Verdict::Pass].bytes + counts.dropped().bytes), place, compiled.id)
        }));
        let count = weights.len().saturating_sub(top);
        if count > 0 {
            weights.select_nth_unstable(top);
        }
        let heaviest = HashSet::from_iter(weights.into_iter().take(top).map(|(.., id)| id));
        let other_subscribers = (count > 0).then(|| {
            let (others, mut sum) =
                (subscribers().filter(|it| !heaviest.contains(&it.id)), Counts::default());
            others.for_each(|compiled| sum += view.total_counts(compiled));
            OtherSubscribers { count, total: Counters::of(sum) }
        });
        let is_wanted = |it: PolicyEntry| !it.id.is_subscriber() || heaviest.contains(&it.id.0);
        Self { other_subscribers, ..Self::of(view, is_wanted, now) }
    }

    /// The counters of all rules and subscribers, whether they are listed or not.
    pub fn totals(&self) -> impl Iterator<Item = &Counters> {
        let others = self.other_subscribers.iter().map(|it| &it.total);
        self.rules.iter().map(|rule| &rule.total).chain(others)
    }

    /// Leaves `queues` empty: the caller reads those over netlink.
    pub fn of(view: &View, wanted: impl Fn(PolicyEntry) -> bool, now: Ticks) -> Self {
        let count = |counter| view.host_count(counter);
        let entries = view.entries().filter(|(entry, _)| wanted(*entry));
        Self {
            rules: entries
                .map(|(entry, compiled)| RuleStats::read(view, entry, compiled))
                .collect(),
            other_subscribers: None,
            unmatched: count(HostCounter::Unmatched),
            exempt: count(HostCounter::Exempt),
            banned: count(HostCounter::Banned),
            malformed: count(HostCounter::Malformed),
            evictions: count(HostCounter::Evicted).packets,
            without_quota_slot: count(HostCounter::NoQuotaSlot),
            handshakes: Handshakes::read(view),
            challenges: Challenges::read(view),
            pools: PoolStats::all(view, now),
            queues: Vec::new(),
        }
    }
}
