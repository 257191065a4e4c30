//! What each rule, subscriber and pool has counted in a period of the history.

pub mod peaks;
pub mod periods;
pub mod span;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// What a report needs to know of an account, also after it has left the policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub name: String,
    /// Its sides are download and upload.
    pub has_subscriber_sides: bool,
}

/// For each side: the packets and bytes that passed, then those that were dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals(pub [u64; 8]);

impl Totals {
    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    /// Passed and dropped, of both sides together.
    pub fn packets(&self) -> [u64; 2] {
        [self.0[0] + self.0[4], self.0[2] + self.0[6]]
    }

    /// By side.
    pub fn passed_bytes(&self) -> [u64; 2] {
        [self.0[1], self.0[5]]
    }

    /// Whether this can be a later reading of the same counters.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.0.iter().zip(earlier.0).all(|(now, then)| *now >= then)
    }

    /// The growth since `earlier`. Counters that are lower now have restarted from zero.
    pub fn since(self, earlier: Self) -> Self {
        let earlier = if self.follows(&earlier) { earlier } else { Self::default() };
        Self(std::array::from_fn(|index| self.0[index] - earlier.0[index]))
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| *sum = sum.saturating_add(more));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row<T = Totals> {
    /// The id of a rule, a subscriber or a pool.
    #[serde(with = "postcard::fixint::le")]
    pub id: u64,
    pub totals: T,
}

/// Sorts rows, and makes one of those with the same id.
pub fn merged<T: AddAssign + Copy>(mut rows: Vec<Row<T>>) -> Vec<Row<T>> {
    rows.sort_by_key(|row| row.id);
    rows.dedup_by(|row, kept| {
        let is_same = row.id == kept.id;
        if is_same {
            kept.totals += row.totals;
        }
        is_same
    });
    rows
}

/// Finds the row of `id`. The rows must be sorted.
pub fn find<T>(rows: &[Row<T>], id: u64) -> Option<usize> {
    rows.binary_search_by_key(&id, |row| row.id).ok()
}
