//! Layout 1, as far as it has to be read. Buckets, labels and tallies have not changed their shape.

use anyhow::{Context, Result};
use aya::maps::{Array, Map};
use bytemuck::Zeroable;
use foldhash::HashMap;
use shaper_common::{
    abi::{
        bucket::{Bucket, Limits, Revision, Stamp},
        compiled_policy::Block,
        flows::{Label, Set},
        id::Id,
        tally::{Streak, Tally},
        word::Word,
    },
    limiter::usage::Reading,
};
use shaper_engine::memory::region::{Paged, Region, Words};

use crate::bpf::{
    pinned::{Pinned, Shape},
    policy_buffers::SharedBlock,
};

const ACCOUNTS_PER_PAGE: u32 = 2048;
const BLOCKS_PER_PAGE: u32 = 256;

/// One side of a rule on one CPU, or of a subscriber or a pool. The tag of the first is its owner's id.
#[repr(C)]
#[derive(Zeroable)]
pub struct Account {
    pub bucket: Bucket,
    pub streak: Streak,
    reserved: Word,
    /// In the order of today's first twelve counters.
    pub tallies: [Tally; 12],
    pub usage: Usage,
}

#[repr(C)]
#[derive(Zeroable)]
pub struct Usage([Word; 4]);

#[repr(C)]
#[derive(Zeroable)]
struct Shelf {
    tags: [Word; 8],
    usages: [Usage; 8],
    labels: [Label; 8],
}

const _: () =
    assert!(size_of::<Account>() == 320 && size_of::<Shelf>() == 704 && size_of::<Set>() == 448);

// SAFETY: it is `repr(C)` and made of words.
unsafe impl Words for Account {}
// SAFETY: so is this.
unsafe impl Words for Shelf {}

impl Account {
    /// Of a pool.
    pub fn signals(&self) -> [&Word; 3] {
        [&self.streak.tag, &self.streak.dropped.packets, &self.streak.dropped.bytes]
    }
}

impl Usage {
    pub fn read(&self) -> Reading {
        let [ends_at, used, granted, schedule] = self.0.each_ref().map(Word::get);
        Reading { used, granted, schedule, ends_at }
    }
}

pub struct State {
    pub cpus: u32,
    pub accounts: Paged<Account>,
    flows: Region<Set>,
    shelves: Option<Region<Shelf>>,
    /// From the fingerprints by which buckets knew the limits of the policy in force.
    revisions: HashMap<u32, Revision>,
}

impl State {
    /// `None` if no policy was ever in force.
    pub fn open(pinned: &Pinned) -> Result<Option<Self>> {
        let Some(map) = pinned.open("generation", Shape::array::<u64>(1))? else { return Ok(None) };
        let generation: u64 = Array::try_from(Map::Array(map))?.get(&0, 0)?;
        if generation == 0 {
            return Ok(None);
        }
        let pages = pages::<SharedBlock>(pinned, "images", BLOCKS_PER_PAGE)?;
        let block = |index: u32| -> Result<Block> {
            let page = index / BLOCKS_PER_PAGE * 2 + generation as u32 % 2;
            let words = pages.get(page * BLOCKS_PER_PAGE + index % BLOCKS_PER_PAGE);
            Ok(words.context("the policy in force is cut short")?.each_ref().map(Word::get))
        };
        let header: [u32; 128] = bytemuck::cast(block(0)?);
        let [cpus, plans, entries, stages, quota_order] =
            [0, 1, 2, 121, 122].map(|field| header[field]);

        // Where limits lie, in words: four plans to a block, or a pool's and those of a spent quota.
        let mut revisions = HashMap::default();
        for index in stages..entries {
            let (block, offsets) =
                (block(index)?, if index < plans { &[0, 9][..] } else { &[1, 17, 33, 49] });
            for &offset in offsets {
                let limits: Limits =
                    *bytemuck::from_bytes(bytemuck::cast_slice(&block[offset..][..7]));
                revisions.insert(limits.revision.0, revision(limits, index < plans && offset == 0));
            }
        }
        revisions.remove(&0);

        // A start that failed may have left a second table, which no packet has charged since.
        let tables = pinned
            .numbered("flows-")
            .into_iter()
            .map(|sets| array::<Set>(pinned, &format!("flows-{sets}"), sets));
        let last_use = |table: &Region<Set>| {
            table.iter().flat_map(|set| &set.buckets).map(Bucket::drained_at).max()
        };
        let flows = tables.collect::<Result<Vec<_>>>()?.into_iter().flatten().max_by_key(last_use);
        Ok(Some(Self {
            cpus,
            accounts: self::pages(pinned, "accounts", ACCOUNTS_PER_PAGE)?,
            flows: flows.context("the flow table is missing")?,
            shelves: array(pinned, &format!("shelves-{quota_order}"), 1 << quota_order)?,
            revisions,
        }))
    }

    pub fn flow_slots(&self) -> impl Iterator<Item = (&Bucket, &Label)> {
        self.flows.iter().flat_map(|set| set.buckets.iter().zip(&set.labels))
    }

    pub fn quota_slots(&self) -> impl Iterator<Item = (u64, &Usage, &Label)> {
        let shelves = self.shelves.iter().flat_map(|table| table.iter());
        shelves.flat_map(|it| {
            (0..8).map(|slot| (it.tags[slot].get(), &it.usages[slot], &it.labels[slot]))
        })
    }

    /// Each rule, subscriber and pool, with its first account.
    pub fn owners(&self) -> impl Iterator<Item = (Id, u32)> {
        let ids = self.accounts.iter().map(|account| Id(account.bucket.tag.get()));
        ids.zip(0..).filter(|(id, _)| id.0 != 0)
    }

    pub fn accounts_per_side(&self, id: Id) -> u32 {
        if id.is_rule() { self.cpus } else { 1 }
    }

    /// `None` if its level was run up under limits that are no longer in force, and so was void.
    pub fn revision_of(&self, bucket: &Bucket) -> Option<Revision> {
        self.revisions.get(&Stamp(bucket.stamp.get()).revision().0).copied()
    }
}

/// A fingerprint was a hash of the limits, plus one if the rule observed, above a bit for a queue.
fn revision(limits: Limits, is_pool: bool) -> Revision {
    let hash =
        xxhash_rust::xxh3::xxh3_64(bytemuck::bytes_of(&Limits { revision: Revision(0), ..limits }));
    let observes = !is_pool && limits.revision.0 >> 1 != (hash as u32) << 1 >> 1;
    let flags = limits.revision.0 & Revision::QUEUE | if observes { Revision::OBSERVED } else { 0 };
    Limits::new(limits.rate, limits.ceiling, flags).revision
}

fn array<T: Words>(pinned: &Pinned, name: &str, len: u32) -> Result<Option<Region<T>>> {
    let map = pinned.open(name, Shape::array::<T>(len))?;
    Ok(map.map(|map| Region::of_map(map.fd(), len as usize)).transpose()?)
}

fn pages<T: Words>(pinned: &Pinned, prefix: &str, per_page: u32) -> Result<Paged<T>> {
    let mut paged = Paged::new(per_page);
    while let Some(page) = array(pinned, &format!("{prefix}-{}", paged.pages.len()), per_page)? {
        paged.pages.push(page.into());
    }
    Ok(paged)
}
