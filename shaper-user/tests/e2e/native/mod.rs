//! Tests that are too much work for an emulator.

mod abuse;
#[cfg(feature = "fleet")]
mod fleet;
mod quotas;
mod shedding;
mod soak;
mod watching;
