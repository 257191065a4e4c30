//! The counters of rules, subscribers and the host.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use shaper_common::{
    account::{Account, Remark, Verdict},
    image::Entry,
};

use super::{Count, status::Limit};
use crate::{
    datapath::view::View,
    policy::{Party, problems::Problems},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// The rules in order, then the subscribers.
    pub rules: Vec<RuleStats>,
    pub unmatched: Count,
    /// No rule could apply: ARP, neighbour discovery and the like.
    pub exempt: Count,
    /// These are also counted where they matched.
    pub malformed: Count,
    /// Buckets that lost their slot before they were empty.
    pub evictions: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleStats {
    pub name: String,
    pub subscriber: bool,
    pub observe: bool,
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
}

impl Counters {
    fn of<'a>(accounts: impl Iterator<Item = &'a Account>) -> Self {
        let mut counters = Self::default();
        for account in accounts {
            counters.passed += &account.tallies[Verdict::Pass as usize];
            counters.would_drop += &account.would_drop;
            counters.untracked += &account.untracked;
            for reason in Verdict::DROPS {
                let dropped = Count::from(&account.tallies[reason as usize]);
                if dropped.packets != 0 {
                    counters.dropped += dropped;
                    *counters.reasons.entry(reason.name().into()).or_default() += dropped.packets;
                }
            }
        }
        counters
    }

    fn add(&mut self, other: &Self) {
        self.passed += other.passed;
        self.dropped += other.dropped;
        self.would_drop += other.would_drop;
        self.untracked += other.untracked;
        for (reason, packets) in &other.reasons {
            *self.reasons.entry(reason.clone()).or_default() += packets;
        }
    }
}

impl RuleStats {
    pub fn read(view: &View, party: Party, entry: Entry) -> Self {
        let (mut total, mut directions) = (Counters::default(), Vec::new());
        for side in 0..2 {
            let counters = Counters::of(view.accounts(party, entry, side));
            total.add(&counters);
            // A direction that the rule has given up keeps what it counted.
            if party.sides().any(|it| it == side) || counters != Counters::default() {
                directions
                    .push(DirectionStats { direction: party.side_name(side).into(), counters });
            }
        }
        let (name, observe) = (party.name.into(), party.treatment.observe);
        Self { name, subscriber: party.id.is_subscriber(), observe, total, directions, need: None }
    }
}

impl Stats {
    pub fn read(view: &View, only: Option<&str>) -> Result<Self, Problems> {
        let only = only.map(|name| view.policy.party(name)).transpose()?;
        Ok(Self::of(view, |party| only.is_none_or(|only| only.id == party.id)))
    }

    pub fn of(view: &View, wanted: impl Fn(Party) -> bool) -> Self {
        let remark = |remark: Remark| {
            let mut count = Count::default();
            view.host_accounts().for_each(|account| count += &account.tallies[remark as usize]);
            count
        };
        let parties = view.parties().filter(|(party, _)| wanted(*party));
        Self {
            rules: parties.map(|(party, entry)| RuleStats::read(view, party, entry)).collect(),
            unmatched: remark(Remark::Unmatched),
            exempt: remark(Remark::Exempt),
            malformed: remark(Remark::Malformed),
            evictions: remark(Remark::Evicted).packets,
        }
    }
}
