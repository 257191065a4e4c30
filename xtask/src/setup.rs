//! Installs the programs that tests run.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    system,
    toolchain::{cache, lock_cache},
    vm,
};

const PACKAGES: &[&str] = &[
    "binutils",
    "bpftool",
    "ca-certificates",
    "curl",
    "fail2ban",
    "git",
    "iperf3",
    "iproute2",
    "iputils-ping",
    "libfaketime",
    "nftables",
    "openssl",
    "prometheus",
    "rabbitmq-server",
    "strace",
    "systemd",
    "tmux",
    "util-linux",
    "wireguard-tools",
];

const RABBITMQ_4: &str = "4.2.5";

/// What `lint` and `unit` need.
pub fn basics(sh: &Shell) -> Result<()> {
    system::install_compiler(sh)?;
    system::install(sh, &["tzdata"])
}

pub fn for_tests(sh: &Shell) -> Result<()> {
    basics(sh)?;
    system::install(sh, PACKAGES)?;
    rabbitmq_4(sh).map(drop)
}

pub fn for_vms(sh: &Shell) -> Result<()> {
    system::install(sh, vm::PACKAGES)?;
    vm::Kernel::value_variants().iter().try_for_each(|kernel| kernel.fetch(sh).map(drop))
}

/// Debian 12 has only RabbitMQ 3, so this one takes micromamba. Gives its prefix.
pub fn rabbitmq_4(sh: &Shell) -> Result<Option<PathBuf>> {
    if let Some(prefix) = sh.var_os("SHAPER_RABBITMQ4") {
        return Ok(Some(prefix.into()));
    }
    let prefix = cache()?.join(format!("rabbitmq-{RABBITMQ_4}"));
    let marker = prefix.join("complete");
    let _lock = lock_cache(sh)?;
    if !marker.exists() {
        if cmd!(sh, "micromamba --version").ignore_stderr().read().is_err() {
            eprintln!("With no micromamba, RabbitMQ 3 with the defaults of 4 stands in for 4.");
            return Ok(None);
        }
        eprintln!("RabbitMQ {RABBITMQ_4} is missing; installing it.");
        sh.remove_path(&prefix)?;
        cmd!(sh, "micromamba create -qy -p {prefix} -c conda-forge rabbitmq-server={RABBITMQ_4}")
            .quiet()
            .run()?;
        sh.write_file(marker, "")?;
    }
    Ok(Some(prefix))
}
