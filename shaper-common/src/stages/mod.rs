//! What a packet has to get through, one file each. [`pipeline`](crate::pipeline) has their order.
//!
//! A function that takes a [`Run`] is inlined into the pipeline, and mostly just checks a flag. One
//! that takes a machine and a [`Job`](job::Job) is a [slow step](crate::steps), or a part of one.

pub mod ban;
pub mod bucket;
pub mod burst;
pub mod clamp;
pub mod connection;
pub mod defence;
pub mod flow;
pub mod fragment;
pub mod job;
pub mod key;
pub mod link_control;
pub mod measure;
pub mod member;
pub mod plan;
pub mod pool;
pub mod queue;
pub mod quota;
mod run;

pub use self::run::{Answer, Run};
