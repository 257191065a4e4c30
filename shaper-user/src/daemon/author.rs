//! Who has asked for a change.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub enum Author {
    User(u32),
    Fleet(Remote),
    Signal,
    /// The daemon itself, with the reason: what has expired or disappeared.
    Daemon(&'static str),
}

/// Where a change from the fleet comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remote {
    /// The id of the command.
    pub command: String,
    /// The broker's name for whoever sent it.
    pub operator: Option<String>,
    /// When it was sent, if it has had to wait for this node.
    pub waiting_since: Option<Timestamp>,
}
