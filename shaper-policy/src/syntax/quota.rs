//! Quotas as people write them.

use std::{fmt, str::FromStr};

use jiff::tz::TimeZone;

use super::{
    quantity::{Capacity, Rate, Time},
    values::{as_text, display_as_inner},
};

/// So many bytes or packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Amount {
    pub units: u64,
    pub in_packets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Period {
    Fixed(Time),
    Hour,
    Day,
    Week,
    Month,
}

/// Each with its usual length in hours.
pub const CALENDAR: [(&str, Period, u64); 4] = [
    ("hour", Period::Hour, 1),
    ("day", Period::Day, 24),
    ("week", Period::Week, 7 * 24),
    ("month", Period::Month, 30 * 24),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    pub amount: Amount,
    pub period: Period,
}

/// What happens once a quota is spent: a slower rate, or with none, a drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Then(pub Option<Rate>);

/// The name of a time zone that this host knows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Zone(pub String);

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse().map_err(|why: String| {
            why.replace("capacities", "amounts")
                .replace("no capacity", "no amount")
                .replace("64kB, 200ms", "10GB")
        })? {
            Capacity::Bytes(units) => Ok(Self { units, in_packets: false }),
            Capacity::Packets(units) if text.trim().parse::<f64>().is_err() => {
                Ok(Self { units, in_packets: true })
            }
            _ => Err(format!("`{text}` is no amount: write one like 10GB or 100 packets")),
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.in_packets { Capacity::Packets(self.units) } else { Capacity::Bytes(self.units) }
            .fmt(f)
    }
}

impl FromStr for Quota {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = || {
            format!(
                "`{text}` is no quota: write one like 2TB/month or 100 packets/60s, by the hour, day, week, month or a time"
            )
        };
        let (amount, period) = text.split_once('/').ok_or_else(unknown)?;
        let named =
            CALENDAR.iter().find(|it| it.0.eq_ignore_ascii_case(period.trim())).map(|it| it.1);
        let one = if period.trim_start().starts_with(char::is_alphabetic) { "1" } else { "" };
        // For a quota, `m` may well be meant as a month.
        if period.trim_matches(|c: char| !c.is_alphabetic()) == "m" {
            return Err(format!("`{text}` is ambiguous: write min for minutes, or month"));
        }
        let fixed = || format!("{one}{period}").parse().ok().map(Period::Fixed);
        Ok(Self { period: named.or_else(fixed).ok_or_else(unknown)?, amount: amount.parse()? })
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/", self.amount)?;
        match self.period {
            Period::Fixed(time) => time.fmt(f),
            period => CALENDAR.iter().filter(|it| it.1 == period).try_for_each(|it| it.0.fmt(f)),
        }
    }
}

impl FromStr for Then {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("drop") {
            Ok(Self(None))
        } else {
            text.parse().map(|rate| Self(Some(rate)))
        }
    }
}

impl fmt::Display for Then {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(rate) => rate.fmt(f),
            None => "drop".fmt(f),
        }
    }
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let zone = TimeZone::get(text).map_err(|_| format!("`{text}` is no time zone that this host knows: write one like Europe/Amsterdam, or install tzdata"))?;
        Ok(Self(zone.iana_name().unwrap_or(text).into()))
    }
}

impl Zone {
    /// UTC if there is none.
    pub fn or_utc(zone: Option<&Self>) -> TimeZone {
        zone.and_then(|zone| TimeZone::get(&zone.0).ok()).unwrap_or(TimeZone::UTC)
    }
}

display_as_inner!(Zone);
as_text!(Amount, Zone);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_print_as_they_parse() {
        for (written, shown) in [
            ("2TB/month", "2 TB/month"),
            ("100 packets/60s", "100 packets/1 min"),
            ("1GiB / 24h", "1 GiB/1 d"),
            ("1GB/min", "1 GB/1 min"),
            ("1GB/2w", "1 GB/14 d"),
        ] {
            assert_eq!(written.parse::<Quota>().unwrap().to_string(), shown);
            assert_eq!(shown.parse::<Quota>(), written.parse());
        }
        for (written, advice) in [
            ("10GB", "2TB/month"),
            ("100/day", "100 packets"),
            ("10gb/day", "ambiguous"),
            ("1GB/year", "month"),
            ("1GB/m", "ambiguous"),
            ("1GB/1m", "ambiguous"),
            ("1GB/0s", "no quota"),
        ] {
            assert!(written.parse::<Quota>().unwrap_err().contains(advice), "{written}");
        }
    }
}
