//! Builds the benchmark, and starts each part here or in the VMs.

use anyhow::Result;
use xshell::Shell;

use crate::{arch::Arch, build, ebpf, musl, system, vm};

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
    let (shaper, bench) = (musl::shaper(sh, Arch::NATIVE)?, build::bench(sh)?);
    let (options, parts): (Vec<_>, Vec<_>) =
        arguments.iter().map(String::as_str).partition(|it| it.contains('='));
    let (in_vm, native): (Vec<_>, Vec<_>) = parts.iter().partition(|part| VM_PARTS.contains(part));
    if parts.is_empty() || !native.is_empty() {
        let mut command = system::as_root(sh, "env")?;
        if parts.is_empty() || parts.contains(&"history") {
            let dynamic = build::release(sh, "shaper")?;
            command = command.arg(format!("SHAPER_DYNAMIC={}", dynamic.display()));
        }
        command.arg(&bench).args([&shaper, &baselines]).args(native).args(&options).run()?;
    }
    let in_vm = if parts.is_empty() { VM_PARTS.into() } else { in_vm };
    if in_vm.is_empty() {
        return Ok(());
    }
    let programs = [&bench, &shaper, &baselines].map(|path| path.to_string_lossy());
    let words = programs.iter().map(|it| &**it).chain(in_vm).chain(options);
    let command = Vec::from_iter(words.map(system::quote)).join(" ");
    vm::Kernel::TESTED.iter().try_for_each(|kernel| vm::run(sh, *kernel, &command))
}
