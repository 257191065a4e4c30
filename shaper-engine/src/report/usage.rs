//! What rules, subscribers and pools have passed and dropped in the past.

pub mod export;

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap};

use jiff::{Timestamp, tz::TimeZone};
use serde::{Deserialize, Serialize};
use shaper_common::abi::{id::Id, side::Side};
use shaper_policy::{Policy, model::subject::Kind, syntax::sides::side_name};

use super::{Count, pools::Speed, quality::Tcp};
use crate::{
    history::{
        Label, Row, Totals, find,
        periods::{Cut, Resolution, Window},
    },
    quality::{Quality, RateSummary},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    /// The span that was asked for, moved to the ends of periods.
    pub since: Timestamp,
    pub until: Timestamp,
    pub period_seconds: i64,
    /// The zone in which days begin.
    #[serde(default)]
    pub timezone: String,
    /// Those that have counted anything: by kind, and the heaviest first. One that was asked for is always there.
    pub accounts: Vec<Account>,
    /// Warnings, such as that the span starts before the oldest period that is kept.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub circuit: Option<String>,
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
    #[serde(default)]
    pub end: Timestamp,
    pub directions: [Amounts; 2],
    #[serde(flatten)]
    pub tcp: Tcp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Amounts {
    pub direction: Cow<'static, str>,
    pub passed: Count,
    pub dropped: Count,
    /// Only for a month: the 95th percentile of the rates that passed in each five minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p95_bits_per_second: Option<u64>,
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
            p95_bits_per_second: None,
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
        Self {
            name: label.name,
            circuit: None,
            kind: Kind::of(Id(id)),
            directions,
            tcp,
            periods: None,
        }
    }
}

/// What a report has beside the counts.
pub struct Extras<'a> {
    pub policy: &'a Policy,
    /// Oldest first.
    pub cuts: Vec<Cut>,
    /// The bytes of each side in the step at the 95th percentile. Sorted.
    pub percentiles: Option<Vec<Row<[u64; 2]>>>,
}

impl Extras<'_> {
    /// The zone in which a day was cut.
    fn zone_of(&self, day: i64) -> TimeZone {
        let cut = self.cuts.iter().find(|it| day <= it.last_day);
        cut.and_then(|it| TimeZone::get(&it.zone).ok())
            .unwrap_or_else(|| self.policy.settings.zone())
    }

    fn complete(&self, id: u64, mut account: Account) -> Account {
        if let Some(rows) = &self.percentiles {
            let bytes = find(rows, id).map_or([0; 2], |at| rows[at].totals);
            for (amounts, bytes) in account.directions.iter_mut().zip(bytes) {
                amounts.p95_bits_per_second =
                    Some(bytes.saturating_mul(8) / Resolution::STEPS.seconds as u64);
            }
        }
        Account { circuit: self.policy.roster.circuit_of(Id(id)), ..account }
    }
}

impl Usage {
    /// `quality` is sorted.
    pub fn of_all(
        (window, extras): (Window, &Extras),
        rows: Vec<Row>,
        quality: &[Row<Quality>],
        mut labels: BTreeMap<u64, Label>,
    ) -> Self {
        let mut accounts = Vec::from_iter(rows.into_iter().map(|row| {
            let quality = find(quality, row.id).map(|at| quality[at].totals).unwrap_or_default();
            extras.complete(row.id, Account::new(row, &quality, labels.remove(&row.id)))
        }));
        let rank = |it: &Account| {
            (it.kind, Reverse(it.directions.iter().map(|it| it.passed.bytes).sum::<u64>()))
        };
        accounts.sort_by(|a, b| (rank(a), &a.name).cmp(&(rank(b), &b.name)));
        Self::new(window, extras, accounts)
    }

    pub fn of_one(
        (window, extras): (Window, &Extras),
        (id, label): (u64, Label),
        periods: BTreeMap<i64, Totals>,
        qualities: &BTreeMap<i64, Quality>,
    ) -> Self {
        let (mut totals, mut overall) = (Totals::default(), Quality::default());
        qualities.values().for_each(|it| overall += *it);
        let periods = periods.into_iter().map(|(start, counted)| {
            let quality = qualities.get(&start).copied().unwrap_or_default();
            totals += counted;
            let (resolution, zone) = (window.resolution, extras.zone_of(start));
            Period {
                start: resolution.time_of(start, &zone),
                end: resolution.time_of(start + resolution.seconds, &zone),
                directions: Amounts::of(counted, &quality, &label),
                tcp: Tcp::of(&quality, label.has_subscriber_sides),
            }
        });
        let periods = Some(periods.collect());
        let account = Account::new(Row { id, totals }, &overall, Some(label));
        Self::new(window, extras, vec![extras.complete(id, Account { periods, ..account })])
    }

    fn new(
        Window { resolution, since, until }: Window,
        extras: &Extras,
        accounts: Vec<Account>,
    ) -> Self {
        let timezone = extras.policy.settings.zone().iana_name().unwrap_or("UTC").to_owned();
        let cuts =
            extras.cuts.iter().filter(|it| resolution == Resolution::DAYS && since <= it.last_day);
        let warnings = cuts.map(|Cut { last_day, zone }| {
            let day = resolution.time_of(*last_day, &TimeZone::UTC).strftime("%F");
            format!("the days up to {day} were cut in {zone}, and not in {timezone}")
        });
        Self {
            since: resolution.time_of(since, &extras.zone_of(since)),
            until: resolution.time_of(until, &extras.zone_of(until - 1)),
            period_seconds: resolution.seconds,
            warnings: warnings.collect(),
            timezone,
            accounts,
        }
    }

    pub fn is_by_day(&self) -> bool {
        self.period_seconds == Resolution::DAYS.seconds
    }
}
