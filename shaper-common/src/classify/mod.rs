//! Packet → the side of the rule or subscriber that it belongs to.

mod axis;
mod metadata;
mod search;
mod side;

pub use self::{
    axis::descend,
    metadata::{Hook, KernelOffsets, MAX_CGROUP_LEVELS, Metadata},
    search::{Match, MatchCache, Search, question, search},
    side::Side,
};
