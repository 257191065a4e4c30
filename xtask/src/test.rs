//! Everything that must hold before a change lands.

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{build, dist, ebpf, system, vm};

pub const PACKAGES: &[&str] = &[
    "bpftool",
    "curl",
    "g++",
    "git",
    "iperf3",
    "iproute2",
    "iputils-ping",
    "openssl",
    "prometheus",
    "rabbitmq-server",
    "tmux",
    "tzdata",
    "systemd",
    "util-linux",
    "wireguard-tools",
];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Stage {
    /// rustfmt, clippy, and the committed object against its source
    Lint,
    /// The tests that need no root
    Unit,
    /// The tests that load programs and send traffic, on this kernel
    Kernel,
    /// The same on Debian's kernels, with those that need their modules
    Vm,
    /// The .deb, `cargo install` and `cargo package`
    Packages,
}

pub fn run(sh: &Shell, stages: &[Stage], filter: Option<&str>) -> Result<()> {
    system::install(sh, PACKAGES)?;
    for stage in
        Stage::value_variants().iter().filter(|it| stages.is_empty() || stages.contains(it))
    {
        let start = Instant::now();
        match stage {
            Stage::Lint => lint(sh)?,
            Stage::Unit => cmd!(sh, "cargo test --locked {filter...}").run()?,
            Stage::Kernel => {
                for program in build::tests(sh)? {
                    system::as_root(sh, program)?.args(selection("stock::", filter)).run()?;
                }
            }
            Stage::Vm => in_vms(sh, None, filter)?,
            Stage::Packages => dist::check(sh)?,
        }
        eprintln!("{stage:?} passed in {} s", start.elapsed().as_secs());
    }
    Ok(())
}

pub fn in_vms(sh: &Shell, only: Option<vm::Kernel>, filter: Option<&str>) -> Result<()> {
    system::install(sh, PACKAGES)?;
    let arguments = Vec::from_iter(selection("native::", filter).map(vm::quote)).join(" ");
    let programs = build::tests(sh)?;
    let commands = Vec::from_iter(
        programs.iter().map(|it| format!("{} {arguments}", vm::quote(&it.to_string_lossy()))),
    );
    let kernels = if only.is_some() { only.as_slice() } else { vm::Kernel::value_variants() };
    vm::run_side_by_side(sh, kernels, &commands.join(" && "))
}

/// Tests under `stock::` need modules of Debian's kernels, and those under `native::` are too much
/// work for an emulator. One runs at a time, since some load every CPU.
fn selection<'a>(skipped: &'a str, filter: Option<&'a str>) -> impl Iterator<Item = &'a str> {
    ["--ignored", "--color=never", "--test-threads=1", "--skip", skipped].into_iter().chain(filter)
}

fn lint(sh: &Shell) -> Result<()> {
    for component in ["rustfmt", "clippy"] {
        let subcommand = component.trim_start_matches("rust");
        if cmd!(sh, "cargo {subcommand} --version").ignore_stderr().read().is_err() {
            cmd!(sh, "rustup component add {component}").run()?;
        }
    }
    for manifest in ["Cargo.toml", "fuzz/Cargo.toml"] {
        cmd!(sh, "cargo fmt --manifest-path {manifest} --all --check").run()?;
    }
    cmd!(sh, "cargo clippy --locked --workspace --all-targets -- -Dwarnings").run()?;
    cmd!(sh, "cargo clippy --locked --manifest-path fuzz/Cargo.toml -- -Dwarnings").run()?;
    ebpf::clippy(sh)?;
    ebpf::check_committed(sh)
}
