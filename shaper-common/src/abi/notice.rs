//! What the programs tell the daemon.

use bytemuck::{Pod, Zeroable};

use super::key::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Limited,
    Shedding,
    QuotaLow,
    QuotaSpent,
}

impl Topic {
    pub const ALL: [Self; 4] = [Self::Limited, Self::Shedding, Self::QuotaLow, Self::QuotaSpent];
}

/// Something that the daemon would like to hear of, with the packet that brought it about.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Notice {
    pub topic: u32,
    pub side: u32,
    /// The id of a rule or subscriber, or the slot of a pool.
    pub subject: u64,
    pub key: Key,
}
