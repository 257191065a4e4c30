//! How overloaded each pool is and why, and what it gives each member.

use std::fmt;

use serde::{Deserialize, Serialize};
use shaper_common::{
    abi::{
        bucket::Revision,
        side::Side,
        state::{Cut, Signal},
        time::Ticks,
    },
    limiter::fair::ONE,
};
use shaper_policy::{
    model::shedding::{overload_at, threshold, to_percent},
    syntax::{
        quantity::{Rate, Unit},
        sides::{side_name, side_named},
    },
};

use super::{Count, flows::fill};
use crate::{text::scaled, view::View};

/// Those of signals are in the order of `PoolState::signals`.
const CAUSES: [&str; 4] = ["fill", "cpu", "flows", "injected"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolStats {
    pub name: String,
    pub direction: String,
    /// `download` or `upload`, for the ingress or egress of a pool that subscribers are in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carries: Option<String>,
    /// `None` for a pool that is only defended.
    pub rate: Option<Rate>,
    /// A share of the capacity.
    pub level: f64,
    /// In percent.
    pub overload: f64,
    pub cause: Option<String>,
    /// Scores above this are shed.
    pub threshold: f64,
    pub passed: Count,
    /// The drops that it caused, and not those of the pools above or below it.
    pub dropped: Count,
    #[serde(flatten)]
    pub position: Position,
    /// What a busy member of weight 1 gets, while the pool holds members back.
    pub share: Option<Speed>,
    /// What this host has of the rate, if a fleet shares the pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<Speed>,
    /// What `adapt` has made of the rate, while that is less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lowered_to: Option<Speed>,
}

/// Where a pool stands in the tree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    pub parent: Option<String>,
    /// How many pools are above it.
    pub depth: usize,
    /// As a member of its parent.
    pub weight: Option<u32>,
    pub min_rate: Option<Rate>,
    pub fair: bool,
}

/// A rate that was measured or worked out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Speed {
    BytesPerSecond(f64),
    PacketsPerSecond(f64),
}

impl Speed {
    pub fn new(per_second: f64, unit: Unit) -> Self {
        let rounded = (per_second * 1000.0).round() / 1000.0;
        if unit == Unit::Bits {
            Self::BytesPerSecond(rounded)
        } else {
            Self::PacketsPerSecond(rounded)
        }
    }

    /// What a cut leaves of a rate, while it lasts.
    pub fn under(cut: Cut, rate: Rate, now: Ticks) -> Option<Self> {
        let part = ONE as f64 / cut.stretch(now)? as f64;
        Some(Self::new((rate.per_second() * part).round(), rate.unit))
    }

    /// In bytes or packets.
    pub fn per_second(self) -> f64 {
        let (Self::BytesPerSecond(speed) | Self::PacketsPerSecond(speed)) = self;
        speed
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&match *self {
            Self::BytesPerSecond(bytes) => scaled((bytes * 8.0).round(), "bit/s"),
            Self::PacketsPerSecond(packets) => scaled(packets, "pps"),
        })
    }
}

impl PoolStats {
    pub fn read(view: &View, index: usize, side: Side, now: Ticks) -> Self {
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
            carries: carried(view, index, side).map(|it| side_name(true, it).into()),
            rate: pool.has_rate.then_some(pool.rates[side]),
            level,
            overload: to_tenths(to_percent(overload)),
            cause: (overload > 0).then(|| cause.into()),
            threshold: to_tenths(threshold(overload)).max(0.0),
            passed: view.passed(&state.bucket),
            dropped: (&state.bucket.dropped).into(),
            position: Position {
                parent: pool.parent().map(String::from),
                depth: view.policy.lineage(index).count() - 1,
                weight: pool.parent().map(|_| pool.weight()),
                min_rate: pool.minimum(side),
                fair: pool.is_fair(),
            },
            share: share(view, index, side, now).map(|it| Speed::new(it, pool.rates[side].unit)),
            part: pool
                .is_shared()
                .then(|| Speed::new(rate_here(view, index, side, now), pool.rates[side].unit)),
            lowered_to: Speed::under(Cut(state.cut.get()), pool.rates[side], now),
        }
    }

    /// The side of its pool that this is about.
    pub fn side(&self) -> Side {
        side_named(&self.direction)
    }

    /// What people call its direction.
    pub fn way(&self) -> &str {
        self.carries.as_ref().unwrap_or(&self.direction)
    }

    /// Its name, indented by its depth.
    pub fn label(&self) -> String {
        "  ".repeat(self.position.depth) + &self.name
    }

    pub fn unit(&self) -> Unit {
        self.rate.map_or(Unit::Packets, |rate| rate.unit)
    }

    pub fn rate_text(&self) -> String {
        self.rate.map_or("no rate".into(), |rate| rate.to_string())
    }

    /// The rate that holds here and now, if that is not the configured one.
    pub fn rate_here(&self) -> Option<Speed> {
        self.part.or(self.lowered_to)
    }

    /// The rate that holds here and now, in bytes or packets a second.
    pub fn per_second(&self) -> Option<f64> {
        self.rate_here().map(Speed::per_second).or(self.rate.map(Rate::per_second))
    }

    pub fn rate_here_text(&self) -> String {
        self.rate_here().map_or(self.rate_text(), |it| format!("{it} of {}", self.rate_text()))
    }

    pub fn share_text(&self) -> String {
        self.share.map(|share| share.to_string()).unwrap_or_default()
    }

    /// For each pool, the sides that its members use. A pool comes ahead of those below it.
    pub fn all(view: &View, now: Ticks) -> Vec<Self> {
        let tree = view.tree();
        let sides =
            |pool: usize| tree.0[pool].sides().map(move |side| Self::read(view, pool, side, now));
        tree.top_down().into_iter().flat_map(sides).collect()
    }
}

/// The side of the subscribers that use this side of a pool, where it goes by ingress and egress.
fn carried(view: &View, index: usize, side: Side) -> Option<Side> {
    let has_them =
        view.tree().0[index].has_subscribers && !view.policy.pools[index].has_subscriber_sides();
    let download = has_them.then(|| view.download_direction())??;
    Some(if side == download.into() { Side::In } else { Side::Out })
}

fn rate_here(view: &View, index: usize, side: Side, now: Ticks) -> f64 {
    let pool = &view.policy.pools[index];
    let state = view.pool_state(index, side);
    let stretch = match pool.is_shared() {
        true => state.part.stretch(now),
        false => Cut(state.cut.get()).stretch(now).unwrap_or(ONE),
    };
    pool.rates[side].per_second() * ONE as f64 / stretch as f64
}

/// In bytes or packets a second. It follows a packet's way down from the root: each pool divides what
/// it can have, which is its rate or else what its parent leaves it.
fn share(view: &View, index: usize, side: Side, now: Ticks) -> Option<f64> {
    let lineage = Vec::from_iter(view.policy.lineage(index));
    let (mut share, mut passed_on, mut unit, mut is_congested) = (None, None, None, false);
    for index in lineage.into_iter().rev() {
        let (pool, state) = (&view.policy.pools[index], &view.pool_state(index, side).node.share);
        let rate = pool.rates[side];
        let minimum = view.tree().0[index].guarantee(pool, side, side);
        let due = share.map(|share: f64| (share * f64::from(pool.weight())).max(minimum));
        let allowed = due.or(passed_on).filter(|_| unit == Some(rate.unit));
        let available = allowed.unwrap_or(f64::INFINITY).min(rate_here(view, index, side, now));

        is_congested |= pool.is_fair() && state.is_congested(now);
        let is_queue = view.pool_limits(index, side).revision.has(Revision::QUEUE);
        let is_sharing = pool.is_fair() && state.is_contended(now) && (is_queue || is_congested);
        share = is_sharing.then(|| available * ONE as f64 / state.base() as f64);
        passed_on = (pool.is_fair() && !state.is_contended(now)).then_some(available);
        unit = Some(rate.unit);
    }
    share
}
