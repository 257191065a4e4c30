//! A leaky bucket in GCRA form (the generic cell rate algorithm): one word holds the time at which
//! it will be empty, which GCRA calls the theoretical arrival time.
//!
//! The level is that time minus now, so leaking needs no write and loses nothing to rounding. A
//! packet is admitted while the level is below the capacity, and then adds the time that it takes
//! at the rate. A refused packet adds nothing. In a queue, the level is how long a packet waits.

use crate::{
    abi::{
        bucket::{Bucket, Limit, Limits, Revision, Stamp},
        time::Ticks,
        word::Word,
    },
    parse::Packet,
};

pub const FULL_FRAME: u64 = 1514;

impl Limit {
    pub fn cost_of_a_frame(&self) -> Ticks {
        self.cost(self.units(FULL_FRAME, 1), 0)
    }
}

impl Limits {
    /// At the slower of the two rates.
    pub fn cost_of_a_frame(&self) -> Ticks {
        self.rate.cost_of_a_frame().max(self.ceiling.cost_of_a_frame())
    }
}

impl Bucket {
    pub fn revision(&self) -> Revision {
        Stamp(self.stamp.get()).revision()
    }

    pub fn is_under(&self, limits: &Limits) -> bool {
        self.revision() == limits.revision
    }

    pub fn level(&self, now: Ticks) -> Ticks {
        self.empty_at.get().saturating_sub(now)
    }

    /// Passing an earlier time for `now` can only make it say no.
    pub fn has_room(&self, limits: &Limits, now: Ticks) -> bool {
        self.empty_at.get() < now + limits.rate.capacity
            && (limits.ceiling.capacity == 0 || self.second.get() < now + limits.ceiling.capacity)
    }

    /// Charges a packet that there is room for. Gives the revision that the bucket had right after.
    pub fn charge(&self, limits: &Limits, packet: &Packet, now: Ticks) -> Revision {
        let (cost, was_empty) = self.fill(limits, packet, now);
        self.record(packet, cost, was_empty)
    }

    /// The same without counting it as passed. Gives its cost, and whether the bucket was empty.
    pub fn fill(&self, limits: &Limits, packet: &Packet, now: Ticks) -> (Ticks, bool) {
        let mut cost = self.cost(&limits.rate, packet);
        let mut was_empty = advance(&self.empty_at, cost, now) == now;
        if limits.ceiling.capacity != 0 {
            let ceiling_cost = self.cost(&limits.ceiling, packet);
            was_empty &= advance(&self.second, ceiling_cost, now) == now;
            cost = cost.max(ceiling_cost);
        }
        (cost, was_empty)
    }

    /// Charges a pool or a queue. Gives the time at which the packet's turn comes, and the revision.
    pub fn enqueue(&self, cost: Ticks, packet: &Packet, now: Ticks) -> (Ticks, Revision) {
        let turn = advance(&self.empty_at, cost, now);
        (turn, self.record(packet, cost, turn == now))
    }

    pub fn cost(&self, limit: &Limit, packet: &Packet) -> Ticks {
        self.cost_of(limit, packet.segments.into(), packet.bytes.into())
    }

    pub fn cost_of(&self, limit: &Limit, packets: u64, bytes: u64) -> Ticks {
        let [earlier_packets, earlier_bytes] = self.passed.lately();
        limit.cost(limit.units(bytes, packets), limit.units(earlier_bytes, earlier_packets))
    }

    fn record(&self, packet: &Packet, cost: Ticks, was_empty: bool) -> Revision {
        let stamp = Stamp(self.stamp.get());
        // The revision is left alone, since another CPU may have a newer policy.
        let flags = stamp.0 & if was_empty { Stamp::CLAMPED } else { Stamp::FLAGS };
        self.stamp.set_upper_half(Stamp::upper_half(cost, flags));
        self.passed.add(packet.segments.into(), packet.bytes.into());
        stamp.revision()
    }

    /// If the slot has just changed hands, the cost of our packet may be hours to its new owner.
    pub fn verify_owner(&self, tag: u64) {
        if self.tag.get() != tag {
            self.drain();
        }
    }

    pub fn is_limited(&self) -> bool {
        self.stamp.get() & Stamp::LIMITED != 0
    }

    pub fn holds_clamped(&self) -> bool {
        self.stamp.get() & Stamp::CLAMPED != 0
    }

    /// Tells whether this is news.
    pub fn flag_limited(&self) -> bool {
        self.flag(Stamp::LIMITED)
    }

    pub fn flag_clamped(&self) {
        self.flag(Stamp::CLAMPED);
    }

    pub fn unflag_clamped(&self) {
        let seen = self.stamp.get();
        self.stamp.replace(seen, seen & !Stamp::CLAMPED);
    }

    fn flag(&self, flag: u64) -> bool {
        let seen = self.stamp.get();
        seen & flag == 0 && self.stamp.replace(seen, seen | flag)
    }

    /// Makes the next refusal news again.
    pub fn unflag(&self) {
        for _ in 0..8 {
            let seen = self.stamp.get();
            self.stamp.replace(seen, seen & !Stamp::LIMITED);
        }
    }

    pub fn drain(&self) {
        self.empty_at.set(0);
        self.second.set(0);
    }

    /// When nothing will be left in the bucket, whatever its limits.
    pub fn drained_at(&self) -> Ticks {
        let ceiling = if self.revision().has(Revision::CEILING) { self.second.get() } else { 0 };
        self.empty_at.get().max(ceiling)
    }

    /// No earlier than the last packet of a queue leaves.
    pub fn last_departure(&self) -> Ticks {
        self.empty_at.get().saturating_sub(Stamp(self.stamp.get()).cost_rounded_down())
    }
}

/// Adds to a level, and gives the time at which it was to be empty before, or `now` if it was. Only
/// one CPU can restart an empty bucket. The others then find it running, and add.
pub fn advance(empty_at: &Word, cost: Ticks, now: Ticks) -> Ticks {
    let seen = empty_at.get();
    if seen < now && empty_at.replace(seen, now + cost) { now } else { empty_at.fetch_add(cost) }
}
