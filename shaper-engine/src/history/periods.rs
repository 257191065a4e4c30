//! The steps and days by which history is kept. Times are Unix seconds.

use jiff::Timestamp;

/// A length of period, and how many of them are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resolution {
    pub seconds: i64,
    pub kept: i64,
}

impl Resolution {
    /// An hour more than a day, so that "the last day" always fits.
    pub const STEPS: Self = Self { seconds: 300, kept: 25 * 12 };
    /// The longest 13 months, and today. Days are those of UTC.
    pub const DAYS: Self = Self { seconds: 86_400, kept: 366 + 31 + 1 };

    pub fn start_of(self, time: Timestamp) -> i64 {
        time.as_second() - time.as_second().rem_euclid(self.seconds)
    }

    /// The start of the oldest period that is sure to be kept.
    pub fn horizon(self, now: Timestamp) -> i64 {
        self.start_of(now) - (self.kept - 1) * self.seconds
    }
}

/// Whole periods, from the one that starts at `since` to the one that ends at `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub resolution: Resolution,
    pub since: i64,
    pub until: i64,
}

impl Window {
    /// The finest that covers a span of time.
    pub fn covering(since: Timestamp, until: Timestamp, now: Timestamp) -> Self {
        let is_recent = since.as_second() >= Resolution::STEPS.horizon(now);
        let resolution = if is_recent { Resolution::STEPS } else { Resolution::DAYS };
        let last = resolution.start_of(until);
        let ends_a_period = last == until.as_second() && until.subsec_nanosecond() == 0;
        let until = if ends_a_period { last } else { last + resolution.seconds };
        Self { resolution, since: resolution.start_of(since), until }
    }
}
