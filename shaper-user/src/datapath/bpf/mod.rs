//! The eBPF object: its programs, its maps and their pins.

pub mod maps;
pub mod notices;
pub mod pages;
pub mod pins;
pub mod policy_buffers;
pub mod programs;
pub mod sys;
