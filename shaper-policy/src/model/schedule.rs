//! Other rates for a plan or a pool, at some hours and on some days.

use std::fmt;

use jiff::{Timestamp, civil::DateTime};

use super::policy::Policy;
use crate::syntax::{
    fields::Patch,
    hours::{Days, Hours},
    keys::keys,
    quantity::Rate,
    values::{List, Name},
};

keys! {
    #[derive(Debug, PartialEq)]
    pub struct ScheduleKeys {
        plan: Name,
        pool: Name,
        days: List<Days>,
        hours: Hours,
        rate: Rate,
        egress_rate: Rate,
        download: Rate,
        upload: Rate,
    }
}

/// The keys of a schedule that say what holds.
pub const RATES: [&str; 4] = ["rate", "egress_rate", "download", "upload"];

#[derive(Debug, PartialEq)]
pub struct Schedule {
    pub target: Target,
    pub keys: ScheduleKeys,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Plan(String),
    Pool(String),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Plan(name) => write!(f, "plan `{name}`"),
            Self::Pool(name) => write!(f, "pool `{name}`"),
        }
    }
}

impl Schedule {
    pub fn rates(&self) -> Patch {
        let rates = self.keys.entries().into_iter().filter(|(key, _)| RATES.contains(key));
        Patch(rates.map(|(key, rate)| (key.into(), rate)).collect())
    }

    /// Hours that pass midnight belong to the day on which they start.
    fn holds_at(&self, time: DateTime) -> bool {
        let Hours { start, end } = self.keys.hours.unwrap_or(Hours::ALL);
        let (minute, today) = (time.hour() as u16 * 60 + time.minute() as u16, time.weekday());
        let is_on =
            |day| self.keys.days.as_ref().is_none_or(|all| all.0.iter().any(|it| it.include(day)));
        match start < end {
            true => (start..end).contains(&minute) && is_on(today),
            false => (minute >= start && is_on(today)) || (minute < end && is_on(today.previous())),
        }
    }
}

impl Policy {
    /// The indices of the schedules that hold: for each plan and pool, the first whose time it is. It goes by
    /// what a clock on the wall shows, so no change of that clock leaves a wrong rate behind.
    pub fn schedules_at(&self, time: Timestamp) -> Vec<usize> {
        if self.schedules.is_empty() {
            return Vec::new();
        }
        let (time, mut taken) =
            (self.settings.zone().to_datetime(time), foldhash::HashSet::default());
        let due = self.schedules.iter().enumerate();
        due.filter(|(_, it)| it.holds_at(time) && taken.insert(&it.target)).map(|it| it.0).collect()
    }
}
