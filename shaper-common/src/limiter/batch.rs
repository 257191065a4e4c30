//! Lets a busy CPU treat a batch of packets as if they had come at one instant.
//!
//! **Problem.** Reading the clock costs as much as the rest of a decision. And CPUs that pass packets
//! through one bucket take turns at its cache line, so two are no faster than one.
//!
//! **Approach.** A CPU that gets packets back to back reads the clock once for each batch. While a
//! batch keeps meeting one bucket that is less than half full, the CPU only counts those packets, and
//! charges them together afterwards. Nothing is estimated, and nothing is lost.
//!
//! **Limits.** A packet can count as up to one of the kernel's ticks earlier than it came. Other CPUs
//! hear late of up to a 1,024th of the capacity. A CPU that is not busy does neither.

use super::bucket::advance;
use crate::{
    abi::{
        bucket::{Bucket, Limit, Stamp},
        cpu::{CachedClock, PendingCharge},
        key::scramble,
        time::{TICKS_PER_NS, Ticks},
    },
    parse::Packet,
};

pub const BATCH: u64 = 64;
/// A CPU is busy once a batch of packets have each come this soon after the last.
const BACK_TO_BACK: Ticks = 8000 * TICKS_PER_NS;
/// A CPU may hold back the capacity over this.
pub const CREDIT: u64 = 1024;

impl CachedClock {
    pub fn read(&self, tick: u64, clock: impl FnOnce() -> Ticks) -> Ticks {
        let (uses_left, last) = (self.uses_left.get(), self.reading.get());
        if uses_left != 0 && self.tick.get() == tick {
            self.uses_left.set(uses_left - 1);
            return last;
        }
        let (now, in_a_row) = (clock(), self.in_a_row.get());
        let soon = if in_a_row < BATCH { BACK_TO_BACK } else { BATCH * BACK_TO_BACK };
        let in_a_row = if now.wrapping_sub(last) < soon { in_a_row + 1 } else { 0 };
        self.reading.set(now);
        self.tick.set(tick);
        self.in_a_row.set(in_a_row);
        self.uses_left.set(if in_a_row < BATCH { 0 } else { BATCH - 1 });
        now
    }

    pub fn is_batching(&self) -> bool {
        self.uses_left.get() != 0
    }
}

impl PendingCharge {
    /// Takes a packet that `bucket` has room for, if that goes on with the batch.
    pub fn take(&self, bucket: &Bucket, limit: &Limit, packet: &Packet, now: Ticks) -> bool {
        // Rules with different overheads may share a pool.
        if self.tag.get() != bucket.tag.get()
            || self.at.get() != now
            || self.price[1].get() != price_of(limit)[1]
            || !self.has_revision_of(bucket)
        {
            return false;
        }
        let (packets, bytes) = (packet.segments.into(), packet.bytes.into());
        let most = limit.units(bytes, packets).wrapping_mul(limit.unit_ticks + 1);
        let Some(credit) = self.credit.get().checked_sub(most) else { return false };
        self.credit.set(credit);
        self.passed.add_unshared(packets, bytes);
        true
    }

    fn has_revision_of(&self, bucket: &Bucket) -> bool {
        Stamp(bucket.stamp.get()).revision().0 == (self.place.get() >> 32) as u32
    }

    pub fn is_owed(&self) -> bool {
        self.passed.packets.get() != 0
    }

    /// Charges what is pending. `find` gives the bucket for a tag and a slot.
    pub fn settle<'a>(&self, find: impl FnOnce(u64, u32) -> Option<&'a Bucket>) -> Option<()> {
        let packets @ 1.. = self.passed.packets.get() else { return None };
        let (bytes, tag, place) = (self.passed.bytes.get(), self.tag.get(), self.place.get());
        // In this order, a report can never count them twice.
        self.passed.packets.set(0);
        self.passed.bytes.set(0);
        let bucket = find(tag, place as u32).filter(|bucket| bucket.tag.get() == tag)?;
        // What they cost under earlier limits may be hours under these.
        if self.has_revision_of(bucket) {
            let limit: Limit = bytemuck::cast([0, self.price[0].get(), self.price[1].get()]);
            advance(&bucket.empty_at, bucket.cost_of(&limit, packets, bytes), self.at.get());
        }
        bucket.passed.add(packets, bytes);
        Some(())
    }

    /// Lets the packets that follow one that has been charged in full join a batch. Call this once
    /// it is settled, and only while the clock is batching.
    pub fn open(&self, bucket: &Bucket, (slot, is_pool): (u32, bool), limit: &Limit, now: Ticks) {
        let tag = bucket.tag.get();
        if tag == 0 {
            // One outside the table gets a tag that no earlier user of its slot has had. Rules and
            // pools number their slots apart.
            let owner = u64::from(slot) << 1 | u64::from(is_pool);
            bucket.tag.replace(0, scramble(now ^ owner << 32) | 1);
        } else if self.tag.get() != tag || bucket.level(now) >= limit.capacity / 2 {
            // Most flows do not come twice in a row.
            self.tag.set(tag);
            self.credit.set(0);
        } else {
            let [ticks, rest] = *price_of(limit);
            self.price[0].set(ticks);
            self.price[1].set(rest);
            self.place.set(bucket.stamp.get() << 32 | u64::from(slot));
            self.at.set(now);
            self.credit.set(limit.capacity / CREDIT);
        }
    }
}

fn price_of(limit: &Limit) -> &[u64; 2] {
    let [_capacity, price @ ..] = bytemuck::cast_ref::<_, [u64; 3]>(limit);
    price
}
