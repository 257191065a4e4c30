//! The CSV files of subscribers.

pub mod columns;
mod header;
pub mod row;
pub mod rows;
mod uneven;
