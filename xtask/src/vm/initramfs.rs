//! What a guest does from the start of its kernel to the end of its command.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::{Kernel, on_the_host};
use crate::system::{SYSTEM_PATH, quote, root};

/// Runs the command once the system is up.
const JOB_UNIT: &str = "[Unit]
After=multi-user.target
SuccessAction=reboot
FailureAction=reboot
[Service]
Type=oneshot
ExecStart=/bin/sh /job
TimeoutStartSec=20min
StandardOutput=tty
TTYPath=/dev/ttyS0
";
/// The guest needs no login on its console and no housekeeping, which would empty `/tmp`.
const MASKED_UNITS: &str =
    "getty.target ldconfig.service systemd-tmpfiles-setup.service timers.target";

/// Process 1.
#[derive(Clone, Copy)]
pub enum Init {
    /// What the guest writes lies in its memory.
    Shell,
    /// What the guest writes lies on its disk.
    Systemd,
}

impl Init {
    /// What it takes to mount the root. The guest loads all others on demand.
    fn modules(self) -> Vec<&'static str> {
        let disk: &[_] = match self {
            Self::Shell => &[],
            Self::Systemd => &["virtio_blk", "crc32c_generic", "ext4"],
        };
        [&["virtio_pci", "9pnet_virtio", "9p", "overlay"], disk].concat()
    }

    fn mount_scratch(self) -> &'static str {
        match self {
            Self::Shell => "-t tmpfs scratch",
            Self::Systemd => "-t ext4 /dev/vda",
        }
    }

    fn start(self) -> String {
        match self {
            Self::Shell => "console=/dev/$(cat /sys/class/tty/console/active)
setsid --ctty --wait sh /job <$console >$console 2>&1
busybox poweroff -f"
                .into(),
            Self::Systemd => format!(
                "if [ ! -e /etc/systemd/system/job.service ]; then
    # None of this machine's services and mounts belongs in the guest, which is no container.
    rm -rf /etc/systemd/system /etc/rc?.d /etc/fstab /.dockerenv
    mkdir -p /etc/systemd/system/graphical.target.wants && cd /etc/systemd/system
    printf %s {unit} >job.service && ln -s ../job.service graphical.target.wants
    for unit in {MASKED_UNITS}; do ln -s /dev/null $unit; done
    # With no id it would be a first boot, which enables every unit.
    tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
fi
exec /lib/systemd/systemd --unit=graphical.target",
                unit = quote(JOB_UNIT)
            ),
        }
    }
}

pub fn build(
    sh: &Shell,
    scratch: &Path,
    kernel: Kernel,
    init: Init,
    command: &str,
) -> Result<PathBuf> {
    let (files, (kernel, release)) = (kernel.root(sh)?, kernel.fetch(sh)?);
    let _in_tree = sh.push_dir(sh.create_dir(scratch.join("root"))?);
    sh.copy_file(files.join("bin/busybox"), "busybox")?;
    let loading = copy_modules(sh, &kernel, &release, init)?;
    let (mount_scratch, files) = (init.mount_scratch(), on_the_host(&files));
    let mount_root = format!(
        "#!/busybox sh
set -e
{loading}/busybox mkdir -p /dev /host /scratch /new
/busybox mount -t devtmpfs dev /dev
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount {mount_scratch} /scratch
/busybox mkdir -p /scratch/upper /scratch/work
/busybox mount -t overlay -o lowerdir={files},upperdir=/scratch/upper,workdir=/scratch/work root /new
/busybox mkdir -p /new/host && /busybox mount --bind /host /new/host
/busybox cp /boot.sh /job /new
exec /busybox switch_root /new /bin/sh /boot.sh
"
    );
    let (modules, start) = (on_the_host(&kernel.join("lib/modules").join(&release)), init.start());
    let boot = format!(
        "export PATH={SYSTEM_PATH}
mount -t proc proc /proc && mount -t sysfs sys /sys && mount -t devtmpfs dev /dev && mount -t tmpfs -o mode=755 run /run
mkdir -p /lib/modules /run/result /dev/pts && ln -sfn {modules} /lib/modules/{release}
mount -t devpts pts /dev/pts && mount -t 9p -o trans=virtio result /run/result && modprobe tun
{start}
"
    );
    let (checkout, command) = (quote(&root().to_string_lossy()), quote(command));
    let job = format!(
        "export PATH={SYSTEM_PATH} HOME=/root TERM=xterm-mono
mkdir -p {checkout} && cd {checkout} && sh -c {command}
echo $? >/run/result/status
"
    );
    for (name, script) in [("init", mount_root), ("boot.sh", boot), ("job", job)] {
        sh.write_file(name, script)?;
    }
    cmd!(sh, "chmod 755 init").quiet().run()?;
    let (archive, files) = (scratch.join("initramfs"), cmd!(sh, "find .").read()?);
    let cpio = cmd!(sh, "cpio --quiet --create --format=newc").stdin(files).output()?;
    sh.write_file(&archive, cpio.stdout)?;
    Ok(archive)
}

/// Gives the commands that load them.
fn copy_modules(sh: &Shell, kernel: &Path, release: &str, init: Init) -> Result<String> {
    let (wanted, mut loading) = (init.modules(), String::new());
    let query = cmd!(
        sh,
        "/sbin/modprobe --dirname {kernel} --set-version {release} --show-depends --all {wanted...}"
    );
    for module in
        query.read()?.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim)
    {
        let name = module.rsplit('/').next().unwrap_or(module).trim_end_matches(".xz");
        if !sh.path_exists(name) {
            let unpacked = cmd!(sh, "xz --decompress --force --stdout {module}").output()?;
            sh.write_file(name, unpacked.stdout)?;
            loading += &format!("/busybox insmod /{name}\n");
        }
    }
    Ok(loading)
}
