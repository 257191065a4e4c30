//! What shaper tells about itself. These types are the JSON of the API and of `--json`.

pub mod attachment;
pub mod attacks;
pub mod bans;
pub mod changes;
pub mod clamping;
pub mod containers;
pub mod events;
pub mod explain;
pub mod flows;
pub mod key;
pub mod limit;
pub mod live;
pub mod pools;
pub mod quality;
pub mod quotas;
pub mod search;
pub mod show;
pub mod stats;
pub mod status;
pub mod subscribers;
pub mod tokens;
pub mod tree;
pub mod usage;
pub mod warnings;
pub mod worst;

pub use crate::view::count::Count;
