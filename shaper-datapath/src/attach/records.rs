//! What a daemon notes in the run directory about the devices it has changed, for the next one to find.
//!
//! A record is a file whose name is its kind and a device's index, such as `qdisc-7`. It is written
//! ahead of the change that it tells of. The name is also its version: other contents need a new kind.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tracing::warn;

use crate::host::folder::{names, restore};

/// Where the links to the devices' hooks are pinned, under names that start with an index too.
const PINNED_LINKS: &str = "bpf/links";

#[derive(Clone, Copy)]
pub enum Kind {
    /// We made the device's `clsact` qdisc. The file is empty.
    Clsact,
    /// We replaced the device's root qdisc. The file has the netlink message that makes the earlier
    /// one, or nothing if that was the kernel's default.
    Qdisc,
    /// XDP has made the kernel forget that these offloads were wanted. The file has their bits.
    Offloads,
}

impl Kind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Clsact => "clsact-",
            Self::Qdisc => "qdisc-",
            Self::Offloads => "offloads-",
        }
    }

    fn name(self, device: u32) -> String {
        format!("{}{device}", self.prefix())
    }

    fn files(self, run_dir: &Path) -> impl Iterator<Item = (u32, PathBuf)> {
        names(run_dir).filter_map(move |name| {
            Some((name.strip_prefix(self.prefix())?.parse().ok()?, run_dir.join(name)))
        })
    }
}

/// The records of one kind, by device. They are also kept in memory, in case the files vanish.
pub struct Records {
    /// There is none for a namespace that goes with the process.
    run_dir: Option<PathBuf>,
    kind: Kind,
    contents: BTreeMap<u32, Vec<u8>>,
}

impl Records {
    pub fn open(run_dir: Option<&Path>, kind: Kind) -> Self {
        let files = run_dir.into_iter().flat_map(|run_dir| kind.files(run_dir));
        let contents = files.map(|(device, path)| (device, read(&path))).collect();
        Self { contents, run_dir: run_dir.map(Into::into), kind }
    }

    pub fn devices(&self) -> Vec<u32> {
        self.contents.keys().copied().collect()
    }

    pub fn get(&self, device: u32) -> Option<&[u8]> {
        self.contents.get(&device).map(Vec::as_slice)
    }

    pub fn insert(&mut self, device: u32, contents: Vec<u8>) -> Result<()> {
        self.path(device).map(|path| write(&path, &contents)).transpose()?;
        self.contents.insert(device, contents);
        Ok(())
    }

    pub fn remove(&mut self, device: u32) -> Result<()> {
        self.path(device).map(|path| remove(&path)).transpose()?;
        self.contents.remove(&device);
        Ok(())
    }

    /// Writes those again whose files have vanished, and tells whether any had.
    pub fn restore(&self) -> Result<bool> {
        let files = self.contents.iter().map(|(device, it)| (self.kind.name(*device), &it[..]));
        restore(self.run_dir.as_deref(), files, write)
    }

    fn path(&self, device: u32) -> Option<PathBuf> {
        Some(self.run_dir.as_ref()?.join(self.kind.name(device)))
    }
}

/// Removes all that names a device by its index.
pub(super) fn forget_devices(run_dir: &Path) -> Result<()> {
    let links = run_dir.join(PINNED_LINKS);
    let records = [Kind::Clsact, Kind::Qdisc, Kind::Offloads]
        .into_iter()
        .flat_map(|kind| kind.files(run_dir));
    let mut paths = names(&links).map(|name| links.join(name)).chain(records.map(|(_, path)| path));
    paths.try_for_each(|path| remove(&path))
}

/// One that cannot be read gives way to an empty one, since its name still tells of the change.
fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| {
        warn!("cannot read {}, so what it notes is not put back: {error}", path.display());
        if fs::rename(path, path.with_added_extension("unread")).is_ok() {
            write(path, &[]).ok();
        }
        Vec::new()
    })
}

pub(super) fn write(path: &Path, contents: &[u8]) -> Result<()> {
    fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_found_by_kind_and_written_again_when_they_vanish() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        for (name, contents) in [("qdisc-7", "earlier"), ("clsact-8", ""), ("qdisc-x", "")] {
            fs::write(path(name), contents).unwrap();
        }
        let records = Records::open(Some(folder.path()), Kind::Qdisc);
        assert_eq!(records.devices(), [7]);
        assert!(!records.restore().unwrap());

        forget_devices(folder.path()).unwrap();
        assert_eq!(Vec::from_iter(names(folder.path())), ["qdisc-x"]);
        assert!(records.restore().unwrap());
        assert_eq!(fs::read(path("qdisc-7")).unwrap(), b"earlier");
    }

    #[test]
    fn an_unreadable_record_counts_as_empty_and_is_not_in_the_way() {
        let folder = tempfile::tempdir().unwrap();
        // Not even root can read a folder as a file.
        fs::create_dir(folder.path().join("qdisc-7")).unwrap();
        let mut records = Records::open(Some(folder.path()), Kind::Qdisc);
        assert_eq!(records.get(7), Some(&[][..]));
        records.insert(7, b"earlier".into()).unwrap();
        records.remove(7).unwrap();
        assert_eq!(Vec::from_iter(names(folder.path())), ["qdisc-7.unread"]);
    }
}
