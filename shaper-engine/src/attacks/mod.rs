//! Finds out what a flood has in common and what is normal, and tells the kernel. The daemon and
//! `simulate` both run this.

mod aggregate;
mod flood;
mod normal;
mod sample;
mod signatures;
mod tracker;
mod watch;

pub use self::{
    flood::Record,
    normal::Normal,
    tracker::{PERIOD, Tracker},
};
