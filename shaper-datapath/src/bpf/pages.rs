//! An array that grows by pages, which never move. Each is a map of fixed length inside an array of
//! maps, and the kernel inlines a lookup in both.

use std::{sync::Arc, thread};

use anyhow::Result;
use aya::maps::MapData;
use shaper_engine::memory::region::{Paged, Region, Words};

use super::{
    pinned::{Pinned, Shape},
    sys::{self, MAPPABLE},
};

pub struct Pages<T> {
    pub mapped: Paged<T>,
    outer: MapData,
    /// Where the pages start in `outer`.
    offset: u32,
    first: Option<MapData>,
    pinned: Pinned,
    /// What the names of the pins begin with.
    prefix: String,
}

impl<T: Words + Send + Sync> Pages<T> {
    /// Inherits the pages that are pinned.
    pub fn open(
        (outer, offset): (MapData, u32),
        per_page: u32,
        pinned: &Pinned,
        prefix: &str,
    ) -> Result<Self> {
        let (mapped, prefix) = (Paged::new(per_page), format!("{prefix}-"));
        let mut pages = Self { mapped, outer, offset, first: None, pinned: pinned.clone(), prefix };
        while let Some(map) = pinned.open(&pages.name_of_next(), Shape::array::<T>(per_page))? {
            pages.adopt(map)?;
        }
        Ok(pages)
    }

    pub fn is_shorter_than(&self, len: u32) -> bool {
        (self.mapped.pages.len() as u32) < len.div_ceil(self.mapped.per_page())
    }

    pub fn grow_to(&mut self, len: u32) -> Result<()> {
        const AT_ONCE: usize = 64;
        let missing = self.mapped.pages.len() as u32..len.div_ceil(self.mapped.per_page());
        for numbers in Vec::from_iter(missing).chunks(AT_ONCE) {
            let added = side_by_side(numbers.iter().map(|number| || self.add(*number)))?;
            added.into_iter().try_for_each(|page| self.adopt(page))?;
        }
        Ok(())
    }

    /// Returns once every program that is running now has ended. The kernel sees to that whenever an
    /// array of maps is written to, even with what it holds already.
    pub fn wait_for_programs(&self) -> Result<()> {
        self.first.iter().try_for_each(|page| self.insert(0, page))
    }

    fn insert(&self, number: u32, page: &MapData) -> Result<()> {
        Ok(sys::set_inner_map(&self.outer, self.offset + number, Some(page))?)
    }

    fn add(&self, number: u32) -> Result<MapData> {
        let page = sys::create_map(Shape::array::<T>(self.mapped.per_page()), MAPPABLE)?;
        self.insert(number, &page)?;
        Ok(page)
    }

    fn adopt(&mut self, page: MapData) -> Result<()> {
        self.pinned.keep(&self.name_of_next(), &page)?;
        self.mapped
            .pages
            .push(Arc::new(Region::of_map(page.fd(), self.mapped.per_page() as usize)?));
        self.first.get_or_insert(page);
        Ok(())
    }

    fn name_of_next(&self) -> String {
        format!("{}{}", self.prefix, self.mapped.pages.len())
    }
}

/// Each insertion of a page waits for an RCU grace period. Side by side, they wait for the same one.
pub fn side_by_side<T: Send>(
    jobs: impl IntoIterator<Item = impl FnOnce() -> Result<T> + Send>,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(jobs.into_iter().map(|job| scope.spawn(job)));
        threads.into_iter().map(|it| it.join().expect("it does not panic")).collect()
    })
}
