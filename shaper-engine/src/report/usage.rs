//! What rules, subscribers and pools have passed and dropped in the past.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap};

use jiff::{Span, Timestamp, civil, tz::TimeZone};
use serde::{Deserialize, Serialize};
use shaper_common::abi::{id::Id, side::Side};
use shaper_policy::{
    model::subject::Kind,
    refuse,
    syntax::{problems::Problems, quantity::Time, sides::side_name},
};

use super::{Count, pools::Speed, quality::Tcp};
use crate::{
    history::{
        Label, Row, Totals, find,
        periods::{Resolution, Window},
    },
    quality::{Quality, RateSummary},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    /// The span that was asked for, widened to whole periods.
    pub since: Timestamp,
    pub until: Timestamp,
    pub period_seconds: i64,
    /// Those that have counted anything: by kind, and the heaviest first. One that was asked for is always there.
    pub accounts: Vec<Account>,
    /// Warnings, such as that the span starts before the oldest period that is kept.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub kind: Kind,
    pub directions: [Amounts; 2],
    #[serde(flatten)]
    pub tcp: Tcp,
    /// Only when one account was asked for: the periods in which it counted anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub periods: Option<Vec<Period>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Period {
    pub start: Timestamp,
    pub directions: [Amounts; 2],
    #[serde(flatten)]
    pub tcp: Tcp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Amounts {
    pub direction: Cow<'static, str>,
    pub passed: Count,
    pub dropped: Count,
    /// Only under `adapt`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adaptive: Option<PastRate>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PastRate {
    pub mean: Speed,
    pub lowest: Speed,
    /// Why it was lowered: the most that round trips rose by. Zero if it was not.
    pub queue_ms: u16,
}

impl From<RateSummary> for PastRate {
    fn from(RateSummary { mean, lowest, queue_ms, .. }: RateSummary) -> Self {
        let [mean, lowest] = [mean, lowest].map(|it| Speed::BytesPerSecond(it.round().into()));
        Self { mean, lowest, queue_ms }
    }
}

impl Amounts {
    fn of(Totals(totals): Totals, quality: &Quality, label: &Label) -> [Self; 2] {
        let count = |at: usize| Count { packets: totals[at], bytes: totals[at + 1] };
        Side::BOTH.map(|side| Self {
            direction: side_name(label.has_subscriber_sides, side).into(),
            passed: count(4 * side as usize),
            dropped: count(4 * side as usize + 2),
            adaptive: quality.rates[side].map(PastRate::from),
        })
    }

    pub fn is_empty(&self) -> bool {
        [self.passed, self.dropped] == [Count::default(); 2]
    }
}

impl Account {
    fn new(Row { id, totals }: Row, quality: &Quality, label: Option<Label>) -> Self {
        // Only a change that a crash has undone leaves counts with no name.
        let label = label.unwrap_or_else(|| Label {
            name: format!("#{id:016x}"),
            has_subscriber_sides: Id(id).is_subscriber(),
        });
        let directions = Amounts::of(totals, quality, &label);
        let tcp = Tcp::of(quality, label.has_subscriber_sides);
        Self { name: label.name, kind: Kind::of(Id(id)), directions, tcp, periods: None }
    }
}

impl Usage {
    /// `quality` is sorted.
    pub fn of_all(
        window: Window,
        rows: Vec<Row>,
        quality: &[Row<Quality>],
        mut labels: BTreeMap<u64, Label>,
    ) -> Self {
        let mut accounts = Vec::from_iter(rows.into_iter().map(|row| {
            let quality = find(quality, row.id).map(|at| quality[at].totals).unwrap_or_default();
            Account::new(row, &quality, labels.remove(&row.id))
        }));
        let rank = |it: &Account| {
            (it.kind, Reverse(it.directions.iter().map(|it| it.passed.bytes).sum::<u64>()))
        };
        accounts.sort_by(|a, b| (rank(a), &a.name).cmp(&(rank(b), &b.name)));
        Self::new(window, accounts)
    }

    pub fn of_one(
        window: Window,
        (id, label): (u64, Label),
        periods: BTreeMap<i64, Totals>,
        qualities: &BTreeMap<i64, Quality>,
    ) -> Self {
        let (mut totals, mut overall) = (Totals::default(), Quality::default());
        qualities.values().for_each(|it| overall += *it);
        let periods = periods.into_iter().map(|(start, counted)| {
            let quality = qualities.get(&start).copied().unwrap_or_default();
            totals += counted;
            Period {
                start: time(start),
                directions: Amounts::of(counted, &quality, &label),
                tcp: Tcp::of(&quality, label.has_subscriber_sides),
            }
        });
        let periods = Some(periods.collect());
        let account = Account::new(Row { id, totals }, &overall, Some(label));
        Self::new(window, vec![Account { periods, ..account }])
    }

    fn new(Window { resolution, since, until }: Window, accounts: Vec<Account>) -> Self {
        let (since, until, period_seconds) = (time(since), time(until), resolution.seconds);
        Self { since, until, period_seconds, accounts, warnings: Vec::new() }
    }

    pub fn is_by_day(&self) -> bool {
        self.period_seconds == Resolution::DAYS.seconds
    }
}

fn time(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap_or(if second < 0 {
        Timestamp::MIN
    } else {
        Timestamp::MAX
    })
}

/// The periods that `--since` and `--until` ask for. They default to a day ago and to now.
pub fn window(
    since: Option<&str>,
    until: Option<&str>,
    now: Timestamp,
) -> Result<Window, Problems> {
    let since = read_time(since.unwrap_or("24h"), now)?;
    // The period that is running counts, also in its first instant.
    let end = until.map_or(Ok(time(now.as_second() + 1)), |text| read_time(text, now))?;
    if since > now {
        refuse!("the start, {since:.0}, is in the future");
    }
    if since >= end {
        refuse!("the end, {end:.0}, is not after the start, {since:.0}: give an earlier --since");
    }
    Ok(Window::covering(since, end, now))
}

/// A time ago, a day of UTC, or a time of day.
fn read_time(text: &str, now: Timestamp) -> Result<Timestamp, Problems> {
    let ago = || {
        let length = text.parse::<Time>().ok().and_then(|it| Span::try_from(it.0).ok());
        let length = length.or_else(|| text.parse().ok()).filter(|it| !it.is_negative())?;
        Some(now.to_zoned(TimeZone::UTC).checked_sub(length).ok()?.timestamp())
    };
    let on_the_calendar = || {
        let zone = if text.contains(['T', 't', ' ']) { TimeZone::system() } else { TimeZone::UTC };
        zone.to_timestamp(text.parse::<civil::DateTime>().ok()?).ok()
    };
    // In `5m`, the m may be meant as minutes or as months.
    let is_vague = text.strip_suffix(['m', 'M']).is_some_and(|it| it.trim().parse::<f64>().is_ok());
    let time =
        (text == "now").then_some(now).or_else(|| text.parse().ok()).or_else(on_the_calendar);
    time.or_else(ago).filter(|_| !is_vague).ok_or_else(|| {
        Problems::of(format!(
            "`{text}` is no time: write one like 90min, 1h, 30d, 13months, 2027-03-01 or 2027-03-01T18:00"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(since: &str, until: Option<&str>) -> String {
        match window(Some(since), until, "2027-03-31T12:03:20Z".parse().unwrap()) {
            Ok(it) => format!("{} {} {}", time(it.since), time(it.until), it.resolution.seconds),
            Err(problems) => problems.to_string(),
        }
    }

    #[test]
    fn a_span_is_widened_to_the_finest_periods_that_are_kept() {
        for (since, until, expected) in [
            ("1h", None, "2027-03-31T11:00:00Z 2027-03-31T12:05:00Z 300"),
            ("1d", Some("90min"), "2027-03-30T12:00:00Z 2027-03-31T10:35:00Z 300"),
            (
                "2027-03-31T13:00+02:00",
                Some("now"),
                "2027-03-31T11:00:00Z 2027-03-31T12:05:00Z 300",
            ),
            ("26h", None, "2027-03-30T00:00:00Z 2027-04-01T00:00:00Z 86400"),
            ("13months", None, "2026-02-28T00:00:00Z 2027-04-01T00:00:00Z 86400"),
            ("390d", Some("2027-01-01"), "2026-03-06T00:00:00Z 2027-01-01T00:00:00Z 86400"),
            ("2027-02-01", Some("2027-03-01"), "2027-02-01T00:00:00Z 2027-03-01T00:00:00Z 86400"),
        ] {
            assert_eq!(span(since, until), expected);
        }
    }

    #[test]
    fn a_span_that_cannot_be_meant_is_refused() {
        for (since, until, words) in [
            ("5", None, "is no time"),
            ("5m", None, "is no time"),
            ("-1h", None, "is no time"),
            ("2027-02-30", None, "is no time"),
            ("2028-01-01", None, "in the future"),
            ("1h", Some("2h"), "not after the start"),
        ] {
            assert!(span(since, until).contains(words), "{}", span(since, until));
        }
    }
}
