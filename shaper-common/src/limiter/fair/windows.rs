//! How a policer shares while some of its members are slowed by their windows.
//!
//! Such members keep to their share, and need no room to make up for losses. So the parent is held
//! nearly empty, as a queue is, and the link behind it sees no burst. The stretch is the same for
//! members that take no notice of windows, so those are policed at the same share.

use super::{MEMORY, MOST_STRETCH, ONE, Pressure, STEEPEST, STEERING_INTERVAL, Terms, times};
use crate::abi::{
    state::Share,
    time::{TICKS_PER_MS, Ticks},
};

/// The level from which a parent with clamped members shares, and that at which it is held.
pub const CLAMPING_ONSET: Ticks = 4 * TICKS_PER_MS;
const TARGET: Ticks = 8 * TICKS_PER_MS;

/// The rise in the level that halves a share. A sender answers a round trip late, and would swing
/// if it were steered any harder.
fn halving(round_trip: Ticks) -> Ticks {
    (100 * TICKS_PER_MS).max(3 * round_trip)
}

/// A level that may rise only as fast as time passes. A sender that is not paced sends each window
/// in one burst, and what counts is the level that it finds before that.
#[derive(Clone, Copy)]
pub struct Smoothed(pub u16);

impl Smoothed {
    const SHIFT: u32 = 19;

    pub fn ticks(self) -> Ticks {
        Ticks::from(self.0) << Self::SHIFT
    }

    pub fn towards(self, level: Ticks, elapsed: Ticks) -> Self {
        let level = level.min(self.ticks() + elapsed) + (1 << Self::SHIFT) / 2;
        Self((level >> Self::SHIFT).min(u16::MAX.into()) as u16)
    }
}

impl Pressure {
    /// What a share is divided by at this level. It is [`ONE`] at the target, and grows without bound
    /// towards the limit.
    pub fn restraint(&self, level: Ticks, round_trip: Ticks) -> u64 {
        let (halving, target) = (halving(round_trip), TARGET.max(2 * self.price[1]));
        let linear = (level + halving) / (((target.min(halving / 2) + halving) >> 16) + 1);
        let fill = (level / ((self.limit >> 16) + 1)).min(self.fill);
        (linear.min(ONE * STEEPEST) * ONE / (ONE - fill * fill / ONE).max(1)).min(ONE * STEEPEST)
    }
}

impl Share {
    /// It counts as having overflowed, too.
    pub fn note_clamped(&self, now: Ticks) {
        let until = self.congested_until.get();
        if until < now + MEMORY / 2 || until & Self::CLAMPED_LATELY == 0 {
            self.congested_until.set((now + MEMORY) | Self::CLAMPED_BITS);
        }
    }

    pub fn has_clamped(&self, now: Ticks) -> bool {
        let until = self.congested_until.get();
        now < until && until & Self::CLAMPED_BITS != 0
    }

    fn smoothed(&self) -> Smoothed {
        Smoothed(self.steered_at.get() as u16)
    }

    pub fn terms_for_windows(&self, pressure: &Pressure, class: u64, round_trip: Ticks) -> Terms {
        let base = if class == self.class() { self.base() } else { ONE };
        let restraint = pressure.restraint(self.smoothed().ticks().min(pressure.level), round_trip);
        Terms::new(base.wrapping_mul(restraint) / ONE, base, ONE - pressure.fill)
    }

    /// The base follows the stretch. It also falls for all the time that the parent has been idle.
    pub fn steer_windows(&self, pressure: &Pressure, class: u64, round_trip: Ticks, now: Ticks) {
        let then = self.steered_at.get();
        let halving = halving(round_trip);
        // While a less important class still gets in, it is the one that is being shared out.
        if now < then + if class < self.class() { halving } else { STEERING_INTERVAL } {
            return;
        }
        let level = Smoothed(then as u16).towards(pressure.level, now - then);
        if !self.steered_at.replace(then, now & !Self::MEAN_FILL | u64::from(level.0)) {
            return;
        }
        if now - then > MEMORY || class != self.class() {
            return self.stretch.set(class << Self::CLASS_SHIFT | ONE);
        }
        let part_of = |time: Ticks, whole: Ticks| time / ((whole >> 16) + 1);
        let step = part_of((now - then).min(halving), 3 * halving);
        let restraint = pressure.restraint(level.ticks(), round_trip);
        let base = times(self.base(), ONE + restraint * step / ONE - step);
        // Of the short gaps since the last look, only the last is known.
        let short_gaps = STEERING_INTERVAL
            * part_of(pressure.idle.min(MEMORY), pressure.idle.min(MEMORY) + pressure.price[0])
                .min(ONE)
            / ONE;
        let idle = part_of(pressure.idle.min(now - then).max(short_gaps), halving)
            .min(ONE * STEEPEST)
            + ONE;
        let base = base.wrapping_mul(ONE) / (idle * idle / ONE).max(1);
        self.stretch.set(class << Self::CLASS_SHIFT | base.clamp(ONE, MOST_STRETCH));
    }
}
