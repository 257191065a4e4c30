//! The hash maps of bans. One that is empty takes 16 MB, so each is made when it is first needed.

use std::{
    os::fd::AsFd,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context, Result};
use aya::maps::{HashMap, IterableMap, Map, MapData, MapType};
use bytemuck::{Pod, Zeroable, cast};
use shaper_common::abi::{
    ban::{Ban, BanIndex, Origin, Prefix},
    state::HostState,
    time::Ticks,
};

use super::{
    pinned::{Pinned, Shape},
    pins::Pins,
    sys::{self, NO_PREALLOC},
};
use crate::datapath::memory::region::Region;

const PREFIX: &str = "bans-";

/// A copy of a [`Ban`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct BanReading {
    pub since: Ticks,
    pub until: Ticks,
    pub rule: u64,
    /// Packets and bytes.
    pub dropped: [u64; 2],
}

type Table = HashMap<MapData, [u64; 3], [u64; size_of::<Ban>() / 8]>;

pub struct BanTables {
    outer: MapData,
    pinned: Pinned,
    host: Arc<Region<HostState>>,
    /// By origin.
    tables: [Mutex<Option<Table>>; 2],
}

fn pin_of(origin: Origin) -> (String, Shape) {
    let shape = Shape::array::<Ban>(origin.capacity());
    (
        format!("{PREFIX}{}", origin as u32),
        Shape { kind: MapType::Hash, key_size: size_of::<Prefix>(), ..shape },
    )
}

impl BanTables {
    pub fn are_pinned(pins: &Pins) -> bool {
        !Pinned::new(Some(pins.maps())).numbered(PREFIX).is_empty()
    }

    /// Inherits the tables that are pinned.
    pub fn open(outer: MapData, pinned: &Pinned, host: Arc<Region<HostState>>) -> Result<Self> {
        let tables = Self { outer, pinned: pinned.clone(), host, tables: Default::default() };
        for origin in
            Origin::ALL.into_iter().filter(|it| pinned.numbered(PREFIX).contains(&(*it as u32)))
        {
            tables.provide(origin)?;
        }
        Ok(tables)
    }

    /// Makes a table, unless it is there.
    pub fn provide(&self, origin: Origin) -> Result<()> {
        let mut table = self.table(origin);
        if table.is_none() {
            let (name, shape) = pin_of(origin);
            let install = |map: &MapData| {
                Ok(sys::set_inner_map(self.outer.fd().as_fd(), origin as u32, map.fd().as_fd())?)
            };
            let map = self.pinned.open_or_create(&name, shape, NO_PREALLOC, install);
            *table =
                Some(Map::HashMap(map.context("the kernel has no room for bans")?).try_into()?);
        }
        Ok(())
    }

    pub fn index(&self) -> &BanIndex {
        &self.host[0].bans
    }

    pub fn get(&self, origin: Origin, prefix: Prefix) -> Option<BanReading> {
        self.table(origin).as_ref()?.get(&cast(prefix), 0).ok().map(cast)
    }

    pub fn all(&self, origin: Origin) -> Result<Vec<(Prefix, BanReading)>> {
        let entries = self.table(origin).as_ref().map(|table| sys::entries(table.map()));
        Ok(entries.transpose().context("cannot read the bans")?.unwrap_or_default())
    }

    /// It is in force when this returns.
    pub fn insert(&self, origin: Origin, prefix: Prefix, ban: BanReading) -> Result<()> {
        self.provide(origin)?;
        for table in self.table(origin).iter_mut() {
            table
                .insert(cast::<_, [u64; 3]>(prefix), cast::<_, [u64; 5]>(ban), 0)
                .context("the kernel has refused a ban")?;
        }
        self.index().announce(origin, &prefix);
        Ok(())
    }

    pub fn remove(&self, origin: Origin, prefix: Prefix) {
        // It can fail only because there is no such ban.
        self.table(origin).iter_mut().for_each(|table| drop(table.remove(&cast(prefix))));
    }

    fn table(&self, origin: Origin) -> MutexGuard<'_, Option<Table>> {
        self.tables[origin as usize].lock().expect("using a table does not panic")
    }
}
