//! Installs the programs that tests run.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    system,
    toolchain::{cache, lock_cache},
    vm,
};

const PACKAGES: &[&str] = &[
    "binutils",
    "bird2",
    "bpftool",
    "ca-certificates",
    "chromium",
    "chromium-driver",
    "containernetworking-plugins",
    "curl",
    "ethtool",
    "exabgp",
    "fail2ban",
    "fonts-dejavu-core",
    "git",
    "iperf3",
    "iproute2",
    "iputils-ping",
    "libfaketime",
    "nftables",
    "nginx-light",
    "nsd",
    "openssl",
    "prometheus",
    "rabbitmq-server",
    "strace",
    "systemd",
    "tcpdump",
    "tmux",
    "util-linux",
    "wireguard-tools",
];

const RABBITMQ_4: &str = "4.2.5";
const CNI: &str = "1.0.1";

/// What `lint` and `unit` need.
pub fn basics(sh: &Shell) -> Result<()> {
    system::install_compiler(sh)?;
    node(sh)?;
    system::install(sh, &["tzdata"])
}

/// Only the checks of the web page need it.
pub fn node(sh: &Shell) -> Result<()> {
    let is_there = cmd!(sh, "npm --version").ignore_stderr().read().is_ok();
    if is_there { Ok(()) } else { system::install(sh, &["npm"]) }
}

pub fn for_tests(sh: &Shell) -> Result<()> {
    basics(sh)?;
    system::install(sh, PACKAGES)?;
    rabbitmq_4(sh).and(cnitool(sh)).map(drop)
}

pub fn for_vms(sh: &Shell) -> Result<()> {
    system::install(sh, vm::PACKAGES)?;
    vm::Kernel::TESTED.iter().try_for_each(|kernel| kernel.fetch(sh).map(drop))
}

/// Debian 12 has only RabbitMQ 3, so this one takes micromamba. Gives its prefix.
pub fn rabbitmq_4(sh: &Shell) -> Result<Option<PathBuf>> {
    if let Some(prefix) = sh.var_os("SHAPER_RABBITMQ4") {
        return Ok(Some(prefix.into()));
    }
    let without_it = "the tests that need RabbitMQ 4 cannot run";
    from_conda(sh, ["rabbitmq", "rabbitmq-server", RABBITMQ_4], without_it)
}

/// Debian has CNI's plugins, but not its client.
pub fn cnitool(sh: &Shell) -> Result<Option<PathBuf>> {
    if let Some(program) = sh.var_os("SHAPER_CNITOOL") {
        return Ok(Some(program.into()));
    }
    let prefix =
        from_conda(sh, ["cnitool", "cni", CNI], "the tests call the CNI plugins without cnitool")?;
    Ok(prefix.map(|prefix| prefix.join("bin/cnitool")))
}

/// Gives the prefix that it is installed in.
fn from_conda(
    sh: &Shell,
    [name, package, version]: [&str; 3],
    without_it: &str,
) -> Result<Option<PathBuf>> {
    let prefix = cache()?.join(format!("{name}-{version}"));
    let marker = prefix.join("complete");
    let _lock = lock_cache(sh)?;
    if !marker.exists() {
        if cmd!(sh, "micromamba --version").ignore_stderr().read().is_err() {
            eprintln!("With no micromamba, {without_it}.");
            return Ok(None);
        }
        eprintln!("{name} {version} is missing; installing it.");
        sh.remove_path(&prefix)?;
        cmd!(sh, "micromamba create -qy -p {prefix} -c conda-forge {package}={version}")
            .quiet()
            .run()?;
        sh.write_file(marker, "")?;
    }
    Ok(Some(prefix))
}
