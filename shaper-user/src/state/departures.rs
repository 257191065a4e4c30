//! What the history has yet to take, and the kernel no longer tells: the last counts of those who have
//! left the policy. The file lies beside the pins, so it outlives a crash as they do, and a change of
//! policy never waits for the data directory.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shaper_engine::history::{Label, Row};

use super::{packed_file::PackedFile, unread::set_aside};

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

fn file_in(run_dir: &Path) -> PackedFile {
    PackedFile { path: run_dir.join("departures"), version: FORMAT_VERSION }
}

impl Departures {
    /// A file that cannot be read is set aside.
    pub fn load(run_dir: &Path) -> Result<Self> {
        let file = file_in(run_dir);
        let read = file.read().map_err(|why| set_aside(run_dir, [file.path], &why));
        Ok(read?.unwrap_or_default())
    }

    /// There is a file only while there is something to tell.
    pub fn save(&self, run_dir: &Path) -> Result<()> {
        match self.inherited.is_empty() && self.list.is_empty() {
            true => Self::remove(run_dir),
            false => file_in(run_dir).write(self),
        }
    }

    pub fn remove(run_dir: &Path) -> Result<()> {
        file_in(run_dir).remove()
    }
}
