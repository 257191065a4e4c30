//! The containers, as the next daemon finds them.
//!
//! Their file outlasts a stop, unlike the running policy: a runtime tells of each container only
//! once, so one that was forgotten would stay unlimited for the rest of its life.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::checksum;
use crate::{
    host::boot_id,
    policy::model::container::{Container, Containers},
};

const FORMAT_VERSION: u32 = 1;
const SAVED: &str = "containers.json";
const PENDING: &str = "containers.pending";

#[derive(Serialize, Deserialize)]
struct Saved<C> {
    version: u32,
    /// The indices of devices mean nothing after a reboot.
    boot: String,
    containers: C,
}

pub fn exists(folder: &Path) -> bool {
    folder.join(SAVED).exists()
}

pub fn read(folder: &Path) -> Result<Containers> {
    let path = folder.join(SAVED);
    let read = || {
        let bytes = fs::read(&path)?;
        checksum::verify(&bytes)?;
        let Saved::<serde_json::Value> { version, boot, containers } =
            serde_json::from_slice(&bytes)?;
        ensure!(version <= FORMAT_VERSION, "it has version {version}, which a newer shaper wrote");
        let containers =
            if boot == boot_id()? { Vec::deserialize(containers)? } else { Vec::new() };
        Ok(containers.into_iter().map(|it: Container| (it.index, it)).collect())
    };
    let failure = || {
        let cure = "remove that file, and they have no limits until they are started again";
        format!("cannot take over the containers of {} ({cure})", path.display())
    };
    if exists(folder) { read().with_context(failure) } else { Ok(Containers::new()) }
}

/// A host with no containers has no file.
pub fn prepare(folder: &Path, containers: &Containers) -> io::Result<()> {
    if containers.is_empty() {
        return Ok(());
    }
    let containers = Vec::from_iter(containers.values());
    let saved = Saved { version: FORMAT_VERSION, boot: boot_id()?, containers };
    fs::write(folder.join(PENDING), checksum::append(serde_json::to_vec(&saved)?))
}

pub fn commit(folder: &Path, has_containers: bool) -> io::Result<()> {
    let saved = folder.join(SAVED);
    if has_containers { fs::rename(folder.join(PENDING), saved) } else { remove(&saved) }
}

pub fn abandon(folder: &Path) {
    remove(&folder.join(PENDING)).ok();
}

fn remove(path: &Path) -> io::Result<()> {
    if path.exists() { fs::remove_file(path) } else { Ok(()) }
}
