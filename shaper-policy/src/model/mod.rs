//! What a sound policy consists of.

pub mod action;
pub mod adapt;
pub mod ban;
pub mod calendar;
pub mod conditions;
mod connections;
pub mod container;
pub mod fleet;
pub mod interface;
pub mod limits;
pub mod meta;
pub mod nodes;
pub mod owners;
pub mod policy;
pub mod pool;
pub mod roster;
pub mod rule;
pub mod scope;
pub mod settings;
pub mod shedding;
pub mod steps;
pub mod subject;
pub mod subscribers;
pub mod tree;
pub mod unlisted;
