//! The text of a policy and of the lists and CSV files that it names.
//!
//! Whoever asks for a change reads the files and sends their text along. So the daemon opens no
//! path on a client's word, and a policy can be restored after its files have changed.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use serde::{Deserialize, Serialize};

use super::{
    addresses::Addresses,
    problems::{Place, Problems},
    values::{Net, items},
};

const LARGEST_FILE: u64 = 64_000_000;

#[derive(Debug, Deserialize)]
#[serde(from = "String")]
pub struct File {
    pub text: String,
    pub digest: u128,
    list: OnceLock<Result<Addresses, Vec<(usize, String)>>>,
}

impl From<String> for File {
    fn from(text: String) -> Self {
        Self { digest: xxhash_rust::xxh3::xxh3_128(text.as_bytes()), text, list: OnceLock::new() }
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
        match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) if !text.contains('\0') => Ok(Arc::new(text.into_owned().into())),
            _ => Err(format!("{} is not UTF-8 text: save it as UTF-8", path.display())),
        }
    }

    /// Reads the text as a list of addresses, in which `#` and `;` start comments.
    pub fn addresses(&self, path: &Path) -> Result<&Addresses, Problems> {
        let list = self.list.get_or_init(|| {
            let (mut nets, mut faults) = (Vec::new(), Vec::new());
            for (line, number) in lines(&self.text).zip(1..) {
                // A comment needs a space before it, since `;` may also stand between addresses.
                let line = line.split('#').next().unwrap_or_default();
                let words = line.split_whitespace().take_while(|word| !word.starts_with(';'));
                for item in words.flat_map(items) {
                    match item.parse::<Net>() {
                        Ok(net) => nets.push(net),
                        Err(why) => faults.push((number, why)),
                    }
                }
            }
            if faults.is_empty() { Ok(Addresses::of(&nets)) } else { Err(faults) }
        });
        list.as_ref().map_err(|faults| {
            let mut problems = Problems::default();
            for (line, why) in faults {
                problems.error(Place::new(path, Some(*line)), why);
            }
            problems
        })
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
pub struct LineIndex(Vec<usize>);

impl LineIndex {
    pub fn new(text: &str) -> Self {
        let ends = lines(text).scan(0, |end, line| {
            *end += line.len();
            Some(*end)
        });
        Self(ends.collect())
    }

    pub fn line_of(&self, offset: usize) -> usize {
        (self.0.partition_point(|end| *end <= offset) + 1).min(self.0.len().max(1))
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
