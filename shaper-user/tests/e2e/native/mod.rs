//! Tests that are too much work for an emulator.

mod abuse;
