//! The folder with a daemon's socket, pins and running policy.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::unix::{
        fs::{DirBuilderExt, MetadataExt, PermissionsExt},
        net::UnixListener,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use super::netns_owner;
use crate::host;

const DEFAULT_PARENT: &str = "/run/shaper";

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

/// While this lives, no other daemon runs in the folder.
pub struct Lock {
    _folder: File,
    run_dir: RunDir,
    is_ours: bool,
}

impl RunDir {
    pub fn new(chosen: Option<&Path>) -> Result<Self> {
        Ok(Self(match chosen {
            Some(path) => std::path::absolute(path)?.components().collect(),
            None => Path::new(DEFAULT_PARENT).join(format!("net-{}", host::namespace_cookie()?)),
        }))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("shaper.sock")
    }

    pub fn make(&self) -> Result<()> {
        // Others may see whether a daemon is there. The socket and the state are closed to them.
        let made = DirBuilder::new().recursive(true).mode(0o755).create(&self.0);
        made.with_context(|| {
            format!("cannot make {} (choose another folder with --run-dir)", self.0.display())
        })
    }

    pub fn lock(&self) -> Result<Lock> {
        let is_ours = self.0.starts_with(DEFAULT_PARENT) || !self.0.exists();
        loop {
            self.make()?;
            let folder = File::open(&self.0)?;
            match folder.try_lock() {
                Err(TryLockError::WouldBlock) => bail!(
                    "a daemon is running already, in {}: change it with `shaper set` or `shaper apply`, or stop it first",
                    self.0.display()
                ),
                locked => locked?,
            }
            // A daemon that was just leaving may have removed the folder that we have locked.
            if folder.metadata()?.nlink() > 0 {
                let lock = Lock { _folder: folder, run_dir: self.clone(), is_ours };
                return netns_owner::claim(&self.0).map(|()| lock);
            }
        }
    }
}

impl Lock {
    /// Opens the socket under another name first, so that it is never open to others.
    pub fn listen(&self) -> Result<UnixListener> {
        let private = self.run_dir.0.join(".new");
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
        listener.with_context(|| format!("cannot listen on {}", self.run_dir.socket().display()))
    }
}

impl Drop for Lock {
    /// A folder that still holds pins or a policy stays.
    fn drop(&mut self) {
        fs::remove_file(self.run_dir.socket()).ok();
        if self.is_ours
            && fs::remove_dir(&self.run_dir.0).is_ok()
            && self.run_dir.0.starts_with(DEFAULT_PARENT)
        {
            fs::remove_dir(DEFAULT_PARENT).ok();
        }
    }
}
