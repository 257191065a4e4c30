//! Everything that is pinned in the kernel, and so outlives the daemon that wrote it: the records,
//! the hash and the ids. There are no decisions here.

pub mod ban;
pub mod bucket;
pub mod compiled_policy;
pub mod connection;
pub mod counters;
pub mod cpu;
pub mod defence;
pub mod flows;
pub mod id;
pub mod key;
pub mod measurement;
pub mod notice;
pub mod quota;
pub mod side;
pub mod state;
pub mod tally;
#[cfg(test)]
mod tests;
pub mod time;
pub mod trie;
pub mod word;

/// A change to anything in this module needs a new version and a migration. `tests.rs` fails until
/// it has one.
pub const LAYOUT_VERSION: u32 = 2;
