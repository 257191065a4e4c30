//! Everything that is pinned in the kernel.

pub mod compiled_policy;
pub mod counters;
pub mod id;
pub mod key;
pub mod tally;
pub mod time;
pub mod word;
