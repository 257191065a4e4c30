//! Debian's kernels. Each is unpacked into the cache, and never installed.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    system,
    toolchain::{cache, lock_cache},
};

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
        let _lock = lock_cache(sh)?;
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
