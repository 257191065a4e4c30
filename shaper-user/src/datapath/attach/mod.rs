//! Puts the programs on hooks, and queues on devices.

pub mod clsact;
pub mod hook_selection;
pub mod hooks;
pub mod leftovers;
pub mod queues;
pub mod wiring;
