//! Who is at the other end of a request.

use anyhow::Result;
use axum::http::HeaderMap;

use super::wire::REMOTE_HEADER;
use crate::daemon::{author::Author, handle::Caller};

#[derive(Clone)]
pub struct Peer {
    pub author: Author,
    pub caller: Caller,
}

impl Peer {
    /// Only a user of the socket may speak for the fleet.
    pub fn author(&self, headers: &HeaderMap) -> Result<Author> {
        Ok(match (&self.author, headers.get(REMOTE_HEADER)) {
            (Author::User(_), Some(remote)) => {
                Author::Fleet(serde_urlencoded::from_bytes(remote.as_bytes())?)
            }
            (author, _) => author.clone(),
        })
    }
}
