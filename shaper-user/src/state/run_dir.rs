//! The folder with a daemon's socket, pins and running policy.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use shaper_datapath::host;

const DEFAULT_PARENT: &str = "/run/shaper";

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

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

    pub(super) fn is_default(&self) -> bool {
        self.0.starts_with(DEFAULT_PARENT)
    }

    /// A folder that still holds pins or a policy stays.
    pub(super) fn remove_if_empty(&self) {
        if fs::remove_dir(&self.0).is_ok() && self.is_default() {
            fs::remove_dir(DEFAULT_PARENT).ok();
        }
    }
}
