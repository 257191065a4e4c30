//! How overloaded each pool is, and why.

use serde::{Deserialize, Serialize};
use shaper_common::abi::{state::Signal, time::Ticks};

use super::{Count, flows::fill};
use crate::{
    datapath::view::View,
    policy::model::{
        shedding::{overload_at, threshold, to_percent},
        tree::Tree,
    },
};

/// Those of signals are in the order of `PoolState::signals`.
const CAUSES: [&str; 4] = ["fill", "cpu", "flows", "injected"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolStats {
    pub name: String,
    pub direction: String,
    pub rate: String,
    /// A share of the capacity.
    pub level: f64,
    /// In percent.
    pub overload: f64,
    pub cause: Option<String>,
    /// Scores above this are shed.
    pub threshold: f64,
    pub passed: Count,
    pub dropped: Count,
}

impl PoolStats {
    pub fn read(view: &View, index: usize, side: usize, now: Ticks) -> Self {
        let (state, limits, pool) = (
            view.pool_state(index, side),
            view.pool_limits(index, side),
            &view.policy.pools[index],
        );
        let level = fill(&state.bucket, limits, state.ownership.revised_at.get(), now);
        let signals = state.signals.iter().map(|signal| Signal(signal.get()).at(now));
        let capacity = limits.rate.capacity;
        let overloads =
            [overload_at(capacity, (level * capacity as f64) as Ticks)].into_iter().chain(signals);
        let (overload, cause) = overloads.zip(CAUSES).max().unwrap_or_default();
        let to_tenths = |value: f64| (value * 10.0).round() / 10.0;
        Self {
            name: pool.name.clone(),
            direction: pool.side_name(side).into(),
            rate: pool.rates[side].to_string(),
            level,
            overload: to_tenths(to_percent(overload)),
            cause: (overload > 0).then(|| cause.into()),
            threshold: to_tenths(threshold(overload)).max(0.0),
            passed: (&state.bucket.passed).into(),
            dropped: (&state.bucket.dropped).into(),
        }
    }

    /// For each pool, the sides that its members use.
    pub fn all(view: &View, now: Ticks) -> Vec<Self> {
        let tree = Tree::of(&view.policy);
        let sides = tree.0.iter().enumerate().flat_map(|(pool, branch)| {
            let [first, second] = branch.is_used;
            [(first || !second).then_some((pool, 0)), second.then_some((pool, 1))]
        });
        sides.flatten().map(|(pool, side)| Self::read(view, pool, side, now)).collect()
    }
}
