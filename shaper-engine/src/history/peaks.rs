//! The 95th percentile of a month's steps, exact, from no more than the busiest twentieth of them.

use serde::{Deserialize, Serialize};

/// A twentieth of the steps of the longest month, which has 31 days and an hour, and one more.
const KEPT: usize = (31 * 24 + 1) * 12 / 20 + 1;

/// The bytes that one side has passed in its busiest steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peaks {
    /// The month is over, and only the percentile is left.
    is_closed: bool,
    /// The highest first. They are stored as differences, which are shorter.
    #[serde(with = "differences")]
    bytes: Vec<u64>,
}

impl Peaks {
    pub fn insert(&mut self, bytes: u64) {
        let place = self.bytes.partition_point(|it| *it >= bytes);
        if bytes != 0 && place < KEPT && !self.is_closed {
            self.bytes.insert(place, bytes);
            self.bytes.truncate(KEPT);
        }
    }

    /// The highest that is left when the busiest twentieth of so many `steps` are thrown away. Idle steps count too.
    pub fn percentile(&self, steps: usize) -> u64 {
        self.bytes.get(if self.is_closed { 0 } else { steps / 20 }).copied().unwrap_or(0)
    }

    /// Forgets all but the percentile.
    pub fn close(&mut self, steps: usize) {
        *self = Self { bytes: vec![self.percentile(steps)], is_closed: true };
    }
}

mod differences {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(falling: &[u64], serializer: S) -> Result<S::Ok, S::Error> {
        let lower = |index: usize| falling.get(index + 1).copied().unwrap_or(0);
        serializer.collect_seq((0..falling.len()).map(|index| falling[index] - lower(index)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
        let (mut values, mut sum) = (Vec::<u64>::deserialize(deserializer)?, 0u64);
        for value in values.iter_mut().rev() {
            sum = sum.saturating_add(*value);
            *value = sum;
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentile_is_that_of_all_steps_sorted() {
        let mut random = fastrand::Rng::with_seed(1);
        for (steps, busy_one_in) in [(8940, 1), (8064, 3), (8640, 19), (8640, 40), (7, 1)] {
            let mut all = Vec::from_iter(
                (0..steps).map(|it| if it % busy_one_in == 0 { random.u64(1..1 << 40) } else { 0 }),
            );
            let mut peaks = Peaks::default();
            for some in all.chunks(96) {
                some.iter().for_each(|it| peaks.insert(*it));
                peaks = postcard::from_bytes(&postcard::to_allocvec(&peaks).unwrap()).unwrap();
            }
            all.sort_unstable();
            let expected = all[(steps * 95_usize).div_ceil(100) - 1];
            assert_eq!(peaks.percentile(steps), expected);
            peaks.close(steps);
            // In another time zone the month may have an hour more.
            assert_eq!([steps, steps + 12].map(|it| peaks.percentile(it)), [expected; 2]);
        }
    }
}
