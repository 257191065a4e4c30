//! Rates, capacities and times as people write them.
//!
//! Parsing is exact, and printing gives text that parses back to the same value. A spelling that
//! means different things to different tools is refused with both readings.

use std::{fmt, str::FromStr, time::Duration};

use jiff::{Span, SpanRelativeTo};
use shaper_common::abi::time::{Ticks, ticks_in};

const SECONDS_PER_HOUR: u128 = 3600;
const NS_PER_SECOND: u128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Bits,
    Packets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub unit: Unit,
    thousandths_per_hour: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Capacity {
    Bytes(u64),
    Packets(u64),
    /// As much as leaks in that time.
    Time(Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Time(pub Duration);

impl Rate {
    const ONE_PER_SECOND: u128 = 1000 * SECONDS_PER_HOUR;

    /// 1 Gpps.
    pub const HIGHEST: Self = Self {
        unit: Unit::Packets,
        thousandths_per_hour: Self::ONE_PER_SECOND as u64 * 10u64.pow(9),
    };

    /// In bytes or packets.
    pub fn per_second(self) -> f64 {
        let (seconds, units) = self.seconds_per_unit();
        units as f64 / seconds as f64
    }

    /// Rates in different units never do.
    pub fn exceeds(self, other: Self) -> bool {
        self.unit == other.unit && self.thousandths_per_hour > other.thousandths_per_hour
    }

    /// The seconds that a byte or a packet takes, as a fraction.
    pub fn seconds_per_unit(self) -> (u128, u128) {
        let size = if self.unit == Unit::Bits { 8 } else { 1 };
        (size * Self::ONE_PER_SECOND, self.thousandths_per_hour.into())
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, spelling) = Decimal::leading(text, "rate")?;
        let digits = number.text;
        let (amount, period) = spelling.split_once('/').unwrap_or((spelling, ""));
        let (amount, period) = (amount.trim(), period.trim().to_lowercase());
        let (prefix, scale, noun) = split_prefix(amount);
        let ambiguous = |why: &str| {
            let prefix = if spelling.is_empty() { "M".into() } else { prefix.to_uppercase() };
            let prefix = prefix.replace('K', "k").replace('I', "i");
            let (bits, bytes) = (format!("{digits}{prefix}bit"), format!("{digits}{prefix}B/s"));
            let packets = if spelling.is_empty() {
                format!(", {digits}pps for packets")
            } else {
                String::new()
            };
            format!(
                "`{text}` {why}: write {} for bits{packets} or {bytes} for bytes",
                bits.to_lowercase()
            )
        };
        let of_letter_b = || if noun.starts_with('B') { 8 } else { 1 };
        let (unit, size) = match (noun.to_lowercase().as_str(), period.is_empty()) {
            ("", true) => return Err(ambiguous("has no unit")),
            ("b" | "byte" | "bytes", true) => return Err(ambiguous("is ambiguous as a rate")),
            ("bps", true) if matches!(amount, "mbps" | "gbps" | "tbps") || noun == "BPS" => {
                return Err(ambiguous("is ambiguous (tc reads it as bytes)"));
            }
            ("bit" | "bits", _) => (Unit::Bits, 1),
            ("byte" | "bytes", false) => (Unit::Bits, 8),
            ("bps", true) | ("b", false) => (Unit::Bits, of_letter_b()),
            ("pps", true) | ("p" | "packet" | "packets", false) => (Unit::Packets, 1),
            ("", false) if prefix.is_empty() => (Unit::Packets, 1),
            _ => {
                return Err(format!(
                    "`{text}` is no rate: write one like 10mbit, 10MB/s, 500pps or 30/min"
                ));
            }
        };
        let seconds = match period.as_str() {
            "" | "s" | "sec" | "second" => 1,
            "min" | "minute" => 60,
            "h" | "hour" => SECONDS_PER_HOUR,
            _ => return Err(format!("`{text}` is no rate: count per s, min or hour")),
        };
        let (range, allowed) = match unit {
            Unit::Bits => (
                Self::ONE_PER_SECOND..=Self::ONE_PER_SECOND * 10u128.pow(12),
                "1 bit/s to 1 Tbit/s",
            ),
            Unit::Packets => (1000..=Self::ONE_PER_SECOND * 10u128.pow(9), "1/hour to 1 Gpps"),
        };
        match number.times(scale * size * Self::ONE_PER_SECOND / seconds) {
            Some(value) if range.contains(&value) => {
                Ok(Self { unit, thousandths_per_hour: value as u64 })
            }
            _ => Err(format!("`{text}` is out of range: rates go from {allowed}")),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let per_hour = u128::from(self.thousandths_per_hour);
        let (noun, each_second) = match self.unit {
            Unit::Bits => (" bit", "bit/s"),
            Unit::Packets => ("", "pps"),
        };
        let is_whole_per =
            |seconds: u128| (per_hour * seconds).is_multiple_of(Self::ONE_PER_SECOND);
        if per_hour >= Self::ONE_PER_SECOND && per_hour.is_multiple_of(SECONDS_PER_HOUR) {
            write_prefixed(f, per_hour / SECONDS_PER_HOUR, 1000, each_second)
        } else if is_whole_per(60) {
            write!(f, "{}{noun}/min", per_hour / 60_000)
        } else {
            write!(f, "{}{noun}/hour", decimal(per_hour, 1000))
        }
    }
}

impl FromStr for Capacity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const LARGEST: u128 = 10u128.pow(15);
        let (number, spelling) = Decimal::leading(text, "capacity")?;
        if time_unit_ns(spelling).is_some() {
            return text.parse().map(Self::Time);
        }
        let (prefix, scale, noun) = split_prefix(spelling);
        let (kind, eighths): (fn(u64) -> Self, u128) = match noun.to_lowercase().as_str() {
            "" if prefix.is_empty() => (Self::Packets, 8),
            "p" | "packet" | "packets" => (Self::Packets, 8),
            "byte" | "bytes" => (Self::Bytes, 8),
            "b" if noun == "B" => (Self::Bytes, 8),
            "b" if spelling == spelling.to_lowercase() => {
                let (digits, upper) =
                    (number.text, prefix.to_uppercase().replace('K', "k").replace('I', "i"));
                return Err(format!(
                    "`{text}` is ambiguous: write {digits}{upper}B for bytes or {digits}{prefix}bit for bits"
                ));
            }
            "b" | "bit" | "bits" => (Self::Bytes, 1),
            _ => {
                return Err(format!(
                    "`{text}` is no capacity: write one like 64kB, 200ms or 100 packets"
                ));
            }
        };
        match number.times(scale * eighths).map(|eighths| (eighths / 8, eighths % 8)) {
            Some((count, 1..)) if kind(0) == Self::Packets(0) && count < LARGEST => {
                Err(format!("`{text}` is no whole number of packets"))
            }
            Some((count @ 1..=LARGEST, _)) => Ok(kind(count as u64)),
            _ => Err(format!(
                "`{text}` is out of range: capacities go from 1 byte or packet to 1000 TB"
            )),
        }
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Bytes(bytes) => {
                let binary = ["Ki", "Mi", "Gi", "Ti"].iter().zip(1..).filter(|(_, power)| {
                    bytes != 0
                        && bytes.is_multiple_of(1 << (10 * power))
                        && !bytes.is_multiple_of(1000)
                });
                match binary.last() {
                    Some((prefix, power)) => write!(f, "{} {prefix}B", bytes >> (10 * power)),
                    None => write_prefixed(f, bytes.into(), 1, "B"),
                }
            }
            Self::Packets(1) => write!(f, "1 packet"),
            Self::Packets(packets) => write!(f, "{packets} packets"),
            Self::Time(time) => time.fmt(f),
        }
    }
}

const TIME_UNITS_NS: [(&[&str], u128); 7] = [
    (&["d", "day", "days"], 24 * SECONDS_PER_HOUR * NS_PER_SECOND),
    (&["h", "hour", "hours"], SECONDS_PER_HOUR * NS_PER_SECOND),
    (&["min", "minute", "minutes"], 60 * NS_PER_SECOND),
    (&["s", "sec", "second", "seconds"], NS_PER_SECOND),
    (&["ms"], 1_000_000),
    (&["us", "µs"], 1000),
    (&["ns"], 1),
];

fn time_unit_ns(spelling: &str) -> Option<u128> {
    let spelling = spelling.to_lowercase();
    TIME_UNITS_NS.iter().find(|(names, _)| names.contains(&spelling.as_str())).map(|(_, ns)| *ns)
}

impl Time {
    pub const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

    pub fn ticks(self) -> Ticks {
        ticks_in(self.0)
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, spelling) = Decimal::leading(text, "time")?;
        // jiff reads `1h30m` and `5w`, but no fraction of a day, and no unit in capitals.
        let compound = || {
            let span: Span = text.trim().parse().ok()?;
            let length = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
            Some(length.as_nanos().try_into().ok())
        };
        let ns = time_unit_ns(spelling).map(|unit| number.times(unit)).or_else(compound);
        let ns = ns.ok_or_else(|| {
            format!("`{text}` is no time: write one like 250ms, 90s, 5min, 1h30min or 7d")
        })?;
        let ns = ns.filter(|ns| (1..=Self::LONGEST.as_nanos()).contains(ns));
        ns.map(|ns| Self(Duration::from_nanos(ns as u64)))
            .ok_or_else(|| format!("`{text}` is out of range: times go from 1ns to 366d"))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ns = self.0.as_nanos();
        match TIME_UNITS_NS.iter().find(|(_, unit)| ns != 0 && ns.is_multiple_of(*unit)) {
            Some((names, unit)) => write!(f, "{} {}", ns / unit, names[0]),
            None => write!(f, "0 s"),
        }
    }
}

/// A number with no sign or exponent: `mantissa / divisor`.
struct Decimal<'a> {
    text: &'a str,
    mantissa: Option<u128>,
    divisor: u128,
}

impl<'a> Decimal<'a> {
    /// Splits `text` into its number and the spelling of its unit.
    fn leading(text: &'a str, what: &str) -> Result<(Self, &'a str), String> {
        const MAX_DECIMALS: usize = 20;
        let trimmed = text.trim();
        let end = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
        let (number, rest) = trimmed.split_at(end);
        let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
        let decimals = &decimals[..decimals.len().min(MAX_DECIMALS)];
        let fault = if rest.starts_with('-') && number.is_empty() {
            "it is negative"
        } else if whole.len() + decimals.len() == 0 || number.matches('.').count() > 1 {
            "it must start with a number"
        } else if rest.starts_with(['e', 'E']) {
            "write it with no exponent"
        } else if rest.starts_with(',') {
            "write decimals with a point, and thousands with no separator"
        } else {
            let mantissa = format!("{whole}{decimals}").parse().ok();
            let divisor = 10u128.pow(decimals.len() as u32);
            return Ok((Self { text: number, mantissa, divisor }, rest.trim_start()));
        };
        Err(format!("`{text}` is no {what}: {fault}"))
    }

    /// `None` if it overflows.
    fn times(&self, factor: u128) -> Option<u128> {
        let (whole, rest) = (self.mantissa? / self.divisor, self.mantissa? % self.divisor);
        whole.checked_mul(factor)?.checked_add(rest.checked_mul(factor)? / self.divisor)
    }
}

/// Splits `Mbit` into `M`, a million and `bit`.
fn split_prefix(spelling: &str) -> (&str, u128, &str) {
    let mut letters = spelling.bytes().map(|letter| letter.to_ascii_lowercase());
    let first = letters.next();
    let Some(index) = b"kmgt".iter().position(|letter| Some(*letter) == first) else {
        return ("", 1, spelling);
    };
    let (base, len): (u128, _) = if letters.next() == Some(b'i') { (1024, 2) } else { (1000, 1) };
    (&spelling[..len], base.pow(index as u32 + 1), &spelling[len..])
}

/// Writes `value / one` exactly, under the largest prefix that leaves a whole part.
fn write_prefixed(f: &mut fmt::Formatter, value: u128, one: u128, noun: &str) -> fmt::Result {
    let power = ((value / one).checked_ilog(1000).unwrap_or(0)).min(4);
    let prefix = ["", "k", "M", "G", "T"][power as usize];
    write!(f, "{} {prefix}{noun}", decimal(value, one * 1000u128.pow(power)))
}

/// `one` is a power of ten.
fn decimal(value: u128, one: u128) -> String {
    let text = format!("{}.{:0width$}", value / one, value % one, width = one.ilog10() as usize);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_spellings<T: FromStr<Err = String> + fmt::Display + PartialEq + fmt::Debug>(
        cases: &[(&str, &str)],
    ) {
        for (written, shown) in cases {
            let value: T = written.parse().unwrap();
            assert_eq!(value.to_string(), *shown);
            assert_eq!(shown.parse(), Ok(value));
        }
    }

    fn assert_refusals<T: FromStr<Err = String> + fmt::Debug>(cases: &[(&str, &str)]) {
        for (written, advice) in cases {
            let message = written.parse::<T>().unwrap_err();
            assert!(
                message.contains(&format!("`{written}`")) && message.contains(advice),
                "{message}"
            );
        }
    }

    #[test]
    fn rates_are_exact_and_print_as_they_parse() {
        assert_spellings::<Rate>(&[
            ("10mbit", "10 Mbit/s"),
            ("10MBIT", "10 Mbit/s"),
            ("1.5mbit", "1.5 Mbit/s"),
            ("1.5 Gbit/s", "1.5 Gbit/s"),
            ("100 Mbps", "100 Mbit/s"),
            ("512kbps", "512 kbit/s"),
            ("10MB/s", "80 Mbit/s"),
            ("10Mb/s", "10 Mbit/s"),
            ("2MiB/s", "16.777216 Mbit/s"),
            ("1kB/min", "8000 bit/min"),
            ("500pps", "500 pps"),
            ("5kpps", "5 kpps"),
            ("2.5/s", "2.5 pps"),
            ("30/min", "30/min"),
            ("5/hour", "5/hour"),
            ("1.5/hour", "1.5/hour"),
        ]);
        let (seconds, bytes) = "10mbit".parse::<Rate>().unwrap().seconds_per_unit();
        assert_eq!(bytes / seconds, 1_250_000);
    }

    #[test]
    fn bad_rates_are_refused_by_name() {
        assert_refusals::<Rate>(&[
            ("10", "10mbit for bits, 10pps for packets or 10MB/s for bytes"),
            ("10mbps", "10mbit for bits or 10MB/s for bytes"),
            ("1gbps", "1gbit for bits or 1GB/s for bytes"),
            ("10MBPS", "ambiguous"),
            ("10mb", "10mbit for bits or 10MB/s for bytes"),
            ("0", "no unit"),
            ("0mbit", "out of range"),
            ("-1mbit", "negative"),
            ("1e99gbit", "exponent"),
            ("1,5mbit", "point"),
            ("2000gbit", "out of range"),
            ("9999999999999999999999999999999999999999gbit", "out of range"),
            ("1/day", "min or hour"),
            ("0.5/hour", "out of range"),
            ("fast", "number"),
            ("", "number"),
        ]);
    }

    #[test]
    fn capacities_and_times() {
        assert_spellings::<Capacity>(&[
            ("64kB", "64 kB"),
            ("1MiB", "1 MiB"),
            ("1500B", "1.5 kB"),
            ("80kbit", "10 kB"),
            ("200ms", "200 ms"),
            ("1.5s", "1500 ms"),
            ("2min", "2 min"),
            ("400", "400 packets"),
            ("1", "1 packet"),
        ]);
        assert_refusals::<Capacity>(&[
            ("10mb", "10MB for bytes or 10mbit for bits"),
            ("64k", "64kB"),
            ("0", "out of range"),
            ("2.5", "whole"),
        ]);
        assert_spellings::<Time>(&[
            ("90s", "90 s"),
            ("5min", "5 min"),
            ("7d", "7 d"),
            ("120min", "2 h"),
            ("1.5d", "36 h"),
            ("3h59m55s", "14395 s"),
            ("30m", "30 min"),
            ("1h30min", "90 min"),
            ("1d 12h", "36 h"),
            ("5w", "35 d"),
            ("2 hrs", "2 h"),
        ]);
        assert_refusals::<Time>(&[("5", "5min"), ("0s", "out of range"), ("400d", "out of range")]);
        assert_refusals::<Time>(&[
            ("1month", "no time"),
            ("3M", "no time"),
            ("1h30", "no time"),
            ("53w", "out of range"),
            ("1h ago", "out of range"),
        ]);
    }
}
