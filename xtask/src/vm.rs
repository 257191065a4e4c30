//! Boots one of Debian's kernels under QEMU, on a throwaway overlay of this machine's files and
//! with no network card. The kernel is unpacked into the cache and never installed.

use std::{
    fs::{Permissions, read_to_string, set_permissions},
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, TempDir, cmd};

use crate::{system, toolchain::cache};

pub const PACKAGES: &[&str] = &["busybox-static", "cpio", "kmod", "qemu-system-x86", "xz-utils"];

/// What it takes to mount the root. The guest loads all others on demand.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernel {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Kernel {
    fn series(self) -> &'static str {
        match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }

    /// Gives the folder that it is unpacked in, and its release.
    pub fn fetch(self, sh: &Shell) -> Result<(PathBuf, String)> {
        let folder = cache()?.join(format!("linux-{}", self.series()));
        if !folder.exists() {
            eprintln!("Linux {} is missing; downloading Debian's build.", self.series());
            system::update_package_lists(sh)?;
            let package = self.package(sh)?;
            let scratch = folder.with_added_extension("partial");
            sh.remove_path(&scratch)?;
            let _in_scratch = sh.push_dir(sh.create_dir(&scratch)?);
            cmd!(sh, "apt-get download -qq -o APT::Sandbox::User=root {package}").quiet().run()?;
            let archive = sh.read_dir(".")?;
            cmd!(sh, "dpkg --extract {archive...} root").quiet().run()?;
            if !sh.path_exists("root/lib") {
                std::os::unix::fs::symlink("usr/lib", scratch.join("root/lib"))?;
            }
            let release = package.trim_start_matches("linux-image-");
            cmd!(sh, "/sbin/depmod --basedir root {release}").quiet().run()?;
            std::fs::rename(scratch.join("root"), &folder)?;
            sh.remove_path(&scratch)?;
        }
        let modules =
            sh.read_dir(folder.join("lib/modules"))?.pop().context("the kernel has no modules")?;
        Ok((folder, modules.file_name().unwrap_or_default().to_string_lossy().into()))
    }

    fn package(self, sh: &Shell) -> Result<String> {
        let series = self.series();
        let metapackages = ["linux-image-amd64".into(), format!("linux-image-{series}-amd64")];
        let dependencies = cmd!(sh, "apt-cache depends {metapackages...}").read()?;
        let mut images =
            dependencies.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        let image = images.find(|name| name.starts_with(&format!("linux-image-{series}.")));
        image
            .map(String::from)
            .with_context(|| format!("apt offers no Linux {series}; Debian 12 has both kernels"))
    }
}

pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Runs a shell command in the guest, with this terminal, and fails if that does.
pub fn run(sh: &Shell, kernel: Kernel, command: &str) -> Result<()> {
    let mut guest = Guest::prepare(sh, kernel, command)?;
    guest.qemu.status()?;
    guest.outcome()
}

/// Runs it on several kernels at once, since a guest mostly keeps only one CPU busy.
pub fn run_side_by_side(sh: &Shell, kernels: &[Kernel], command: &str) -> Result<()> {
    let guests = kernels.iter().map(|kernel| Guest::prepare(sh, *kernel, command));
    let guests = guests.collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(guests.into_iter().map(|it| scope.spawn(|| it.run_labelled())));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a guest's thread panicked"))
    })
}

struct Guest {
    qemu: Command,
    release: String,
    scratch: TempDir,
}

impl Guest {
    fn prepare(sh: &Shell, kernel: Kernel, command: &str) -> Result<Self> {
        system::install(sh, PACKAGES)?;
        let (folder, release) = kernel.fetch(sh)?;
        let scratch = sh.create_temp_dir()?;
        let initramfs = initramfs(sh, scratch.path(), &folder, &release, command)?;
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
            .args([
                "-append",
                "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off nokaslr tsc=reliable",
            ])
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

fn initramfs(
    sh: &Shell,
    scratch: &Path,
    kernel: &Path,
    release: &str,
    command: &str,
) -> Result<PathBuf> {
    let checkout = quote(&sh.current_dir().to_string_lossy());
    let _in_root = sh.push_dir(sh.create_dir(scratch.join("root"))?);
    sh.copy_file("/bin/busybox", "busybox")?;
    let query = cmd!(
        sh,
        "/sbin/modprobe --dirname {kernel} --set-version {release} --show-depends --all {BOOT_MODULES...}"
    );
    let mut loading = String::new();
    for module in
        query.read()?.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim)
    {
        let name = module.rsplit('/').next().unwrap_or(module).trim_end_matches(".xz");
        if !sh.path_exists(name) {
            sh.write_file(
                name,
                cmd!(sh, "xz --decompress --force --stdout {module}").output()?.stdout,
            )?;
            loading += &format!("/busybox insmod /{name}\n");
        }
    }
    let modules = quote(&kernel.join("lib/modules").join(release).to_string_lossy());
    let path = system::SYSTEM_PATH;
    let init = format!(
        "#!/busybox sh
set -e
{loading}/busybox mkdir /host /scratch /new
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs scratch /scratch
/busybox mkdir /scratch/upper /scratch/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /new
/busybox cp /job /new/job
exec /busybox switch_root /new /bin/sh /job
"
    );
    let job = format!(
        "export PATH={path} HOME=/root TERM=xterm-mono
mount -t proc proc /proc && mount -t sysfs sys /sys && mount -t devtmpfs dev /dev && mount -t tmpfs run /run
mkdir -p /lib/modules /run/result /dev/pts && ln -sfn {modules} /lib/modules/{release}
mount -t devpts pts /dev/pts && mount -t 9p -o trans=virtio result /run/result && modprobe tun
cd {checkout} && setsid --ctty --wait sh -c {} </dev/ttyS0 >/dev/ttyS0 2>&1
echo $? >/run/result/status
busybox poweroff -f
",
        quote(command)
    );
    sh.write_file("job", job)?;
    sh.write_file("init", init)?;
    set_permissions(sh.current_dir().join("init"), Permissions::from_mode(0o755))?;
    let archive = scratch.join("initramfs");
    let files = cmd!(sh, "find .").read()?;
    sh.write_file(
        &archive,
        cmd!(sh, "cpio --quiet --create --format=newc").stdin(files).output()?.stdout,
    )?;
    Ok(archive)
}
