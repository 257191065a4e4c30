//! The maps that hold the policy and its state, and what a take-over finds of them.

use std::{
    fs,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, IterableMap, Map, MapData, MapInfo, MapType};
use bytemuck::Zeroable;
use shaper_common::{
    abi::{
        compiled_policy::MAX_IMAGE_PAGES,
        counters::{ACCOUNTS_PER_PAGE, Account, MAX_PAGES},
        key::Secret,
    },
    flows::{Set, Tag, Vacancy},
    quota::{self, QuotaSet},
};

use super::{pages::Pages, pins::Pins, programs::Programs, sys};
use crate::{
    datapath::{
        memory::{
            interface_ids::Names,
            region::{Region, Words},
        },
        view::{Memory, now},
    },
    host::folder::names,
    policy::compile::Dimensions,
};

pub const MAPPABLE: u32 = 1 << 10;
const ANY_LENGTH: u32 = 1 << 12;

type Shelves = Array<MapData, [u64; size_of::<QuotaSet>() / 8]>;
type SecretMap = Array<MapData, [[u64; 2]; 6]>;

pub struct Maps {
    pub memory: Memory,
    pub secret: Secret,
    accounts: Pages<Account, { size_of::<Account>() / 8 }>,
    quotas: MapData,
    folder: Option<PathBuf>,
    /// Tables of other sizes, which the programs of an earlier daemon may still be using.
    outgrown: Vec<PathBuf>,
}

/// The pin of each map of the object that has one.
pub fn pinned(pins: &Pins, dimensions: Dimensions) -> Result<Vec<(&'static str, PathBuf)>> {
    let flows = format!("flows-{}", dimensions.sets);
    let maps = [
        ("GENERATION", "generation", MapType::Array, size_of::<u64>(), Some(1)),
        ("IMAGES", "images", MapType::ArrayOfMaps, size_of::<u32>(), Some(MAX_IMAGE_PAGES)),
        ("ACCOUNTS", "accounts", MapType::ArrayOfMaps, size_of::<u32>(), Some(MAX_PAGES)),
        ("QUOTAS", "quotas", MapType::ArrayOfMaps, size_of::<u32>(), Some(32)),
        ("FLOWS", &flows, MapType::Array, size_of::<Set>(), Some(dimensions.sets)),
        ("INTERFACES", "interfaces", MapType::Hash, size_of::<u32>(), None),
    ];
    let checked = maps.into_iter().map(|(map, name, kind, value_size, entries)| {
        let pin = pins.maps().join(name);
        open(&pin, kind, value_size, entries).map(|_| (map, pin))
    });
    checked.collect()
}

/// Opens a pinned map if there is one. aya would take any map for the one that it expects.
pub fn open(
    pin: &Path,
    kind: MapType,
    value_size: usize,
    entries: Option<u32>,
) -> Result<Option<MapData>> {
    if !pin.exists() {
        return Ok(None);
    }
    let info = MapInfo::from_pin(pin).with_context(|| format!("cannot open {}", pin.display()))?;
    let fits = info.map_type()? == kind
        && info.value_size() as usize == value_size
        && entries.is_none_or(|entries| info.max_entries() == entries);
    ensure!(
        fits,
        "{} is not the map that its name says: start afresh with `shaper detach`",
        pin.display()
    );
    Ok(Some(MapData::from_pin(pin)?))
}

impl Maps {
    pub fn new(
        programs: &mut Programs,
        dimensions: Dimensions,
        pins: Option<&Pins>,
    ) -> Result<Self> {
        let folder = pins.map(Pins::maps);
        let sets =
            Arc::new(Region::of_map(&programs.share_map("FLOWS")?, dimensions.sets as usize)?);
        let mut maps = Self {
            memory: Memory { sets, pages: Vec::new(), shelves: None, names: Names::default() },
            secret: secret(folder.as_deref())?,
            accounts: Pages::open(
                programs.share_map("ACCOUNTS")?,
                ACCOUNTS_PER_PAGE,
                folder.clone().map(|folder| (folder, "accounts")),
            )?,
            quotas: programs.share_map("QUOTAS")?,
            folder: folder.clone(),
            outgrown: Vec::new(),
        };
        if let Some(folder) = folder {
            maps.inherit(&folder, dimensions)?;
        }
        maps.grow_to(dimensions.host_accounts())?;
        Ok(maps)
    }

    fn inherit(&mut self, folder: &Path, dimensions: Dimensions) -> Result<()> {
        for name in names(folder) {
            let sets = name.strip_prefix("flows-").and_then(|sets| sets.parse().ok());
            let pin = folder.join(name);
            if let Some(sets) = sets.filter(|sets| *sets != dimensions.sets)
                && let Some(map) = open(&pin, MapType::Array, size_of::<Set>(), Some(sets))?
            {
                carry_over(&Region::of_map(&map, sets as usize)?, &self.memory.sets);
                self.outgrown.push(pin);
            }
        }
        Ok(())
    }

    /// Opens or makes the table of quotas, and copies into it what a table of another size holds.
    pub fn ensure_shelves(&mut self, order: u32) -> Result<()> {
        if self.memory.shelves.is_some() {
            return Ok(());
        }
        let pin =
            |order: u32| self.folder.as_ref().map(|folder| folder.join(format!("shelves-{order}")));
        let pinned = |order: u32| {
            pin(order).map_or(Ok(None), |pin| {
                open(&pin, MapType::Array, size_of::<QuotaSet>(), Some(1 << order))
            })
        };
        if let Some(map) = pinned(order)? {
            self.memory.shelves = Some(Arc::new(Region::of_map(&map, 1 << order)?));
            return Ok(());
        }
        let map = Shelves::create(1 << order, MAPPABLE | ANY_LENGTH)
            .context("the kernel has no room for the quotas; try a smaller max_quota_keys")?;
        let (table, mut outgrown) = (Region::of_map(map.map(), 1 << order)?, Vec::new());
        for other in (0..32).filter(|other| *other != order) {
            if let Some(old) = pinned(other)? {
                carry_quotas_over(&Region::of_map(&old, 1 << other)?, &table);
                outgrown.extend(pin(other));
            }
        }
        sys::set_inner_map(self.quotas.fd().as_fd(), order, map.map().fd().as_fd())?;
        pin(order).map(|pin| map.pin(pin)).transpose()?;
        self.outgrown.append(&mut outgrown);
        self.memory.shelves = Some(Arc::new(table));
        Ok(())
    }

    /// Call this once no program of an earlier daemon is left.
    pub fn drop_outgrown(&mut self) -> Result<()> {
        Ok(self.outgrown.drain(..).try_for_each(fs::remove_file)?)
    }

    /// Adds pages until there are so many accounts.
    pub fn grow_to(&mut self, accounts: u32) -> Result<()> {
        let pages = accounts.div_ceil(ACCOUNTS_PER_PAGE);
        self.accounts.grow_to(pages).context("the kernel has no room for more counters")?;
        self.memory.pages.clone_from(&self.accounts.regions);
        Ok(())
    }
}

pub fn random_secret() -> Result<Secret> {
    let mut secret = Secret::zeroed();
    getrandom::fill(bytemuck::bytes_of_mut(&mut secret))?;
    Ok(secret)
}

/// Flows can be found again only under the secret that they were hashed with.
fn secret(folder: Option<&Path>) -> Result<Secret> {
    let Some(pin) = folder.map(|folder| folder.join("secret")) else { return random_secret() };
    if let Some(map) = open(&pin, MapType::Array, size_of::<Secret>(), Some(1))? {
        return Ok(Secret(SecretMap::try_from(Map::Array(map))?.get(&0, 0)?));
    }
    let (secret, mut map) = (random_secret()?, SecretMap::create(1, 0)?);
    map.set(0, secret.0, 0)?;
    map.pin(pin)?;
    Ok(secret)
}

/// Copies flows into a table of another size, as far as there is room.
fn carry_over(old: &Region<Set>, new: &[Set]) {
    let now = now();
    for (bucket, label) in old.iter().flat_map(|set| set.buckets.iter().zip(&set.labels)) {
        let tag = Tag(bucket.tag.get());
        let set = &new[tag.set_among(new.len() as u32) as usize];
        if tag.0 != 0
            && set.find(tag).is_none()
            && let (Vacancy::Free, way) = set.vacancy(tag, now, 0)
            && let Some(slot) = set.claim(way, tag, || label.get())
        {
            slot.copy_from(bucket);
        }
    }
}

fn carry_quotas_over(old: &Region<QuotaSet>, new: &[QuotaSet]) {
    let now = now();
    for ((tag, usage), label) in
        old.iter().flat_map(|shelf| shelf.tags.iter().zip(&shelf.usages).zip(&shelf.labels))
    {
        let tag = Tag(tag.get());
        let shelves = quota::shelves_of(tag, new.len().ilog2()).map(|index| &new[index as usize]);
        if usage.ends_at.get() > now
            && let Some(slot) = quota::enter(shelves, tag, || label.get(), now, false)
        {
            slot.copy_from(usage);
        }
    }
}
