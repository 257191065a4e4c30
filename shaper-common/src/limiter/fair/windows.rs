//! How a policer shares while some of its members are slowed by their windows.
//!
//! Such members keep to their share, and need no room to make up for losses. So the parent is held
//! nearly empty, as a queue is, and the link behind it sees no burst. The stretch is the same for
//! members that take no notice of windows, so those are policed at the same share.

use bytemuck::Zeroable;

use super::{
    MEMORY, MOST_STRETCH, ONE, POLICED_WINDOW, Pressure, RESERVE, STEEPEST, STEERING_INTERVAL,
    Terms, times,
};
use crate::abi::{
    state::Share,
    time::{TICKS_PER_MS, Ticks},
    word::unbounded,
};

/// The level from which a parent with clamped members shares, and that at which it is held.
pub const CLAMPING_ONSET: Ticks = 2 * TICKS_PER_MS;
const TARGET: Ticks = 8 * TICKS_PER_MS;

/// The level delays nobody, so it is brought back at no more than this part of the rate.
const DRAIN: u64 = ONE / 12;
/// A flow that is not TCP may use a sixth of its bucket whatever the share is, and all of them a third.
const FAVOURED_STRETCH: u64 = 6;
const ALL_FAVOURED_STRETCH: u64 = 3;

/// How a clamped member answers to its share. Zeros for any other.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Zeroable)]
pub struct Response {
    pub round_trip: Ticks,
    /// By how much its level goes up and down, if it keeps to its share only by pausing.
    pub swing: Ticks,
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

impl Response {
    /// The room of a member that is policed shrinks as the level rises, so its share need do so less.
    const POLICED: Self = Self { round_trip: 60 * TICKS_PER_MS, swing: 0 };

    /// The rise in the level that divides a share by e. A sender answers a round trip late, and would
    /// swing if it were steered any harder.
    fn scale(self) -> Ticks {
        (60 * TICKS_PER_MS).max(3 * self.round_trip)
    }

    fn target(self, frame: Ticks) -> Ticks {
        TARGET.max(2 * frame).min(self.scale() / 2)
    }

    /// What a share is divided by at this level. It is [`ONE`] at the target.
    pub fn restraint(self, level: Ticks, frame: Ticks) -> u64 {
        let scale = self.scale() + self.swing;
        growth(level, scale) * ONE / growth(self.target(frame), scale)
    }
}

/// `time / whole` in 65,536ths.
pub fn part(time: Ticks, whole: Ticks) -> u64 {
    time / ((whole >> 16) + 1)
}

/// About e to the power of `time / scale`, and at least [`ONE`].
fn growth(time: Ticks, scale: Ticks) -> u64 {
    let root = ONE + (part(time, scale) / 2).min(STEEPEST * ONE);
    unbounded(root * root / ONE).max(ONE)
}

impl Terms {
    /// For a clamped member. It will give way within a round trip, and need lose nothing for that
    /// until the parent is nearly full.
    pub fn spare(&mut self) {
        if self.room >= RESERVE {
            self.room = ONE;
        }
    }

    /// For a flow that is not TCP. A call cannot slow down as the downloads beside it can, so it gets
    /// more than a small share. Gives what the packet costs all such flows, whose bucket has `level`.
    pub fn favour(&mut self, parent: &Pressure, level: Ticks) -> Ticks {
        if self.stretch <= FAVOURED_STRETCH * ONE || level > POLICED_WINDOW / 2 {
            return 0;
        }
        self.stretch = FAVOURED_STRETCH * ONE;
        parent.price[0].wrapping_mul(ALL_FAVOURED_STRETCH)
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

    /// Its smoothed level.
    pub fn backlog(&self, pressure: &Pressure) -> Ticks {
        Smoothed(self.steered_at.get() as u16).ticks().min(pressure.level)
    }

    pub fn terms_for_windows(&self, pressure: &Pressure, class: u64, response: Response) -> Terms {
        let base = if class == self.class() { self.base() } else { ONE };
        let response = if response.round_trip == 0 { Response::POLICED } else { response };
        let restraint = response.restraint(self.backlog(pressure), pressure.price[1]);
        Terms::new(base.wrapping_mul(restraint) / ONE, base, ONE - pressure.fill)
    }

    /// Lowers the share at once, for a member that is about to use this part of the parent's rate
    /// more. The level would tell of that only a round trip later.
    pub fn make_room(&self, part: u64) {
        let base = times(self.base(), ONE + part.min(ONE)).min(MOST_STRETCH);
        self.stretch.set(self.class() << Self::CLASS_SHIFT | base);
    }

    /// Moves the base so that the level heads for its target, and lowers it for all idle time.
    pub fn steer_windows(&self, pressure: &Pressure, class: u64, response: Response, now: Ticks) {
        let (then, scale) = (self.steered_at.get(), response.scale());
        // While a less important class still gets in, it is the one that is being shared out.
        if now < then + if class < self.class() { scale } else { STEERING_INTERVAL } {
            return;
        }
        let elapsed = now - then;
        let level = Smoothed(then as u16).towards(pressure.level, elapsed);
        if !self.steered_at.replace(then, now & !Self::MEAN_FILL | u64::from(level.0)) {
            return;
        }
        if elapsed > MEMORY || class != self.class() {
            return self.stretch.set(class << Self::CLASS_SHIFT | ONE);
        }
        // As parts of the rate: how fast the level is to fall, and how fast it is to rise.
        let target = response.target(pressure.price[1]).max(response.swing / 2);
        let [level, target] = [level.ticks(), target.min(pressure.limit / 2)].map(unbounded);
        let nearly_full = 2 * part(level, pressure.limit).min(ONE).saturating_sub(ONE * 3 / 4);
        let fall = part(level.saturating_sub(target), 3 * scale).min(DRAIN) + nearly_full;
        let rise = part(target.saturating_sub(level), 3 * scale).min(DRAIN);
        // Of the short gaps since the last look, only the last is known.
        let gap = pressure.idle.min(elapsed);
        let idle = gap.max(times(STEERING_INTERVAL, part(gap, gap + pressure.price[0]).min(ONE)));
        let [fall, rise, idle] = [fall, rise, idle].map(unbounded);
        let (step, slow) = (unbounded(elapsed.min(scale)), scale + response.swing);
        let base = times(self.base(), growth(times(step, fall), slow));
        let base = base.wrapping_mul(ONE) / growth(times(step, rise) + 2 * idle, slow);
        self.stretch.set(class << Self::CLASS_SHIFT | base.clamp(ONE, MOST_STRETCH));
    }
}
