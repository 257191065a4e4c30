//! The JSON that goes over the broker.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use shaper_engine::report::events::Event;

use crate::{
    api::{Failure, client::Request},
    daemon::author::Remote,
};

const VERSION: u32 = 1;
/// The content encoding of a packed command. A node also takes plain JSON.
pub const GZIP: &str = "gzip";
/// The most that the API takes, and room for the escapes of a second layer of JSON.
const LARGEST_UNPACKED: u64 = 160_000_000;

pub fn pack(json: &[u8]) -> Result<Vec<u8>> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(json)?;
    Ok(packer.finish()?)
}

pub fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    let read = GzDecoder::new(packed).take(LARGEST_UNPACKED).read_to_end(&mut json);
    ensure!(
        (read.context("this is no gzip")? as u64) < LARGEST_UNPACKED,
        "the command is too large"
    );
    Ok(json)
}

pub fn unique_id() -> Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

#[derive(Serialize, Deserialize)]
pub struct NodeEvent {
    /// The same each time that the event is sent.
    pub id: String,
    pub node: String,
    #[serde(flatten)]
    pub event: Event,
}

/// A request to the API of every node that gets it.
#[derive(Serialize, Deserialize)]
pub struct Command {
    version: u32,
    pub id: String,
    /// By the operator's clock.
    sent: Option<Timestamp>,
    pub expires: Timestamp,
    // Not a flattened `Request`, for which serde would keep all unknown keys in memory.
    method: String,
    target: String,
    #[serde(default)]
    body: String,
}

impl Command {
    const LONGEST_ID: usize = 128;

    pub fn new(Request { method, target, body, .. }: Request, expires: Timestamp) -> Result<Self> {
        let sent = Some(Timestamp::now());
        Ok(Self { version: VERSION, id: unique_id()?, sent, expires, method, target, body })
    }

    /// Accepts only what a fleet may ask of a node.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let command: Self = serde_json::from_slice(bytes).context("this is no command")?;
        let Self { version, id, method, target, .. } = &command;
        ensure!(
            *version == VERSION,
            "this node knows commands of version {VERSION}, not {version}"
        );
        ensure!((1..=Self::LONGEST_ID).contains(&id.len()), "its id is empty or too long");
        let path = target.split('?').next().unwrap_or_default();
        let is_allowed = match (method.as_str(), path) {
            ("GET", "/v1/status" | "/v1/stats" | "/v1/subscribers" | "/v1/bans") => true,
            ("POST", "/v1/bans" | "/v1/bans/lift") => true,
            ("PUT" | "DELETE", _) if path.starts_with("/v1/subscribers/") => true,
            ("PUT", "/v1/policy") | ("POST", "/v1/confirm") => true,
            ("PUT" | "PATCH" | "DELETE", _) => path.starts_with("/v1/rules/"),
            _ => false,
        };
        ensure!(is_allowed, "{method} {path} is not open to the fleet");
        Ok(command)
    }

    pub fn only_reads(&self) -> bool {
        self.method == "GET"
    }

    pub fn request(&self, operator: Option<String>, has_waited: bool) -> Request {
        let waiting_since = self.sent.filter(|_| has_waited);
        let (method, target, body) = (self.method.clone(), self.target.clone(), self.body.clone());
        Request {
            method,
            target,
            body,
            remote: Some(Remote { command: self.id.clone(), operator, waiting_since }),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub node: String,
    #[serde(flatten)]
    pub result: Answer,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Answer {
    Done { answer: Json },
    Refused(Failure),
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_listed_routes_are_open() {
        let read = |method: &str, target: &str| {
            let command = json!({
                "version": 1, "id": "a", "expires": "2030-01-01T00:00:00Z",
                "method": method, "target": target,
            });
            Command::read(command.to_string().as_bytes()).is_ok()
        };
        assert!(read("GET", "/v1/stats?rule=a") && read("PATCH", "/v1/rules/a?for=5s"));
        for (method, target) in [
            ("GET", "/v1/policy"),
            ("GET", "/v1/events"),
            ("POST", "/v1/quotas/reset?rule=a"),
            ("POST", "/v1/pools/a/inject?/v1/confirm"),
            ("PUT", "http://other/v1/policy"),
        ] {
            assert!(!read(method, target), "{target}");
        }
    }
}
