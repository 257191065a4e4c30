//! The containers, as the next daemon finds them.
//!
//! Their file outlasts a stop, unlike the running policy: a runtime tells of each container only
//! once, so one that was forgotten would stay unlimited for the rest of its life.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use shaper_policy::model::container::{Container, Containers};

use super::checked_file::CheckedFile;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved<C> {
    containers: Vec<C>,
}

pub struct ContainerStore {
    file: CheckedFile,
    /// The last commit had some. A host with no containers has no file.
    has_containers: bool,
}

impl ContainerStore {
    pub fn new(folder: &Path) -> Self {
        let file = CheckedFile {
            path: folder.join("containers.json"),
            pending: folder.join("containers.pending"),
            version: FORMAT_VERSION,
            unchecked_version: None,
            is_lasting: false,
        };
        Self { file, has_containers: false }
    }

    pub fn path(&self) -> PathBuf {
        self.file.path.clone()
    }

    /// Whether the file of the last commit is still there.
    pub fn is_complete(&self) -> bool {
        !self.has_containers || self.file.exists()
    }

    pub fn read(&self) -> Result<Containers> {
        let saved: Option<Saved<Container>> =
            self.file.read().with_context(|| format!("cannot read {}", self.path().display()))?;
        Ok(saved.into_iter().flat_map(|it| it.containers).map(|it| (it.index, it)).collect())
    }

    pub fn prepare(&self, containers: &Containers) -> io::Result<()> {
        if containers.is_empty() {
            return Ok(());
        }
        self.file.prepare(Saved { containers: containers.values().collect() })
    }

    /// `has_containers` tells whether [`Self::prepare`] was given any.
    pub fn commit(&mut self, has_containers: bool) -> io::Result<()> {
        if has_containers {
            self.file.commit()?;
        } else if self.file.exists() {
            fs::remove_file(&self.file.path)?;
        }
        self.has_containers = has_containers;
        Ok(())
    }

    pub fn abandon(&self) {
        self.file.abandon();
    }
}
