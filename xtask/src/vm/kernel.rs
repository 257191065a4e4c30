//! Debian's kernels, and the files that a guest has beside its kernel.

use std::{os::unix::fs::symlink, path::PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use super::debian::{Apt, Debian};
use crate::arch::Arch;

/// What the guest of another processor has, beyond Debian's essential packages.
const FOREIGN_PACKAGES: &[&str] =
    &["apt", "busybox-static", "iproute2", "kmod", "mount", "rpm", "systemd-standalone-sysusers"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernel {
    /// Too old for shaper
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    /// 6.12, with the programs of Debian 13 in place of this machine's, which are under /host
    Arm64,
}

impl Kernel {
    /// Those that the tests run on.
    pub const TESTED: &[Self] = &[Self::V6_1, Self::V6_12];

    fn series(self) -> &'static str {
        match self {
            Self::V5_10 => "5.10",
            Self::V6_1 => "6.1",
            Self::V6_12 | Self::Arm64 => "6.12",
        }
    }

    pub fn debian(self) -> Debian {
        match self {
            Self::V5_10 => Debian { release: "bullseye", arch: Arch::Amd64 },
            Self::V6_1 | Self::V6_12 => Debian { release: "bookworm", arch: Arch::Amd64 },
            Self::Arm64 => Debian { release: "trixie", arch: Arch::Arm64 },
        }
    }

    /// Gives the folder that it is unpacked in, and its release.
    pub fn fetch(self, sh: &Shell) -> Result<(PathBuf, String)> {
        let name = format!("linux-{}-{}", self.series(), self.debian().arch.debian());
        let folder = self.debian().cached(sh, &name, |apt, tree| {
            let package = self.package(apt)?;
            apt.unpack(&package, tree)?;
            if !tree.join("lib").exists() {
                symlink("usr/lib", tree.join("lib"))?;
            }
            let release = package.trim_start_matches("linux-image-");
            Ok(cmd!(sh, "/sbin/depmod --basedir {tree} {release}").quiet().run()?)
        })?;
        let modules =
            sh.read_dir(folder.join("lib/modules"))?.pop().context("the kernel has no modules")?;
        Ok((folder, modules.file_name().unwrap_or_default().to_string_lossy().into()))
    }

    /// The folder that the guest has for its root.
    pub fn root(self, sh: &Shell) -> Result<PathBuf> {
        let debian = self.debian();
        if debian.arch == Arch::NATIVE {
            return Ok("/".into());
        }
        debian.cached(sh, &format!("{}-{}", debian.release, debian.arch.debian()), |apt, tree| {
            apt.bootstrap(FOREIGN_PACKAGES, tree)?;
            ["passwd", "group"].iter().try_for_each(|name| {
                let master = tree.join(format!("usr/share/base-passwd/{name}.master"));
                Ok(sh.copy_file(master, tree.join("etc").join(name))?)
            })
        })
    }

    fn package(self, apt: &Apt) -> Result<String> {
        let (series, arch) = (self.series(), self.debian().arch.debian());
        let metapackages = [format!("linux-image-{arch}"), format!("linux-image-{series}-{arch}")];
        let dependencies = apt.command("apt-cache").arg("depends").args(metapackages).read()?;
        let mut images =
            dependencies.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        let image = images.find(|name| name.starts_with(&format!("linux-image-{series}.")));
        image.map(String::from).with_context(|| format!("Debian offers no Linux {series}"))
    }
}
