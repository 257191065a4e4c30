//! Puts the programs on hooks, and queues on devices. `wiring` is the way in.

mod attachment;
mod clsact;
mod coverage;
pub mod hook_selection;
mod hooks;
pub mod leftovers;
mod link;
mod queue_size;
pub mod queues;
pub mod site;
#[cfg(test)]
mod tests;
pub mod unpinned;
mod warnings;
pub mod wiring;
