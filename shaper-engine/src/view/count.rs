//! Readings of tallies.

use std::ops::{AddAssign, Index};

use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    counters::{Counter, Verdict},
    tally::{PackedTally, Tally},
};
use shaper_policy::syntax::quantity::Unit;

use crate::memory::Memory;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

impl From<&Tally> for Count {
    fn from(tally: &Tally) -> Self {
        Self { packets: tally.packets.get(), bytes: tally.bytes.get() }
    }
}

impl From<&PackedTally> for Count {
    fn from(tally: &PackedTally) -> Self {
        let [packets, bytes] = tally.get();
        Self { packets, bytes }
    }
}

impl<T: Into<Count>> AddAssign<T> for Count {
    fn add_assign(&mut self, other: T) {
        let other = other.into();
        self.packets = self.packets.wrapping_add(other.packets);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}

impl Count {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            packets: self.packets.saturating_sub(earlier.packets),
            bytes: self.bytes.saturating_sub(earlier.bytes),
        }
    }

    /// The rate of what was counted in so many seconds, to the nearest packet and byte.
    pub fn per_second(self, seconds: f64) -> Self {
        let rate = |amount: u64| (amount as f64 / seconds).round() as u64;
        Self { packets: rate(self.packets), bytes: rate(self.bytes) }
    }

    /// A share of it. One that is out of range, or no number, is all or nothing.
    pub fn part(self, share: f64) -> Self {
        let part = |amount: u64| (amount as f64 * share.clamp(0.0, 1.0)).round() as u64;
        Self { packets: part(self.packets), bytes: part(self.bytes) }
    }

    /// What a rate in this unit counts: the bytes or the packets.
    pub fn counted_in(self, unit: Unit) -> f64 {
        (if unit == Unit::Bits { self.bytes } else { self.packets }) as f64
    }

    pub fn bits_per_second(self, seconds: f64) -> f64 {
        (self.bytes as f64 * 8.0 / seconds).round()
    }
}

/// Every counter, summed over some slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts([Count; Counter::COUNT as usize]);

impl Counts {
    pub fn of(memory: &Memory, slots: impl IntoIterator<Item = u32>) -> Self {
        let mut counts = Self::default();
        for slot in slots {
            let tallies = memory.counters.iter().flat_map(|plane| &plane[slot].0);
            counts.0.iter_mut().zip(tallies).for_each(|(sum, tally)| *sum += tally);
        }
        counts
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|counter| self.0[counter].since(earlier.0[counter])))
    }

    pub fn dropped(&self) -> Count {
        let mut count = Count::default();
        Verdict::DROPS.iter().for_each(|reason| count += self[*reason]);
        count
    }

    /// The name of each reason for which packets were dropped, with their number.
    pub fn reasons(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let all = Verdict::DROPS.iter().map(|reason| (reason.name(), self[*reason].packets));
        all.filter(|(_, packets)| *packets > 0)
    }

    /// What was dropped, or would have been if the rule did not only observe.
    pub fn refused(&self) -> Count {
        let mut count = self.dropped();
        count += self[Counter::WOULD_DROP];
        count
    }
}

impl<C: Into<Counter>> Index<C> for Counts {
    type Output = Count;

    fn index(&self, counter: C) -> &Count {
        &self.0[counter.into().0 as usize]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}
