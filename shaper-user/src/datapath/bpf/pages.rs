//! An array that grows by pages, which never move. Each is a map of fixed length inside an array of
//! maps, and the kernel inlines a lookup in both.

use std::{os::fd::AsFd, path::PathBuf, sync::Arc, thread};

use anyhow::Result;
use aya::maps::{Array, IterableMap, MapData, MapType};

use super::{
    maps::{MAPPABLE, open},
    sys,
};
use crate::datapath::memory::region::{Region, Words};

/// `WORDS` is the size of a `T`.
pub struct Pages<T, const WORDS: usize> {
    pub regions: Vec<Arc<Region<T>>>,
    outer: MapData,
    first: Option<MapData>,
    items_per_page: u32,
    /// The folder of the pins, and what their names begin with.
    pins: Option<(PathBuf, &'static str)>,
}

impl<T: Words + Send + Sync, const WORDS: usize> Pages<T, WORDS> {
    /// Inherits the pages that are pinned.
    pub fn open(
        outer: MapData,
        items_per_page: u32,
        pins: Option<(PathBuf, &'static str)>,
    ) -> Result<Self> {
        const { assert!(size_of::<T>() == WORDS * 8) };
        let mut pages = Self { regions: Vec::new(), outer, first: None, items_per_page, pins };
        while let Some(pin) = pages.pin_of_next()
            && let Some(map) = open(&pin, MapType::Array, size_of::<T>(), Some(items_per_page))?
        {
            pages.adopt(&map)?;
        }
        Ok(pages)
    }

    pub fn grow_to(&mut self, pages: u32) -> Result<()> {
        const AT_ONCE: usize = 64;
        for numbers in Vec::from_iter(self.regions.len() as u32..pages).chunks(AT_ONCE) {
            // Each insertion waits for an RCU grace period. Side by side, they wait for the same one.
            let added: Result<Vec<_>> = thread::scope(|scope| {
                let threads =
                    Vec::from_iter(numbers.iter().map(|it| scope.spawn(|| self.add(*it))));
                threads.into_iter().map(|it| it.join().expect("it does not panic")).collect()
            });
            for page in added? {
                self.pin_of_next().map(|pin| page.map().pin(pin)).transpose()?;
                self.adopt(page.map())?;
            }
        }
        Ok(())
    }

    /// Returns once every program that is running now has ended. The kernel sees to that whenever an
    /// array of maps is written to, even with what it holds already.
    pub fn wait_for_programs(&self) -> Result<()> {
        self.first.iter().try_for_each(|page| self.insert(0, page))
    }

    fn insert(&self, number: u32, page: &MapData) -> Result<()> {
        Ok(sys::set_inner_map(self.outer.fd().as_fd(), number, page.fd().as_fd())?)
    }

    fn add(&self, number: u32) -> Result<Array<MapData, [u64; WORDS]>> {
        let page = Array::create(self.items_per_page, MAPPABLE)?;
        self.insert(number, page.map())?;
        Ok(page)
    }

    fn adopt(&mut self, page: &MapData) -> Result<()> {
        self.regions.push(Arc::new(Region::of_map(page, self.items_per_page as usize)?));
        if self.first.is_none() {
            self.first = Some(MapData::from_fd(page.fd().as_fd().try_clone_to_owned()?)?);
        }
        Ok(())
    }

    fn pin_of_next(&self) -> Option<PathBuf> {
        self.pins
            .as_ref()
            .map(|(folder, name)| folder.join(format!("{name}-{}", self.regions.len())))
    }
}
