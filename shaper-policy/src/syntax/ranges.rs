//! Sets of numbers, and the points along the classifier's axes that values stand for.

use std::{
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;
use shaper_common::abi::key::{Address, family};
use xxhash_rust::xxh3::xxh3_128;

/// Inclusive ranges in order, no two touching.
#[derive(Clone, Debug)]
pub struct Ranges {
    ranges: Vec<[u128; 2]>,
    /// Makes long sets as quick to compare as short ones.
    digest: u128,
}

impl PartialEq for Ranges {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Ranges {}

impl Hash for Ranges {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

#[derive(Default)]
pub struct RangesBuilder(Vec<[u128; 2]>);

impl RangesBuilder {
    pub fn add(&mut self, range: (u128, u128)) {
        // The longest files are mostly repeats, which need no room.
        const MANY: usize = 1 << 22;
        if self.0.len() >= MANY && self.0.len() == self.0.capacity() {
            self.merge();
            self.0.reserve_exact(MANY / 2);
        }
        self.0.push(range.into());
    }

    fn merge(&mut self) {
        self.0.sort_unstable_by_key(|[first, _]| *first);
        self.0.dedup_by(|[first, last], [_, kept]| {
            let touches = *first <= kept.saturating_add(1);
            if touches {
                *kept = (*kept).max(*last);
            }
            touches
        });
    }

    pub fn build(mut self) -> Ranges {
        self.merge();
        self.0.shrink_to_fit();
        Ranges { digest: xxh3_128(bytemuck::cast_slice(&self.0)), ranges: self.0 }
    }
}

impl FromIterator<(u128, u128)> for Ranges {
    fn from_iter<I: IntoIterator<Item = (u128, u128)>>(ranges: I) -> Self {
        let mut builder = RangesBuilder::default();
        ranges.into_iter().for_each(|range| builder.add(range));
        builder.build()
    }
}

impl Ranges {
    pub fn of_points(points: impl IntoIterator<Item = u64>) -> Self {
        points.into_iter().map(|point| (point.into(), point.into())).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u128, u128)> {
        self.ranges.iter().map(|range| (*range).into())
    }

    pub fn len(&self) -> usize {
        self.ranges.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The `index`th boundary of the set: the starts and the ends of its ranges alternate.
    pub fn edge(&self, index: usize) -> Option<u128> {
        self.ranges.as_flattened().get(index)?.checked_add(index as u128 % 2)
    }

    /// The ranges that end at `point` or later.
    fn from(&self, point: u128) -> &[[u128; 2]] {
        &self.ranges[self.ranges.partition_point(|[_, last]| *last < point)..]
    }

    pub fn contains(&self, (first, last): (u128, u128)) -> bool {
        self.from(first).first().is_some_and(|range| range[0] <= first && last <= range[1])
    }

    pub fn touches(&self, (first, last): (u128, u128)) -> bool {
        self.from(first).first().is_some_and(|range| range[0] <= last)
    }

    pub fn covers(&self, other: &Self) -> bool {
        let whole = other.ranges.first().zip(other.ranges.last());
        self == other
            || whole.is_some_and(|([first, _], [_, last])| self.contains((*first, *last)))
            || other.iter().all(|range| self.contains(range))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.shared(other).next().is_some()
    }

    /// The intersection. If that equals one of the two, it is shared and not copied, since a list
    /// may be long.
    pub fn intersection(ours: &Arc<Self>, theirs: &Arc<Self>) -> Arc<Self> {
        match (ours, theirs) {
            (wide, narrow) | (narrow, wide) if wide.covers(narrow) => narrow.clone(),
            _ => Arc::new(ours.shared(theirs).collect()),
        }
    }

    fn shared<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u128, u128)> {
        let (short, long) = if self.len() <= other.len() { (self, other) } else { (other, self) };
        short.iter().flat_map(|(first, last)| {
            let touched = long.from(first).iter().take_while(move |range| range[0] <= last);
            touched.map(move |range| (range[0].max(first), range[1].min(last)))
        })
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

/// The prefix of this length around a point. There is none for an unknown family.
pub fn net_at(family: u64, halves: Address, len: u32) -> Option<IpNet> {
    let address: IpAddr = match family {
        family::V4 => Ipv4Addr::from_bits((halves[0] >> 32) as u32).into(),
        family::V6 => Ipv6Addr::from_bits(point_of(halves)).into(),
        _ => return None,
    };
    Some(IpNet::new(address, len as u8).ok()?.trunc())
}

/// The fewest prefixes that make up a range.
pub fn prefixes_in(family: usize, (first, last): (u128, u128)) -> impl Iterator<Item = IpNet> {
    let mut rest = Some(first);
    std::iter::from_fn(move || {
        let first = rest?;
        let fitting = (last - first).checked_add(1).map_or(u128::BITS, u128::ilog2);
        let len = u128::BITS - fitting.min(first.trailing_zeros());
        rest = (first | !prefix_mask(len)).checked_add(1).filter(|next| *next <= last);
        net_at(family as u64, halves(first), len)
    })
}

/// A prefix's family, and its range on that family's axis.
pub fn extent(net: IpNet) -> (usize, (u128, u128)) {
    let (family, first) = locate(net.network());
    (family, (first, first | !prefix_mask(net.prefix_len().into())))
}

pub fn prefix_mask(len: u32) -> u128 {
    !u128::MAX.unbounded_shr(len)
}

/// The inverse of [`halves`].
pub fn point_of([high, low]: Address) -> u128 {
    u128::from(high) << 64 | u128::from(low)
}

pub fn halves(point: u128) -> Address {
    [(point >> 64) as u64, point as u64]
}
