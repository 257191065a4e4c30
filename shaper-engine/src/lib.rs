//! The decision in user space, and reports on the memory that it runs on. Nothing here loads a
//! program or needs the daemon.
//!
//! Imports point one way: `simulate` → `attacks` → `report` → `view` → `memory`.

#![doc(hidden)]

pub mod attacks;
pub mod clock;
pub mod history;
pub mod memory;
pub mod report;
pub mod simulate;
pub mod text;
pub mod view;
