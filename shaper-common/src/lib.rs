//! The whole decision about a packet, with no I/O: frame → rule → stages → ruling.
//!
//! The eBPF programs, `shaper simulate` and `shaper explain` all run this code. Each brings its own
//! clock and memory as a [`Machine`](machine::Machine). Nothing here allocates or can panic.
//!
//! This crate is a part of the `shaper` program, not a library: it has no interface of its own.

#![no_std]
#![doc(hidden)]
#![cfg_attr(
    target_arch = "bpf",
    feature(asm_experimental_arch, core_intrinsics),
    expect(internal_features)
)]

pub mod abi;
pub mod bypass;
pub mod classify;
pub mod features;
pub mod limiter;
pub mod machine;
pub mod parse;
pub mod pipeline;
pub mod rewrite;
pub mod ruling;
pub mod stages;
pub mod steps;
