//! A defended pool keeps its clients through a flood.

mod challenges;
mod examples;
mod learning;
mod listing;
mod proof;
mod seniority;
mod shared_limits;
pub mod traffic;
