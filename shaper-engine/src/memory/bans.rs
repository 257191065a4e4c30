//! Bans lie in hash maps, which cannot be mapped into memory, so they are read as copies.

use bytemuck::{Pod, Zeroable};
use shaper_common::abi::{
    ban::{Origin, Prefix},
    time::Ticks,
};

/// A copy of a [`Ban`](shaper_common::abi::ban::Ban).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct BanReading {
    pub since: Ticks,
    pub until: Ticks,
    pub rule: u64,
    /// Packets and bytes.
    pub dropped: [u64; 2],
}

pub trait BanLookup: Send + Sync {
    fn get(&self, origin: Origin, prefix: Prefix) -> Option<BanReading>;
}
