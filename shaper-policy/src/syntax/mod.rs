//! Text → values. Nothing here knows what a whole policy is.

pub mod adapt;
pub mod addresses;
pub mod ban;
pub mod csv;
pub mod fields;
pub mod files;
mod glob;
pub mod headers;
pub mod hours;
pub mod keys;
pub mod lists;
pub mod mac;
pub mod meta;
pub mod network;
pub mod percent;
mod pieces;
pub mod problems;
pub mod quantity;
pub mod quota;
pub mod ranges;
pub mod section;
pub mod sections;
pub mod sides;
pub mod tunnel;
pub mod values;
