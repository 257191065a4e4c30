//! Pools, and the curve by which they shed.

use serde::Serialize;
use serde_json::Value as Json;
use shaper_common::{
    abi::time::Ticks,
    bucket::Limits,
    pool::{Membership, Overload},
};

use super::action::{BucketSize, fingerprinted};
use crate::policy::syntax::{
    problems::Fault,
    quantity::{Capacity, Rate, Unit},
    values::{List, Number, Value},
};
use shaper_common::abi::id::Id;

/// Overload against the highest score that is spared, both from 0 to 100.
const KNOTS: [(f64, f64); 4] = [(0.0, 100.0), (35.0, 95.0), (80.0, 50.0), (100.0, 0.0)];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pool {
    pub name: String,
    pub rate: Rate,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shed_on_cpu: Option<Ramp<100>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shed_on_flows: Option<Ramp<{ u32::MAX }>>,
}

/// Where overload starts, and where it is total.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Ramp<const MAX: u32>([u32; 2]);

impl<const MAX: u32> Value for Ramp<MAX> {
    fn read(json: &Json) -> Result<Self, String> {
        match List::<Number<0, MAX>>::read(json)?.0[..] {
            [Number(start), Number(total)] if start < total => Ok(Self([start, total])),
            _ => Err("write where overload starts and where it is total, such as [70, 95]".into()),
        }
    }

    fn write(&self) -> Json {
        self.0.into()
    }
}

impl<const MAX: u32> Ramp<MAX> {
    pub fn overload_at(self, value: f64) -> Overload {
        let [start, total] = self.0.map(f64::from);
        from_percent((value - start) / (total - start) * 100.0)
    }
}

/// What lies outside 0 to 100 is clamped.
pub fn from_percent(percent: f64) -> Overload {
    (percent / 100.0 * f64::from(Overload::MAX)) as Overload
}

pub fn to_percent(overload: Overload) -> f64 {
    f64::from(overload) / f64::from(Overload::MAX) * 100.0
}

/// The monotone cubic through [`KNOTS`], with Fritsch and Butland's slopes.
pub fn threshold(overload: Overload) -> f64 {
    let width = |piece: usize| KNOTS[piece + 1].0 - KNOTS[piece].0;
    let secant = |piece: usize| (KNOTS[piece + 1].1 - KNOTS[piece].1) / width(piece);
    let slope = |knot: usize| match knot {
        0 => secant(0),
        3 => secant(2),
        _ => {
            let (left, right) =
                (2.0 * width(knot) + width(knot - 1), width(knot) + 2.0 * width(knot - 1));
            (left + right) / (left / secant(knot - 1) + right / secant(knot))
        }
    };
    let x = to_percent(overload);
    let piece = KNOTS[1..3].iter().filter(|knot| knot.0 <= x).count();
    let t = (x - KNOTS[piece].0) / width(piece);
    let [start, end] = [piece, piece + 1].map(|knot| slope(knot) - secant(piece));
    KNOTS[piece].1 + width(piece) * t * (secant(piece) + (1.0 - t) * ((1.0 - t) * start - t * end))
}

/// The highest overload at which a score is spared.
fn spared_up_to(score: u32) -> Overload {
    (0..Overload::BITS).rev().fold(0, |known, bit| {
        let more = known | 1 << bit;
        if score == 0 || f64::from(score) <= threshold(more) { more } else { known }
    })
}

impl Pool {
    pub fn id(&self) -> Id {
        Id::of_pool(&self.name)
    }

    pub fn size(&self) -> Result<BucketSize, Fault> {
        BucketSize::new(self.rate, self.capacity, false)
    }

    /// A pool is kept like a queue, since rules with no rate of their own may wait in it.
    pub fn limits(&self) -> Limits {
        let rate = self.size().map(|size| size.limit(0)).unwrap_or_default();
        fingerprinted(Limits { rate, ..Limits::default() }, true, false)
    }

    /// The first half of the capacity is for normal bursts, and overload grows over the second.
    pub fn overload_at(limits: &Limits, level: Ticks) -> Overload {
        let half = limits.rate.capacity as f64 / 2.0;
        from_percent((level as f64 - half) / half * 100.0)
    }

    pub fn membership(&self, account: u32, score: u32, overhead: u16, queues: bool) -> Membership {
        let (mut limits, overload) = (self.limits(), spared_up_to(score));
        if self.rate.unit == Unit::Bits {
            limits.rate.per_segment = overhead;
        }
        let half = limits.rate.capacity.div_ceil(2);
        let more = u128::from(half) * u128::from(overload) / u128::from(Overload::MAX);
        Membership {
            limits,
            shed_above_level: half + more as u64,
            shed_above_overload: overload,
            queues: queues.into(),
            account,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_falls_through_its_knots() {
        for (percent, score) in KNOTS {
            assert!((threshold(from_percent(percent)) - score).abs() < 0.01);
            assert!((to_percent(spared_up_to(score as u32)) - percent).abs() < 0.01);
        }
        assert!((0..Overload::MAX).all(|overload| threshold(overload) > threshold(overload + 1)));
    }
}
