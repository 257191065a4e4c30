//! Finds out what a flood has in common, and tells the kernel. The daemon and `simulate` both run this.

mod aggregate;
mod tracker;

pub use self::tracker::{PERIOD, Tracker};
