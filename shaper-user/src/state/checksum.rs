//! A JSON object whose last key is a checksum of all the bytes before it.

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::xxh3_128;

pub const KEY: &str = "checksum";

fn ending_for(start: &[u8]) -> String {
    format!(r#","{KEY}":"{:032x}"}}"#, xxh3_128(start))
}

/// `object` has at least one key, and nothing after its closing brace.
pub fn append(mut object: Vec<u8>) -> Vec<u8> {
    object.pop();
    object.extend(ending_for(&object).into_bytes());
    object
}

pub fn verify(object: &[u8]) -> Result<()> {
    let (start, ending) = object.split_at(object.len().saturating_sub(ending_for(&[]).len()));
    ensure!(ending == ending_for(start).as_bytes(), "it is damaged: its checksum is wrong");
    Ok(())
}
