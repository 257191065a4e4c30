//! Sets of addresses.

use std::sync::Arc;

use super::{
    ranges::{FAMILIES, Ranges, extent},
    values::{List, Net},
};

/// A set of addresses, by family.
#[derive(Clone, Debug, Default)]
pub struct Addresses(pub [Arc<Ranges>; FAMILIES]);

impl Addresses {
    pub fn of(nets: &[Net]) -> Self {
        Self(std::array::from_fn(|wanted| {
            let extents = nets.iter().map(|net| extent(net.0));
            Arc::new(extents.filter(|(family, _)| *family == wanted).map(|it| it.1).collect())
        }))
    }

    pub fn union(written: &Option<List<Net>>, listed: Option<&Self>) -> Option<Self> {
        let Some(written) = written.as_ref().map(|nets| Self::of(&nets.0)) else {
            return listed.cloned();
        };
        let Some(listed) = listed else { return Some(written) };
        let both =
            |family: usize| written.0[family].iter().chain(listed.0[family].iter()).collect();
        Some(Self(std::array::from_fn(|family| Arc::new(both(family)))))
    }
}
