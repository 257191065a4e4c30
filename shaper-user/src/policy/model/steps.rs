//! Step functions along an axis of the classifier.

use shaper_common::abi::{compiled_policy::NONE, key::Address};

use crate::policy::syntax::ranges::halves;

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

    /// The leading bits that are enough to tell which step a point is on.
    pub fn telling_bits(&self) -> Address {
        let any = self
            .starts
            .iter()
            .fold(0, |any, [high, low]| any | u128::from(*high) << 64 | u128::from(*low));
        halves(any | any.wrapping_neg())
    }
}
