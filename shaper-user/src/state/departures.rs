//! What the history has yet to take, and the kernel no longer tells: the last counts of those who have
//! left the policy. The file lies beside the pins, so it outlives a crash as they do, and a change of
//! policy never waits for the data directory.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use shaper_engine::history::{Label, Row};
use xxhash_rust::xxh3::xxh3_64;

const FORMAT_VERSION: u8 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Departures {
    /// The maps that all of this is about.
    pub maps: u64,
    /// What the first release had counted when its maps were taken over.
    pub inherited: Vec<Row>,
    /// Oldest first.
    pub list: Vec<Departure>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Departure {
    /// No other has it.
    pub tag: u64,
    pub last: Row,
    pub label: Option<Label>,
    /// Where its counters are, until they are cleared. While they are there it can come back to them.
    pub slot: Option<u32>,
}

fn path_in(run_dir: &Path) -> PathBuf {
    run_dir.join("departures")
}

impl Departures {
    pub fn load(run_dir: &Path) -> Result<Self> {
        let path = path_in(run_dir);
        let read = || {
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
                bytes => bytes?,
            };
            let whole =
                bytes.split_last_chunk().filter(|(data, sum)| xxh3_64(data).to_le_bytes() == **sum);
            let (version, rest) =
                postcard::take_from_bytes::<u8>(whole.context("it is damaged")?.0)?;
            ensure!(version == FORMAT_VERSION, "it has version {version}");
            Ok(postcard::from_bytes(rest)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// There is a file only while there is something to tell.
    pub fn save(&self, run_dir: &Path) -> Result<()> {
        if self.inherited.is_empty() && self.list.is_empty() {
            return Self::remove(run_dir);
        }
        let (path, data) = (path_in(run_dir), postcard::to_allocvec(&(FORMAT_VERSION, self))?);
        let draft = path.with_added_extension("new");
        let write = || {
            let mut file = fs::File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            file.write_all(&data)?;
            file.write_all(&xxh3_64(&data).to_le_bytes())?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn remove(run_dir: &Path) -> Result<()> {
        let path = path_in(run_dir);
        [&path.with_added_extension("new"), &path]
            .into_iter()
            .try_for_each(|it| shaper_datapath::attach::records::remove(it))
    }
}
