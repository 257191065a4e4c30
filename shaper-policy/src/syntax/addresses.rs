//! Sets of addresses.

use std::sync::Arc;

use super::{
    ranges::{FAMILIES, Ranges, extent},
    values::Net,
};

/// A set of addresses, by family.
#[derive(Clone, Debug)]
pub struct Addresses(pub [Arc<Ranges>; FAMILIES]);

impl Addresses {
    pub fn of(nets: &[Net]) -> Self {
        Self(std::array::from_fn(|wanted| {
            let extents = nets.iter().map(|net| extent(net.0));
            Arc::new(extents.filter(|(family, _)| *family == wanted).map(|it| it.1).collect())
        }))
    }
}
