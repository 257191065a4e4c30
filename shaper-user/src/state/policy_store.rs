//! The running policy and its deadlines, as the next daemon finds them.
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
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use shaper_common::abi::time::{TICKS_PER_NS, Ticks, ticks_in};
use shaper_datapath::host::folder::names;
use shaper_engine::clock::{moment, uptime};
use shaper_policy::{
    Policy, Source,
    check::live::LiveChanges,
    model::{calendar::Moment, container::Containers},
    syntax::{
        fields::Patch,
        files::{File, Files},
    },
};

use super::{
    checked_file::CheckedFile,
    container_store::ContainerStore,
    deadline::{Deadline, this_boot},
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
    /// A digest of the path that the daemon was started with.
    #[serde(default)]
    file: Option<String>,
    /// Version 0.1 saved none, and no notes of live changes either.
    #[serde(default)]
    clock: Option<Clock>,
}

/// When it was saved, so that its deadlines mean the same after a reboot.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Clock {
    boot: u64,
    ticks: Ticks,
    wall: Timestamp,
}

impl Clock {
    fn now() -> Result<Self> {
        let Moment { ticks, wall } = moment();
        Ok(Self { boot: this_boot()?, ticks, wall })
    }

    /// Turns a deadline of that time into one on the clock of `now`.
    fn carry(self, until: Duration, now: Self) -> Duration {
        let [then, moment] = [self, now].map(|Self { ticks, wall, .. }| Moment { ticks, wall });
        let ticks = Deadline::new(ticks_in(until), self.boot, then).ticks(now.boot, moment);
        Duration::from_nanos(ticks / TICKS_PER_NS)
    }
}

#[derive(Serialize, Deserialize)]
struct StoredLayers<P> {
    origin: String,
    policy: P,
    files: Digests,
    #[serde(default)]
    expiries: Expiries,
    #[serde(default)]
    live: LiveChanges,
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
    parent: PathBuf,
    folder: PathBuf,
    /// See [`State::file`].
    started_with: Option<String>,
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
    /// Its daemon was started with the same path as this one, as far as that is known.
    pub is_of_this_file: bool,
    /// Its layers have their [`Layers::live`].
    pub has_notes: bool,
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
        Self::within(run_dir, "state", false)
    }

    /// For a daemon that is started with this policy file.
    pub fn started_with(self, file: Option<&Path>) -> Self {
        Self { started_with: file.map(digest_of_path), ..self }
    }

    pub(super) fn lasting(data_dir: &Path, file: &Path) -> Self {
        Self::within(data_dir, &format!("policy-{}", digest_of_path(file)), true)
    }

    fn within(parent: &Path, name: &str, is_lasting: bool) -> Self {
        let folder = parent.join(name);
        let file = CheckedFile {
            path: folder.join(STATE),
            pending: folder.join(PENDING),
            version: FORMAT_VERSION,
            unchecked_version: (!is_lasting).then_some(FIRST_VERSION),
            is_lasting,
        };
        Self {
            parent: parent.into(),
            started_with: None,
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
        self.load_unless_plain(None, at_hand)
    }

    /// It spares the time to read one of this origin in which no subscriber has been changed.
    pub(super) fn load_unless_plain(
        &self,
        origin: Option<&str>,
        at_hand: &Files,
    ) -> Result<Option<Saved>> {
        let failure = || format!("cannot take over from {}", self.file.path.display());
        let Some(state) = self.file.read::<State<Json>>().with_context(failure)? else {
            return Ok(None);
        };
        let StoredLayers { live, temporary, .. } = &state.layers;
        if origin == Some(&state.layers.origin) && live.is_empty() && temporary.is_empty() {
            return Ok(None);
        }
        let has_notes = state.clock.is_some();
        let is_of_this_file =
            self.started_with.is_some() && (state.file == self.started_with || !has_notes);
        let overdue = state.fallback.as_ref().filter(|(_, deadline)| *deadline <= uptime());
        let origin = overdue.map_or(&state.layers, |(layers, _)| layers).origin.clone();
        let desired = self.desired(state, at_hand).with_context(failure);
        Ok(Some(Saved { origin, desired, is_of_this_file, has_notes }))
    }

    fn desired(&self, state: State<Json>, at_hand: &Files) -> Result<DesiredState> {
        let now = Clock::now()?;
        let read = |mut layers: StoredLayers<Json>| {
            let deadlines = layers
                .temporary
                .iter_mut()
                .map(|it| &mut it.until)
                .chain(layers.expiries.values_mut());
            deadlines.for_each(|until| *until = state.clock.unwrap_or(now).carry(*until, now));
            self.read(layers, at_hand)
        };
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
            (source.restore()?.into(), layers.live.into()),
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
        let DesiredState { layers, fallback, last_command, containers, .. } = desired;
        self.prepare_parts((layers, fallback.as_ref()), last_command.clone(), containers)
    }

    pub(super) fn prepare_layers(&mut self, layers: &Layers) -> Result<Pending<'_>> {
        self.prepare_parts((layers, None), None, &Containers::default())
    }

    fn prepare_parts(
        &mut self,
        (layers, fallback): (&Layers, Option<&(Layers, Duration)>),
        last_command: Option<String>,
        containers: &Containers,
    ) -> Result<Pending<'_>> {
        let (folder, file, clock) =
            (self.folder.clone(), self.started_with.clone(), Some(Clock::now()?));
        let has_containers = !containers.is_empty();
        let mut pending = Pending { store: self, texts: HashSet::new(), has_containers };
        let write = || {
            pending.store.make_folder()?;
            pending.store.containers.prepare(containers)?;
            let fallback = fallback
                .map(|(layers, deadline)| io::Result::Ok((pending.layers(layers)?, *deadline)));
            let (fallback, layers) = (fallback.transpose()?, pending.layers(layers)?);
            pending.store.file.prepare(State { layers, fallback, last_command, file, clock })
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
        set_aside(&self.parent, self.paths(), why)
    }

    pub fn set_containers_aside(&self, why: &Error) -> Error {
        set_aside(&self.parent, [self.containers.path()], why)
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

fn digest_of_path(path: &Path) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(path.as_os_str().as_encoded_bytes()))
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
            live: LiveChanges::clone(&layers.live),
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
                self.store.file.write_pending(file.text.as_bytes())?;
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
