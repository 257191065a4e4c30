//! A reading of a tally.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use shaper_common::abi::tally::{PackedTally, Tally};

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
}
