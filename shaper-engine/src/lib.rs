//! The decision in user space, and reports on the memory that it runs on. Nothing here loads a
//! program or needs the daemon.
//!
//! `memory` has the tables and `view` a policy on them. `attacks`, `quality` and `adapt` watch a view
//! over time, and `report` tells of all that.

#![doc(hidden)]

pub mod adapt;
pub mod attacks;
pub mod clock;
pub mod history;
pub mod memory;
pub mod quality;
pub mod report;
pub mod simulate;
pub mod text;
pub mod view;
