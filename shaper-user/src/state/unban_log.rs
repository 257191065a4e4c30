//! The latest unbans, in a file that never grows, so that a full disk still takes them.
//!
//! The file is a ring of records, each with its own version and checksum.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use jiff::Timestamp;
use shaper_common::abi::ban::Prefix;
use tracing::warn;
use xxhash_rust::xxh3::xxh3_64;

const FORMAT_VERSION: u32 = 1;
pub const CAPACITY: usize = 1 << 14;

/// How a command has reached the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Socket,
    Fleet,
    /// From the fleet, after it has waited for this node.
    Backlog,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unban {
    /// Each has the next one.
    pub number: u64,
    /// `None` for all.
    pub prefix: Option<Prefix>,
    /// The [`digest`] of the only reason that is meant.
    pub reason: Option<u64>,
    pub at: Timestamp,
    pub via: Via,
}

/// Never zero.
pub fn digest(reason: &str) -> u64 {
    xxh3_64(reason.as_bytes()) | 1
}

/// An [`Unban`], with zeros for what it lacks. No record crosses a sector of the disk.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    checksum: u64,
    version: u32,
    via: u32,
    number: u64,
    prefix: Prefix,
    reason: u64,
    at_ms: i64,
}

impl Record {
    fn of(&Unban { number, prefix, reason, at, via }: &Unban) -> Self {
        let record = Self {
            checksum: 0,
            version: FORMAT_VERSION,
            via: via as u32,
            number,
            prefix: prefix.unwrap_or_default(),
            reason: reason.unwrap_or_default(),
            at_ms: at.as_millisecond(),
        };
        Self { checksum: record.sum(), ..record }
    }

    fn sum(&self) -> u64 {
        xxh3_64(bytes_of(&Self { checksum: 0, ..*self }))
    }

    fn read(self) -> Result<Unban> {
        let Self { version, via, number, prefix, reason, at_ms, .. } = self;
        ensure!(
            version == FORMAT_VERSION,
            "it has version {version}, and this shaper knows only {FORMAT_VERSION}: upgrade it"
        );
        let via = [Via::Socket, Via::Fleet, Via::Backlog].into_iter().nth(via as usize);
        Ok(Unban {
            number,
            prefix: (prefix.len != 0).then_some(prefix),
            reason: (reason != 0).then_some(reason),
            at: Timestamp::from_millisecond(at_ms)?,
            via: via.context("an unban has an unknown source")?,
        })
    }
}

pub struct UnbanLog(PathBuf);

impl UnbanLog {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("unbans"))
    }

    pub fn exists(&self) -> bool {
        self.0.metadata().is_ok_and(|it| it.len() == (CAPACITY * size_of::<Record>()) as u64)
    }

    /// The oldest comes first.
    pub fn load(&self) -> Result<Vec<Unban>> {
        let failure = || format!("cannot read {}", self.0.display());
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.with_context(failure)?,
        };
        let records = bytes.chunks_exact(size_of::<Record>()).map(pod_read_unaligned::<Record>);
        let (whole, damaged): (Vec<_>, Vec<_>) =
            records.filter(|it| it.version != 0).partition(|it| it.checksum == it.sum());
        if !damaged.is_empty() {
            warn!("{} is damaged: {} of its unbans are skipped", self.0.display(), damaged.len());
        }
        let unbans = Result::<Vec<_>>::from_iter(whole.into_iter().map(Record::read));
        let mut unbans = unbans.with_context(failure)?;
        unbans.sort_unstable_by_key(|it| it.number);
        Ok(unbans)
    }

    /// Writes them over the oldest, and returns once they are on the disk. It makes a missing file.
    pub fn write(&self, unbans: &[Unban]) -> Result<()> {
        let write = || {
            if !self.exists() {
                self.create()?;
            }
            let file = File::options().write(true).open(&self.0)?;
            for unban in unbans {
                let offset = unban.number % CAPACITY as u64 * size_of::<Record>() as u64;
                file.write_all_at(bytes_of(&Record::of(unban)), offset)?;
            }
            file.sync_data()
        };
        write().with_context(|| format!("cannot write {}", self.0.display()))
    }

    /// Writes every byte, since a hole would get its room only when it is filled.
    fn create(&self) -> io::Result<()> {
        let (folder, draft) = (self.0.with_file_name(""), self.0.with_added_extension("new"));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&vec![0; CAPACITY * size_of::<Record>()])
            .and_then(|()| file.sync_all())
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        fs::rename(draft, &self.0)?;
        File::open(folder)?.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unban(number: u64) -> Unban {
        Unban {
            number,
            prefix: number.is_multiple_of(2).then(|| Prefix::new(1, [number << 32, 0], 32)),
            reason: number.is_multiple_of(5).then(|| digest("")),
            at: Timestamp::from_second(number as i64).unwrap(),
            via: [Via::Socket, Via::Fleet, Via::Backlog][number as usize % 3],
        }
    }

    #[test]
    fn it_keeps_the_latest_and_believes_no_damaged_or_newer_record() {
        let folder = tempfile::tempdir().unwrap();
        let log = UnbanLog::new(folder.path());
        let all = Vec::from_iter((0..CAPACITY as u64 + 7).map(unban));
        all.chunks(5000).for_each(|some| log.write(some).unwrap());
        assert!(log.exists());
        assert_eq!(log.load().unwrap(), all[7..]);

        let put = |record: Record| {
            let file = File::options().write(true).open(&log.0).unwrap();
            file.write_all_at(bytes_of(&record), 7 * size_of::<Record>() as u64).unwrap();
        };
        put(Record { reason: 9, ..Record::of(&all[7]) });
        assert_eq!(log.load().unwrap(), all[8..]);
        let newer = Record { version: 2, ..Record::of(&all[7]) };
        put(Record { checksum: newer.sum(), ..newer });
        assert!(format!("{:#}", log.load().unwrap_err()).contains("version 2"));
    }
}
