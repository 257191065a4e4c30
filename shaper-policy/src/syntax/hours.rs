//! Hours of the day and days of the week, as on a shop's door.

use std::{fmt, str::FromStr};

use jiff::civil::Weekday;

const MINUTES_A_DAY: u16 = 24 * 60;
const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
/// Word processors turn the first into the second.
const DASHES: [char; 2] = ['-', '–'];

/// In minutes since midnight. An `end` that is not after the `start` is on the next day.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hours {
    pub start: u16,
    pub end: u16,
}

impl Hours {
    pub const ALL: Self = Self { start: 0, end: MINUTES_A_DAY };
}

impl FromStr for Hours {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let minutes = |time: &str| {
            let (hour, minute) = time.trim().split_once(':').unwrap_or((time.trim(), "00"));
            let (hour, minute): (u8, u8) = (hour.parse().ok()?, minute.parse().ok()?);
            Some(u16::from(hour) * 60 + u16::from(minute))
                .filter(|it| minute < 60 && *it <= MINUTES_A_DAY)
        };
        let ends =
            text.split_once(DASHES).and_then(|(start, end)| minutes(start).zip(minutes(end)));
        match ends.map(|(start, end)| (start % MINUTES_A_DAY, end)) {
            Some((start, end)) if start == end => {
                Err(format!("`{text}` ends when it starts: for the whole day, leave `hours` out"))
            }
            Some((start, end)) => Ok(Self { start, end }),
            None => Err(format!("`{text}` is no span of hours: write one like 23:00-07:00")),
        }
    }
}

impl fmt::Display for Hours {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [start, end] =
            [self.start, self.end].map(|it| format!("{:02}:{:02}", it / 60, it % 60));
        write!(f, "{start}-{end}")
    }
}

/// One day, or a range such as `mon-fri` or `fri-sun`. Monday is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Days {
    first: usize,
    last: usize,
}

impl Days {
    pub fn include(self, day: Weekday) -> bool {
        let after_first = |day: usize| (day + DAYS.len() - self.first) % DAYS.len();
        after_first(day.to_monday_zero_offset() as usize) <= after_first(self.last)
    }
}

impl FromStr for Days {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let day = |name: &str| {
            DAYS.iter().position(|it| name.len() >= 3 && it.starts_with(&name.to_lowercase()))
        };
        let (first, last) = text.split_once(DASHES).unwrap_or((text, text));
        let days = day(first).zip(day(last)).map(|(first, last)| Self { first, last });
        days.ok_or_else(|| {
            format!("`{text}` is no day of the week: write days like sat,sun or mon-fri")
        })
    }
}

impl fmt::Display for Days {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [first, last] = [self.first, self.last].map(|day| &DAYS[day][..3]);
        if first == last { first.fmt(f) } else { write!(f, "{first}-{last}") }
    }
}
