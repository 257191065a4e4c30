//! Who is suffering, the worst first.

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_common::abi::id::Id;
use shaper_policy::model::subject::Kind;

use super::quality::Tcp;
use crate::{
    history::{Row, Totals},
    quality::Quality,
    view::View,
};

/// Of fewer segments, one resend would seem to be a heavy loss.
const FEWEST_SEGMENTS: u64 = 50;

shaper_policy::words! {
    Measure { Rtt = "rtt", Retransmits = "retransmits", Drops = "drops" }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Worst {
    pub by: Measure,
    /// `None` for the last few seconds.
    pub since: Option<Timestamp>,
    pub accounts: Vec<Sufferer>,
    /// How many more have such a figure.
    pub more: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sufferer {
    pub name: String,
    pub kind: Kind,
    pub circuit: Option<String>,
    /// The one that it is a member of.
    pub pool: Option<String>,
    #[serde(flatten)]
    pub tcp: Tcp,
    /// The share of its packets that shaper has dropped, from 0 to 1.
    pub drops: Option<f64>,
}

/// What is known of the accounts for one span of time.
pub struct Figures {
    pub quality: Vec<Row<Quality>>,
    pub totals: Vec<Row>,
}

/// An account's score, its place in the policy, and its id.
type Scored = ((f64, f64), usize, Id);

impl Measure {
    /// The higher, the worse. Gives `None` for an account that has no such figure.
    fn score(self, quality: Option<&Quality>, drops: Option<f64>) -> Option<(f64, f64)> {
        match self {
            // The far side depends on the servers, so it decides only between those that are as near.
            Self::Rtt => {
                let medians =
                    quality?.round_trips.map(|it| it.map(|it| f64::from(it.p50_us) / 1e3));
                let [near, far] = medians.map(Option::unwrap_or_default);
                (medians != [None; 2]).then_some((near.round(), far))
            }
            Self::Retransmits => {
                let [mut both, other] = quality?.segments;
                both += other;
                (both.all >= FEWEST_SEGMENTS).then(|| (both.resent() as f64 / both.all as f64, 0.0))
            }
            Self::Drops => drops.filter(|it| *it > 0.0).map(|it| (it, 0.0)),
        }
    }
}

impl Worst {
    /// Of the pools, or else of the rules and subscribers, that the policy has now.
    pub fn of(view: &View, figures: &Figures, by: Measure, of_pools: bool, top: usize) -> Self {
        let quality = HashMap::from_iter(figures.quality.iter().map(|it| (it.id, &it.totals)));
        let drops = figures.totals.iter().filter_map(|it| Some((it.id, share_dropped(it.totals)?)));
        let (drops, policy) = (HashMap::from_iter(drops), &view.policy);
        let ids: Vec<Id> = match of_pools {
            true => policy.pools.iter().map(|it| it.id()).collect(),
            false => policy.ids().collect(),
        };
        let scored = ids.into_iter().enumerate().filter_map(|(index, id)| {
            Some((by.score(quality.get(&id.0).copied(), drops.get(&id.0).copied())?, index, id))
        });
        let mut scored = Vec::from_iter(scored);
        let worse = |a: &Scored, b: &Scored| {
            (b.0, a.1).partial_cmp(&(a.0, b.1)).expect("scores are numbers")
        };
        let more = scored.len().saturating_sub(top);
        if more > 0 {
            scored.select_nth_unstable_by(top, worse);
            scored.truncate(top);
        }
        scored.sort_by(worse);
        let accounts = scored.iter().map(|&(_, index, id)| {
            let (name, pool, has_subscriber_sides) = match view.entry(id) {
                Some((entry, _)) => {
                    let pool = entry.config.extras.pool.as_ref().map(|it| it.name.as_str());
                    (entry.name, pool, entry.has_subscriber_sides())
                }
                None => {
                    let pool = &policy.pools[index];
                    (pool.name.as_str(), pool.parent(), pool.has_subscriber_sides())
                }
            };
            let subscriber = policy.roster.index_of_id(id).map(|it| &policy.roster.subscribers[it]);
            Sufferer {
                name: name.into(),
                kind: Kind::of(id),
                circuit: subscriber.and_then(|it| it.circuit.clone()),
                pool: pool.map(String::from),
                tcp: quality
                    .get(&id.0)
                    .map(|it| Tcp::of(it, has_subscriber_sides))
                    .unwrap_or_default(),
                drops: drops.get(&id.0).copied(),
            }
        });
        Self { by, since: None, accounts: accounts.collect(), more }
    }
}

fn share_dropped(totals: Totals) -> Option<f64> {
    let [passed, dropped] = totals.packets();
    (passed + dropped > 0).then(|| dropped as f64 / (passed + dropped) as f64)
}
