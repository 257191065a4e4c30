//! A policy together with the memory that it runs on. Reading it takes no lock and no system call.

pub mod count;
pub mod machines;
mod revisions;
pub mod usage;
mod whole;

pub use self::whole::View;
