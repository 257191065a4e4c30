//! The kernel's side of shaper: maps and entry points around the decision in `shaper-common`.
//!
//! `cargo xtask build-ebpf` compiles this into `shaper-datapath/bpf/shaper.o`. For any other target the
//! crate is empty.

#![no_std]
#![cfg(target_arch = "bpf")]
#![feature(asm_experimental_arch)]

#[cfg(not(feature = "baselines"))]
mod apply;
#[cfg(feature = "baselines")]
mod baselines;
mod context;
#[cfg(not(feature = "baselines"))]
mod diagnostics;
#[cfg(not(feature = "baselines"))]
mod kernel;
#[cfg(not(feature = "baselines"))]
mod metadata;
#[cfg(not(feature = "baselines"))]
mod notices;
#[cfg(not(feature = "baselines"))]
mod programs;
#[cfg(not(feature = "baselines"))]
mod records;
#[cfg(not(feature = "baselines"))]
mod socket;
#[cfg(not(feature = "baselines"))]
mod steps;
#[cfg(not(feature = "baselines"))]
mod testing;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
