//! The state that packets change, as mapped memory.

pub mod bans;
pub mod names;
pub mod region;
pub mod slot_allocator;
mod tables;

pub use self::tables::{Lengths, Memory, random_secret};
