//! From an address to its subscriber. The longest prefix wins, and any subscriber wins over `unlisted`.

use std::{cmp::Reverse, sync::Arc};

use shaper_common::abi::compiled_policy::{NONE, axis};

use super::{
    steps::Steps,
    subscribers::{Origin, Subscriber},
};
use crate::syntax::{
    addresses::Addresses,
    ranges::{FAMILIES, extent, halves},
    values::Net,
};

pub type Owners = [Steps; FAMILIES];

/// A prefix that two subscribers have, by their places in the roster.
pub struct Clash {
    pub net: Net,
    pub first: usize,
    pub second: usize,
}

/// For each family, the lowest and the highest of some addresses, cut to their upper 64 bits.
#[derive(Clone, Copy, Debug)]
pub struct AddressBounds([(u64, u64); FAMILIES]);

impl AddressBounds {
    pub fn of(nets: &[Net]) -> Self {
        let mut bounds = [(u64::MAX, 0); FAMILIES];
        for (family, (first, last)) in nets.iter().map(|net| extent(net.0)) {
            let (lowest, highest) = bounds[family];
            bounds[family] = (lowest.min(halves(first)[0]), highest.max(halves(last)[0]));
        }
        Self(bounds)
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).any(|(a, b)| a.0 <= b.1 && b.0 <= a.1)
    }
}

struct OwnedPrefix<'a> {
    range: (u128, u128),
    owner: u32,
    net: &'a Net,
}

pub fn index_in(owner: u32) -> usize {
    owner as usize % (1 << axis::OWNER_FILE_SHIFT)
}

pub fn of_all(subscribers: &[Arc<Subscriber>], clash: impl FnMut(Clash)) -> Owners {
    of_some(subscribers.iter().enumerate(), |_, _| true, clash)
}

/// `old`, with the addresses in `changed` worked out afresh. That sorts only the prefixes that touch them.
pub fn updated<'a>(
    old: &Owners,
    changed: &[Net],
    subscribers: impl Iterator<Item = (usize, &'a Arc<Subscriber>)>,
    clash: impl FnMut(Clash),
) -> Owners {
    let Addresses(changed) = Addresses::of(changed);
    let fresh = of_some(subscribers, |family, range| changed[family].touches(range), clash);
    std::array::from_fn(|family| old[family].overlaid(&fresh[family], &changed[family]))
}

/// Renumbers the owners after the subscriber at `index` has been removed from the roster.
pub fn close_gap(owners: &mut Owners, index: usize) {
    for owner in owners.iter_mut().flat_map(|steps| &mut steps.values) {
        *owner -= u32::from(*owner != NONE && index_in(*owner) > index);
    }
}

fn of_some<'a>(
    subscribers: impl Iterator<Item = (usize, &'a Arc<Subscriber>)>,
    is_wanted: impl Fn(usize, (u128, u128)) -> bool,
    mut clash: impl FnMut(Clash),
) -> Owners {
    let mut prefixes: [[Vec<OwnedPrefix>; 2]; FAMILIES] = Default::default();
    for (index, subscriber) in subscribers {
        let owner = (subscriber.table as u32) << axis::OWNER_FILE_SHIFT | index as u32;
        let layer = usize::from(subscriber.origin == Origin::Unlisted);
        for net in &subscriber.addresses {
            let (family, range) = extent(net.0);
            if is_wanted(family, range) {
                prefixes[family][layer].push(OwnedPrefix { range, owner, net });
            }
        }
    }
    prefixes.map(|[mut listed, mut unlisted]| {
        let steps = longest_prefixes(&mut listed, &mut clash);
        if unlisted.is_empty() {
            return steps;
        }
        let taken = listed.iter().map(|prefix| prefix.range).collect();
        longest_prefixes(&mut unlisted, &mut clash).overlaid(&steps, &taken)
    })
}

/// Maps each address to the owner of its longest prefix. Prefixes nest or are disjoint, so a sweep
/// can keep the open ones on a stack.
fn longest_prefixes(prefixes: &mut [OwnedPrefix], clash: &mut impl FnMut(Clash)) -> Steps {
    prefixes.sort_unstable_by_key(|it| (it.range.0, Reverse(it.range.1), index_in(it.owner)));
    let (mut steps, mut open) = (Steps::default(), Vec::<&OwnedPrefix>::new());
    let close_before = |point: u128, open: &mut Vec<&OwnedPrefix>, steps: &mut Steps| {
        while let Some(closed) = open.pop_if(|prefix| prefix.range.1 < point) {
            steps.set_from(closed.range.1 + 1, open.last().map_or(NONE, |wider| wider.owner));
        }
    };
    for prefix in &*prefixes {
        close_before(prefix.range.0, &mut open, &mut steps);
        match open.last().filter(|wider| wider.range == prefix.range) {
            Some(same) if same.owner == prefix.owner => {}
            Some(same) => clash(Clash {
                net: *prefix.net,
                first: index_in(same.owner),
                second: index_in(prefix.owner),
            }),
            None => {
                steps.set_from(prefix.range.0, prefix.owner);
                open.push(prefix);
            }
        }
    }
    close_before(u128::MAX, &mut open, &mut steps);
    steps
}
