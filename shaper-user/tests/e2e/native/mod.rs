//! Tests that are too much work for an emulator.

mod abuse;
mod bans;
#[cfg(feature = "fleet")]
mod fleet;
mod floods;
mod quotas;
mod shedding;
mod soak;
mod watching;
