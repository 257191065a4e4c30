//! Puts the programs on hooks, and queues on devices. `wiring` is the way in.

mod clsact;
mod coverage;
pub mod hook_selection;
mod hooks;
pub mod leftovers;
pub(crate) mod link;
pub(crate) mod neighbours;
pub mod netns_owner;
mod offloads;
mod queue_size;
pub mod queues;
pub mod records;
pub mod site;
#[cfg(test)]
mod tests;
mod warnings;
pub mod wiring;

pub use link::has_tcx;
