//! Tests that need modules of a distribution's kernel. `cargo xtask vm` runs them.

mod bypass;
mod cards;
mod containers;
mod delay;
mod devices;
mod neighbours;
mod upgrade;
