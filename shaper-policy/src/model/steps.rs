//! Step functions along an axis of the classifier.

use shaper_common::abi::{compiled_policy::NONE, key::Address};

use crate::syntax::ranges::{Ranges, halves, point_of};

/// A step function under construction. It is [`NONE`] until its first step.
#[derive(Debug, Default)]
pub struct Steps {
    pub starts: Vec<Address>,
    pub values: Vec<u32>,
}

impl Steps {
    /// Points must come in order. A second value for the same point replaces the first.
    pub fn set_from(&mut self, point: u128, value: u32) {
        if self.starts.is_empty() && point != 0 {
            self.set_from(0, NONE);
        }
        if self.starts.last() == Some(&halves(point)) {
            self.starts.pop();
            self.values.pop();
        }
        if self.values.last() != Some(&value) {
            self.starts.push(halves(point));
            self.values.push(value);
        }
    }

    pub fn at(&self, point: u128) -> u32 {
        self.values[self.starts.partition_point(|start| *start <= halves(point)) - 1]
    }

    /// The values that it takes from `first` to `last`.
    pub fn within(&self, (first, last): (u128, u128)) -> &[u32] {
        let up_to = |point| self.starts.partition_point(|start| *start <= halves(point));
        &self.values[up_to(first).saturating_sub(1)..up_to(last)]
    }

    /// A copy of this function that takes the values of `top` within `ranges`.
    pub fn overlaid(&self, top: &Self, ranges: &Ranges) -> Self {
        let room = self.starts.len() + top.starts.len() + 2;
        let mut steps = Self { starts: Vec::with_capacity(room), values: Vec::with_capacity(room) };
        let mut next = Some(0);
        for (first, last) in ranges.iter() {
            next.filter(|next| *next < first).inspect(|it| steps.follow(self, (*it, first - 1)));
            steps.follow(top, (first, last));
            next = last.checked_add(1);
        }
        next.inspect(|next| steps.follow(self, (*next, u128::MAX)));
        if steps.values == [NONE] { Self::default() } else { steps }
    }

    /// Appends the steps of `other` from `first` to `last`.
    fn follow(&mut self, other: &Self, (first, last): (u128, u128)) {
        let up_to = |point| other.starts.partition_point(|start| *start <= halves(point));
        let later = up_to(first)..up_to(last);
        self.set_from(first, later.start.checked_sub(1).map_or(NONE, |step| other.values[step]));
        self.starts.extend_from_slice(&other.starts[later.clone()]);
        self.values.extend_from_slice(&other.values[later]);
    }

    /// The leading bits that are enough to tell which step a point is on.
    pub fn significant_bits(&self) -> Address {
        let any = self.starts.iter().fold(0, |any, start| any | point_of(*start));
        halves(any | any.wrapping_neg())
    }
}
