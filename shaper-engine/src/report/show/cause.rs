//! Which level holds traffic back, from what was dropped, marked, delayed and clamped during an interval.

use serde::{Deserialize, Serialize};
use shaper_common::abi::counters::{Counter, Verdict};

use crate::{report::tree::PoolSide, view::count::Counts};

/// A shorter mean wait, in seconds, is that of a queue that is mostly empty.
const STANDING: f64 = 0.002;
/// Traffic that gets this much of a rate is held back by it, even if it loses nothing.
pub const NEARLY_FULL: f64 = 0.85;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "level", content = "name")]
pub enum Cause {
    OwnRate,
    Quota,
    /// Its action is `drop`.
    Action,
    Suspended,
    /// Its keys find no slot.
    FullTable,
    Pool(String),
    /// No limit does, but the path on this side of shaper or on that one.
    NearSide,
    FarSide,
    /// The near side of all below this pool.
    Link(String),
}

impl Cause {
    pub fn is_a_limit(&self) -> bool {
        !matches!(self, Self::NearSide | Self::FarSide | Self::Link(_))
    }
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

/// How much one direction uses of what it may.
pub struct Load {
    /// As a share of its own rate.
    pub own: f64,
    /// Its bytes or packets a second, over its weight in its pool.
    pub by_weight: f64,
}

/// For traffic that neither loses packets nor waits, as clamped TCP does not. `path` has the pools
/// above it, and `is_busy` tells whether one's bucket has hardly been empty.
pub fn of_load(
    load: &Load,
    own: Cause,
    path: &[&PoolSide],
    is_busy: impl Fn(&PoolSide) -> bool,
) -> Option<Cause> {
    // A member that takes well below its share would get more if it asked.
    let share = path.first().and_then(|it| it.stats.share).map_or(0.0, |it| it.per_second());
    let full = path.iter().find(|it| load_here(it) >= NEARLY_FULL || is_busy(it));
    // A rule with a bucket for each key may pass many times its rate.
    let is_at_own_rate = (NEARLY_FULL..1.0 / NEARLY_FULL).contains(&load.own);
    match full.filter(|_| load.by_weight > share / 2.0) {
        Some(pool) if !is_at_own_rate => Some(Cause::Pool(pool.stats.name.clone())),
        _ => (load.own >= NEARLY_FULL).then_some(own),
    }
}

/// The nearest pool that drops, or else the one that is closest to its rate.
fn tightest<'a>(path: &[&'a PoolSide]) -> Option<&'a PoolSide> {
    let dropping = path.iter().find(|it| it.traffic.dropping.packets > 0);
    dropping.or_else(|| path.iter().rev().max_by(|a, b| load(a).total_cmp(&load(b)))).copied()
}

/// What a pool passes, as a share of its rate.
fn load(PoolSide { stats, traffic, .. }: &PoolSide) -> f64 {
    stats.rate.map_or(0.0, |rate| traffic.passing.counted_in(rate.unit) / rate.per_second())
}

/// The same, but of this host's part if a fleet shares the pool, and of the present rate if it adapts.
pub fn load_here(PoolSide { stats, traffic, .. }: &PoolSide) -> f64 {
    stats.per_second().map_or(0.0, |rate| traffic.passing.counted_in(stats.unit()) / rate)
}
