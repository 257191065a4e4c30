//! Lists cgroups, and tells when that list has gone stale.

use std::{
    fs,
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    sys::{
        inotify::{AddWatchFlags, InitFlags, Inotify},
        statfs::{CGROUP2_SUPER_MAGIC, statfs},
    },
};
use tokio::sync::Notify;

/// The second is for hosts that also have version 1. `ip netns exec` hides both, which leaves the third.
const MOUNTS: [&str; 3] =
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/proc/1/root/sys/fs/cgroup"];

pub struct Hierarchy {
    root: PathBuf,
    inotify: Arc<Inotify>,
}

#[derive(Default)]
pub struct Listing {
    /// The low half of each id, with its path.
    pub cgroups: Vec<(u32, String)>,
    /// The kernel has refused to report changes below some of them.
    pub lacks_watches: bool,
}

impl Hierarchy {
    /// `changed` hears of each cgroup that comes or goes where [`Self::list`] has looked.
    pub fn open(changed: Arc<Notify>) -> Result<Self> {
        let is_v2 =
            |path: &&str| statfs(*path).is_ok_and(|it| it.filesystem_type() == CGROUP2_SUPER_MAGIC);
        let root =
            MOUNTS.into_iter().find(is_v2).context("cgroup v2 is not mounted on /sys/fs/cgroup: mount it, or use no `cgroup` or `unit` in rules")?;
        let inotify =
            Arc::new(Inotify::init(InitFlags::IN_CLOEXEC).context("cannot watch the cgroups")?);
        let events = inotify.clone();
        thread::Builder::new().name("cgroups".into()).spawn(move || {
            while matches!(events.read_events(), Ok(_) | Err(Errno::EINTR)) {
                changed.notify_one();
            }
        })?;
        Ok(Self { root: root.into(), inotify })
    }

    /// The root, and the children of each listed cgroup for which `descend` holds.
    pub fn list(&self, descend: impl Fn(&str) -> bool) -> Listing {
        let root = fs::metadata(&self.root).map(|it| (it.ino() as u32, String::new()));
        let (mut listing, mut pending) = (Listing::default(), Vec::from_iter(root));
        while let Some((id, path)) = pending.pop() {
            let folder = PathBuf::from(format!("{}{path}", self.root.display()));
            if descend(&path) {
                // First, so that no child can slip in between.
                let events = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE;
                listing.lacks_watches |=
                    self.inotify.add_watch(&folder, events) == Err(Errno::ENOSPC);
                pending.extend(children(&folder).map(|(id, name)| (id, format!("{path}/{name}"))));
            }
            listing.cgroups.push((id, if path.is_empty() { "/".into() } else { path }));
        }
        listing.cgroups.sort_unstable();
        listing
    }
}

/// A cgroup may go at any moment, or be closed to us. What lies below it then counts as a part of it.
fn children(folder: &Path) -> impl Iterator<Item = (u32, String)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| (entry.ino() as u32, entry.file_name().to_string_lossy().into()))
}
