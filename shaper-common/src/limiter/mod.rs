//! The algorithms that the stages are made of. Each works on records that it is handed.

pub mod ban_table;
pub mod batch;
pub mod bucket;
pub mod burst;
pub mod challenge;
pub mod change;
pub mod clamp;
pub mod codel;
pub mod connection_table;
pub mod credit;
pub mod datagram;
pub mod fair;
pub mod flood;
pub mod flow_table;
pub mod meter;
pub mod node_table;
mod proof;
pub mod quota_table;
pub mod seniority;
pub mod stamp;
pub mod strikes;
pub mod usage;
