//! The daemon's side of the [filter](shaper_common::limiter::ban_table) in front of a table of bans.

use std::sync::atomic::{Ordering::SeqCst, fence};

use anyhow::Result;
use aya::maps::MapData;
use shaper_common::abi::{
    ban::{FILTER_WORDS, Origin, Prefix},
    word::Word,
};
use shaper_engine::memory::region::Region;

use super::{
    pinned::{Pinned, Shape},
    sys::{self, MAPPABLE},
};

pub struct BanFilter(Region<[Word; 1]>);

impl BanFilter {
    pub fn open(outer: &MapData, origin: Origin, pinned: &Pinned) -> Result<Self> {
        let (number, len) = (origin as u32, 2 * FILTER_WORDS);
        let install = |map: &MapData| Ok(sys::set_inner_map(outer, number, Some(map))?);
        let (name, shape) = (format!("filters-{number}"), Shape::array::<Word>(len));
        let map = pinned.open_or_create(&name, shape, MAPPABLE, install)?;
        Ok(Self(Region::of_map(map.fd(), len as usize)?))
    }

    pub fn add(&self, prefix: &Prefix) {
        (0..2).for_each(|copy| self.add_to(copy, prefix));
    }

    /// Rids it of the bans that have gone: fills the copy that is not `in_use`, and turns to that.
    /// A ban that the kernel makes meanwhile is in the table before it is in both copies, so it is
    /// either listed, or sets its bits after they were cleared.
    pub fn rebuild(&self, in_use: &Word, list: impl FnOnce() -> Result<Vec<Prefix>>) -> Result<()> {
        let spare = !in_use.get() & 1;
        let words = self.0.as_flattened().chunks(FILTER_WORDS as usize).nth(spare as usize);
        words.into_iter().flatten().for_each(|word| word.set(0));
        fence(SeqCst);
        list()?.iter().for_each(|prefix| self.add_to(spare, prefix));
        in_use.set(spare);
        Ok(())
    }

    fn add_to(&self, copy: u64, prefix: &Prefix) {
        let (index, bits) = prefix.in_filter(copy);
        self.0[index as usize][0].set_bits(bits);
    }
}
