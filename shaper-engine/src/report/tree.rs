//! The pools with their present rates and busiest members, from two readings of the counters.

use std::{cmp::Reverse, time::Duration};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    counters::{Counter, Verdict},
    id::Id,
    side::{Direction, Side},
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_policy::{
    PolicyEntry,
    model::action::ActionConfig,
    syntax::{
        problems::Problems,
        quantity::{Rate, Time},
    },
};

use super::{
    Count,
    pools::PoolStats,
    quality::{AdaptiveRate, Tcp},
};
use crate::{quality::Monitor, view::View};

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolTree {
    /// The time between the readings.
    pub seconds: f64,
    /// Each ahead of those below it, and the busiest of equals first.
    pub pools: Vec<Branch>,
    /// Only the daemon knows these.
    #[serde(default)]
    pub adaptive: Vec<AdaptiveRate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Branch {
    pub name: String,
    pub directions: Vec<PoolSide>,
    /// Of its own rules and subscribers, by the bytes that passed.
    pub busiest: Vec<Member>,
    /// Only the daemon knows this.
    #[serde(flatten)]
    pub tcp: Tcp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolSide {
    #[serde(flatten)]
    pub stats: PoolStats,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// What reaches it in a second, or would if all below it were enforced.
    #[serde(default)]
    pub offered: Count,
    /// The part of that which it would drop, if its members did not only observe.
    #[serde(default)]
    pub would_drop: Count,
    /// What it is offered, as a share of the rate that it has here and now.
    #[serde(default)]
    pub load: f64,
}

impl PoolTree {
    pub fn add_tcp(&mut self, view: &View, monitor: &Monitor, now: Ticks) {
        for Branch { name, tcp, .. } in &mut self.pools {
            *tcp = Tcp::of_pool(view, monitor, name, now);
        }
    }
}

impl Branch {
    /// The bytes a second that reach it or pass it, both ways together.
    pub fn bytes(&self) -> u64 {
        self.directions.iter().map(|it| it.offered.bytes.max(it.traffic.passing.bytes)).sum()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub circuit: Option<String>,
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
    listed: Listing,
}

/// Whose members a tree is to list. The fewer they are, the quicker it is read.
pub enum Listing {
    AllPools,
    Pool(String),
    Nothing,
}

/// Passed and dropped, for each side of each rule and subscriber in a pool that has counted anything.
/// One that only observes counts what its own limits would drop as both.
fn members<'a>(
    view: &'a View,
    listed: &'a Listing,
) -> impl Iterator<Item = (PolicyEntry<'a>, Side, [Count; 2])> {
    // The load of a pool includes its observers, whether they are listed or not.
    let is_wanted = move |it: &ActionConfig| {
        it.extras.pool.as_ref().is_some_and(|pool| match listed {
            Listing::AllPools => true,
            Listing::Pool(name) => it.observe || pool.name == *name,
            Listing::Nothing => it.observe,
        })
    };
    let all = view.policy.action_configs().any(is_wanted).then(|| view.entries());
    let pooled = all.into_iter().flatten().filter(move |(entry, _)| is_wanted(entry.config));
    let sides = pooled.flat_map(move |(entry, compiled)| {
        entry.sides().map(move |side| {
            let counts = view.counts(compiled, side);
            let refused = counts.refused().since(counts[Counter::POOL_WOULD_DROP]);
            (entry, side, [counts[Verdict::Pass], refused])
        })
    });
    sides.filter(|(.., counts)| *counts != [Count::default(); 2])
}

/// The traffic a second of members that only observe. The kernel charges none of it to a pool.
#[derive(Clone, Copy, Default)]
struct Observed {
    passing: Count,
    /// What would be left of it after their own limits, and those of the pools below.
    arriving: Count,
}

impl Observed {
    /// Adds it to the side of a pool that traffic on this `side` of a member would be charged to.
    fn add_to(
        self,
        all: &mut [[Self; 2]],
        view: &View,
        pool: usize,
        (side, is_by_subscriber): (Side, bool),
    ) {
        let is_swapped = is_by_subscriber != view.policy.pools[pool].has_subscriber_sides()
            && view.download_direction() == Some(Direction::Egress)
            && view.tree().0[pool].has_subscribers;
        let sum = &mut all[pool][side as usize ^ usize::from(is_swapped)];
        sum.passing += self.passing;
        sum.arriving += self.arriving;
    }
}

impl Baseline {
    pub fn read(view: &View, listed: Listing, now: Ticks) -> Self {
        let pools = view.policy.pools.iter().enumerate().flat_map(|(index, pool)| {
            Side::BOTH.map(|side| {
                let bucket = &view.pool_state(index, side).bucket;
                ((pool.id(), side), [view.passed(bucket), (&bucket.dropped).into()])
            })
        });
        let members = members(view, &listed).map(|(it, side, counts)| ((it.id, side), counts));
        Self { at: now, pools: pools.collect(), members: members.collect(), listed }
    }

    /// With the `top` busiest members of each pool.
    pub fn compare(&self, view: &View, top: usize, now: Ticks) -> PoolTree {
        let seconds = now.saturating_sub(self.at).max(1) as f64 / TICKS_PER_SECOND as f64;
        let traffic = |counts: [Count; 2], earlier: Option<&[Count; 2]>| {
            let earlier = earlier.copied().unwrap_or_default();
            Traffic::of([0, 1].map(|verdict| counts[verdict].since(earlier[verdict])), seconds)
        };
        let (policy, mut busy) = (&view.policy, HashMap::<_, Vec<_>>::default());
        let mut observed = vec![[Observed::default(); 2]; policy.pools.len()];
        for (entry, side, counts) in members(view, &self.listed) {
            let mut traffic = traffic(counts, self.members.get(&(entry.id, side)));
            let Some((pool, member)) =
                policy.pool_of(entry.config).zip(entry.config.extras.pool.as_ref())
            else {
                continue;
            };
            if entry.config.observe {
                let arriving = traffic.passing.since(std::mem::take(&mut traffic.dropping));
                let own = Observed { passing: traffic.passing, arriving };
                let is_by_subscriber =
                    entry.has_subscriber_sides() || policy.pools[pool].has_subscriber_sides();
                own.add_to(&mut observed, view, pool, (side, is_by_subscriber));
            }
            if traffic.passing.bytes + traffic.dropping.bytes > 0 {
                busy.entry(pool).or_default().push((traffic, entry, member, side));
            }
        }

        // From the leaves up, since a pool is offered only what those below it let through.
        let mut branches = HashMap::default();
        for index in view.tree().top_down().into_iter().rev() {
            let (pool, branch) = (&policy.pools[index], &view.tree().0[index]);
            let directions = branch.sides().map(|side| {
                let stats = PoolStats::read(view, index, side, now);
                let mut traffic =
                    traffic([stats.passed, stats.dropped], self.pools.get(&(pool.id(), side)));
                let Observed { passing, arriving } = observed[index][side];
                let mut offered = arriving;
                offered += traffic.passing;
                let excess =
                    offered.counted_in(stats.unit()) - stats.per_second().unwrap_or(f64::INFINITY);
                let would_drop = arriving.part(excess / arriving.counted_in(stats.unit()));
                offered += traffic.dropping;
                traffic.passing += passing;
                if let Some(parent) = branch.parent {
                    let left = Observed { passing, arriving: arriving.since(would_drop) };
                    left.add_to(&mut observed, view, parent, (side, pool.has_subscriber_sides()));
                }
                let load =
                    stats.per_second().map_or(0.0, |it| offered.counted_in(stats.unit()) / it);
                PoolSide { stats, traffic, offered, would_drop, load }
            });
            let directions = directions.collect();
            let mut busy = busy.remove(&index).unwrap_or_default();
            busy.sort_by_key(|(traffic, ..)| Reverse(traffic.passing.bytes));
            let busiest = busy.into_iter().take(top).map(|(traffic, entry, member, side)| Member {
                name: entry.name.into(),
                circuit: policy.roster.circuit_of(entry.id),
                subscriber: entry.id.is_subscriber(),
                direction: entry.side_name(side).into(),
                weight: member.weight,
                min_rate: member.minimums[side],
                traffic,
            });
            let (name, busiest) = (pool.name.clone(), busiest.collect());
            branches.insert(index, Branch { name, directions, busiest, tcp: Tcp::default() });
        }
        let order = view.tree().top_down_by(|index| Reverse(branches[&index].bytes()));
        let pools = order.into_iter().filter_map(|index| branches.remove(&index));
        PoolTree { seconds, pools: pools.collect(), adaptive: Vec::new() }
    }
}

/// Parts pools into those to show and those to fold away, which are idle. A small tree in which
/// all are idle is shown whole.
pub fn fold_idle(pools: &[Branch]) -> (Vec<&Branch>, Vec<&Branch>) {
    const FITS_A_SCREEN: usize = 20;
    let is_whole = pools.len() <= FITS_A_SCREEN && pools.iter().all(|it| it.bytes() == 0);
    // What a pool drops never reaches its parent.
    let mut parents = HashSet::default();
    let (mut shown, mut folded): (Vec<_>, Vec<_>) = pools.iter().rev().partition(|pool| {
        let is_shown = is_whole || pool.bytes() > 0 || parents.contains(&pool.name);
        let parent = pool.directions.first().and_then(|it| it.stats.position.parent.as_ref());
        parents.extend(parent.filter(|_| is_shown));
        is_shown
    });
    shown.reverse();
    folded.reverse();
    (shown, folded)
}
