//! The CSV files of subscribers.

pub mod columns;
pub mod rows;
mod uneven;
