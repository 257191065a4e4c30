//! Who may use the web page and its API.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

shaper_policy::words! {
    /// Each may do all that the one before it may.
    Role { View = "view", Support = "support", Admin = "admin" }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tokens {
    pub tokens: Vec<TokenReport>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TokenReport {
    pub name: String,
    pub role: Role,
    pub created: Timestamp,
    /// Only that of a link ends by itself.
    pub until: Option<Timestamp>,
    /// How many browsers are logged in with it.
    pub sessions: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewToken {
    pub name: String,
    pub role: Role,
    pub token: String,
}

/// It logs one browser in.
#[derive(Debug, Serialize, Deserialize)]
pub struct Link {
    pub url: String,
    pub role: Role,
    pub seconds_left: f64,
}
