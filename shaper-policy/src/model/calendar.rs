//! When the periods of a quota end.

use std::time::Duration;

use jiff::{
    SignedDuration, Timestamp, ToSpan, Zoned,
    civil::{Date, Weekday},
};
use shaper_common::abi::{
    quota::{Allowance, KNOWN_ENDS, Usage},
    time::{TICKS_PER_NS, Ticks, ticks_in},
};

use crate::syntax::{
    fields::{Fields, is_on},
    problems::{Fault, fault},
    quantity::Time,
    quota::{CALENDAR, Period, Quota, Zone},
};

/// One instant, on the buckets' monotonic clock and on the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub ticks: Ticks,
    pub wall: Timestamp,
}

impl Moment {
    pub fn ticks_at(self, wall: Timestamp) -> Ticks {
        self.ticks
            .saturating_add(wall.duration_since(self.wall).as_nanos().max(0) as u64 * TICKS_PER_NS)
    }

    /// The wall-clock time of `ticks`, to the nearest second.
    pub fn wall_at(self, ticks: Ticks) -> Timestamp {
        let ahead = Duration::from_nanos(ticks.saturating_sub(self.ticks) / TICKS_PER_NS);
        self.wall
            .checked_add(ahead)
            .and_then(|wall| wall.round(jiff::Unit::Second))
            .unwrap_or(Timestamp::MAX)
    }

    /// How far the wall clock has been set since `earlier`, either way.
    pub fn step_since(self, earlier: Self) -> SignedDuration {
        self.wall.duration_since(earlier.wall_at(self.ticks)).abs()
    }
}

/// A quota, with the day and the time zone in which its periods begin.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Terms {
    pub quota: Quota,
    reset_day: i8,
    zone: Option<Zone>,
    overhead: u32,
    observes: bool,
}

impl Terms {
    pub fn new(fields: &Fields) -> Result<Option<Self>, Fault> {
        let Some(quota) = fields.quota else { return Ok(None) };
        let reset_day = fields.quota_reset_day.map_or(1, |day| day.0 as i8);
        if quota.period == Period::Week && reset_day > 7 {
            fault!("quota_reset_day", "a week starts on day 1 (Monday) to 7 (Sunday)");
        }
        Ok(Some(Self {
            quota,
            reset_day,
            zone: fields.quota_timezone.clone(),
            overhead: fields.overhead.map_or(0, |it| it.0),
            observes: is_on(fields.observe),
        }))
    }

    /// `usual_zone` is that of the daemon.
    pub fn allowance(&self, usual_zone: Option<&Zone>, now: Moment) -> Allowance {
        let (Quota { amount, period }, mut ends) = (self.quota, [0; KNOWN_ENDS]);
        let length = match period {
            Period::Fixed(Time(length)) => length,
            _ => {
                Duration::from_hours(CALENDAR.iter().find(|it| it.1 == period).map_or(1, |it| it.2))
            }
        };
        let mut schedule = format!("{length:?}");
        if !matches!(period, Period::Fixed(_)) {
            let zone = Zone::or_utc(self.zone.as_ref().or(usual_zone));
            schedule += &format!("/{}/{}", self.reset_day, zone.iana_name().unwrap_or_default());
            let mut time = Some(now.wall.to_zoned(zone));
            for end in &mut ends {
                time = time.and_then(|time| self.end_after(&time).ok());
                *end = time.as_ref().map_or(0, |time| now.ticks_at(time.timestamp()));
            }
        }
        Allowance {
            amount: amount.units,
            per_byte: (!amount.in_packets).into(),
            per_segment: if amount.in_packets { 1 } else { self.overhead },
            length: ticks_in(length),
            schedule: xxhash_rust::xxh3::xxh3_64(schedule.as_bytes()) << Usage::FLAG_BITS
                | (u64::from(amount.in_packets) * Usage::IN_PACKETS)
                | (u64::from(self.observes) * Usage::OBSERVED),
            ends,
        }
    }

    fn end_after(&self, time: &Zoned) -> Result<Zoned, jiff::Error> {
        let today = time.date();
        // A month that is too short for the day resets on its last.
        let in_month_of =
            |date: Date| date.with().day(self.reset_day.min(date.days_in_month())).build();
        let day = match self.quota.period {
            Period::Day => today.tomorrow()?,
            Period::Week => {
                today.nth_weekday(1, Weekday::from_monday_one_offset(self.reset_day)?)?
            }
            Period::Month if in_month_of(today)? > today => in_month_of(today)?,
            Period::Month => in_month_of(today.last_of_month().tomorrow()?)?,
            Period::Hour | Period::Fixed(_) => {
                let rest = (60 - i64::from(time.minute())) * 60 - i64::from(time.second());
                return time
                    .checked_add(rest.seconds())?
                    .checked_sub(time.subsec_nanosecond().nanoseconds());
            }
        };
        day.to_zoned(time.time_zone().clone())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn ends(fields: serde_json::Value, wall: &str) -> [String; 3] {
        let now = Moment { ticks: 5, wall: wall.parse().unwrap() };
        let allowance = Terms::new(&serde_json::from_value(fields).unwrap())
            .unwrap()
            .unwrap()
            .allowance(None, now);
        [0, 1, 2]
            .map(|index| now.wall_at(allowance.ends[index]).strftime("%m-%d %H:%M").to_string())
    }

    #[test]
    fn periods_follow_the_calendar() {
        let monthly = json!({"quota": "2TB/month", "quota_reset_day": 31});
        assert_eq!(
            ends(monthly, "2028-01-31T00:00Z"),
            ["02-29 00:00", "03-31 00:00", "04-30 00:00"]
        );
        let daily = json!({"quota": "1GB/day", "quota_timezone": "europe/amsterdam"});
        assert_eq!(ends(daily, "2027-03-27T12:00Z"), ["03-27 23:00", "03-28 22:00", "03-29 22:00"]);
        // That night has no midnight.
        let daily = json!({"quota": "1GB/day", "quota_timezone": "America/Santiago"});
        assert_eq!(ends(daily, "2024-09-06T12:00Z"), ["09-07 04:00", "09-08 04:00", "09-09 03:00"]);
        let weekly = json!({"quota": "1GB/week", "quota_reset_day": 7});
        assert_eq!(
            ends(weekly, "2026-12-25T12:00Z"),
            ["12-27 00:00", "01-03 00:00", "01-10 00:00"]
        );
        let hourly = json!({"quota": "1GB/hour", "quota_timezone": "Asia/Kolkata"});
        assert_eq!(
            ends(hourly, "2026-12-25T12:00:07.5Z"),
            ["12-25 12:30", "12-25 13:30", "12-25 14:30"]
        );
    }
}
