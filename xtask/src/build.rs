//! Builds the workspace's programs, and finds them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value as Json;
use xshell::{Shell, cmd};

use crate::{ebpf, system};

pub const BENCH_PACKAGES: &[&str] = &["bpftool", "iperf3", "iproute2", "iptables", "nftables"];

pub fn release(sh: &Shell, program: &str) -> Result<PathBuf> {
    let mut built =
        executables(sh, &["build", "--release", "--workspace", "--bin", program], false)?;
    built.pop().with_context(|| format!("cargo built no {program}"))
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
    let yardsticks = ebpf::build(sh, ebpf::Object::Yardsticks)?;
    let (shaper, bench) = (release(sh, "shaper")?, release(sh, "bench")?);
    Ok(system::as_root(sh, bench)?.args([shaper, yardsticks]).args(parts).run()?)
}
