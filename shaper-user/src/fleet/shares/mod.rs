//! One limit for a whole fleet.
//!
//! **Problem.** The nodes have to divide a rate by their demand, with no leader, with few messages,
//! and so that no fault can lift the limit or starve a node.
//!
//! **Approach.** Each node owns an equal part, which it needs nobody's leave to use. Heartbeats to
//! all tell how many nodes there are. What a node has left unused, it sends as a loan to a queue of
//! the broker. Nodes that want more consume from that queue, and the broker serves them in turn. So
//! each loan is delivered once, and busy nodes get equal shares of what the others leave.
//!
//! **Limits.** Loans are spent a moment after they were saved, which adds to the pool's burst.

mod allocator;
mod credit;
mod driver;
mod message;
mod meter;
mod peers;
mod session;
#[cfg(test)]
mod simulation;
pub mod survey;
#[cfg(test)]
mod tests;

pub use self::driver::run;
