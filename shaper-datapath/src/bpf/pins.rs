//! The BPF file system under the run directory, through which maps and links outlive the daemon.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::statfs::{BPF_FS_MAGIC, statfs},
    unistd::getppid,
};
use shaper_common::abi::LAYOUT_VERSION;

use crate::host::folder::{self, names};

const FIRST_LAYOUT: &str = "v1";
/// What an earlier layout's folder is renamed to, so that it goes in one step.
const RETIRED: &str = "retired";

#[derive(Clone, Debug)]
pub struct Pins {
    root: PathBuf,
    /// They lie in a mount that goes with this process.
    pub are_private: bool,
}

impl Pins {
    pub fn find(run_dir: &Path) -> Option<Self> {
        let root = run_dir.join("bpf");
        let is_mounted = statfs(&root).is_ok_and(|it| it.filesystem_type() == BPF_FS_MAGIC);
        is_mounted.then_some(Self { root, are_private: false })
    }

    pub fn find_or_mount(run_dir: &Path) -> Result<Self> {
        if let Some(pins) = Self::find(run_dir) {
            return Ok(pins);
        }
        let root = run_dir.join("bpf");
        folder::make(&root)?;
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        if let Err(error) = mount(Some("shaper"), &root, Some("bpf"), flags, Some("mode=0700")) {
            fs::remove_dir(&root).ok();
            bail!("cannot mount a BPF file system on {}: {}", root.display(), error.desc());
        }
        Ok(Self { root, are_private: has_private_mounts() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Makes the folders, unless there are maps that this version could misread.
    pub fn claim(&self) -> Result<()> {
        let ours = format!("v{LAYOUT_VERSION}");
        let is_unknown = |name: &str| name.starts_with('v') && name != ours && name != FIRST_LAYOUT;
        if let Some(other) = names(&self.root).find(|name| is_unknown(name)) {
            bail!(
                "the limits in force have layout {other}, and this shaper knows only those up to {ours}: \
                 run the newer shaper, or lift them with `shaper detach`"
            );
        }
        fs::remove_dir_all(self.root.join(RETIRED)).ok();
        folder::make(&self.maps())?;
        folder::make(&self.links())
    }

    pub fn maps(&self) -> PathBuf {
        self.root.join(format!("v{LAYOUT_VERSION}"))
    }

    /// The maps of the first release, if it has left any.
    pub fn first_layout(&self) -> Option<PathBuf> {
        Some(self.root.join(FIRST_LAYOUT)).filter(|folder| folder.exists())
    }

    pub fn retire_first_layout(&self) -> Result<()> {
        fs::rename(self.root.join(FIRST_LAYOUT), self.root.join(RETIRED))?;
        Ok(fs::remove_dir_all(self.root.join(RETIRED))?)
    }

    /// Links have no layout, so every version finds them here.
    pub fn links(&self) -> PathBuf {
        self.root.join("links")
    }

    pub fn remove(self) -> Result<()> {
        for name in names(&self.root)
            .filter(|name| name.starts_with('v') || name == "links" || name == RETIRED)
        {
            let folder = self.root.join(name);
            fs::remove_dir_all(&folder)
                .with_context(|| format!("cannot remove {}", folder.display()))?;
        }
        // A daemon that is not root cannot unmount what was mounted for it. That stays, empty.
        if umount2(&self.root, MntFlags::MNT_DETACH).is_ok() {
            fs::remove_dir(&self.root).ok();
        }
        Ok(())
    }
}

/// As under `ip netns exec`. Sandboxes hide process 1, so the parent is asked next.
pub fn has_private_mounts() -> bool {
    let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let outer = of("1").or_else(|| of(&getppid().to_string()));
    outer.is_some() && outer != of("self")
}
