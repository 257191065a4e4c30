//! Carries a bucket's level over to new limits, in one step for all CPUs.
//!
//! **Problem.** A level is a time, so it means something only beside the limits that it was charged
//! under. The two lie in different words, and no CPU may use one with the other's old value.
//!
//! **Approach.** The first packet under new limits locks the bucket's revision, rescales the level,
//! and then stores the new revision. Other CPUs wait for that. A packet that has been charged
//! meanwhile finds the revision changed, and corrects its price.
//!
//! **Limits.** A program cannot wait without end. While the first CPU stalls, each packet of the
//! others waits half a millisecond and goes on with the level as it is. What it charges stays owed.
//! If more than two CPUs overfill a bucket just before a change, the rest leak at the old rate.

use crate::abi::{
    bucket::{Bucket, Limits, Revision, Stamp},
    time::Ticks,
};

/// How often a CPU [pauses](crate::machine::Machine::pause) for another that is rescaling.
const PAUSES: u32 = 128;
/// Each CPU can overfill a bucket by one packet.
const MOST_CPUS: u64 = 1024;

impl Revision {
    /// No limits have both flags, since a queue's packet ceiling has no capacity.
    const LOCKED: u32 = Self::QUEUE | Self::CEILING;

    fn is_locked(self) -> bool {
        self.0 & Self::LOCKED == Self::LOCKED
    }
}

impl Bucket {
    /// Puts the bucket under `limits`, which have been in force `since` then. It stays as full as it
    /// was at that time, so a change grants no burst, and has leaked at the new rate from then on.
    pub fn adopt(&self, limits: &Limits, since: Ticks, now: Ticks, pause: impl Fn()) {
        if let Some(seen) = self.lock(limits.revision, pause) {
            self.rescale(seen, limits, since, now);
            self.stamp.set_lower_half(limits.revision.0);
        }
    }

    /// Gives the stamp as it was. Gives `None` once the bucket is under `wanted`, or if the wait was
    /// in vain.
    fn lock(&self, wanted: Revision, pause: impl Fn()) -> Option<Stamp> {
        for _ in 0..PAUSES {
            let seen = Stamp(self.stamp.get());
            if seen.revision() == wanted {
                return None;
            }
            if seen.revision().is_locked() {
                pause();
            } else if self.stamp.replace(seen.0, seen.0 | u64::from(Revision::LOCKED)) {
                return Some(seen);
            }
        }
        None
    }

    fn rescale(&self, seen: Stamp, limits: &Limits, since: Ticks, now: Ticks) {
        let (old, new) = (seen.revision(), limits.revision);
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
        if old.has(Revision::QUEUE) && new.has(Revision::QUEUE) {
            return;
        }
        let empty_at = self.empty_at.get();
        // A CPU that gives the slot to a new key ends the lock. The level is then under the new limits.
        if !self.revision().is_locked() {
            return;
        }
        let wanted = rescaled(empty_at, seen, limits, since, now);
        // A charge that came between stays owed. A drained bucket stays so, or it would wrap around.
        if self.empty_at.compare_and_swap(empty_at, wanted) > empty_at
            && self.revision().is_locked()
        {
            // Not a plain add: this one orders the store of the revision behind it.
            self.empty_at.fetch_add(wanted.wrapping_sub(empty_at));
        }
    }

    /// Corrects a charge of `cost` that was made under `stale` while another CPU changed the limits.
    /// That CPU may or may not have rescaled it too, so this errs towards a fuller bucket.
    pub fn reprice(&self, stale: Revision, cost: Ticks, now: Ticks, pause: impl Fn()) {
        for _ in 0..PAUSES {
            if !self.revision().is_locked() {
                break;
            }
            pause();
        }
        let (revision, empty_at) = (self.revision(), self.empty_at.get());
        // A queue's level is never rescaled.
        if revision.has(Revision::QUEUE) {
            return;
        }
        let price = scale(cost, revision.capacity(), stale.capacity());
        if price > cost {
            self.empty_at.add(price - cost);
        } else if empty_at > now + revision.capacity() + 2 * price {
            // The old price may be hours at the new rate. Only one CPU may take that off.
            self.empty_at.replace(empty_at, now + revision.capacity() + 2 * price);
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
        if keeps_no_share || own.is_locked() || own.capacity() >= outgoing.capacity() {
            return;
        }
        let leaked = u128::from(now - since) * u128::from(own.capacity());
        let leaked = (leaked / u128::from(outgoing.capacity())) as Ticks;
        if let level @ 1.. = empty_at.saturating_sub(since + leaked) {
            self.empty_at.replace(empty_at, now + level);
        }
    }
}

/// When a bucket will be empty under `limits` that was last charged under those of its stamp.
fn rescaled(empty_at: Ticks, stamp: Stamp, limits: &Limits, since: Ticks, now: Ticks) -> Ticks {
    let (old, new) = (stamp.revision().capacity(), limits.revision.capacity());
    let since = superseded_at(empty_at, stamp, since, now);
    let level = empty_at.saturating_sub(since);
    if level == 0 {
        return empty_at;
    }
    // What the last packets overfilled it by is still owed, at no more than a frame for each.
    let excess = level.saturating_sub(old);
    let most = limits.rate.cost_of_a_frame().wrapping_mul(stamp.packets_in(excess).min(MOST_CPUS));
    let excess = scale(excess, new, old).min(most);
    since + if level >= old { limits.rate.capacity + excess } else { scale(level, new, old) }
}

/// When the limits of its stamp ceased to hold for a bucket. That is `since`, unless it has been
/// charged later: a spent quota changes the limits of one key. Two CPUs that overfill it at once are
/// no sign of that.
fn superseded_at(empty_at: Ticks, stamp: Stamp, since: Ticks, now: Ticks) -> Ticks {
    let capacity = stamp.revision().capacity();
    let last_cost = stamp.cost_rounded_up();
    since.max(empty_at.saturating_sub(capacity + capacity / 1024 + 2 * last_cost)).min(now)
}

/// `value * times / over`, to one part in a million of `times`, for a `value` below 4096 times `over`.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::{bucket::Limit, time::TICKS_PER_SECOND as SECOND};

    const NOW: Ticks = 10 * SECOND;

    /// For two packets that each last so long.
    fn limits(unit_ticks: Ticks) -> Limits {
        let rate =
            Limit { capacity: 2 * unit_ticks, unit_ticks, per_segment: 1, ..Limit::default() };
        Limits::new(rate, Limit::default(), 0)
    }

    fn put_one_packet(bucket: &Bucket, limits: &Limits) {
        bucket.stamp.set(limits.revision.0.into());
        bucket.empty_at.set(NOW + limits.rate.unit_ticks);
    }

    /// One CPU locks a slot that another is just giving to their key.
    #[test]
    fn the_first_charge_of_a_new_flow_is_not_rescaled() {
        let (bucket, limits) = (Bucket::default(), limits(SECOND));
        let seen = bucket.lock(limits.revision, || {}).unwrap();
        put_one_packet(&bucket, &limits);
        bucket.rescale(seen, &limits, 0, NOW);
        assert_eq!(bucket.level(NOW), SECOND);
    }

    #[test]
    fn what_two_cpus_overfill_leaks_at_the_new_rate() {
        let (bucket, slower) = (Bucket::default(), limits(4 * SECOND));
        put_one_packet(&bucket, &limits(SECOND));
        bucket.stamp.set_upper_half(Stamp::upper_half(SECOND, 0));
        bucket.empty_at.set(NOW + 4 * SECOND - SECOND / 100);
        bucket.adopt(&slower, NOW, NOW + SECOND, || {});
        assert!(bucket.level(NOW).abs_diff(16 * SECOND - SECOND / 25) < SECOND / 1000);
    }

    #[test]
    fn a_cpu_that_stalls_with_the_lock_still_rescales() {
        let (bucket, slower) = (Bucket::default(), limits(4 * SECOND));
        put_one_packet(&bucket, &limits(SECOND));
        let seen = bucket.lock(slower.revision, || {}).unwrap();
        bucket.adopt(&slower, NOW, NOW, || {});
        bucket.rescale(seen, &slower, NOW, NOW);
        assert!(bucket.level(NOW).abs_diff(4 * SECOND) < SECOND / 1000);
    }
}
