//! A binary file beside the pins, for what is too large for JSON. It is replaced whole.
//!
//! Its first byte is the version of its format, and its last eight are a checksum of all before them.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};
use shaper_datapath::attach::records;
use xxhash_rust::xxh3::xxh3_64;

pub struct PackedFile {
    pub path: PathBuf,
    pub version: u8,
}

impl PackedFile {
    /// `None` if there is no file.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let read = || {
            let bytes = match fs::read(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                bytes => bytes?,
            };
            let whole =
                bytes.split_last_chunk().filter(|(data, sum)| xxh3_64(data).to_le_bytes() == **sum);
            let (version, rest) =
                postcard::take_from_bytes::<u8>(whole.context("it is damaged")?.0)?;
            ensure!(version == self.version, "it has version {version}");
            Ok(Some(postcard::from_bytes(rest)?))
        };
        read().with_context(|| format!("cannot read {}", self.path.display()))
    }

    pub fn write(&self, contents: &impl Serialize) -> Result<()> {
        let data = postcard::to_allocvec(&(self.version, contents))?;
        let write = || {
            let mut file = fs::File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(self.draft())?;
            file.write_all(&data)?;
            file.write_all(&xxh3_64(&data).to_le_bytes())?;
            fs::rename(self.draft(), &self.path)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn remove(&self) -> Result<()> {
        records::remove(&self.draft()).and_then(|()| records::remove(&self.path))
    }

    fn draft(&self) -> PathBuf {
        self.path.with_added_extension("new")
    }
}
