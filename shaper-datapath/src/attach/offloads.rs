//! Gives a device back the offloads, such as LRO, that XDP has cost it.
//!
//! A driver turns them off for native XDP, and may leave them off until it is next asked. For generic
//! XDP the kernel also forgets that they were wanted, so a record keeps that.

use std::path::Path;

use anyhow::Result;
use tracing::warn;

use super::records::{Kind, Records};
use crate::host::{
    self,
    driver::{self, Offloads},
    netlink::Netlink,
};

pub struct LostOffloads {
    pub records: Records,
}

impl LostOffloads {
    pub fn open(run_dir: Option<&Path>) -> Self {
        Self { records: Records::open(run_dir, Kind::Offloads) }
    }

    /// Notes which of those that were asked for `before` no longer are.
    pub fn note(&mut self, device: u32, before: Offloads) -> Result<()> {
        match before & !driver::requested_offloads(device).unwrap_or(before) {
            0 => Ok(()),
            lost => self.records.insert(device, lost.to_ne_bytes().into()),
        }
    }

    pub fn give_back(&mut self, netlink: &Netlink, index: u32) -> Result<()> {
        if let Some(device) = netlink.device_at(index)? {
            let record = self.records.get(index).and_then(|bytes| bytes.try_into().ok());
            // Packets that LRO has merged cannot be forwarded, so the kernel turns it off for that too.
            let forwards = device.master.is_some() || host::is_router();
            let lost = record.filter(|_| !forwards).map_or(0, Offloads::from_ne_bytes);
            if let Err(error) = driver::request_offloads(index, lost) {
                warn!("cannot give {} its offloads back: {error}", device.name);
            }
        }
        self.records.remove(index)
    }
}
