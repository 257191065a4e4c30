//! The credit that lets a subscriber burst above its rate.
//!
//! It is a second leaky bucket, which leaks at the plan's rate and refuses nothing. Traffic above that
//! rate fills it, and the burst ends when it is full. Traffic below the rate lets it drain again.

use super::bucket::advance;
use crate::abi::{time::Ticks, word::Word};

/// The lowest bit of the time at which the bucket will be empty.
const SPENT: u64 = 1;
/// A spent burst comes back once this part of it is earned. Without that gap, a busy line would
/// change its rate from packet to packet.
const BACK_AFTER: u64 = 10;

pub struct Credit<'a> {
    pub word: &'a Word,
    /// The bucket's capacity.
    pub size: Ticks,
}

impl Credit<'_> {
    pub fn is_left(&self, now: Ticks) -> bool {
        self.is_left_in(self.word.get(), now)
    }

    fn is_left_in(&self, empty_at: Ticks, now: Ticks) -> bool {
        let gap = if empty_at & SPENT == 0 { 0 } else { self.size / BACK_AFTER };
        empty_at.saturating_sub(now) < self.size - gap
    }

    /// The same, but it notes the answer. A level of more than `slack` above the capacity is left
    /// from another plan, and is cut off. If two CPUs race, the next packet does the work.
    pub fn review(&self, slack: Ticks, now: Ticks) -> bool {
        let seen = self.word.get();
        let is_left = self.is_left_in(seen, now);
        let wanted = seen.min(now + self.size + slack) & !SPENT | u64::from(!is_left);
        if wanted != seen {
            self.word.replace(seen, wanted);
        }
        is_left
    }

    pub fn spend(&self, cost: Ticks, now: Ticks) {
        advance(self.word, cost & !SPENT, now);
    }
}
