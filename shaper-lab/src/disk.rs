//! A file system that a test can fill.

use std::{fs, io, path::PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};

pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(folder: PathBuf, bytes: u64) -> Self {
        fs::create_dir(&folder).unwrap();
        let size = format!("size={bytes}");
        mount(Some("small"), &folder, Some("tmpfs"), MsFlags::empty(), Some(&*size)).unwrap();
        Self(folder)
    }

    pub fn fill(&self) {
        let mut filler = fs::File::create(self.0.join("filler")).unwrap();
        let refusal = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::StorageFull);
    }

    pub fn empty(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        umount2(&self.0, MntFlags::MNT_DETACH).ok();
    }
}
