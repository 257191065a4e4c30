//! Reads from the kernel how each shared pool is used, and gives it this node's parts.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shaper_common::{
    abi::{
        state::PoolState,
        time::{TICKS_PER_NS, Ticks},
    },
    limiter::fair::ONE,
};
use shaper_engine::{report::Count, view::View};
use shaper_policy::syntax::quantity::{Time, Unit};

use super::{
    allocator::{Holding, Reading},
    credit::{HORIZON, Usage},
    message::Limit,
};

#[derive(Default)]
pub struct Meter {
    view: Option<Arc<View>>,
    /// With the place of each pool in the policy.
    limits: Vec<(Limit, usize)>,
    last: BTreeMap<Limit, Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Ticks,
    /// For how long the bucket has been leaking, in all.
    busy: Ticks,
    offered: u64,
}

impl Meter {
    pub fn read(&mut self, view: &Arc<View>, now: Ticks) -> Vec<Reading> {
        if !self.view.as_ref().is_some_and(|known| Arc::ptr_eq(known, view)) {
            self.limits = limits(view);
            // Or an old policy would stay in memory for as long as no pool is shared.
            self.view = (!self.limits.is_empty()).then(|| view.clone());
        }
        let before = std::mem::take(&mut self.last);
        let readings = self.limits.iter().map(|(limit, index)| {
            let (pool, state) = (&view.policy.pools[*index], view.pool_state(*index, limit.side));
            let sample = Sample::of(state, limit.in_packets, now);
            self.last.insert(limit.clone(), sample);
            Reading {
                limit: limit.clone(),
                direction: pool.side_name(limit.side).into(),
                rate: pool.rates[limit.side].per_second(),
                usage: before.get(limit).map(|earlier| sample.since(earlier)).unwrap_or_default(),
            }
        });
        readings.collect()
    }

    /// For the limits of the last reading.
    pub fn enforce(&self, holdings: &BTreeMap<Limit, Holding>, now: Ticks) {
        for (limit, index) in &self.limits {
            let Some((view, holding)) = self.view.as_ref().zip(holdings.get(limit)) else {
                continue;
            };
            let stretch = |part: f64| (holding.written_rate / part * ONE as f64).ceil() as u64;
            let part = &view.pool_state(*index, limit.side).part;
            part.borrowed_stretch.set(stretch(holding.part()));
            part.borrowed_until.set(now + Time(HORIZON).ticks());
            part.own_stretch.set(stretch(holding.own));
        }
    }
}

fn limits(view: &View) -> Vec<(Limit, usize)> {
    let (pools, tree) = (view.policy.pools.iter().enumerate(), view.tree());
    let sides = pools.filter(|(_, pool)| pool.is_shared()).flat_map(|(index, pool)| {
        let in_packets = pool.rates[0].unit == Unit::Packets;
        tree.0[index]
            .sides()
            .map(move |side| (Limit { pool: pool.name.as_str().into(), side, in_packets }, index))
    });
    sides.collect()
}

impl Sample {
    fn of(PoolState { bucket, part, .. }: &PoolState, in_packets: bool, now: Ticks) -> Self {
        let mut count = Count::from(&bucket.passed);
        count += Count::from(&bucket.dropped);
        let busy = part.charged.get().wrapping_sub(bucket.level(now));
        Self { at: now, busy, offered: if in_packets { count.packets } else { count.bytes } }
    }

    fn since(self, earlier: &Self) -> Usage {
        let (elapsed, busy) = (self.at - earlier.at, self.busy.wrapping_sub(earlier.busy) as i64);
        Usage {
            elapsed: Duration::from_nanos(elapsed / TICKS_PER_NS),
            idle: (1.0 - busy as f64 / elapsed.max(1) as f64).clamp(0.0, 1.0),
            offered: self.offered.saturating_sub(earlier.offered) as f64,
        }
    }
}
