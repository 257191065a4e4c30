//! Round trips, resends and adaptive rates.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use shaper_common::abi::{side::Side, time::Ticks};
use shaper_policy::{model::subject::Kind, syntax::sides::side_name};

use super::pools::Speed;
use crate::{
    quality::{End, Monitor, Percentiles, Quality, Segments},
    view::View,
};

/// What has no samples is `None`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tcp {
    pub rtt: Rtt,
    /// By direction.
    pub retransmits: Option<BTreeMap<Cow<'static, str>, Option<Retransmits>>>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rtt {
    pub near: Option<RoundTrips>,
    pub far: Option<RoundTrips>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RoundTrips {
    pub p50_ms: f64,
    pub p95_ms: f64,
    pub samples: u64,
}

/// All but the first are shares of the segments, from 0 to 1.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Retransmits {
    pub segments: u64,
    /// Those that were resent. It is the sum of the next three.
    pub share: f64,
    pub by_shaper: f64,
    pub lost_near: f64,
    pub lost_far: f64,
    /// These were not resent.
    pub reordered: f64,
}

impl Tcp {
    pub fn of(quality: &Quality, has_subscriber_sides: bool) -> Self {
        let [near, far] = quality.round_trips.map(|it| it.map(RoundTrips::from));
        let sides = Side::BOTH.map(|side| {
            (side_name(has_subscriber_sides, side).into(), Retransmits::of(quality.segments[side]))
        });
        let retransmits = sides.iter().any(|it| it.1.is_some()).then(|| sides.into());
        Self { rtt: Rtt { near, far }, retransmits }
    }

    /// The recent figures of a pool that the view has.
    pub fn of_pool(view: &View, monitor: &Monitor, name: &str, now: Ticks) -> Self {
        let pool = &view.policy.pools[view.policy.pool_indices[name]];
        Self::of(&monitor.recent(pool.id(), now).quality, pool.has_subscriber_sides())
    }

    pub fn each_way(&self) -> impl Iterator<Item = (&str, Retransmits)> {
        self.retransmits.iter().flatten().filter_map(|(name, it)| Some((&**name, (*it)?)))
    }

    /// The share of both directions together that was resent.
    pub fn resent(&self) -> Option<f64> {
        let weighted =
            self.each_way().map(|(_, it)| [it.share * it.segments as f64, it.segments as f64]);
        weighted.reduce(|a, b| [a[0] + b[0], a[1] + b[1]]).map(|[resent, all]| resent / all)
    }
}

impl Rtt {
    pub fn has_samples(&self) -> bool {
        self.near.or(self.far).is_some()
    }

    pub fn at(&self, end: End) -> Option<RoundTrips> {
        if end == End::Near { self.near } else { self.far }
    }
}

impl From<Percentiles> for RoundTrips {
    fn from(Percentiles { samples, p50_us, p95_us }: Percentiles) -> Self {
        let [p50_ms, p95_ms] = [p50_us, p95_us].map(|it| (f64::from(it) / 10.0).round() / 100.0);
        Self { p50_ms, p95_ms, samples }
    }
}

impl Retransmits {
    fn of(segments: Segments) -> Option<Self> {
        let share = |count: u64| (count as f64 / segments.all as f64 * 1e6).round() / 1e6;
        (segments.all > 0).then(|| Self {
            segments: segments.all,
            share: share(segments.resent()),
            by_shaper: share(segments.dropped),
            lost_near: share(segments.lost[End::Near as usize]),
            lost_far: share(segments.lost[End::Far as usize]),
            reordered: share(segments.reordered),
        })
    }
}

/// One direction of a pool or a rule that has `adapt`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdaptiveRate {
    pub name: String,
    pub kind: Kind,
    pub direction: String,
    pub rate: Speed,
    pub ceiling: Speed,
    pub floor: Speed,
    pub why: String,
    pub warnings: Vec<String>,
}

impl AdaptiveRate {
    pub fn is_lowered(&self) -> bool {
        self.rate != self.ceiling
    }
}

impl fmt::Display for AdaptiveRate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, kind, direction, rate, ceiling, why, .. } = self;
        write!(f, "{} `{name}` ({direction}) is at ", kind.name())?;
        match self.is_lowered() {
            true => write!(f, "{rate} of {ceiling}: {why}"),
            false => write!(f, "its full {rate}: {why}"),
        }
    }
}
