//! The `shaper` program. Dependencies point one way:
//!
//! `cli` → `fleet` → `api` → `daemon` → `report` → `datapath` → `policy`

mod api;
mod cli;
mod daemon;
mod datapath;
#[cfg(feature = "fleet")]
mod fleet;
mod policy;
mod report;
mod simulate;
mod text;

fn main() -> std::process::ExitCode {
    cli::main()
}
