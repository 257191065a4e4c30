//! Checks for a database whose last commit was made in one phase, as 0.1.0 made them.
//!
//! redb takes damage to such a commit for a crash, and falls back to the one before. Its API does not
//! say that it has, so we look ourselves.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result, ensure};
use redb::RepairSession;
use xxhash_rust::xxh3::xxh3_128;

/// redb takes the other commit without a word if one's slot is bad, or if the flags tell it to.
/// A slot lies within one sector, so no crash tears it. This is redb's file format 3, which the
/// first release wrote.
pub fn verify_header(file: &File) -> Result<()> {
    const FLAGS: usize = 9;
    const KNOWN_FLAGS: u8 = 0b111;
    const SLOTS: usize = 64;
    const SLOT_BYTES: usize = 128;
    let mut header = [0; SLOTS + 2 * SLOT_BYTES];
    file.read_exact_at(&mut header, 0).context("it has no header")?;
    let is_whole = |slot: &[u8]| {
        slot.split_last_chunk().is_some_and(|(data, sum)| xxh3_128(data).to_le_bytes() == *sum)
    };
    ensure!(
        header[FLAGS] & !KNOWN_FLAGS == 0 && header[SLOTS..].chunks(SLOT_BYTES).all(is_whole),
        "its header does not verify"
    );
    Ok(())
}

pub fn refuse_older_commit(session: &mut RepairSession) {
    /// redb reports this much progress only when it is about to give up the last commit.
    const FALLING_BACK: f64 = 0.3;
    if session.progress() == FALLING_BACK {
        session.abort();
    }
}
