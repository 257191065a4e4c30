//! The unit of every time that is stored.

use core::time::Duration;

/// Sixteenths of a nanosecond: fine enough for 400 Gbit/s, and 64 bits of them last 36 years.
pub type Ticks = u64;
pub const TICKS_PER_NS: u64 = 16;
pub const TICKS_PER_MS: u64 = TICKS_PER_NS * 1_000_000;
pub const TICKS_PER_SECOND: u64 = TICKS_PER_MS * 1000;

pub fn ticks_in(duration: Duration) -> Ticks {
    duration.as_nanos() as u64 * TICKS_PER_NS
}
