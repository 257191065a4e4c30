//! Builds the workspace's programs, and finds them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value as Json;
use xshell::{Shell, cmd};

use crate::{ebpf, system, vm};

const VM_PARTS: [&str; 2] = ["delay", "distance"];

pub const BENCH_PACKAGES: &[&str] =
    &["bpftool", "iperf3", "iproute2", "iptables", "iputils-ping", "nftables", "rabbitmq-server"];

/// The program of one package. Built alone, it shares its dependencies with `cargo install`.
pub fn release(sh: &Shell, package: &str) -> Result<PathBuf> {
    let mut built = executables(sh, &["build", "--release", "--package", package], false)?;
    built.pop().with_context(|| format!("{package} has no program"))
}

pub fn tests(sh: &Shell) -> Result<Vec<PathBuf>> {
    executables(sh, &["test", "--no-run", "--package=shaper-user"], true)
}

fn executables(sh: &Shell, arguments: &[&str], tests: bool) -> Result<Vec<PathBuf>> {
    if cmd!(sh, "cc --version").ignore_stderr().read().is_err() {
        system::install(sh, &["gcc", "libc6-dev"])?;
    }
    let cargo = cmd!(sh, "cargo {arguments...} --locked --message-format=json-render-diagnostics");
    let messages = cargo.read()?;
    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Json>(line).ok());
    let wanted = artifacts.filter(|artifact| artifact["profile"]["test"] == tests);
    Ok(wanted.filter_map(|artifact| artifact["executable"].as_str().map(PathBuf::from)).collect())
}

pub fn bench(sh: &Shell, parts: &[String]) -> Result<()> {
    system::install(sh, BENCH_PACKAGES)?;
    let baselines = ebpf::build(sh, ebpf::Object::Baselines)?;
    let (shaper, bench) = (release(sh, "shaper-user")?, release(sh, "shaper-lab")?);
    let (in_vm, native): (Vec<_>, Vec<_>) =
        parts.iter().map(String::as_str).partition(|part| VM_PARTS.contains(part));
    if parts.is_empty() || !native.is_empty() {
        system::as_root(sh, &bench)?.args([&shaper, &baselines]).args(native).run()?;
    }
    let programs =
        [bench, shaper, baselines].map(|path| vm::quote(&path.to_string_lossy())).join(" ");
    let in_vm = if parts.is_empty() { VM_PARTS.into() } else { in_vm };
    let mut kernels = vm::Kernel::value_variants().iter().filter(|_| !in_vm.is_empty());
    kernels.try_for_each(|kernel| vm::run(sh, *kernel, &format!("{programs} {}", in_vm.join(" "))))
}
