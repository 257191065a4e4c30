//! Tests that are too much work for an emulator.

mod abuse;
mod quotas;
mod shedding;
mod watching;
