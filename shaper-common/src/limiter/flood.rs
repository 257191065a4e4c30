//! Tells a flood from a limit that is merely busy, and says how much of it each rank may fill.
//!
//! A limit is flooded while two things hold. What is offered to it exceeds its rate, even without
//! proven TCP, which gives way by itself. And unproven packets alone come at an eighth of its rate.
//! So clients cannot start a flood, however much they send.

use super::bucket::advance;
use crate::{
    abi::{
        defence::{Defender, Gauge, Rank, Signature},
        key::scramble,
        time::{TICKS_PER_SECOND, Ticks},
        word::{Word, unbounded},
    },
    parse::Packet,
};

/// How long a flood outlasts the last sign of it.
pub const LINGERS: Ticks = TICKS_PER_SECOND;
/// In packets a second: a learned limit is never lower, and starts there.
pub const LOWEST_LEARNED: u64 = 2000;
pub const LEARNED_CAPACITY: Ticks = TICKS_PER_SECOND;
/// Unproven packets count from the limit's rate over this.
const EVIDENCE: u64 = 8;
/// Regular sources are sure of the limit's rate over the first, and established ones over the second.
const RESERVES: [u64; 2] = [16, 4];
const SAMPLE_ONE_IN: u64 = 4;

impl Rank {
    pub const GROUPS: usize = 4;

    /// The level at which a flooded limit refuses the rank with this number. `band` is what the
    /// ranks divide. A flood is found at three quarters, so those who were there before it go higher.
    pub fn ceiling(number: u32, [floor, top]: [Ticks; 2]) -> Ticks {
        const THIRTY_SECONDS: u64 = u64::from_le_bytes([4, 8, 12, 16, 20, 25, 28, 32]);
        let part = THIRTY_SECONDS >> (number.wrapping_sub(1) % 8 * 8) & 0xff;
        top - (top - floor) / 32 * (32 - part)
    }

    /// Strangers, those who return, the established and the long-standing have signatures of their
    /// own, or clients would share that of a flood that only looks like them.
    pub fn group(number: u32) -> u32 {
        const GROUPS: u64 = u64::from_le_bytes([0, 0, 0, 1, 1, 2, 3, 3]);
        (GROUPS >> (number.wrapping_sub(1) % 8 * 8) & 0xff) as u32
    }
}

/// A packet, as one limit meets it.
#[derive(Clone, Copy)]
pub struct Load {
    pub cost: Ticks,
    /// The limit's level, and that at which it refuses the packet with no flood.
    pub level: Ticks,
    pub top: Ticks,
}

impl Gauge {
    pub fn is_flooded(&self, now: Ticks) -> bool {
        now < self.flooded_until.get()
    }

    pub fn note_proven(&self, load: Load, now: Ticks) {
        fill(&self.demand, load.cost, load.top, now);
    }

    pub fn note_unproven(&self, Load { cost, level, top }: Load, now: Ticks) {
        // Even in a tiny bucket, a few packets are no evidence.
        let horizon = unbounded(top.max(16 * EVIDENCE * cost));
        let is_heavy = fill(&self.unproven, EVIDENCE * cost, horizon, now) >= horizon / 2;
        let is_overloaded = fill(&self.demand, cost, top, now) + cost >= top / 4 * 3;
        let until = self.flooded_until.get();
        // Once it is flooded, the ranks keep the level low.
        let is_felt = level >= top / 2 || now < until;
        if is_heavy && is_overloaded && is_felt && until < now + LINGERS - LINGERS / 16 {
            self.flooded_until.set(now + LINGERS);
        }
    }

    /// Proven senders may want all of a limit. Tells whether this packet may go with them all the same.
    pub fn take_reserve(&self, rank: u32, load: Load, now: Ticks) -> bool {
        let which = usize::from(rank > Rank::Regular as u32);
        let cost = load.cost * if which == 0 { RESERVES[0] } else { RESERVES[1] };
        // A larger burst would fill the limit beyond the ceiling of the long-standing.
        let capacity = load.top / 4;
        rank >= Rank::Regular as u32 && fill(&self.reserves[which], cost, capacity, now) < capacity
    }
}

/// Adds to a leaky bucket unless that is full, so most packets of a flood write nothing. Gives the
/// level before.
pub fn fill(empty_at: &Word, cost: Ticks, capacity: Ticks, now: Ticks) -> Ticks {
    let level = unbounded(empty_at.get().saturating_sub(now));
    if level < capacity {
        advance(empty_at, cost, now);
    }
    level
}

impl Defender {
    pub fn learned_cost(&self, reach: usize) -> Ticks {
        match self.learned_costs.get(reach).map_or(0, Word::get) {
            0 => TICKS_PER_SECOND / LOWEST_LEARNED,
            cost => cost,
        }
    }

    /// Counts a packet, and tells whether to take a sample of it. Samples are random. Going by time
    /// would favour steady clients over a flood that comes in bursts.
    pub fn count(&self, tally: usize, packet: &Packet) -> Option<bool> {
        let (tally, one_in) = (self.tallies.get(tally)?, self.sample_one_in.get(tally)?.get());
        tally.add(packet.segments.into(), packet.bytes.into());
        let lot = scramble(tally.lately()[0]);
        // An aggregate has a chance for each of its segments.
        Some(lot.checked_rem(one_in).unwrap_or(lot % SAMPLE_ONE_IN) < packet.segments.into())
    }
}

impl Signature {
    pub fn matches(&self, packet: &Packet, group: u32, now: Ticks) -> bool {
        if now >= self.until.get() || self.group.get() != group.into() {
            return false;
        }
        let key: &[u64; 6] = bytemuck::cast_ref(&packet.key);
        for (word, (mask, value)) in key.iter().zip(self.mask.iter().zip(&self.value)) {
            if word & mask.get() != value.get() {
                return false;
            }
        }
        let size = packet.frame_len().into();
        self.sizes[0].get() <= size && size <= self.sizes[1].get()
    }
}
