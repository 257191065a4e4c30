//! Who has changed what.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Changes {
    /// The latest first.
    pub changes: Vec<Record>,
    pub has_more: bool,
}

/// It is stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub time: Timestamp,
    /// The first few, in words, and how many there were.
    pub changes: Vec<String>,
    pub count: usize,
    /// It is a ban or an unban.
    pub of_bans: bool,
    /// The author, in words.
    pub cause: String,
    /// At most one of these three names the author.
    pub user: Option<u32>,
    pub operator: Option<String>,
    pub token: Option<String>,
}
