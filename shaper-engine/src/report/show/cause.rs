//! Which level holds traffic back, from what was dropped, marked and delayed during an interval.

use serde::{Deserialize, Serialize};
use shaper_common::abi::counters::{Counter, Verdict};
use shaper_policy::syntax::quantity::Unit;

use crate::{report::tree::PoolSide, view::count::Counts};

/// A shorter mean wait, in seconds, is that of a queue that is mostly empty.
const STANDING: f64 = 0.002;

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

/// What one direction has counted during the interval.
pub struct Gains(pub [Counts; 2]);

impl Gains {
    pub fn packets(&self, counter: impl Into<Counter> + Copy) -> u64 {
        self.0[1][counter].since(self.0[0][counter]).packets
    }

    pub fn dropped_by_pools(&self) -> u64 {
        self.packets(Verdict::Pool) + self.packets(Verdict::Shed)
    }
}

/// For a rule or a subscriber. `path` has its pool first.
pub fn of_entry(
    gains: &Gains,
    waits: Waits,
    is_throttled: bool,
    path: &[&PoolSide],
) -> Option<Cause> {
    let own = if is_throttled { Cause::Quota } else { Cause::OwnRate };
    let pool = || tightest(path).map(|it| Cause::Pool(it.stats.name.clone()));
    let refusals =
        Verdict::DROPS.iter().filter(|it| **it != Verdict::Early && gains.packets(**it) > 0);
    match refusals.max_by_key(|it| gains.packets(**it)) {
        Some(Verdict::Denied) => return Some(Cause::Action),
        Some(Verdict::QuotaSpent | Verdict::QuotaTooSmall) => return Some(Cause::Quota),
        Some(Verdict::TableFull) => return Some(Cause::FullTable),
        Some(Verdict::Pool | Verdict::Shed) => return pool(),
        Some(_) => return Some(own),
        None => {}
    }
    // Early drops and marks do not say whose queue they are about, but the longer one does.
    let is_signalled = gains.packets(Verdict::Early) + gains.packets(Counter::MARKED) > 0;
    let is_waiting = gains.packets(Verdict::Pass) > 0 && waits.own.max(waits.above) >= STANDING;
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

/// The nearest pool that drops, or else the one that is closest to its rate.
fn tightest<'a>(path: &[&'a PoolSide]) -> Option<&'a PoolSide> {
    let dropping = path.iter().find(|it| it.traffic.dropping.packets > 0);
    dropping.or_else(|| path.iter().rev().max_by(|a, b| load(a).total_cmp(&load(b)))).copied()
}

/// What a pool passes, as a share of its rate.
pub fn load(PoolSide { stats, traffic }: &PoolSide) -> f64 {
    let passing =
        if stats.rate.unit == Unit::Bits { traffic.passing.bytes } else { traffic.passing.packets };
    passing as f64 / stats.rate.per_second()
}
