//! The ring in which the programs report each ban that they make.

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use bytemuck::pod_read_unaligned;
use shaper_common::abi::ban::{BanIndex, NEW_BANS_BYTES, Prefix};
use shaper_engine::memory::bans::BanReading;

pub struct BanNews {
    ring: RingBuf<MapData>,
    /// [`BanIndex::unreported`] when the whole table was last read.
    unreported: Option<u64>,
}

impl BanNews {
    pub fn new(ring: MapData) -> Result<Self> {
        Ok(Self { ring: Map::RingBuf(ring).try_into()?, unreported: None })
    }

    /// The bans since the last call. It adds `all` only the first time, and after so many bans
    /// that the ring had no room for some.
    pub fn take(
        &mut self,
        index: &BanIndex,
        all: impl FnOnce() -> Result<Vec<(Prefix, BanReading)>>,
    ) -> Result<Vec<(Prefix, BanReading)>> {
        let unreported = Some(index.unreported.get());
        let mut bans = if unreported == self.unreported { Vec::new() } else { all()? };
        self.unreported = unreported;
        // The ring comes last. Otherwise a ban could be given now, be lifted, and be given again.
        let reported = std::iter::from_fn(|| {
            let record = self.ring.next()?;
            let (prefix, ban) = record.split_at(size_of::<Prefix>());
            Some((pod_read_unaligned(prefix), pod_read_unaligned(ban)))
        });
        // A flood can refill the ring as fast as it is read.
        bans.extend(reported.take(NEW_BANS_BYTES / size_of::<(Prefix, BanReading)>()));
        Ok(bans)
    }
}
