//! The `shaper` program. Dependencies point one way:
//!
//! `cli`, `cni` → `fleet` → `api` → `daemon` → `state`

mod api;
mod cli;
mod cni;
mod daemon;
#[cfg(feature = "fleet")]
mod fleet;
mod state;

fn main() -> std::process::ExitCode {
    if cni::is_called() { cni::main() } else { cli::main() }
}
