//! The steps and days by which history is kept. A step goes by its start in Unix seconds. A day goes by
//! its date: the second at which that date starts in UTC, wherever the day was cut.

use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};

/// A length of period, and how many of them are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resolution {
    pub seconds: i64,
    pub kept: i64,
}

impl Resolution {
    /// An hour more than a day, so that "the last day" always fits.
    pub const STEPS: Self = Self { seconds: 300, kept: 25 * 12 };
    /// The longest 13 months, and today.
    pub const DAYS: Self = Self { seconds: 86_400, kept: 366 + 31 + 1 };

    /// The period in which a time lies.
    pub fn start_of(self, time: Timestamp, zone: &TimeZone) -> i64 {
        let offset = if self == Self::DAYS { zone.to_offset(time).seconds() } else { 0 };
        let second = time.as_second() + i64::from(offset);
        second - second.rem_euclid(self.seconds)
    }

    /// When a period begins.
    pub fn time_of(self, start: i64, zone: &TimeZone) -> Timestamp {
        let limit = if start < 0 { Timestamp::MIN } else { Timestamp::MAX };
        let time = Timestamp::from_second(start).unwrap_or(limit);
        match self {
            Self::DAYS => zone.to_timestamp(TimeZone::UTC.to_datetime(time)).unwrap_or(limit),
            _ => time,
        }
    }

    /// The oldest period that is sure to be kept.
    pub fn horizon(self, now: Timestamp, zone: &TimeZone) -> i64 {
        self.start_of(now, zone) - (self.kept - 1) * self.seconds
    }
}

pub fn step_of(time: Timestamp) -> i64 {
    Resolution::STEPS.start_of(time, &TimeZone::UTC)
}

/// Whole periods, from `since` up to but not including `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub resolution: Resolution,
    pub since: i64,
    pub until: i64,
}

impl Window {
    /// The days of the month in which a date lies.
    pub fn month_of(date: Date) -> Self {
        let day = |date: Date| date.duration_since(Date::constant(1970, 1, 1)).as_secs();
        let first = date.first_of_month();
        Self {
            resolution: Resolution::DAYS,
            since: day(first),
            until: day(first.saturating_add(1.month())),
        }
    }

    /// The month in which a step lies.
    pub fn month_around(step: i64, zone: &TimeZone) -> Self {
        Self::month_of(zone.to_datetime(Resolution::STEPS.time_of(step, zone)).date())
    }

    /// The steps of the same time.
    pub fn in_steps(self, zone: &TimeZone) -> Self {
        let [since, until] =
            [self.since, self.until].map(|it| self.resolution.time_of(it, zone).as_second());
        Self { resolution: Resolution::STEPS, since, until }
    }
}

/// The days up to this one were cut in another zone than the later ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub last_day: i64,
    pub zone: String,
}
