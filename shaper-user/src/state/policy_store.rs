//! The running policy and its deadlines, as the next daemon finds them in the run directory.
//!
//! One file is replaced whole at each change. The texts of lists and CSV files lie beside it under
//! their digests, so a change that leaves them alone does not write them again. Nothing is used
//! before its checksum or digest has been verified.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use shaper_datapath::host::folder::names;
use shaper_engine::clock::uptime;
use shaper_policy::{
    Policy, Source,
    model::container::Containers,
    syntax::{
        fields::Patch,
        files::{File, Files},
    },
};

use super::{
    checked_file::CheckedFile,
    container_store::ContainerStore,
    desired::{DesiredState, Expiries, Layers, Temporary},
    unread::set_aside,
};

const FORMAT_VERSION: u32 = 2;
/// It had no checksum and no expiries.
const FIRST_VERSION: u32 = 1;
const STATE: &str = "policy.json";
const PENDING: &str = "pending";

#[derive(Serialize, Deserialize)]
struct State<P> {
    layers: StoredLayers<P>,
    fallback: Option<(StoredLayers<P>, Duration)>,
    last_command: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct StoredLayers<P> {
    origin: String,
    policy: P,
    files: Digests,
    #[serde(default)]
    expiries: Expiries,
    temporary: Vec<StoredTemporary>,
}

#[derive(Serialize, Deserialize)]
struct StoredTemporary {
    name: String,
    patch: Patch,
    files: Digests,
    until: Duration,
}

type Digests = BTreeMap<PathBuf, String>;

pub struct PolicyStore {
    run_dir: PathBuf,
    folder: PathBuf,
    file: CheckedFile,
    /// The texts of the last commit. One that was there before may be damaged, and is written anew.
    written: HashSet<String>,
    /// Until the first commit, the file is the last daemon's.
    has_committed: bool,
    containers: ContainerStore,
}

pub struct Saved {
    /// That of the layers that are due now: see [`Layers::origin`].
    pub origin: String,
    /// Without its containers. It may be unreadable, which a start from another origin need not mind.
    pub desired: Result<DesiredState>,
}

/// A state that is on disk, and not yet the one that counts.
pub struct Pending<'a> {
    store: &'a mut PolicyStore,
    texts: HashSet<String>,
    has_containers: bool,
}

pub fn digest(policy: &Policy) -> String {
    let texts = Vec::from_iter(policy.files.0.values().map(|file| file.digest.to_string()));
    let json = serde_json::to_vec(&(policy, texts)).expect("a policy is plain data");
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&json))
}

impl PolicyStore {
    pub fn new(run_dir: &Path) -> Self {
        let folder = run_dir.join("state");
        let file = CheckedFile {
            path: folder.join(STATE),
            pending: folder.join(PENDING),
            version: FORMAT_VERSION,
            unchecked_version: Some(FIRST_VERSION),
        };
        Self {
            run_dir: run_dir.into(),
            containers: ContainerStore::new(&folder),
            file,
            folder,
            written: HashSet::new(),
            has_committed: false,
        }
    }

    pub fn exists(&self) -> bool {
        self.file.exists()
    }

    /// Whether the files of the last commit are all still there.
    pub fn is_complete(&self) -> bool {
        self.has_committed
            && self.exists()
            && self.written.iter().all(|digest| self.folder.join(digest).exists())
            && self.containers.is_complete()
    }

    /// Those of the last daemon, whatever its policy was and however it has ended.
    pub fn containers(&self) -> Result<Arc<Containers>> {
        self.containers.read().map(Arc::new)
    }

    /// What the last daemon of this boot has left. A text that is damaged is taken from the files
    /// `at_hand`, if one of those has its digest.
    pub fn load(&self, at_hand: &Files) -> Result<Option<Saved>> {
        let failure = || format!("cannot take over from {}", self.file.path.display());
        let Some(state) = self.file.read::<State<Json>>().with_context(failure)? else {
            return Ok(None);
        };
        let overdue = state.fallback.as_ref().filter(|(_, deadline)| *deadline <= uptime());
        let origin = overdue.map_or(&state.layers, |(layers, _)| layers).origin.clone();
        Ok(Some(Saved { origin, desired: self.desired(state, at_hand).with_context(failure) }))
    }

    fn desired(&self, state: State<Json>, at_hand: &Files) -> Result<DesiredState> {
        let read = |layers| self.read(layers, at_hand);
        let fallback =
            state.fallback.map(|(layers, deadline)| anyhow::Ok((read(layers)?, deadline)));
        let (layers, fallback) = (read(state.layers)?, fallback.transpose()?);
        Ok(DesiredState::of(layers, fallback, state.last_command, Arc::default()))
    }

    fn read(&self, layers: StoredLayers<Json>, at_hand: &Files) -> Result<Layers> {
        let text = |digest: &str| {
            let same = || at_hand.0.values().find(|file| name_of(file) == digest).cloned();
            self.text(digest).or_else(|error| same().ok_or(error))
        };
        let files = |digests: Digests| {
            digests
                .into_iter()
                .map(|(path, digest)| Ok((path, text(&digest)?)))
                .collect::<Result<_>>()
                .map(Files)
        };
        let text = Arc::new(toml::to_string(&layers.policy)?.into());
        // With no folder, so that the paths in it stay as they are.
        let source = Source { path: STATE.into(), text, files: files(layers.files)? };
        let temporary = layers.temporary.into_iter().map(|it| {
            Ok(Temporary {
                name: it.name,
                patch: it.patch,
                files: files(it.files)?,
                until: it.until,
            })
        });
        Ok(Layers::new(
            &layers.origin,
            Arc::new(source.restore()?),
            layers.expiries,
            temporary.collect::<Result<_>>()?,
        ))
    }

    fn text(&self, digest: &str) -> Result<Arc<File>> {
        let path = self.folder.join(digest);
        let text = fs::read_to_string(&path);
        let file = File::from(text.with_context(|| format!("cannot read {}", path.display()))?);
        ensure!(name_of(&file) == digest, "{} is damaged: its digest is wrong", path.display());
        Ok(Arc::new(file))
    }

    /// Does all that can fail for want of space.
    pub fn prepare(&mut self, desired: &DesiredState) -> Result<Pending<'_>> {
        let folder = self.folder.clone();
        let has_containers = !desired.containers.is_empty();
        let mut pending = Pending { store: self, texts: HashSet::new(), has_containers };
        let mut write = || {
            pending.store.make_folder()?;
            pending.store.containers.prepare(&desired.containers)?;
            let fallback = desired
                .fallback
                .as_ref()
                .map(|(layers, deadline)| io::Result::Ok((pending.layers(layers)?, *deadline)));
            let (fallback, layers) = (fallback.transpose()?, pending.layers(&desired.layers)?);
            let last_command = desired.last_command.clone();
            pending.store.file.prepare(State { layers, fallback, last_command })
        };
        write().with_context(|| {
            format!(
                "cannot save the policy in {} (check its free space and its owner)",
                folder.display()
            )
        })?;
        Ok(pending)
    }

    /// For a change that leaves the policy as it is.
    pub fn save_containers(&mut self, containers: &Containers) -> Result<()> {
        let prepared = self.make_folder().and_then(|()| self.containers.prepare(containers));
        let saved = prepared.and_then(|()| self.containers.commit(!containers.is_empty()));
        saved.inspect_err(|_| self.containers.abandon()).context("cannot save the containers")
    }

    fn make_folder(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)
    }

    /// All but that of the containers.
    fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let ours = names(&self.folder).filter(|it| it == STATE || it == PENDING || is_digest(it));
        ours.map(|name| self.folder.join(name))
    }

    /// Keeps a policy that cannot be read from the next commit, and adds to `why` where it is.
    pub fn set_policy_aside(&self, why: &Error) -> Error {
        set_aside(&self.run_dir, self.paths(), why)
    }

    pub fn set_containers_aside(&self, why: &Error) -> Error {
        set_aside(&self.run_dir, [self.containers.path()], why)
    }

    /// The containers stay.
    pub fn remove(&self) -> Result<()> {
        for path in self.paths() {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        // It stays if somebody else has files in it.
        fs::remove_dir(&self.folder).ok();
        Ok(())
    }
}

fn name_of(file: &File) -> String {
    format!("{:032x}", file.digest)
}

fn is_digest(name: &str) -> bool {
    name.len() == 32 && u128::from_str_radix(name, 16).is_ok()
}

impl Pending<'_> {
    fn layers<'a>(&mut self, layers: &'a Layers) -> io::Result<StoredLayers<&'a Policy>> {
        let files = self.files(&layers.base.files)?;
        let temporary = layers.temporary.iter().map(|it| {
            Ok(StoredTemporary {
                name: it.name.clone(),
                patch: it.patch.clone(),
                files: self.files(&it.files)?,
                until: it.until,
            })
        });
        Ok(StoredLayers {
            origin: layers.origin.clone(),
            policy: &layers.base,
            files,
            expiries: layers.expiries.clone(),
            temporary: temporary.collect::<io::Result<_>>()?,
        })
    }

    fn files(&mut self, files: &Files) -> io::Result<Digests> {
        let folder = &self.store.folder;
        let digests = files.0.iter().map(|(path, file)| {
            let digest = name_of(file);
            let is_written = self.store.written.contains(&digest) || self.texts.contains(&digest);
            let len = fs::metadata(folder.join(&digest)).ok().map(|it| it.len());
            if !is_written || len != Some(file.text.len() as u64) {
                fs::write(folder.join(PENDING), &file.text)?;
                fs::rename(folder.join(PENDING), folder.join(&digest))?;
            }
            self.texts.insert(digest.clone());
            Ok((path.clone(), digest))
        });
        digests.collect()
    }

    pub fn commit(mut self) -> Result<()> {
        self.store.file.commit().context("cannot save the policy")?;
        self.store.containers.commit(self.has_containers).context("cannot save the containers")?;
        let folder = &self.store.folder;
        (self.store.written, self.store.has_committed) = (std::mem::take(&mut self.texts), true);
        let mut unused =
            names(folder).filter(|name| is_digest(name) && !self.store.written.contains(name));
        Ok(unused.try_for_each(|name| fs::remove_file(folder.join(name)))?)
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.store.file.abandon();
        self.store.containers.abandon();
    }
}
