//! Packet → the side of the rule or subscriber that it belongs to.

mod axis;
mod matched;
mod metadata;
pub mod score;
pub mod search;

pub use self::{
    axis::{Cell, descend, value},
    matched::Matched,
    metadata::{Hook, KernelOffsets, MAX_CGROUP_LEVELS, Metadata, Tunnel, find_tunnel},
    search::{Match, MatchCache, Search, question},
};
