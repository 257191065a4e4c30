//! Times that are short enough to share a word with something else.

use crate::abi::time::Ticks;

/// The units of a stamp and of a round trip, as shifts of ticks.
pub const MICROS: u32 = 14;
pub const ROUND_TRIP: u32 = 20;

/// Never zero.
pub fn stamp(now: Ticks) -> u32 {
    (now >> MICROS) as u32 | 1
}

/// The time since a [`stamp`]. That may be up to a second ahead, and then gives zero.
pub fn since(then: u32, now: Ticks) -> Ticks {
    const AHEAD: u32 = 1 << 20;
    Ticks::from(stamp(now).wrapping_sub(then).wrapping_add(AHEAD).saturating_sub(AHEAD)) << MICROS
}
