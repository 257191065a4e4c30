//! The text of a policy and of the lists and CSV files that it names.
//!
//! Whoever asks for a change reads the files and sends their text along. So the daemon opens no
//! path on a client's word, and a policy can be restored after its files have changed.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

const LARGEST_FILE: u64 = 64_000_000;
pub const NOT_UTF8: &str = "this line is not UTF-8 text: save the file as UTF-8";

#[derive(Debug, Deserialize)]
#[serde(from = "String")]
pub struct File {
    pub text: String,
    pub digest: u128,
    /// Some bytes were not UTF-8, and U+FFFD stands for them. That does no harm in a comment.
    is_lossy: bool,
}

impl From<String> for File {
    fn from(text: String) -> Self {
        Self { digest: xxhash_rust::xxh3::xxh3_128(text.as_bytes()), text, is_lossy: false }
    }
}

impl Serialize for File {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.text.serialize(serializer)
    }
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl File {
    pub fn read(path: &Path) -> Result<Arc<Self>, String> {
        let mut bytes = Vec::new();
        fs::File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(format!("{} is larger than the limit of 64 MB", path.display()));
        }
        let (text, _, is_lossy) = encoding_rs::UTF_8.decode(&bytes);
        if let Some(offset) = text.find('\0') {
            let (path, line) = (path.display(), lines(&text[..=offset]).count());
            return Err(format!(
                "{path} is not UTF-8 text: line {line} has a NUL byte; save it as UTF-8"
            ));
        }
        Ok(Arc::new(Self { is_lossy, ..text.into_owned().into() }))
    }

    /// Whether a part of the text has lost bytes that were not UTF-8.
    pub fn has_garbled(&self, part: &str) -> bool {
        self.is_lossy && part.contains(char::REPLACEMENT_CHARACTER)
    }
}

/// Lines with their ends, which may be LF, CRLF or CR.
pub fn lines(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = text.bytes().position(|byte| byte == b'\n' || byte == b'\r');
        let len =
            end.map_or(text.len(), |end| end + 1 + usize::from(text[end..].starts_with("\r\n")));
        let line;
        (line, text) = text.split_at(len);
        (len > 0).then_some(line)
    })
}

/// Turns byte offsets into line numbers.
pub struct LineIndex(Vec<u32>);

impl LineIndex {
    pub fn new(text: &str) -> Self {
        let ends = lines(text).scan(0, |end, line| {
            *end += line.len() as u32;
            Some(*end)
        });
        Self(ends.collect())
    }

    pub fn line_of(&self, offset: usize) -> usize {
        (self.0.partition_point(|end| *end as usize <= offset) + 1).min(self.0.len().max(1))
    }
}

/// Files by their absolute paths.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Files(pub BTreeMap<PathBuf, Arc<File>>);

/// Where files come from that are not at hand yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    ReadFromDisk,
    Refuse,
}

/// Whether a policy comes from a user, or has been in force before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Provenance {
    /// A line that could mean two things, such as two hosts or the ends of a range, is refused.
    New,
    /// An older version may have let it pass, so it must still open, and be read as it was then.
    Saved,
    /// The same, for a second try in the way of version 0.1, which did not use columns headed like
    /// `downloadMax`.
    SavedByVersion01,
}

impl Files {
    /// Takes the texts that `newer` has for these paths.
    pub fn update_from(&mut self, newer: &Self) {
        for (path, file) in &mut self.0 {
            newer.0.get(path).inspect(|newer| file.clone_from(newer));
        }
    }

    pub fn fetch(&mut self, path: &Path, missing: Missing) -> Result<Arc<File>, String> {
        if missing == Missing::ReadFromDisk && !self.0.contains_key(path) {
            self.0.insert(path.into(), File::read(path)?);
        }
        let file = self.0.get(path).cloned();
        file.ok_or_else(|| format!("the request lacks the text of {}", path.display()))
    }
}
