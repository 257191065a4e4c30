//! A JSON file which is replaced whole and read only if it can be trusted.
//!
//! Its first keys are the version of its format and the id of the boot, since neither deadlines nor
//! the indices of devices mean anything after a reboot. Its last key is a checksum of all before it.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value as Json;
use shaper_datapath::host::boot_id;
use xxhash_rust::xxh3::xxh3_128;

const CHECKSUM: &str = "checksum";

pub struct CheckedFile {
    pub path: PathBuf,
    /// Where the next contents wait for [`Self::commit`].
    pub pending: PathBuf,
    pub version: u32,
    /// An older version that is read although it has no checksum.
    pub unchecked_version: Option<u32>,
    /// It is on the disk once it is committed, and a later boot reads it too.
    pub is_lasting: bool,
}

#[derive(Serialize)]
struct Stamped<T> {
    version: u32,
    boot: String,
    #[serde(flatten)]
    contents: T,
}

impl CheckedFile {
    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// `None` if there is no file, or only one that has ended with its boot.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        if !self.exists() {
            return Ok(None);
        }
        let bytes = fs::read(&self.path)?;
        let json: Json = serde_json::from_slice(&bytes).context("it is damaged")?;
        let version = &json["version"];
        if self.unchecked_version.is_none_or(|it| *version != it) || json.get(CHECKSUM).is_some() {
            ensure!(
                version.as_u64() <= Some(self.version.into()),
                "it has version {version}, which a newer shaper wrote"
            );
            let (start, end) = bytes.split_at(bytes.len().saturating_sub(ending_for(&[]).len()));
            ensure!(end == ending_for(start).as_bytes(), "it is damaged: its checksum is wrong");
        }
        let boot = json["boot"].as_str().context("it is damaged: it names no boot")?;
        Ok(if self.is_lasting || boot == boot_id()? {
            Some(serde_json::from_value(json)?)
        } else {
            None
        })
    }

    /// Does all that can fail for want of space. `contents` has to be a struct.
    pub fn prepare(&self, contents: impl Serialize) -> io::Result<()> {
        let stamped = Stamped { version: self.version, boot: boot_id()?, contents };
        let mut bytes = serde_json::to_vec(&stamped)?;
        bytes.pop();
        bytes.extend(ending_for(&bytes).into_bytes());
        self.write_pending(&bytes)
    }

    pub fn write_pending(&self, bytes: &[u8]) -> io::Result<()> {
        let mut file = File::create(&self.pending)?;
        file.write_all(bytes)?;
        if self.is_lasting { file.sync_all() } else { Ok(()) }
    }

    pub fn commit(&self) -> io::Result<()> {
        fs::rename(&self.pending, &self.path)?;
        self.path
            .parent()
            .filter(|_| self.is_lasting)
            .map_or(Ok(()), |it| File::open(it)?.sync_all())
    }

    pub fn abandon(&self) {
        fs::remove_file(&self.pending).ok();
    }
}

/// What takes the place of the closing brace.
fn ending_for(start: &[u8]) -> String {
    format!(r#","{CHECKSUM}":"{:032x}"}}"#, xxh3_128(start))
}
