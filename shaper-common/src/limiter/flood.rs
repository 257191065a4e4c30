//! Tells a flood from a pool that is merely busy.
//!
//! A flood begins when newcomers fill the pool, and lasts while it has to refuse them a quarter of its
//! rate. Established clients cannot start one, and TCP, which backs off, cannot keep one up.

use super::bucket::advance;
use crate::{
    abi::{
        defence::{FloodState, Signature},
        key::scramble,
        time::{TICKS_PER_SECOND, Ticks},
    },
    parse::Packet,
};

/// How long a flood outlasts the last sign of it.
pub const LINGERS: Ticks = TICKS_PER_SECOND;
/// Regular newcomers are sure of the pool's rate over this, however much established clients want.
const RESERVE: u64 = 16;
const SAMPLE_ONE_IN: u64 = 16;

impl FloodState {
    pub fn is_flooded(&self, now: Ticks) -> bool {
        now < self.flooded_until.get()
    }

    /// Notes a newcomer's packet that has found the pool over half full, and perhaps `nearly_full`.
    pub fn press(&self, cost: Ticks, capacity: Ticks, is_nearly_full: bool, now: Ticks) {
        if self.add_excess(8 * cost, capacity, now) && is_nearly_full {
            self.flooded_until.set(now + LINGERS);
        }
    }

    /// Notes a newcomer's packet that the flooded pool has refused.
    pub fn refuse(&self, cost: Ticks, capacity: Ticks, now: Ticks) {
        let is_high = self.add_excess(4 * cost, capacity, now);
        if is_high && self.flooded_until.get() < now + LINGERS - LINGERS / 16 {
            self.flooded_until.set(now + LINGERS);
        }
    }

    /// Adds to the excess, and tells whether that is high. It stops at the capacity, so most packets of a flood write nothing.
    fn add_excess(&self, cost: Ticks, capacity: Ticks, now: Ticks) -> bool {
        let level = self.excess.get().saturating_sub(now);
        if level < capacity {
            advance(&self.excess, cost, now);
        }
        level >= capacity / 2
    }

    pub fn take_reserve(&self, cost: Ticks, capacity: Ticks, now: Ticks) -> bool {
        let has_room = self.reserve.get() < now + capacity;
        if has_room {
            advance(&self.reserve, RESERVE * cost, now);
        }
        has_room
    }

    /// Samples are random. Going by time would favour steady clients over a flood that comes in bursts.
    pub fn is_sample_due(&self) -> bool {
        let ([packets, _], one_in) = (self.offered.lately(), self.sample_one_in.get());
        let lot = scramble(packets);
        lot.checked_rem(one_in).unwrap_or(lot % SAMPLE_ONE_IN) == 0
    }

    pub fn suspects(&self, packet: &Packet, is_returning: bool, now: Ticks) -> bool {
        for signature in &self.signatures {
            if signature.matches(packet, is_returning, now) {
                return true;
            }
        }
        false
    }
}

impl Signature {
    fn matches(&self, packet: &Packet, is_returning: bool, now: Ticks) -> bool {
        if now >= self.until.get() || (self.returning.get() != 0) != is_returning {
            return false;
        }
        let (key, mut differences): (&[u64; 6], _) = (bytemuck::cast_ref(&packet.key), 0);
        for (word, (mask, value)) in key.iter().zip(self.mask.iter().zip(&self.value)) {
            differences |= word & mask.get() ^ value.get();
        }
        let size = packet.frame_len().into();
        differences == 0 && self.sizes[0].get() <= size && size <= self.sizes[1].get()
    }
}
