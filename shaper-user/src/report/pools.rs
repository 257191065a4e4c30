//! How overloaded each pool is, and why.

use serde::{Deserialize, Serialize};
use shaper_common::{abi::time::Ticks, pool::Signal};

use super::{Count, flows::fill};
use crate::{
    datapath::view::View,
    policy::model::pool::{Pool, threshold, to_percent},
};

/// Those of signals are in the order of `Account::signals`.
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
    pub fn read(view: &View, pool: usize, egress: bool, now: Ticks) -> Self {
        let (account, pool) = (view.pool_account(pool, egress), &view.policy.pools[pool]);
        let limits = pool.limits();
        let signals = account.signals().into_iter().map(|signal| Signal(signal.get()).at(now));
        let overloads = [Pool::overload_at(&limits, account.bucket.levels(&limits, now)[0])]
            .into_iter()
            .chain(signals);
        let (overload, cause) = overloads.zip(CAUSES).max().unwrap_or_default();
        let to_tenths = |value: f64| (value * 10.0).round() / 10.0;
        Self {
            name: pool.name.clone(),
            direction: if egress { "egress" } else { "ingress" }.into(),
            rate: pool.rate.to_string(),
            level: fill(&account.bucket, &limits, now),
            overload: to_tenths(to_percent(overload)),
            cause: (overload > 0).then(|| cause.into()),
            threshold: to_tenths(threshold(overload)).max(0.0),
            passed: (&account.bucket.passed).into(),
            dropped: (&account.bucket.dropped).into(),
        }
    }

    /// For each pool, the directions that its members look at.
    pub fn all(view: &View, now: Ticks) -> Vec<Self> {
        let mut is_used = vec![[false; 2]; view.policy.pools.len()];
        for entry in view.policy.entries().take(if is_used.is_empty() { 0 } else { usize::MAX }) {
            let pool = entry
                .config
                .extras
                .pool
                .as_ref()
                .and_then(|share| view.policy.pool_index(&share.name));
            pool.iter().for_each(|pool| entry.sides().for_each(|side| is_used[*pool][side] = true));
        }
        let sides = is_used.iter().enumerate().flat_map(|(pool, [ingress, egress])| {
            [(*ingress || !egress).then_some((pool, false)), egress.then_some((pool, true))]
        });
        sides.flatten().map(|(pool, egress)| Self::read(view, pool, egress, now)).collect()
    }
}
