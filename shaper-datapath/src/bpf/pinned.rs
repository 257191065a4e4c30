//! The maps that outlive the daemon, by name. Each is held as well as pinned, so that it can be
//! pinned again if somebody empties the run directory.
//!
//! | Under `RUN/bpf/v2/` | Contents |
//! |---|---|
//! | `policies-N`, `generation` | two buffers for the compiled policy, and a value that says which of them is active |
//! | `rules-N`, `pools-N` | the buckets of subscribers, pools and rules with `per = "all"`, and the quotas that are not per key |
//! | `counters-P-N` | the counters of each rule and subscriber, in groups of four; `P` is the group's number |
//! | `flows-N` | the flow table, with a bucket for each key; `N` depends on `max_flows` |
//! | `quotas-N` | each key's quota usage; `N` depends on `max_quota_keys` |
//! | `nodes-N` | the fair-share state of keys and flows |
//! | `connections-N` | the table of connections |
//! | `measurements-0` | the latest round trips and resends, on their way to the daemon |
//! | `sources-N` | the source addresses that defended pools have seen |
//! | `defenders-N`, `floods-N` | the counts and learned limits of defended pools; which buckets are flooded, the budgets of challenges, and samples of packets |
//! | `strikes-N` | each source's drops towards `ban_after` |
//! | `filters-N` | the filters that turn most addresses away before the tables of bans |
//! | `bans-0`, `bans-1` | manual bans, and automatic bans |
//! | `policies`, `rules`, `pools`, `counters`, `quotas`, `nodes`, `connections`, `measurements`, `sources`, `defenders`, `floods` | indexes through which the program finds the numbered maps |
//! | `fragments` | what the fragments of each recent datagram have left for each other |
//! | `host`, `cpus`, `interfaces`, `secret` | host-wide state, per-CPU state, the interfaces' ids, and the hash key |
//! | `carried-N` | the progress of a migration, while one is running |
//!
//! Except for `flows-N` and `quotas-N`, `N` numbers the pages of an array that grows on demand.
//! Most are made only when a policy first needs them.

use std::{
    collections::BTreeMap,
    fs,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context, Result, ensure};
use aya::maps::{MapData, MapInfo};

pub use super::shape::Shape;
use super::sys;
use crate::host::folder::{names, restore};

/// With no folder, nothing is pinned and nothing is found.
#[derive(Clone, Default)]
pub struct Pinned {
    folder: Option<PathBuf>,
    held: Arc<Mutex<BTreeMap<String, MapData>>>,
}

pub fn duplicate(map: &MapData) -> Result<MapData> {
    Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
}

impl Pinned {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, held: Arc::default() }
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(name))
    }

    /// The numbers that follow `prefix` in the names of pins.
    pub fn numbered(&self, prefix: &str) -> Vec<u32> {
        let all = self.folder.iter().flat_map(|folder| names(folder));
        all.filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect()
    }

    pub fn open(&self, name: &str, shape: Shape) -> Result<Option<MapData>> {
        self.path(name).filter(|pin| pin.exists()).map(|pin| open(&pin, shape)).transpose()
    }

    /// Opens a map, or else makes it, lets `prepare` see to it, and pins it.
    pub fn open_or_create(
        &self,
        name: &str,
        shape: Shape,
        flags: u32,
        prepare: impl FnOnce(&MapData) -> Result<()>,
    ) -> Result<MapData> {
        let map = match self.open(name, shape)? {
            Some(map) => map,
            None => {
                let map = sys::create_map(shape, flags)?;
                prepare(&map)?;
                map
            }
        };
        self.keep(name, &map)?;
        Ok(map)
    }

    /// Pins a map, unless it is pinned.
    pub fn keep(&self, name: &str, map: &MapData) -> Result<()> {
        let Some(pin) = self.path(name) else { return Ok(()) };
        if !pin.exists() {
            map.pin(pin)?;
        }
        self.held().insert(name.into(), duplicate(map)?);
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        self.held().remove(name);
        Ok(self.path(name).filter(|pin| pin.exists()).map_or(Ok(()), fs::remove_file)?)
    }

    /// Pins the maps again whose pins have vanished, and tells whether any had.
    pub fn restore(&self) -> Result<bool> {
        restore(self.folder.as_deref(), self.held().iter(), |pin, map| Ok(map.pin(pin)?))
    }

    fn held(&self) -> MutexGuard<'_, BTreeMap<String, MapData>> {
        self.held.lock().expect("pinning does not panic")
    }
}

fn open(pin: &Path, shape: Shape) -> Result<MapData> {
    let info = MapInfo::from_pin(pin).with_context(|| format!("cannot open {}", pin.display()))?;
    let fits = info.map_type()? == shape.kind
        && info.value_size() as usize == shape.value_size
        && shape.entries.is_none_or(|entries| info.max_entries() == entries);
    ensure!(
        fits,
        "{} is not the map that its name says: start afresh with `shaper detach`",
        pin.display()
    );
    Ok(MapData::from_pin(pin)?)
}
