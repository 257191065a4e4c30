//! From an address to its subscriber. The longest prefix wins, and any subscriber wins over `unlisted`.

use std::{cmp::Reverse, sync::Arc};

use shaper_common::abi::compiled_policy::{NONE, axis};

use super::{
    steps::Steps,
    subscribers::{Origin, Subscriber},
};
use crate::syntax::{
    ranges::{FAMILIES, Ranges, extent, halves},
    values::Net,
};

pub type Owners = [Steps; FAMILIES];

/// A prefix that two subscribers have, by their places in the roster.
pub struct Clash {
    pub net: Net,
    pub first: usize,
    pub second: usize,
}

/// For each family, the upper halves of the lowest and the highest of some addresses.
#[derive(Clone, Copy, Debug)]
pub struct Hull([(u64, u64); FAMILIES]);

impl Hull {
    pub fn of(nets: &[Net]) -> Self {
        let mut hull = [(u64::MAX, 0); FAMILIES];
        for (family, (first, last)) in nets.iter().map(|net| extent(net.0)) {
            let (lowest, highest) = hull[family];
            hull[family] = (lowest.min(halves(first)[0]), highest.max(halves(last)[0]));
        }
        Self(hull)
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).any(|(a, b)| a.0 <= b.1 && b.0 <= a.1)
    }
}

struct Claim<'a> {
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
    let changed: [Ranges; FAMILIES] = std::array::from_fn(|family| {
        changed.iter().map(|net| extent(net.0)).filter(|it| it.0 == family).map(|it| it.1).collect()
    });
    let fresh = of_some(subscribers, |family, range| changed[family].touches(range), clash);
    std::array::from_fn(|family| old[family].overlaid(&fresh[family], &changed[family]))
}

/// For a roster that has lost the subscriber at `index`.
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
    let mut claims: [[Vec<Claim>; 2]; FAMILIES] = Default::default();
    for (index, subscriber) in subscribers {
        let owner = (subscriber.table as u32) << axis::OWNER_FILE_SHIFT | index as u32;
        let layer = usize::from(subscriber.origin == Origin::Unlisted);
        for net in &subscriber.addresses {
            let (family, range) = extent(net.0);
            if is_wanted(family, range) {
                claims[family][layer].push(Claim { range, owner, net });
            }
        }
    }
    claims.map(|[mut listed, mut unlisted]| {
        let steps = longest_prefixes(&mut listed, &mut clash);
        if unlisted.is_empty() {
            return steps;
        }
        let taken = listed.iter().map(|claim| claim.range).collect();
        longest_prefixes(&mut unlisted, &mut clash).overlaid(&steps, &taken)
    })
}

/// Prefixes nest or are apart, so those that are open at any point form a stack.
fn longest_prefixes(claims: &mut [Claim], clash: &mut impl FnMut(Clash)) -> Steps {
    claims.sort_unstable_by_key(|it| (it.range.0, Reverse(it.range.1), index_in(it.owner)));
    let (mut steps, mut open) = (Steps::default(), Vec::<&Claim>::new());
    let close_before = |point: u128, open: &mut Vec<&Claim>, steps: &mut Steps| {
        while let Some(closed) = open.pop_if(|claim| claim.range.1 < point) {
            steps.set_from(closed.range.1 + 1, open.last().map_or(NONE, |wider| wider.owner));
        }
    };
    for claim in &*claims {
        close_before(claim.range.0, &mut open, &mut steps);
        match open.last().filter(|wider| wider.range == claim.range) {
            Some(same) if same.owner == claim.owner => {}
            Some(same) => clash(Clash {
                net: *claim.net,
                first: index_in(same.owner),
                second: index_in(claim.owner),
            }),
            None => {
                steps.set_from(claim.range.0, claim.owner);
                open.push(claim);
            }
        }
    }
    close_before(u128::MAX, &mut open, &mut steps);
    steps
}
