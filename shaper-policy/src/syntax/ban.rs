//! The value of `ban_after`.

use std::{fmt, str::FromStr, time::Duration};

use super::quantity::Time;

/// So many drops within a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BanAfter {
    pub drops: u16,
    pub within: Time,
}

impl FromStr for BanAfter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const TIMES: std::ops::RangeInclusive<Duration> =
            Duration::from_millis(100)..=Duration::from_hours(24);
        let unfit = || format!("`{text}` is no number of drops in a time: write one like 100/10s");
        let (drops, time) = text.split_once('/').ok_or_else(unfit)?;
        let drops: u64 = drops.trim().parse().map_err(|_| unfit())?;
        let one = if time.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        let within: Time = format!("{one}{}", time.trim()).parse().map_err(|_| unfit())?;
        match u16::try_from(drops) {
            Ok(drops @ 1..) if TIMES.contains(&within.0) => Ok(Self { drops, within }),
            _ => Err(format!(
                "`{text}` is out of range: count 1 to 65535 drops, within 100ms to 24h"
            )),
        }
    }
}

impl fmt::Display for BanAfter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.drops, self.within)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_as_people_write_it() {
        let read =
            |text: &str| text.parse::<BanAfter>().map(|it| (it.drops, it.within.0.as_secs()));
        assert_eq!(["100/10s", " 100 / 10 s"].map(read), [Ok((100, 10)), Ok((100, 10))]);
        assert_eq!(read("5/min"), Ok((5, 60)));
        for text in ["100", "many/10s", "-1/10s", "100/10", "100/", "100/0s", "100/0ms"] {
            assert!(read(text).unwrap_err().contains("like 100/10s"), "{text}");
        }
        for text in ["0/10s", "65536/10s", "1/2d", "1/1ms"] {
            assert!(read(text).unwrap_err().contains("out of range"), "{text}");
        }
    }
}
