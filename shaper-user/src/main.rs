//! The `shaper` program. Dependencies point one way:
//!
//! `cli` → `api` → `daemon` → `report` → `datapath` → `policy`

mod api;
mod cli;
mod daemon;
mod datapath;
mod policy;
mod report;
mod simulate;
mod text;

fn main() -> std::process::ExitCode {
    cli::main()
}
