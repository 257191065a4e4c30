//! Packet → the side of the rule or subscriber that it belongs to.

mod metadata;
mod search;
mod side;

pub use self::{
    metadata::{Hook, KernelOffsets, MAX_CGROUP_LEVELS, Metadata},
    search::{Match, MatchCache, question, search},
    side::Side,
};
