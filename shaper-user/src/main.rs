//! The `shaper` program. Dependencies point one way:
//!
//! `cli`, `cni` → `fleet` → `api` → `daemon` → `attacks` → `report` → `datapath` → `state` → `policy`, `host`

mod api;
mod attacks;
mod cli;
mod cni;
mod daemon;
mod datapath;
#[cfg(feature = "fleet")]
mod fleet;
mod host;
mod policy;
mod report;
mod simulate;
mod state;
mod text;

fn main() -> std::process::ExitCode {
    if cni::is_called() { cni::main() } else { cli::main() }
}
