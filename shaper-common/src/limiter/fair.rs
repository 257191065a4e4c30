//! Fair shares, with no lock and no list of members. One mechanism serves every level: pools in a
//! pool, keys in a pool, and flows in a bucket.
//!
//! **Problem.** A parent has to give each busy member its weight times a common share, and knows
//! neither how many members it has nor what they want.
//!
//! **Approach.** Each member has a leaky bucket of its own, which is charged at its share. The
//! parent's level decides two things, so the two steer each other:
//!
//! - How far a member may run ahead: its window, times the part of the parent that is still empty.
//!   As the parent fills, the heaviest members are refused first, and light ones keep their room.
//!   The parent's own bucket stays the hard limit, so nothing is overdrawn.
//! - What a packet costs a member: its cost at the parent's rate times a *stretch*, over the member's
//!   weight, but no more than at the member's minimum. The stretch rises with the level, around a
//!   base that slowly follows it. So the level comes to rest at its target, and by then the stretch
//!   is the number of busy members. An empty policer charges nothing, so no rate is left unused.
//!
//! Members at their limit pay the same and leak alike, so they get equal shares even before the
//! stretch has settled. A member that is held back is in turn a parent with a level.
//!
//! A parent shares only while it has several members, and a policer only once it has overflowed.
//! Until then it is exactly a leaky bucket.
//!
//! No stretch holds back members that send one packet each, as in a flood from forged sources. So
//! the *sparse* keys or flows of a parent, which have been silent for a while, also have one bucket in
//! common. And where members have minimums, the last eighth of the parent is their *reserve*. They
//! alone are admitted into it, and their minimums shrink only as they fill it themselves.
//!
//! **Limits.** A flood can still drive the stretch up, so that holds only for the class of packets
//! that has steered it.

mod windows;

use bytemuck::{Pod, Zeroable};

pub use self::windows::{CLAMPING_ONSET, Response, Smoothed, part};
use super::burst::HIGHEST_RISE;
use crate::abi::{
    compiled_policy::Membership,
    state::Share,
    time::{TICKS_PER_MS, TICKS_PER_SECOND, Ticks},
};

/// Fills and stretches are in 65,536ths.
pub const ONE: u64 = 1 << 16;
/// A bucket is nearly empty up to its capacity over this. Until then nobody needs a share of it.
pub const NEARLY_EMPTY: u64 = 8;
/// The window of a member that is policed. TCP needs about this long to make up for a loss.
pub const POLICED_WINDOW: Ticks = TICKS_PER_SECOND;
/// The window of a pool, whose members even each other out. The shorter, the sooner it is at its share.
pub const POOL_WINDOW: Ticks = 400 * TICKS_PER_MS;

/// How long a parent remembers that it has had several members, and that it has overflowed.
const MEMORY: Ticks = 8 * TICKS_PER_SECOND;
/// Members that come this close together count as contending.
const TOGETHER: Ticks = 250 * TICKS_PER_MS;
const STEERING_INTERVAL: Ticks = TICKS_PER_MS;
/// The time in which the base follows the stretch.
const SETTLING: Ticks = 800 * TICKS_PER_MS;
/// The time over which a policer's fill is averaged: TCP that is close by sends in bursts.
const SMOOTHING: Ticks = 100 * TICKS_PER_MS;
/// Members whose frames are further apart than this answer late, and averaging would make them swing.
const FAR_APART: Ticks = 10 * TICKS_PER_MS;
/// The level at which a queue is held, and the rise in it that doubles the stretch.
const QUEUE_TARGET: Ticks = 10 * TICKS_PER_MS;
const QUEUE_DOUBLING: Ticks = 150 * TICKS_PER_MS;
/// With a member's frames this far apart, a queue's level at most doubles the stretch.
const DOUBLING_GAP: Ticks = 100 * TICKS_PER_MS;
/// The most that a level pulls the base up or down by, and the most that it multiplies it by at once.
const STEEPEST: u64 = 16;
const AT_ONCE: u64 = 8;
const MOST_STRETCH: u64 = ONE << 20;
/// The part of a parent that is kept for members with a minimum.
pub const RESERVE: u64 = ONE / 8;
/// A member is sparse if it has been idle for this long.
pub const SPARSE_AFTER: Ticks = 250 * TICKS_PER_MS;
/// The sparse members are sure of this part of what is not promised to others. Most are honest: DNS
/// queries, new connections. But together they never count as more members than the second number.
const SPARSE_PART: u64 = ONE * 2 / 3;
const SPARSE_WEIGHT: u64 = 1024;
/// The most that a packet costs a member, so that none is locked out for long after a rush.
const HIGHEST_COST: Ticks = 3 * TICKS_PER_SECOND / 2;

/// How full a parent is: by its own bucket, or by what holds it back further up.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Pressure {
    pub level: Ticks,
    /// For how long it has been empty.
    pub idle: Ticks,
    /// Up to [`ONE`], and what it is a part of.
    pub fill: u64,
    pub limit: Ticks,
    /// What the packet and a full frame cost at the rate that the parent can have.
    pub price: [Ticks; 2],
}

impl Pressure {
    /// Adds a bucket that the packet has to pass, and tells whether it is the fullest so far.
    pub fn add(&mut self, empty_at: Ticks, now: Ticks, limit: Ticks, price: [Ticks; 2]) -> bool {
        let level = empty_at.saturating_sub(now);
        let fill = match level {
            _ if level >= limit => ONE,
            // Most buckets are empty most of the time, and a division is slow.
            0 => 0,
            _ => level / ((limit >> 16) + 1),
        };
        self.merge(&Self { level, idle: now + level - empty_at, fill, limit, price })
    }

    pub fn merge(&mut self, other: &Self) -> bool {
        self.idle = if self.limit == 0 { other.idle } else { self.idle.min(other.idle) };
        let is_fullest = other.fill >= self.fill;
        if is_fullest {
            (self.fill, self.limit) = (other.fill, other.limit);
        }
        self.level = self.level.max(other.level);
        self.price = [self.price[0].max(other.price[0]), self.price[1].max(other.price[1])];
        is_fullest
    }

    /// What the base stretch is multiplied by. It is [`ONE`] where the level is at its target: half
    /// of a policer, or a few milliseconds of a queue.
    fn factor(&self, fill: u64, base: u64, is_queue: bool) -> u64 {
        let factor = if is_queue {
            let target = QUEUE_TARGET.max(2 * self.price[1]);
            let linear = (self.level + QUEUE_DOUBLING) / (((target + QUEUE_DOUBLING) >> 16) + 1);
            let factor = linear.min(ONE * STEEPEST) * ONE / (ONE - fill * fill / ONE).max(1);
            // Members answer only with their next frames. If those are far apart, a steep rise
            // locks them all out at once, and the queue runs dry.
            let frame_gap = (self.price[1] >> 16).wrapping_mul(base);
            factor.min(ONE + DOUBLING_GAP / ((frame_gap >> 16) + 1))
        } else {
            fill * ONE / (ONE - fill).max(1)
        };
        factor.min(ONE * STEEPEST)
    }
}

/// What a parent asks of its members for one packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Terms {
    pub stretch: u64,
    /// What the stretch is when the level is at its target.
    pub base: u64,
    /// The part of its window that a member may use.
    pub room: u64,
    /// What minimums are divided by.
    pub squeeze: u64,
    /// The packet and a full frame, in the parent's units.
    pub units: [u64; 2],
    /// The part of the parent's rate that minimums add up to.
    pub promised: u64,
    /// How far a member may run ahead, whatever its window.
    pub farthest: Ticks,
}

impl Terms {
    /// Terms under which members get their minimums and no more. `fill` is that of the whole pool.
    pub fn of_reserve(fill: u64) -> Self {
        Self::new(MOST_STRETCH, MOST_STRETCH, ONE.saturating_sub(fill).min(RESERVE - 1))
    }

    /// But for what only a pool has: its units and its promises.
    fn new(stretch: u64, base: u64, room: u64) -> Self {
        let squeeze = if room < RESERVE { ONE * RESERVE / room.max(RESERVE / 64) } else { ONE };
        Self { stretch, base, room, squeeze, units: [0; 2], promised: 0, farthest: Ticks::MAX }
    }

    /// Leaves no room for a member that is well ahead of its share.
    pub fn curb(&mut self) {
        self.farthest = HIGHEST_RISE;
    }

    /// Whether the parent is so full that only members with a minimum are admitted.
    /// The rest of a datagram that has been admitted may go a little further.
    pub fn is_in_reserve(&self, is_committed: bool) -> bool {
        self.promised != 0 && self.room < if is_committed { RESERVE * 7 / 8 } else { RESERVE }
    }

    /// What the packet costs the sparse members together, and the highest level at which it is admitted.
    pub fn for_sparse(&self, parent: &Pressure, window: Ticks) -> (Ticks, Ticks) {
        let part = ONE.saturating_sub(self.promised) * SPARSE_PART / ONE;
        let stretch = if times(parent.price[1], self.base) > highest_cost(parent.price[1]) {
            // No stretch slows the other members any more, so it would rise until these got nothing.
            ONE * ONE / part.max(1)
        } else {
            // They weigh as much as it takes to get that part once the level is at its target.
            let weight = (self.base.wrapping_mul(part) / ONE).min(SPARSE_WEIGHT * ONE);
            self.stretch.wrapping_mul(ONE) / weight.max(ONE)
        };
        (at_stretch(parent.price[0], stretch), (window >> 16).wrapping_mul(self.room))
    }

    /// What the packet and a full frame cost a member, and the highest level at which it is admitted.
    pub fn for_member(&self, parent: &Pressure, member: &Membership) -> ([Ticks; 2], Ticks) {
        let stretch = self.stretch / member.weight.max(1);
        let mut price =
            [at_stretch(parent.price[0], stretch), at_stretch(parent.price[1], stretch)];
        let mut room = self.room;
        if member.unit_at_minimum != 0 {
            let at_minimum =
                |units: u64| times(units.wrapping_mul(member.unit_at_minimum) >> 8, self.squeeze);
            let frame = at_minimum(self.units[1]);
            if frame < price[1] {
                // It makes no room for others until the reserve is filling.
                (price, room) = (
                    [at_minimum(self.units[0]), frame],
                    room.max((ONE / 2).min(room * (ONE / RESERVE))),
                );
            }
        }
        (price, (member.window >> 16).wrapping_mul(room).min(self.farthest))
    }
}

impl Share {
    const MEMBER: u64 = 0xffff;
    const CLASS: u64 = 0x7f_0000;
    const WHO: u64 = Self::CLASS | Self::MEMBER;
    const MEAN_FILL: u64 = ONE - 1;
    const CLASS_SHIFT: u32 = 48;
    /// A clamped member has been met since the time was set, or just before.
    const CLAMPED_LATELY: u64 = 0b10;
    const CLAMPED_BITS: u64 = 0b11;

    /// The stretch that the level multiplies, of whichever class is being shared out.
    pub fn base(&self) -> u64 {
        (self.stretch.get() % (1 << Self::CLASS_SHIFT)).max(ONE)
    }

    fn class(&self) -> u64 {
        self.stretch.get() >> Self::CLASS_SHIFT
    }

    /// Notes a packet of a member. Members of different priorities do not contend: the more
    /// important one simply goes first. `last_use` is when the parent's bucket is or was empty.
    pub fn meet(&self, member: u64, priority: u16, last_use: Ticks, now: Ticks) {
        let (seen, who) =
            (self.contended.get(), u64::from(priority) << 16 | (member >> 16) & Self::MEMBER);
        let other = (seen ^ who) & Self::WHO;
        if other != 0 && seen < now + MEMORY / 2 {
            let contends = seen != 0 && other & Self::CLASS == 0 && now < last_use + TOGETHER;
            self.contended.set(if contends { now + MEMORY } else { seen } & !Self::WHO | who);
        }
    }

    pub fn is_contended(&self, now: Ticks) -> bool {
        now < self.contended.get() & !Self::WHO
    }

    pub fn note_overflow(&self, now: Ticks) {
        let until = self.congested_until.get();
        if until < now + MEMORY / 2 {
            let is_clamped = now < until && until & Self::CLAMPED_LATELY != 0;
            self.congested_until.set((now + MEMORY) & !Self::CLAMPED_BITS | u64::from(is_clamped));
        }
    }

    pub fn is_congested(&self, now: Ticks) -> bool {
        now < self.congested_until.get()
    }

    pub fn terms(&self, pressure: &Pressure, class: u64, is_queue: bool) -> Terms {
        let base = if class == self.class() { self.base() } else { ONE };
        Terms::new(self.stretch_at(base, pressure, is_queue), base, ONE - pressure.fill)
    }

    fn stretch_at(&self, base: u64, pressure: &Pressure, is_queue: bool) -> u64 {
        // A burst must not raise its own price, so a policer goes by its mean fill unless it is
        // nearly empty or nearly full.
        let (fill, mean) = (pressure.fill, self.steered_at.get() & Self::MEAN_FILL);
        let fill =
            if is_queue { fill } else { mean.min(2 * fill).max((2 * fill).saturating_sub(ONE)) };
        let factor = pressure.factor(fill, base, is_queue).min(ONE * AT_ONCE);
        let stretch = base.wrapping_mul(factor) / ONE;
        // No member of a queue is paced faster than the queue itself.
        if is_queue { stretch.max(ONE) } else { stretch }
    }

    /// Moves the base towards the stretch, if this is the first packet for a while.
    pub fn steer(&self, pressure: &Pressure, class: u64, is_queue: bool, now: Ticks) {
        let then = self.steered_at.get();
        // While a less important class still gets in, it is the one that is being shared out.
        if now < then + if class < self.class() { SMOOTHING } else { STEERING_INTERVAL } {
            return;
        }
        let is_slow = times(pressure.price[1], self.base()) > FAR_APART;
        let age = if is_slow { SMOOTHING } else { (now - then).min(SMOOTHING) };
        let weight = age / (SMOOTHING / ONE + 1);
        let mean = ((then & Self::MEAN_FILL) * (ONE - weight) + pressure.fill * weight) / ONE;
        if !self.steered_at.replace(then, now & !Self::MEAN_FILL | mean & Self::MEAN_FILL) {
            return;
        }
        if pressure.fill > ONE / 4 {
            // It would overflow if it did not share.
            self.note_overflow(now);
        }
        if now - then > MEMORY || class != self.class() {
            return self.stretch.set(class << Self::CLASS_SHIFT | ONE);
        }
        // The level of a queue that has run dry does not tell by how much its members fall short.
        let factor = if is_queue && pressure.level == 0 {
            ONE / 4
        } else {
            pressure.factor(pressure.fill, self.base(), is_queue)
        };
        let step = (now - then).min(SETTLING / 8) / (SETTLING / ONE);
        let base = self.base();
        let base = if factor >= ONE {
            base + base.wrapping_mul((factor - ONE) * step / ONE) / ONE
        } else {
            base.wrapping_mul(ONE)
                / (ONE + (ONE * ONE / factor.max(ONE / STEEPEST) - ONE) * step / ONE).max(1)
        };
        self.stretch.set(class << Self::CLASS_SHIFT | base.clamp(ONE, MOST_STRETCH));
    }
}

fn at_stretch(price: Ticks, stretch: u64) -> Ticks {
    times(price, stretch).min(highest_cost(price))
}

fn highest_cost(price: Ticks) -> Ticks {
    HIGHEST_COST.max(price.wrapping_mul(STEEPEST))
}

/// A time times a factor in 65,536ths. It is exact up to a quarter of a second, and never overflows.
pub fn times(time: Ticks, factor: u64) -> Ticks {
    if (time | factor) >> 32 == 0 {
        (time * factor) >> 16
    } else if time < factor {
        time.min(u32::MAX.into()) * (factor >> 16).min(u32::MAX.into())
    } else {
        (time >> 16).min(u32::MAX.into()) * factor.min(u32::MAX.into())
    }
}
