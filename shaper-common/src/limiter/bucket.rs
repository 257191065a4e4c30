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
    #[inline(always)]
    pub fn cost_of_a_frame(&self) -> Ticks {
        self.cost(self.units(FULL_FRAME, 1), 0)
    }
}

impl Limits {
    /// At the slower of the two rates.
    #[inline(always)]
    pub fn cost_of_a_frame(&self) -> Ticks {
        self.rate.cost_of_a_frame().max(self.ceiling.cost_of_a_frame())
    }
}

impl Bucket {
    #[inline(always)]
    pub fn is_under(&self, limits: &Limits) -> bool {
        Stamp(self.stamp.get()).revision() == limits.revision
    }

    #[inline(always)]
    pub fn level(&self, now: Ticks) -> Ticks {
        self.empty_at.get().saturating_sub(now)
    }

    /// Passing an earlier time for `now` can only make it say no.
    #[inline(always)]
    pub fn has_room(&self, limits: &Limits, now: Ticks) -> bool {
        self.empty_at.get() < now + limits.rate.capacity
            && (limits.ceiling.capacity == 0 || self.second.get() < now + limits.ceiling.capacity)
    }

    /// Charges a packet that there is room for.
    #[inline(always)]
    pub fn charge(&self, limits: &Limits, packet: &Packet, now: Ticks) {
        let (cost, was_empty) = self.fill(limits, packet, now);
        self.record(packet, cost, was_empty);
    }

    /// The same without counting it as passed. Gives its cost, and whether the bucket was empty.
    #[inline(always)]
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

    /// Charges a queue, and gives the time at which the packet's turn comes.
    #[inline(always)]
    pub fn enqueue(&self, cost: Ticks, packet: &Packet, now: Ticks) -> Ticks {
        let turn = advance(&self.empty_at, cost, now);
        self.record(packet, cost, turn == now);
        turn
    }

    #[inline(always)]
    pub fn cost(&self, limit: &Limit, packet: &Packet) -> Ticks {
        self.cost_of(limit, packet.segments.into(), packet.bytes.into())
    }

    #[inline(always)]
    pub fn cost_of(&self, limit: &Limit, packets: u64, bytes: u64) -> Ticks {
        let [earlier_packets, earlier_bytes] = self.passed.lately();
        limit.cost(limit.units(bytes, packets), limit.units(earlier_bytes, earlier_packets))
    }

    #[inline(always)]
    fn record(&self, packet: &Packet, cost: Ticks, was_empty: bool) {
        // The revision is left alone, since another CPU may have a newer policy.
        self.stamp.set_upper_half(Stamp::upper_half(cost, !was_empty && self.is_limited()));
        self.passed.add(packet.segments.into(), packet.bytes.into());
    }

    /// Puts the bucket under `limits`, which have been in force `since` then. It stays as full as it
    /// was at that time, so a change grants no burst, and has leaked at the new rate from then on.
    #[inline(always)]
    pub fn adopt(&self, limits: &Limits, since: Ticks, now: Ticks) {
        let seen = Stamp(self.stamp.get());
        let (old, new) = (seen.revision(), limits.revision);
        // Only one CPU may scale the level.
        if old == new || !self.stamp.replace(seen.0, seen.with_revision(new).0) {
            return;
        }
        let changed = Revision(old.0 ^ new.0);
        // An observing bucket's level says nothing of what an enforcing one has let through.
        if changed.has(Revision::OBSERVED) {
            return self.drain();
        }
        if changed.has(Revision::CEILING) {
            self.second.set(0);
        } else if new.has(Revision::CEILING) {
            let top = since.min(now) + limits.ceiling.capacity + limits.ceiling.unit_ticks;
            self.second.set(self.second.get().min(top));
        }
        // The packets in a queue have been told when to leave, and none may overtake them.
        if !(old.has(Revision::QUEUE) && new.has(Revision::QUEUE)) {
            let empty_at = self.empty_at.get();
            self.empty_at.add(rescaled(empty_at, seen, limits, since, now).wrapping_sub(empty_at));
        }
    }

    /// For the daemon, as `outgoing` limits end that have been in force `since` then. A bucket that
    /// has met no packet under them would seem to have leaked at its older rate all that time. Where
    /// that is faster, this puts the difference back.
    ///
    /// The daemon may be interrupted anywhere, so this is one write, and never lowers the level.
    pub fn catch_up(&self, outgoing: Revision, since: Ticks, now: Ticks) {
        let (empty_at, stamp) = (self.empty_at.get(), Stamp(self.stamp.get()));
        let (own, since) = (stamp.revision(), superseded_at(empty_at, stamp, since, now));
        let keeps_no_share = Revision(own.0 | outgoing.0).has(Revision::OBSERVED)
            || Revision(own.0 & outgoing.0).has(Revision::QUEUE);
        if keeps_no_share || own.capacity() >= outgoing.capacity() {
            return;
        }
        let leaked = u128::from(now - since) * u128::from(own.capacity());
        let leaked = (leaked / u128::from(outgoing.capacity())) as Ticks;
        if let level @ 1.. = empty_at.saturating_sub(since + leaked) {
            self.empty_at.replace(empty_at, now + level);
        }
    }

    /// If the slot has just changed hands, the cost of our packet may be hours to its new owner.
    #[inline(always)]
    pub fn verify_owner(&self, tag: u64) {
        if self.tag.get() != tag {
            self.drain();
        }
    }

    #[inline(always)]
    pub fn is_limited(&self) -> bool {
        self.stamp.get() & Stamp::LIMITED != 0
    }

    /// Tells whether this is news.
    #[inline(always)]
    pub fn flag_limited(&self) -> bool {
        let seen = self.stamp.get();
        seen & Stamp::LIMITED == 0 && self.stamp.replace(seen, seen | Stamp::LIMITED)
    }

    /// Makes the next refusal news again.
    pub fn unflag(&self) {
        for _ in 0..8 {
            let seen = self.stamp.get();
            self.stamp.replace(seen, seen & !Stamp::LIMITED);
        }
    }

    #[inline(always)]
    pub fn drain(&self) {
        self.empty_at.set(0);
        self.second.set(0);
    }

    /// When nothing will be left in the bucket, whatever its limits.
    #[inline(always)]
    pub fn drained_at(&self) -> Ticks {
        self.empty_at.get().max(self.second.get())
    }

    /// No earlier than the last packet of a queue leaves.
    #[inline(always)]
    pub fn last_departure(&self) -> Ticks {
        self.empty_at.get().saturating_sub(Stamp(self.stamp.get()).cost_rounded_down())
    }

    /// How many packets like the last one make up `level`, rounded up.
    #[inline(always)]
    pub fn packets_in(&self, level: Ticks) -> u64 {
        level / (Stamp(self.stamp.get()).cost_rounded_down() + (1 << Stamp::COST_SHIFT)) + 1
    }
}

/// When a bucket will be empty under `limits` that was last charged under those of its stamp.
#[inline(always)]
fn rescaled(empty_at: Ticks, stamp: Stamp, limits: &Limits, since: Ticks, now: Ticks) -> Ticks {
    let (old, new) = (stamp.revision().capacity(), limits.revision.capacity());
    let since = superseded_at(empty_at, stamp, since, now);
    let level = empty_at.saturating_sub(since);
    if level == 0 {
        return empty_at;
    }
    // What the last packet overfilled it by is still owed, but is no more than a frame.
    let excess = scale(level.saturating_sub(old), new, old).min(limits.rate.cost_of_a_frame());
    since + if level >= old { limits.rate.capacity + excess } else { scale(level, new, old) }
}

/// When the limits of its stamp ceased to hold for a bucket. That is `since`, unless it has been
/// charged later: a spent quota changes the limits of one key.
#[inline(always)]
fn superseded_at(empty_at: Ticks, stamp: Stamp, since: Ticks, now: Ticks) -> Ticks {
    let capacity = stamp.revision().capacity();
    let last_cost = stamp.cost_rounded_down() + (1 << Stamp::COST_SHIFT);
    since.max(empty_at.saturating_sub(capacity + capacity / 1024 + last_cost)).min(now)
}

/// `value * times / over`, to one part in a million of `times`, for a `value` below 4096 times `over`.
#[inline(always)]
fn scale(value: u64, times: u64, over: u64) -> u64 {
    const BITS: u32 = 20;
    let ratio = if value >> 40 == 0 {
        (value << BITS) / over.max(1)
    } else {
        value / (over >> BITS).max(1)
    };
    let ratio = ratio.min(u32::MAX.into());
    if times >> 32 == 0 { (ratio * times) >> BITS } else { ratio.wrapping_mul(times >> BITS) }
}

/// Adds to a level, and gives the time at which it was to be empty before, or `now` if it was. Only
/// one CPU can restart an empty bucket. The others then find it running, and add.
#[inline(always)]
pub fn advance(empty_at: &Word, cost: Ticks, now: Ticks) -> Ticks {
    let seen = empty_at.get();
    if seen < now && empty_at.replace(seen, now + cost) { now } else { empty_at.fetch_add(cost) }
}
