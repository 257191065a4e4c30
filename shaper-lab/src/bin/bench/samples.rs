//! Measurements that take their subjects in turn, so that noise hits all alike.

use std::{fmt, ops::Sub};

use crate::{median, percentile};

/// One figure for each round. It prints as their median.
#[derive(Clone)]
pub struct Samples(pub Vec<f64>);

pub fn in_turns(
    rounds: usize,
    subjects: usize,
    mut measure: impl FnMut(usize) -> f64,
) -> Vec<Samples> {
    let all = Vec::from_iter((0..rounds * subjects).map(|turn| measure(turn % subjects)));
    let of = |subject| Samples(all.iter().skip(subject).step_by(subjects).copied().collect());
    (0..subjects).map(of).collect()
}

impl Samples {
    pub fn median(&self) -> f64 {
        median(self.0.iter().copied())
    }

    /// The median of the rounds' ratios, and the range in which the middle half of them lie.
    pub fn over(&self, other: &Self) -> String {
        let ratios = || self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs);
        let [low, middle, high] = [25, 50, 75].map(|percent| percentile(percent, ratios()));
        format!("{middle:.2} ({low:.2} to {high:.2})")
    }
}

impl Sub for &Samples {
    type Output = Samples;

    fn sub(self, other: Self) -> Samples {
        Samples(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours - theirs).collect())
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.*}", out.precision().unwrap_or(0), self.median())
    }
}
