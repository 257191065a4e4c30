//! Counts each source's drops towards a ban.
//!
//! A source's word holds bits of its hash, the end of its window, and the count. The window starts
//! with its first drop. A new source takes the word with the lowest count, so forged sources, which
//! are dropped once each, displace only each other.

use crate::abi::{ban::BanTerms, defence::SourceSet, time::Ticks};

const COUNT: u64 = 0xffff;
/// Time counts in steps of 17 ms here, and wraps after 52 days.
const STEP_SHIFT: u32 = 28;
const TIME: u64 = (1 << 28) - 1;
const TAG_SHIFT: u32 = 44;

/// Zero once its window has ended.
fn count_of(word: u64, step: u64) -> u64 {
    let left = (word >> 16).wrapping_sub(step) & TIME;
    if left < TIME / 32 { word & COUNT } else { 0 }
}

impl SourceSet {
    /// Adds drops, and tells whether they have reached the limit. The count then starts over.
    pub fn strike(&self, hash: u64, drops: u64, terms: &BanTerms, now: Ticks) -> bool {
        let (tag, step) = (hash << TAG_SHIFT, now >> STEP_SHIFT);
        let (mut way, mut seen, mut lowest) = (0, 0, u64::MAX);
        for attempt in 0..self.0.len() {
            // Sources start at different words, or those with equal counts would all take the first.
            let at = ((hash >> 20) as usize + attempt) % self.0.len();
            let word = self.0[at].get();
            let is_ours = (word ^ tag) >> TAG_SHIFT == 0;
            let worth = if is_ours { 0 } else { count_of(word, step) + 1 };
            if worth < lowest {
                (way, seen, lowest) = (at, word, worth);
            }
        }
        let word = &self.0[way % self.0.len()];
        // Another CPU may have counted a drop of the same source meanwhile.
        for _ in 0..3 {
            let before = if (seen ^ tag) >> TAG_SHIFT == 0 { count_of(seen, step) } else { 0 };
            let is_enough = before + drops >= terms.drops.into();
            let next = match before {
                _ if is_enough => tag,
                0 => tag | ((now + terms.within) >> STEP_SHIFT & TIME) << 16 | drops,
                _ => seen + drops,
            };
            let held = word.compare_and_swap(seen, next);
            if held == seen {
                return is_enough;
            }
            seen = held;
        }
        false
    }
}
