//! What a packet has to get through. Each stage is one file with one [`Stage`] in it, and
//! `decide.rs` has their order.

pub mod ban;
pub mod bucket;
pub mod defence;
pub mod fast_path;
pub mod flow;
pub mod fragment;
pub mod job;
pub mod key;
mod member;
pub mod pool;
pub mod queue;
pub mod quota;
mod stage;
pub mod upkeep;

pub use self::stage::{Kind, Phase, Runner, Stage};
