//! The state that packets change, as mapped memory.

pub mod counter_allocator;
pub mod interface_ids;
pub mod region;
