//! Tests that are too much work for an emulator.

mod abuse;
mod adapting;
mod bans;
mod bypass;
mod clamping;
mod containers;
#[cfg(feature = "fleet")]
mod dashboard;
#[cfg(feature = "fleet")]
mod fleet;
mod floods;
mod history;
mod isp;
mod many_subscribers;
mod quality;
mod quotas;
mod shedding;
mod show;
mod soak;
mod watching;
mod web;
