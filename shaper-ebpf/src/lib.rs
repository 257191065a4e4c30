//! The kernel's side of shaper: maps and entry points around the decision in `shaper-common`.
//!
//! `cargo xtask build-ebpf` compiles this into `shaper-datapath/bpf/shaper.o`. For any other target the
//! crate is empty.
//!
//! # Writing for the verifier
//!
//! The code has to suit Linux 6.1, so run `cargo xtask vm --kernel 6.1 --filter bytecode::` after a
//! change. It fails unless half of the verifier's budget and a quarter of the stack are left. A
//! policy of plain rules gets a second copy of the source with no features, because the verifier
//! removes code but does not free its registers.
//!
//! - A chain of calls has 512 bytes of stack in all. An entry point takes up to 128, and a slow
//!   step with all that it calls up to 256. Slow steps lie side by side, so more of them take no
//!   more stack.
//! - The build inlines every function that is not marked `inline(never)`.
//! - Only numbers and pointers to plain data pass between global functions, so a job holds indices
//!   and each step looks its records up.
//! - A call costs as much as parsing a frame where the kernel guards against speculative returns.
//!   Lookups in arrays of fixed length are inlined, so the policy and the state lie in pages of
//!   those.
//! - A division by what may be zero is a panic, and a program that can panic is refused. So is one
//!   that copies the unset part of an enum.
//! - The verifier walks a plain loop once for each turn, but a `Machine::repeat` only once. Each
//!   turn of that costs a call.
//! - Give a plain loop a constant bound, and leave it early. With a variable bound, Linux 7.3 took
//!   twice as long to verify the whole program.
//! - The optimiser knows the range of a global function's result and the verifier does not, so hide
//!   an index with `black_box`.
//! - Linux 6.1 refuses some loops that LLVM has not unrolled, such as one over two chained
//!   iterators.
//! - A large assignment becomes a call that copies byte by byte.
//! - Each kind of pointer that a variable may hold multiplies the states to verify, and so does
//!   each known offset.
//! - So does a value whose range decides a later branch, as after `min` or `max`. `unbounded` hides
//!   the range.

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
