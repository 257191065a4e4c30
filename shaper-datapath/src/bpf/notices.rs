//! What the programs have to tell, from their ring buffer.

use anyhow::Result;
use aya::maps::{Array, Map, MapData, RingBuf};
use shaper_common::abi::notice::Notice;
use tokio::io::unix::AsyncFd;

use super::programs::{Programs, watch_readable};

pub struct Notices {
    ring: AsyncFd<RingBuf<MapData>>,
    budgets: Array<MapData, [u64; 2]>,
}

impl Notices {
    /// Needs a tokio runtime to have been entered.
    pub fn new(programs: &mut Programs) -> Result<Self> {
        let ring = RingBuf::try_from(Map::RingBuf(programs.share_map("NOTICES")?))?;
        Ok(Self {
            ring: watch_readable(ring)?,
            budgets: Map::Array(programs.share_map("NOTICE_BUDGETS")?).try_into()?,
        })
    }

    pub async fn next(&mut self) -> std::io::Result<Notice> {
        loop {
            let mut ready = self.ring.readable_mut().await?;
            if let Some(bytes) = ready.get_inner_mut().next() {
                return Ok(bytemuck::pod_read_unaligned(&bytes));
            }
            ready.clear_ready();
        }
    }

    /// How many the programs have had to leave out so far.
    pub fn lost(&self) -> u64 {
        self.budgets.iter().flatten().map(|[_, lost]| lost).sum()
    }
}
