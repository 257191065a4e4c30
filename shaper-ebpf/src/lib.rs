//! The kernel's side of shaper: maps and entry points around the decision in `shaper-common`.
//!
//! `cargo xtask build-ebpf` compiles this into `shaper-datapath/bpf/shaper.o`. For any other target the
//! crate is empty.

#![no_std]
#![cfg(target_arch = "bpf")]
#![feature(asm_experimental_arch)]

mod apply;
mod bypass;
mod context;
mod diagnostics;
mod kernel;
mod metadata;
mod new_bans;
mod notices;
mod programs;
mod records;
mod runtime;
mod socket;
mod steps;
mod testing;
