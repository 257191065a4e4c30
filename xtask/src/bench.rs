//! Builds the benchmark, and starts each part here or in the VMs.

use anyhow::Result;
use clap::ValueEnum;
use xshell::Shell;

use crate::{build, ebpf, system, vm};

pub const PACKAGES: &[&str] = &[
    "bpftool",
    "chromium",
    "chromium-driver",
    "containernetworking-plugins",
    "ethtool",
    "fonts-dejavu-core",
    "iperf3",
    "iproute2",
    "iptables",
    "iputils-ping",
    "libfaketime",
    "nftables",
    "nginx-light",
    "nsd",
    "rabbitmq-server",
];

const VM_PARTS: [&str; 6] =
    ["delay", "distance", "fair-delay", "window-cake", "adapt-cake", "containers-delay"];

pub fn run(sh: &Shell, arguments: &[String]) -> Result<()> {
    system::install(sh, PACKAGES)?;
    let baselines = ebpf::build(sh, ebpf::Object::Baselines)?;
    let (shaper, bench) = (build::release(sh, "shaper")?, build::bench(sh)?);
    let (options, parts): (Vec<_>, Vec<_>) =
        arguments.iter().map(String::as_str).partition(|it| it.contains('='));
    let (in_vm, native): (Vec<_>, Vec<_>) = parts.iter().partition(|part| VM_PARTS.contains(part));
    if parts.is_empty() || !native.is_empty() {
        system::as_root(sh, &bench)?
            .args([&shaper, &baselines])
            .args(native)
            .args(&options)
            .run()?;
    }
    let in_vm = if parts.is_empty() { VM_PARTS.into() } else { in_vm };
    if in_vm.is_empty() {
        return Ok(());
    }
    let programs = [&bench, &shaper, &baselines].map(|path| path.to_string_lossy());
    let words = programs.iter().map(|it| &**it).chain(in_vm).chain(options);
    let command = Vec::from_iter(words.map(system::quote)).join(" ");
    vm::Kernel::value_variants().iter().try_for_each(|kernel| vm::run(sh, *kernel, &command))
}
