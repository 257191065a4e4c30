//! Text → values. Nothing here knows what a whole policy is.

pub mod addresses;
pub mod csv;
pub mod fields;
pub mod files;
pub mod percent;
pub mod problems;
pub mod quantity;
pub mod quota;
pub mod ranges;
pub mod section;
pub mod values;
