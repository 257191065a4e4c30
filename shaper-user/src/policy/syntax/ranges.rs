//! Sets of numbers, and the points along the classifier's axes that values stand for.

use std::net::IpAddr;

use ipnet::IpNet;
use shaper_common::abi::key::{Address, family};

/// Inclusive ranges in order, no two touching.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<(u128, u128)>);

impl FromIterator<(u128, u128)> for Ranges {
    fn from_iter<I: IntoIterator<Item = (u128, u128)>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

impl Ranges {
    pub fn of_points(points: impl IntoIterator<Item = u64>) -> Self {
        points.into_iter().map(|point| (point.into(), point.into())).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u128, u128)> {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The ranges that end at `point` or later.
    fn from(&self, point: u128) -> &[(u128, u128)] {
        &self.0[self.0.partition_point(|(_, last)| *last < point)..]
    }

    pub fn contains(&self, (first, last): (u128, u128)) -> bool {
        self.from(first).first().is_some_and(|range| range.0 <= first && last <= range.1)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let overlaps = |(first, last): (u128, u128)| {
            let touched = other.from(first).iter().take_while(move |range| range.0 <= last);
            touched.map(move |range| (range.0.max(first), range.1.min(last)))
        };
        self.iter().flat_map(overlaps).collect()
    }
}

/// How many values [`family`] has.
pub const FAMILIES: usize = 3;

/// An address's family, and its point on that family's axis.
pub fn locate(address: IpAddr) -> (usize, u128) {
    match address {
        IpAddr::V4(address) => (family::V4 as usize, u128::from(address.to_bits()) << 96),
        IpAddr::V6(address) => (family::V6 as usize, address.to_bits()),
    }
}

/// A prefix's family, and its range on that family's axis.
pub fn extent(net: IpNet) -> (usize, (u128, u128)) {
    let (family, first) = locate(net.network());
    (family, (first, first | !prefix_mask(net.prefix_len().into())))
}

pub fn prefix_mask(len: u32) -> u128 {
    !u128::MAX.unbounded_shr(len)
}

pub fn halves(point: u128) -> Address {
    [(point >> 64) as u64, point as u64]
}
