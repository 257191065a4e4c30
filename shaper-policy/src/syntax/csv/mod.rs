//! The CSV files of subscribers.

pub mod columns;
mod header;
pub mod rows;
mod uneven;
