//! Boots one of Debian's kernels under QEMU, on a throwaway overlay of this machine's files and
//! with no way to any network.

mod cards;
mod debian;
mod initramfs;
mod kernel;
mod tsc;

use std::{fs::read_to_string, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, TempDir, cmd};

use self::initramfs::Init;
pub use self::kernel::Kernel;
use crate::{arch::Arch, outcome::Outcome, system};

pub const PACKAGES: &[&str] = &[
    "busybox-static",
    "cpio",
    "e2fsprogs",
    "ethtool",
    "iproute2",
    "kmod",
    "qemu-system-x86",
    "systemd",
    "xz-utils",
];

const KERNEL_OPTIONS: &str = "quiet loglevel=1 panic=-1 mitigations=off nokaslr";

/// Where any guest finds a file of this machine, quoted for its shell.
pub fn on_the_host(path: &Path) -> String {
    system::quote(&format!("/host{}", path.display()))
}

/// Runs a shell command in the guest, with this terminal, and fails if that does.
pub fn run(sh: &Shell, kernel: Kernel, command: &str) -> Result<()> {
    let mut guest = Guest::prepare(sh, kernel, Init::Shell, command)?;
    guest.qemu.status()?;
    guest.result()
}

/// Runs a script of tests on each kernel, all at once, since a guest keeps only one CPU busy.
pub fn run_tests(sh: &Shell, scripts: &[(Kernel, String)]) -> Result<Outcome> {
    let guests = scripts.iter().map(|(kernel, it)| Guest::prepare(sh, *kernel, Init::Shell, it));
    let guests = guests.collect::<Result<Vec<_>>>()?;
    Outcome::of_all(
        guests
            .into_iter()
            .map(|mut guest| move || Ok(guest.run_labelled()?.ending_with(guest.result()))),
    )
}

/// Runs each command as a service, with systemd as process 1. The guest reboots after each, and
/// keeps its files until the last has run.
pub fn run_under_systemd(sh: &Shell, kernel: Kernel, commands: &[String]) -> Result<()> {
    system::install(sh, PACKAGES)?;
    let scratch = sh.create_temp_dir()?;
    let disk = scratch.path().join("disk");
    cmd!(sh, "/sbin/mkfs.ext4 -q {disk} 2G").quiet().ignore_stdout().run()?;
    commands.iter().try_for_each(|command| {
        let mut guest = Guest::prepare(sh, kernel, Init::Systemd, command)?;
        guest
            .qemu
            .arg("-drive")
            .arg(format!("file={},format=raw,if=virtio,cache=unsafe", disk.display()));
        guest.run_labelled()?;
        guest.result()
    })
}

struct Guest {
    qemu: Command,
    release: String,
    scratch: TempDir,
}

impl Guest {
    fn prepare(sh: &Shell, kernel: Kernel, init: Init, command: &str) -> Result<Self> {
        system::install(sh, PACKAGES)?;
        let (folder, release) = kernel.fetch(sh)?;
        let scratch = sh.create_temp_dir()?;
        let initramfs = initramfs::build(sh, scratch.path(), kernel, init, command)?;
        let share = |tag: &str, path: &Path, options: &str| {
            format!(
                "local,mount_tag={tag},path={},security_model=none,multidevs=remap{options}",
                path.display()
            )
        };
        eprintln!("Booting Linux {release}");
        let (mut qemu, options) = emulator(sh, kernel.debian().arch)?;
        qemu.args(["-smp", "2", "-m", "3G"])
            .args([
                "-nodefaults",
                "-nic",
                "none",
                "-display",
                "none",
                "-serial",
                "stdio",
                "-no-reboot",
            ])
            .args(["-virtfs", &share("host", Path::new("/"), ",readonly=on")])
            .args(["-virtfs", &share("result", scratch.path(), "")])
            .args(["-append", &format!("{KERNEL_OPTIONS} {options}")])
            .arg("-kernel")
            .arg(folder.join(format!("boot/vmlinuz-{release}")))
            .arg("-initrd")
            .arg(initramfs);
        Ok(Self { qemu, release, scratch })
    }

    fn run_labelled(&mut self) -> Result<Outcome> {
        Ok(Outcome::follow(&mut self.qemu, &format!("[{}] ", self.release))?.0)
    }

    fn result(&self) -> Result<()> {
        let status = read_to_string(self.scratch.path().join("status"))
            .context("the VM ended before its command did")?;
        let (release, status) = (&self.release, status.trim());
        ensure!(status == "0", "the command failed on Linux {release}, with status {status}");
        Ok(())
    }
}

/// Gives it with the options that its kernel needs. Emulation works everywhere; KVM inside another
/// VM may be there and yet hang.
fn emulator(sh: &Shell, arch: Arch) -> Result<(Command, String)> {
    let program = format!("qemu-system-{}", arch.machine());
    match arch {
        Arch::Amd64 => {
            let mut qemu = cards::qemu(sh, &program)?;
            // With a thread for each CPU, QEMU 7.2 now and then runs stale code after the kernel
            // has patched itself.
            qemu.args(["-accel", "tcg,thread=single", "-cpu", "max"]);
            let (cards, tsc) = (cards::KERNEL_OPTION, tsc::kernel_option());
            Ok((qemu, format!("console=ttyS0 tsc=reliable {cards} {tsc}")))
        }
        Arch::Arm64 => {
            system::install(sh, &["qemu-system-arm"])?;
            let mut qemu = Command::from(system::as_root(sh, program)?);
            // Only with a thread each do its CPUs race.
            qemu.args(["-accel", "tcg,thread=multi", "-machine", "virt", "-cpu", "neoverse-n1"]);
            Ok((qemu, "console=ttyAMA0".into()))
        }
    }
}
