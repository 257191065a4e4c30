//! The tokens and their browsers' sessions. Only digests of their secrets are stored.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_engine::report::tokens::Role;

use super::checked_file::CheckedFile;

const FORMAT_VERSION: u32 = 1;

/// A secret has 256 random bits, so a quick hash with no salt is enough.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(String);

impl Digest {
    pub fn of(secret: &str) -> Self {
        Self(hex::encode(ring::digest::digest(&ring::digest::SHA256, secret.as_bytes())))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub name: String,
    pub role: Role,
    pub created: Timestamp,
    /// That of a link has none, and ends with its session.
    pub digest: Option<Digest>,
    pub sessions: Vec<Session>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub digest: Digest,
    pub until: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Saved<T> {
    tokens: T,
}

pub struct TokenStore(CheckedFile);

impl TokenStore {
    pub fn new(data_dir: &Path) -> Self {
        Self(CheckedFile {
            path: data_dir.join("tokens.json"),
            pending: data_dir.join("tokens.pending"),
            version: FORMAT_VERSION,
            unchecked_version: None,
            is_lasting: true,
        })
    }

    pub fn load(&self) -> Result<Vec<Token>> {
        let saved: Option<Saved<_>> = self.0.read().with_context(|| {
            let cure = "restore it, or move it away to start with no tokens";
            format!("cannot read {} ({cure})", self.0.path.display())
        })?;
        Ok(saved.map(|it| it.tokens).unwrap_or_default())
    }

    pub fn save(&self, tokens: &[Token]) -> Result<()> {
        let Self(file) = self;
        let made =
            DirBuilder::new().recursive(true).mode(0o700).create(file.path.with_file_name(""));
        made.and_then(|()| file.prepare(Saved { tokens }))
            .and_then(|()| file.commit())
            .inspect_err(|_| file.abandon())
            .with_context(|| format!("cannot write {}", file.path.display()))
    }
}
