//! The hash maps of bans. One that is empty takes 16 MB, so each is made when it is first needed.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use aya::maps::{HashMap, IterableMap, Map, MapData, MapType};
use bytemuck::cast;
use shaper_common::abi::{
    ban::{Ban, BanIndex, Origin, Prefix},
    state::HostState,
    word::Word,
};
use shaper_engine::memory::{
    bans::{BanLookup, BanReading},
    region::Region,
};
use tracing::warn;

use super::{
    ban_filter::BanFilter,
    ban_news::BanNews,
    pinned::{Pinned, Shape},
    pins::Pins,
    sys::{self, NO_PREALLOC},
};

const PREFIX: &str = "bans-";
const NO_ROOM: &str = "the kernel has no room for bans";

struct Table {
    map: HashMap<MapData, [u64; 3], [u64; size_of::<Ban>() / 8]>,
    filter: BanFilter,
    /// How many bans have gone whose bits are still in the filter.
    stale: u32,
}

impl Table {
    fn entries(&self) -> Result<Vec<(Prefix, BanReading)>> {
        sys::entries(self.map.map()).context("cannot read the bans")
    }

    fn rebuild_filter(&mut self, in_use: &Word) -> Result<()> {
        self.stale = 0;
        self.filter.rebuild(in_use, || Ok(self.entries()?.iter().map(|it| it.0).collect()))
    }
}

pub struct BanTables {
    /// Those that hold the tables, and their filters.
    outer: [MapData; 2],
    pinned: Pinned,
    host: Arc<Region<HostState>>,
    /// By origin.
    tables: [Mutex<Option<Table>>; 2],
    news: Mutex<BanNews>,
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
    pub fn open(
        outer: [MapData; 2],
        ring: MapData,
        pinned: &Pinned,
        host: Arc<Region<HostState>>,
    ) -> Result<Self> {
        let news = BanNews::new(ring)?.into();
        let tables = Self { outer, pinned: pinned.clone(), host, tables: Default::default(), news };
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
            let ([tables, filters], (name, shape)) = (&self.outer, pin_of(origin));
            let install = |map: &MapData| Ok(sys::set_inner_map(tables, origin as u32, Some(map))?);
            // The filter goes first, so that it hears of every ban that the kernel makes.
            let filter = BanFilter::open(filters, origin, &self.pinned).context(NO_ROOM)?;
            let map = self.pinned.open_or_create(&name, shape, NO_PREALLOC, install);
            let map = Map::HashMap(map.context(NO_ROOM)?).try_into()?;
            // The last daemon may have left the bits of many bans that have gone.
            let mut opened = Table { map, filter, stale: 0 };
            opened.rebuild_filter(&self.index().filters[origin as usize])?;
            *table = Some(opened);
        }
        Ok(())
    }

    pub fn index(&self) -> &BanIndex {
        &self.host[0].bans
    }

    pub fn all(&self, origin: Origin) -> Result<Vec<(Prefix, BanReading)>> {
        self.table(origin).as_ref().map_or(Ok(Vec::new()), Table::entries)
    }

    /// The bans that the kernel has made since the last call, and now and then all earlier ones too.
    pub fn take_new(&self) -> Result<Vec<(Prefix, BanReading)>> {
        let mut news = self.news.lock().expect("reading the ring does not panic");
        news.take(self.index(), || self.all(Origin::Automatic))
    }

    /// It is in force when this returns.
    pub fn insert(&self, origin: Origin, prefix: Prefix, ban: BanReading) -> Result<()> {
        self.provide(origin)?;
        for table in self.table(origin).iter_mut() {
            table.filter.add(&prefix);
            table
                .map
                .insert(cast::<_, [u64; 3]>(prefix), cast::<_, [u64; 5]>(ban), 0)
                .context("the kernel has refused a ban")?;
        }
        self.index().announce(origin, &prefix);
        Ok(())
    }

    pub fn remove(&self, origin: Origin, prefix: Prefix) {
        for table in self.table(origin).iter_mut() {
            // It can fail only because there is no such ban.
            table.stale += u32::from(table.map.remove(&cast(prefix)).is_ok());
            if table.stale >= origin.capacity() / 4
                && let Err(error) = table.rebuild_filter(&self.index().filters[origin as usize])
            {
                warn!("looking for a packet's ban may get slower: {error:#}");
            }
        }
    }

    fn table(&self, origin: Origin) -> MutexGuard<'_, Option<Table>> {
        self.tables[origin as usize].lock().expect("using a table does not panic")
    }
}

impl BanLookup for BanTables {
    fn get(&self, origin: Origin, prefix: Prefix) -> Option<BanReading> {
        self.table(origin).as_ref()?.map.get(&cast(prefix), 0).ok().map(cast)
    }
}
