//! The `shaper` program. Dependencies point one way:
//!
//! `cli` → `fleet` → `api` → `daemon` → `attacks` → `report` → `datapath` → `state` → `policy`, `host`

mod api;
mod attacks;
mod cli;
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
    cli::main()
}
