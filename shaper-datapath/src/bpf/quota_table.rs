//! The map that holds the table of quotas, and the move into one of another size.

use std::sync::Arc;

use anyhow::{Context, Result};
use aya::maps::MapData;
use shaper_common::abi::quota::QuotaSet;
use shaper_engine::memory::region::Region;

use super::{
    pinned::{Pinned, Shape},
    sys::{self, ANY_LENGTH, MAPPABLE},
};

const PREFIX: &str = "quotas-";

pub struct QuotaTables {
    /// By order.
    outer: MapData,
    pinned: Pinned,
    /// The order under the policy that we have taken over. A table of any other is left from a start
    /// that failed, and is out of date.
    inherited: Option<u32>,
}

type Table = Arc<Region<QuotaSet>>;

impl QuotaTables {
    pub fn new(outer: MapData, pinned: &Pinned, inherited: Option<u32>) -> Result<Self> {
        let tables = Self { outer, pinned: pinned.clone(), inherited };
        // With no policy in force yet, there is only what a migration has filled so far.
        if inherited.is_some() {
            tables.drop_unused()?;
        }
        Ok(tables)
    }

    /// Gives the table of this order, and the inherited one if that is another.
    pub fn open(&self, order: u32) -> Result<(Table, Option<Table>)> {
        let shape = |order: u32| Shape::array::<QuotaSet>(1 << order);
        let install = |map: &MapData| Ok(sys::set_inner_map(&self.outer, order, Some(map))?);
        let map = self.pinned.open_or_create(
            &format!("{PREFIX}{order}"),
            shape(order),
            MAPPABLE | ANY_LENGTH,
            install,
        );
        let map =
            map.context("the kernel has no room for the quotas; try a smaller max_quota_keys")?;
        let mut outgrown = None;
        if let Some(other) = self.inherited.filter(|other| *other != order)
            && let Some(map) = self.pinned.open(&format!("{PREFIX}{other}"), shape(other))?
        {
            outgrown = Some(Region::of_map(map.fd(), 1 << other)?.into());
        }
        Ok((Region::of_map(map.fd(), 1 << order)?.into(), outgrown))
    }

    /// Call this once a policy of ours is in force, with its order.
    pub fn keep_only(&mut self, order: u32) -> Result<()> {
        if self.inherited.replace(order) != Some(order) {
            self.drop_unused()?;
        }
        Ok(())
    }

    fn drop_unused(&self) -> Result<()> {
        for order in
            self.pinned.numbered(PREFIX).into_iter().filter(|it| Some(*it) != self.inherited)
        {
            self.pinned.remove(&format!("{PREFIX}{order}"))?;
            sys::set_inner_map(&self.outer, order, None).ok();
        }
        Ok(())
    }
}
