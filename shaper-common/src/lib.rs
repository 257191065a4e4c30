//! The whole decision about a packet, with no I/O: frame → rule → key → bucket → verdict.
//!
//! The eBPF programs, `shaper simulate` and `shaper explain` all run this code. Each brings its own
//! clock and memory as a [`Machine`](decide::Machine). Nothing here allocates or can panic.
//!
//! This crate is a part of the `shaper` program, not a library: it has no interface of its own.

#![no_std]
#![doc(hidden)]
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics), expect(internal_features))]

pub mod abi;
pub mod bucket;
pub mod classify;
pub mod decide;
pub mod flows;
mod meter;
pub mod parse;
pub mod pool;
pub mod queue;
pub mod quota;

/// Version of everything that is pinned in the kernel: the `repr(C)` types of this crate, the hash
/// of a key and the ids of rules. Any change to them needs a new version and a migration.
pub const LAYOUT_VERSION: u32 = 1;
