//! The pools with their present rates and busiest members, from two readings of the counters.

use std::{cmp::Reverse, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    counters::Verdict,
    id::Id,
    side::Side,
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_policy::{
    PolicyEntry,
    syntax::{
        problems::Problems,
        quantity::{Rate, Time},
    },
};

use super::{Count, pools::PoolStats, quality::AdaptiveRate};
use crate::view::View;

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolTree {
    /// The time between the readings.
    pub seconds: f64,
    /// Each ahead of those below it.
    pub pools: Vec<Branch>,
    /// Only the daemon knows these.
    #[serde(default)]
    pub adaptive: Vec<AdaptiveRate>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Branch {
    pub name: String,
    pub directions: Vec<PoolSide>,
    /// Of its own rules and subscribers, by the bytes that passed.
    pub busiest: Vec<Member>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolSide {
    #[serde(flatten)]
    pub stats: PoolStats,
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub subscriber: bool,
    pub direction: String,
    pub weight: u32,
    pub min_rate: Option<Rate>,
    #[serde(flatten)]
    pub traffic: Traffic,
}

/// Packets and bytes a second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub passing: Count,
    pub dropping: Count,
}

impl Traffic {
    /// From what was passed and dropped in so many seconds.
    pub fn of(counts: [Count; 2], seconds: f64) -> Self {
        let [passing, dropping] = counts.map(|count| count.per_second(seconds));
        Self { passing, dropping }
    }
}

/// The time between two readings, given what a client has asked for.
pub fn interval(asked: Option<Time>) -> Result<Duration, Problems> {
    const LONGEST: Time = Time(Duration::from_secs(5));
    match asked.map_or(Duration::from_secs(1), |it| it.0) {
        interval if interval <= LONGEST.0 => Ok(interval),
        _ => Err(Problems::of(format!("the interval may be {LONGEST} at most"))),
    }
}

/// The first of the two readings. It goes by ids, so the policy may change before the second.
pub struct Baseline {
    at: Ticks,
    /// Passed and dropped, by side.
    pools: HashMap<(Id, Side), [Count; 2]>,
    members: HashMap<(Id, Side), [Count; 2]>,
}

/// Passed and dropped, for each side of each rule and subscriber in a pool that has counted anything.
fn members(view: &View) -> impl Iterator<Item = (PolicyEntry<'_>, Side, [Count; 2])> {
    let pooled = view
        .entries()
        .filter(|(entry, _)| entry.config.extras.pool.is_some() && !entry.config.observe);
    let sides = pooled.flat_map(move |(entry, compiled)| {
        entry.sides().map(move |side| {
            let counts = view.counts(compiled, side);
            (entry, side, [counts[Verdict::Pass], counts.refused()])
        })
    });
    sides.filter(|(.., counts)| *counts != [Count::default(); 2])
}

impl Baseline {
    pub fn read(view: &View, now: Ticks) -> Self {
        let pools = view.policy.pools.iter().enumerate().flat_map(|(index, pool)| {
            Side::BOTH.map(|side| {
                let bucket = &view.pool_state(index, side).bucket;
                ((pool.id(), side), [view.passed(bucket), (&bucket.dropped).into()])
            })
        });
        let members = members(view).map(|(entry, side, counts)| ((entry.id, side), counts));
        Self { at: now, pools: pools.collect(), members: members.collect() }
    }

    /// With the `top` busiest members of each pool.
    pub fn compare(&self, view: &View, top: usize, now: Ticks) -> PoolTree {
        let seconds = now.saturating_sub(self.at).max(1) as f64 / TICKS_PER_SECOND as f64;
        let traffic = |counts: [Count; 2], earlier: Option<&[Count; 2]>| {
            let earlier = earlier.copied().unwrap_or_default();
            Traffic::of([0, 1].map(|verdict| counts[verdict].since(earlier[verdict])), seconds)
        };
        let all = PoolStats::all(view, now);
        let mut busy = HashMap::<_, Vec<_>>::default();
        for (entry, side, counts) in members(view) {
            let traffic = traffic(counts, self.members.get(&(entry.id, side)));
            if let Some(member) = &entry.config.extras.pool
                && traffic.passing.bytes + traffic.dropping.bytes > 0
            {
                busy.entry(&member.name).or_default().push((traffic, entry, member, side));
            }
        }

        let pools = all.chunk_by(|a, b| a.name == b.name).map(|sides| {
            let name = sides[0].name.clone();
            let pool = &view.policy.pools[view.policy.pool_indices[&name]];
            let directions = sides.iter().map(|stats| {
                let side = stats.side();
                let traffic =
                    traffic([stats.passed, stats.dropped], self.pools.get(&(pool.id(), side)));
                PoolSide { stats: stats.clone(), traffic }
            });
            let mut busy = busy.remove(&name).unwrap_or_default();
            busy.sort_by_key(|(traffic, ..)| Reverse(traffic.passing.bytes));
            let busiest = busy.into_iter().take(top).map(|(traffic, entry, member, side)| Member {
                name: entry.name.into(),
                subscriber: entry.id.is_subscriber(),
                direction: entry.side_name(side).into(),
                weight: member.weight,
                min_rate: member.minimums[side],
                traffic,
            });
            Branch { name, directions: directions.collect(), busiest: busiest.collect() }
        });
        PoolTree { seconds, pools: pools.collect(), adaptive: Vec::new() }
    }
}
