//! The eBPF object: its programs, its maps and their pins.

mod ban_filter;
mod ban_news;
pub mod ban_tables;
pub mod interfaces;
pub mod maps;
pub mod notices;
pub mod pages;
pub mod pinned;
pub mod pins;
pub mod policy_buffers;
pub mod programs;
pub mod quota_table;
mod shape;
pub mod sys;
