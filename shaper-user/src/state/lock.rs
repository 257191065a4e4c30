//! Keeps a run directory to one daemon, and gives that daemon its socket.
//!
//! The lock is on a file that only the folder's owner can open, so no other user can take it.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::unix::{
        fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
        net::UnixListener,
    },
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use shaper_datapath::attach::netns_owner;

use super::run_dir::RunDir;

/// While this lives, no other daemon runs in the folder.
pub struct Lock {
    file: File,
    run_dir: RunDir,
    removes_folder: bool,
}

impl Lock {
    pub fn take(run_dir: &RunDir) -> Result<Self> {
        let removes_folder = run_dir.is_default() || !run_dir.path().exists();
        let lock = Self { file: acquire(run_dir)?, run_dir: run_dir.clone(), removes_folder };
        netns_owner::claim(run_dir.path())?;
        Ok(lock)
    }

    /// Makes the folder and takes the lock again if they have vanished. Tells whether they had.
    pub fn restore(&mut self) -> Result<bool> {
        if is_in_place(&self.file, &self.run_dir) {
            return Ok(false);
        }
        self.file = acquire(&self.run_dir)?;
        netns_owner::claim(self.run_dir.path())?;
        Ok(true)
    }

    pub fn has_socket(&self) -> bool {
        self.run_dir.socket().exists()
    }

    /// Opens the socket under another name first, so that it is never open to others.
    pub fn listen(&self) -> Result<UnixListener> {
        let private = self.run_dir.path().join(".new");
        fs::remove_dir_all(&private).ok();
        let bind = || {
            DirBuilder::new().mode(0o700).create(&private)?;
            let socket = private.join("socket");
            let listener = UnixListener::bind(&socket)?;
            fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
            fs::rename(socket, self.run_dir.socket())?;
            std::io::Result::Ok(listener)
        };
        let listener = bind();
        fs::remove_dir_all(&private).ok();
        listener.with_context(|| {
            let socket = self.run_dir.socket();
            format!("cannot listen on {} (choose another folder with --run-dir)", socket.display())
        })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Otherwise what lies there now is another daemon's.
        if is_in_place(&self.file, &self.run_dir) {
            fs::remove_file(self.run_dir.socket()).ok();
            fs::remove_file(path_in(&self.run_dir)).ok();
            if self.removes_folder {
                self.run_dir.remove_if_empty();
            }
        }
    }
}

fn path_in(run_dir: &RunDir) -> PathBuf {
    run_dir.path().join("lock")
}

fn is_in_place(file: &File, run_dir: &RunDir) -> bool {
    let inodes = [file.metadata(), fs::metadata(path_in(run_dir))];
    matches!(inodes.map(|it| it.map(|it| (it.dev(), it.ino()))), [Ok(a), Ok(b)] if a == b)
}

fn acquire(run_dir: &RunDir) -> Result<File> {
    let path = path_in(run_dir);
    loop {
        run_dir.make()?;
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(nix::libc::O_NOFOLLOW)
            .open(&path)
            .with_context(|| {
                let cure = "run this with sudo, or hand the folder over with `shaper prepare`";
                format!("cannot open {} ({cure})", path.display())
            })?;
        // What root leaves here must not lock out the user whose folder it is.
        fchown(&file, Some(fs::metadata(run_dir.path())?.uid()), None).ok();
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "a daemon is running already, in {}: stop it first, or change its limits with `shaper set` or `shaper apply`",
                run_dir.path().display()
            ),
            locked => locked?,
        }
        // A daemon that was just leaving may have removed the file that we have locked.
        if is_in_place(&file, run_dir) {
            return Ok(file);
        }
    }
}
