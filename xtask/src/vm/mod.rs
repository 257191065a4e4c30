//! Boots one of Debian's kernels under QEMU, on a throwaway overlay of this machine's files and
//! with no network card.

mod initramfs;
mod kernel;

use std::{
    fs::read_to_string,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, TempDir, cmd};

use self::initramfs::Init;
pub use self::kernel::Kernel;
use crate::system;

pub const PACKAGES: &[&str] =
    &["busybox-static", "cpio", "e2fsprogs", "kmod", "qemu-system-x86", "systemd", "xz-utils"];

const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off nokaslr tsc=reliable";

/// Runs a shell command in the guest, with this terminal, and fails if that does.
pub fn run(sh: &Shell, kernel: Kernel, command: &str) -> Result<()> {
    let mut guest = Guest::prepare(sh, kernel, Init::Shell, command)?;
    guest.qemu.status()?;
    guest.outcome()
}

/// Runs it on several kernels at once, since a guest mostly keeps only one CPU busy.
pub fn run_side_by_side(sh: &Shell, kernels: &[Kernel], command: &str) -> Result<()> {
    let guests = kernels.iter().map(|kernel| Guest::prepare(sh, *kernel, Init::Shell, command));
    let guests = guests.collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(guests.into_iter().map(|it| scope.spawn(|| it.run_labelled())));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a guest's thread panicked"))
    })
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
        guest.run_labelled()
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
        let initramfs = initramfs::build(sh, scratch.path(), &folder, &release, init, command)?;
        let share = |tag: &str, path: &Path, options: &str| {
            format!(
                "local,mount_tag={tag},path={},security_model=none,multidevs=remap{options}",
                path.display()
            )
        };
        eprintln!("Booting Linux {release}");
        let mut qemu = Command::new("qemu-system-x86_64");
        // Emulation works everywhere; KVM inside another VM may be there and yet hang. With a thread
        // for each CPU, QEMU 7.2 now and then runs stale code after the kernel has patched itself.
        qemu.args(["-accel", "tcg,thread=single", "-cpu", "max", "-smp", "2", "-m", "3G"])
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
            .args(["-append", KERNEL_OPTIONS])
            .arg("-kernel")
            .arg(folder.join(format!("boot/vmlinuz-{release}")))
            .arg("-initrd")
            .arg(initramfs);
        Ok(Self { qemu, release, scratch })
    }

    fn run_labelled(mut self) -> Result<()> {
        let mut qemu = self.qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
            println!("[{}] {}", self.release, String::from_utf8_lossy(&line?).trim_end());
        }
        qemu.wait()?;
        self.outcome()
    }

    fn outcome(&self) -> Result<()> {
        let status = read_to_string(self.scratch.path().join("status"))
            .context("the VM ended before its command did")?;
        let (release, status) = (&self.release, status.trim());
        ensure!(status == "0", "the command failed on Linux {release}, with status {status}");
        Ok(())
    }
}
