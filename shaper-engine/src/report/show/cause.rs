//! Which level holds traffic back, from what was dropped, marked, delayed and clamped during an interval.

use serde::{Deserialize, Serialize};
use shaper_common::abi::counters::{Counter, Verdict};

use crate::{
    report::{pools::Speed, tree::PoolSide},
    view::count::Counts,
};

/// A shorter mean wait, in seconds, is that of a queue that is mostly empty.
const STANDING: f64 = 0.002;
/// Clamped TCP that gets this much of a rate is held back by it, though it loses nothing.
const NEARLY_FULL: f64 = 0.85;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "level", content = "name")]
pub enum Cause {
    OwnRate,
    Quota,
    /// Its action is `drop`.
    Action,
    /// Its keys find no slot.
    FullTable,
    Pool(String),
}

/// Mean waits in seconds.
#[derive(Clone, Copy, Default)]
pub struct Waits {
    /// In its own queue.
    pub own: f64,
    /// For its share of the pools above.
    pub above: f64,
}

/// For a rule or a subscriber, from what it has counted during the interval. `own` is what to
/// call its own rate, and `path` has its pool first.
pub fn of_entry(growth: &Counts, waits: Waits, own: Cause, path: &[&PoolSide]) -> Option<Cause> {
    let pool = || tightest(path).map(|it| Cause::Pool(it.stats.name.clone()));
    let refusals =
        Verdict::DROPS.iter().filter(|it| **it != Verdict::Early && growth[**it].packets > 0);
    match refusals.max_by_key(|it| growth[**it].packets) {
        Some(Verdict::Denied) => return Some(Cause::Action),
        Some(Verdict::QuotaSpent | Verdict::QuotaTooSmall) => return Some(Cause::Quota),
        Some(Verdict::TableFull) => return Some(Cause::FullTable),
        Some(Verdict::Pool | Verdict::Shed) => return pool(),
        Some(_) => return Some(own),
        None => {}
    }
    // Early drops and ECN marks do not say which queue caused them, so blame the one with the
    // longer wait.
    let is_signalled = growth[Verdict::Early].packets + growth[Counter::MARKED].packets > 0;
    let is_waiting = growth[Verdict::Pass].packets > 0 && waits.own.max(waits.above) >= STANDING;
    (is_signalled || is_waiting)
        .then(|| if waits.above > waits.own { pool() } else { Some(own) })?
}

/// For the pool at the start of `path`. `refused` tells that it or one above it has dropped its members' packets.
pub fn of_pool(refused: bool, waits: Waits, path: &[&PoolSide]) -> Option<Cause> {
    let is_waiting = path[0].traffic.passing.packets > 0 && waits.own.max(waits.above) >= STANDING;
    let culprit = tightest(path).filter(|_| refused || is_waiting)?;
    Some(match culprit.stats.name == path[0].stats.name {
        true => Cause::OwnRate,
        false => Cause::Pool(culprit.stats.name.clone()),
    })
}

/// For traffic that neither loses packets nor waits. `own_load` is what it passes as a share of its
/// own rate, and `path` has the pools above it.
pub fn of_clamping(
    growth: &Counts,
    own_load: f64,
    own: Cause,
    path: &[&PoolSide],
) -> Option<Cause> {
    if growth[Counter::CLAMPED].packets == 0 {
        return None;
    }
    // A rule with a bucket for each key may pass many times its rate.
    let is_at_own_rate = (NEARLY_FULL..1.0 / NEARLY_FULL).contains(&own_load);
    match path.iter().find(|it| load_here(it) >= NEARLY_FULL) {
        Some(pool) if !is_at_own_rate => Some(Cause::Pool(pool.stats.name.clone())),
        _ => (own_load >= NEARLY_FULL).then_some(own),
    }
}

/// The nearest pool that drops, or else the one that is closest to its rate.
fn tightest<'a>(path: &[&'a PoolSide]) -> Option<&'a PoolSide> {
    let dropping = path.iter().find(|it| it.traffic.dropping.packets > 0);
    dropping.or_else(|| path.iter().rev().max_by(|a, b| load(a).total_cmp(&load(b)))).copied()
}

/// What a pool passes, as a share of its rate.
pub fn load(PoolSide { stats, traffic }: &PoolSide) -> f64 {
    stats.rate.map_or(0.0, |rate| traffic.passing.counted_in(rate.unit) / rate.per_second())
}

/// The same, but of this host's part if a fleet shares the pool.
pub fn load_here(pool: &PoolSide) -> f64 {
    match pool.stats.part {
        Some(Speed::BytesPerSecond(part) | Speed::PacketsPerSecond(part)) => {
            pool.traffic.passing.counted_in(pool.stats.unit()) / part
        }
        None => load(pool),
    }
}
