//! Percentiles of times, to about 2%, in a few bytes for each time that differs.

use super::Percentiles;

/// Bins grow by a 16th of an octave, from 0.06 ms to 4 s.
const PER_OCTAVE: f64 = 16.0;
const SHORTEST_SECONDS: f64 = 1.0 / 16_000.0;

/// A time, as the number of its bin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bin(u8);

impl Bin {
    pub fn of(seconds: f64) -> Self {
        Self(((seconds / SHORTEST_SECONDS).log2() * PER_OCTAVE).round() as u8)
    }

    fn micros(self) -> u32 {
        (1e6 * SHORTEST_SECONDS * (f64::from(self.0) / PER_OCTAVE).exp2()).round() as u32
    }
}

/// The bins that have any, in order, each with its count.
#[derive(Clone, Debug, Default)]
pub struct Sketch(Vec<(Bin, u32)>);

impl Sketch {
    pub fn add(&mut self, bin: Bin, count: u32) {
        match self.0.binary_search_by_key(&bin, |it| it.0) {
            Ok(at) => self.0[at].1 = self.0[at].1.saturating_add(count),
            Err(at) => self.0.insert(at, (bin, count)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(bin, count)| self.add(*bin, *count));
    }

    pub fn samples(&self) -> u64 {
        self.0.iter().map(|it| u64::from(it.1)).sum()
    }

    pub fn percentiles(&self) -> Option<Percentiles> {
        let samples = self.samples();
        let at = |percent: u64| {
            let mut sum = 0;
            let reached = self.0.iter().find(|(_, count)| {
                sum += u64::from(*count);
                100 * sum >= percent * samples
            });
            Some(reached?.0.micros())
        };
        Some(Percentiles { samples, p50_us: at(50)?, p95_us: at(95)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_a_few_percent() {
        assert_eq!(Sketch::default().percentiles(), None);
        for unit in [0.000_01, 0.000_3, 0.02] {
            let mut sketch = Sketch::default();
            (1..=100).rev().for_each(|n| sketch.add(Bin::of(f64::from(n) * unit), 1));
            let Percentiles { samples, p50_us, p95_us } = sketch.percentiles().unwrap();
            let errors = [(p50_us, 50e6), (p95_us, 95e6)].map(|it| f64::from(it.0) / it.1 / unit);
            assert!(samples == 100 && errors.iter().all(|it| (0.975..1.025).contains(it)));
        }
    }
}
