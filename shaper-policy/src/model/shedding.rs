//! The curve by which a pool sheds.

use serde_json::Value as Json;
use shaper_common::abi::{state::Overload, time::Ticks};

use crate::syntax::values::{List, Number, Value};

/// Overload against the highest score that is spared, both from 0 to 100.
const KNOTS: [(f64, f64); 4] = [(0.0, 100.0), (35.0, 95.0), (80.0, 50.0), (100.0, 0.0)];

/// Where overload starts, and where it is total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
pub fn spared_up_to(score: u32) -> Overload {
    (0..Overload::BITS).rev().fold(0, |known, bit| {
        let more = known | 1 << bit;
        if score == 0 || f64::from(score) <= threshold(more) { more } else { known }
    })
}

/// The first half of a pool's capacity is for normal bursts, and overload grows over the second.
pub fn overload_at(capacity: Ticks, level: Ticks) -> Overload {
    let half = capacity as f64 / 2.0;
    from_percent((level as f64 - half) / half * 100.0)
}

/// The lowest level that means more than `overload`, or else the capacity.
pub fn level_above(capacity: Ticks, overload: Overload) -> Ticks {
    let half = capacity.div_ceil(2);
    let more = u128::from(half) * u128::from(overload) / u128::from(Overload::MAX);
    capacity.min(half + more as u64 + 1)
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
