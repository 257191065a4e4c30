//! The flow table: a bucket for each key, in fixed memory, whatever is thrown at it.
//!
//! **Problem.** A flood of forged sources offers more keys than any table holds. Evicting the
//! oldest or the emptiest bucket lets it push a heavy sender out between that sender's own packets,
//! and so lifts the limit just when it is needed.
//!
//! **Approach.** A key's hash is its tag, and picks a set of four slots. An empty bucket holds no
//! information, so its slot is free and nothing needs collecting. In a set with no free slot:
//!
//! - The bucket that holds the fewest packets is evicted, but only once in 16 tries for each packet
//!   that it holds. A heavy sender soon wins a slot and with its second packet outranks every
//!   forged source. Packets that win none pass, so a light newcomer gets through.
//! - Ties always cost the same slot. The other three keep their keys until they drain, which is
//!   long enough to learn whether the crowd consists of heavy senders.
//! - Once three of the four have had to refuse packets, it does. Then nobody is evicted, and keys
//!   without a slot share one bucket.
//!
//! **Limits.** A flow's own counters go when its slot does.

use crate::abi::{
    bucket::{Bucket, Revision, Stamp},
    flows::{Set, Tag, WAYS},
    key::{Key, scramble},
    time::{TICKS_PER_SECOND, Ticks},
};

const TRIES_PER_PACKET_HELD: u64 = 16;
const LIMITED_IN_A_CROWD: u32 = 3;
/// An empty bucket is taken last while it is this fresh, so that a light flow keeps its counters.
const FRESH_FOR: Ticks = 8 * TICKS_PER_SECOND;

/// What a new key can get in its set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vacancy {
    Free,
    Evict,
    /// No slot this time.
    Missed,
    /// No slot, because heavy senders fill the set.
    Crowded,
}

/// How much a slot is worth to its holder; the lowest goes first.
mod rank {
    /// Below this a bucket is empty, and ranks by how lately it was used.
    pub const OBSERVED: u64 = super::FRESH_FOR + 1;
    /// Above this it ranks by the packets that it holds.
    pub const BUSY: u64 = OBSERVED + 1;
    pub const UNTOUCHABLE: u64 = u64::MAX;
}

impl Set {
    pub fn find(&self, tag: Tag) -> Option<&Bucket> {
        self.way_of(tag).map(|way| &self.buckets[way % WAYS])
    }

    pub fn way_of(&self, tag: Tag) -> Option<usize> {
        (0..WAYS).map(|attempt| tag.way(attempt)).find(|way| self.buckets[*way].tag.get() == tag.0)
    }

    /// Gives the way that it is about, too. `tries` must differ from one call to the next.
    pub fn vacancy(&self, tag: Tag, now: Ticks, tries: impl FnOnce() -> u64) -> (Vacancy, usize) {
        let (mut lowest, mut way) = (rank::UNTOUCHABLE, 0);
        let mut limited = 0;
        for attempt in 0..WAYS {
            let candidate = tag.way(attempt);
            let bucket = &self.buckets[candidate];
            let (holder, drained_at) = (Tag(bucket.tag.get()), bucket.drained_at());
            // Another CPU may just have given the key this slot.
            let rank = if holder.0 == 0 || holder.0 == tag.0 {
                0
            } else if drained_at <= now {
                FRESH_FOR.saturating_sub(now - drained_at)
            } else if holder.is_observing() != tag.is_observing() {
                // A rule that only observes must cost an enforcing one nothing.
                if holder.is_observing() { rank::OBSERVED } else { rank::UNTOUCHABLE }
            } else if bucket.is_limited() {
                limited += 1;
                rank::UNTOUCHABLE
            } else {
                rank::BUSY
                    + Stamp(bucket.stamp.get()).packets_in(drained_at - now) * WAYS as u64
                    + candidate as u64
            };
            if rank == 0 {
                return (Vacancy::Free, candidate);
            }
            if rank < lowest {
                (lowest, way) = (rank, candidate);
            }
        }
        if lowest < rank::BUSY {
            return (Vacancy::Free, way);
        }
        if limited >= LIMITED_IN_A_CROWD {
            return (Vacancy::Crowded, way);
        }
        let odds = (lowest - rank::BUSY) / WAYS as u64 * TRIES_PER_PACKET_HELD;
        let lucky = scramble(scramble(tag.0 ^ tries())).checked_rem(odds) == Some(0);
        (if lowest != rank::UNTOUCHABLE && lucky { Vacancy::Evict } else { Vacancy::Missed }, way)
    }

    /// Gives the slot to `tag`, unless another key takes it at this very moment.
    pub fn claim(
        &self,
        way: usize,
        tag: Tag,
        revision: Revision,
        label: impl FnOnce() -> Key,
    ) -> Option<&Bucket> {
        let bucket = &self.buckets[way % WAYS];
        let holder = bucket.tag.get();
        if holder == tag.0 {
            return Some(bucket);
        }
        let winner = bucket.tag.compare_and_swap(holder, tag.0);
        if winner != holder {
            return (winner == tag.0).then_some(bucket);
        }
        bucket.drain();
        bucket.stamp.set(revision.0.into());
        bucket.passed.clear();
        bucket.dropped.clear();
        self.labels[way % WAYS].set(&label());
        Some(bucket)
    }
}
