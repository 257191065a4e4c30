//! The figures that are taken from a run. Rates are of whole frames, with no resent ones.

use std::ops::Range;

use crate::{
    median,
    rig::{Outcome, limiter::Limiter, scenario::Scenario},
};

/// Seconds that a sender gets to find its rate, at the start or after a change.
const SETTLING: f64 = 2.0;

type Figure = fn(&Scenario, &Outcome) -> f64;

#[derive(Clone, Copy)]
pub struct Column {
    heading: &'static str,
    digits: usize,
    figure: Figure,
    baseline: Option<Limiter>,
}

impl Column {
    pub const fn new(heading: &'static str, digits: usize, figure: Figure) -> Self {
        Self { heading, digits, figure, baseline: None }
    }

    /// Each figure is also given in percent of that under `baseline`.
    pub const fn beside(self, baseline: Limiter) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    pub fn heading(&self) -> String {
        let baseline = self.baseline.map(|it| format!(" (of {})", it.name()));
        format!("{}{}", self.heading, baseline.unwrap_or_default())
    }

    /// `all` are the outcomes of the same scenario.
    pub fn cell(
        &self,
        scenario: &Scenario,
        outcome: &Outcome,
        all: &[(Limiter, &Outcome)],
    ) -> String {
        let figure = (self.figure)(scenario, outcome);
        let baseline = all.iter().find(|(limiter, _)| Some(*limiter) == self.baseline);
        let percent = baseline.map(|(_, other)| 100.0 * figure / (self.figure)(scenario, other));
        let percent = percent.map(|it| format!(" ({it:.0}%)")).unwrap_or_default();
        format!("{figure:.*}{percent}", self.digits)
    }
}

pub const RESENT: Column = Column::new("resent, %", 2, |_, outcome| resent(outcome, f64::MIN));
pub const RESENT_LATER: Column =
    Column::new("after 2 s", 2, |_, outcome| resent(outcome, SETTLING));
pub const GOODPUT: Column = Column::new("goodput, %", 1, |scenario, outcome| {
    scenario.used_during(outcome, &(0.0..scenario.seconds))
});
pub const USED: Column = Column::new("used, %", 1, Scenario::used);
pub const FIRST_SECOND: Column = Column::new("first second, %", 0, |scenario, outcome| {
    scenario.used_during(outcome, &(0.0..1.0))
});
pub const WORST_SECOND: Column = Column::new("worst later one", 0, |scenario, outcome| {
    later_seconds(scenario, outcome).fold(f64::NAN, f64::min)
});
pub const BEST_SECOND: Column = Column::new("best", 0, |scenario, outcome| {
    later_seconds(scenario, outcome).fold(f64::NAN, f64::max)
});

pub const PAGE: Column = Column::new("median page, ms", 0, |scenario, outcome| {
    median(fetches_ms(outcome, 0, 0.0..scenario.seconds))
});
pub const SLOWEST_PAGE: Column = Column::new("slowest", 0, |scenario, outcome| {
    fetches_ms(outcome, 0, 0.0..scenario.seconds).fold(f64::NAN, f64::max)
});
pub const CHUNK: Column = Column::new("median chunk, ms", 0, |scenario, outcome| {
    median(fetches_ms(outcome, 1, scenario.steady()))
});

pub const WAIT: Column = Column::new("added wait at p95, ms", 1, Scenario::light_wait_ms);
pub const LOSS: Column = Column::new("loss, %", 2, Scenario::light_loss);

/// Of all flows but the first.
pub const DOWNLOADS: Column = Column::new("download, % of the plan", 1, |scenario, outcome| {
    let mbit: f64 = outcome.records[1..].iter().map(|it| it.mbit(&scenario.steady())).sum();
    100.0 * mbit / scenario.tree.rate()
});

/// In percent of the subscriber's due.
pub fn error<const SUBSCRIBER: usize>(scenario: &Scenario, outcome: &Outcome) -> f64 {
    let received = scenario.received(outcome, &scenario.steady())[SUBSCRIBER];
    100.0 * (received / scenario.dues(0.0)[SUBSCRIBER] - 1.0)
}

/// From the change at half time, until a second begins in which 90% of the new rate is used.
pub const RISING: Column = Column::new("until 90% is used, s", 1, |scenario, outcome| {
    let change = scenario.seconds / 2.0;
    let waits = (0..).map(|tenths| f64::from(tenths) / 10.0);
    let is_used = |wait: &f64| {
        let from = change + wait;
        of_new_rate(scenario, outcome, from..from + 1.0) >= 90.0
    };
    waits.take_while(|wait| wait + 1.0 <= change).find(is_used).unwrap_or(f64::INFINITY)
});
pub const RISEN: Column = Column::new("used from 2 s after, %", 1, |scenario, outcome| {
    of_new_rate(scenario, outcome, scenario.seconds / 2.0 + SETTLING..scenario.seconds)
});

pub const MACHINE_TIME: Column = Column::new("the machine, ns a kB", 0, |scenario, outcome| {
    ns_a_kilobyte(outcome.usage.machine, scenario, outcome)
});
pub const PROGRAM_TIME: Column = Column::new("the programs, ns a kB", 0, |scenario, outcome| {
    ns_a_kilobyte(outcome.usage.programs, scenario, outcome)
});

/// In percent of the bytes that the servers have sent.
fn resent(outcome: &Outcome, since: f64) -> f64 {
    let efforts = outcome.records.iter().flat_map(|it| &it.efforts).filter(|it| it.time > since);
    let resent: u64 = efforts.clone().map(|it| it.resent_bytes).sum();
    100.0 * resent as f64 / efforts.map(|it| it.bytes).sum::<u64>() as f64
}

/// All but the first, in percent of the rate.
fn later_seconds(scenario: &Scenario, outcome: &Outcome) -> impl Iterator<Item = f64> {
    let starts = (1..scenario.seconds as u32).map(f64::from);
    starts.map(|start| scenario.used_during(outcome, &(start..start + 1.0)))
}

fn fetches_ms(
    outcome: &Outcome,
    first_flow: usize,
    begun: Range<f64>,
) -> impl Iterator<Item = f64> {
    outcome.records[first_flow..].iter().flat_map(move |record| record.trips_ms(begun.clone()))
}

/// What the first subscriber gets, in percent.
fn of_new_rate(scenario: &Scenario, outcome: &Outcome, during: Range<f64>) -> f64 {
    let tree = scenario.change.as_ref().map_or(&scenario.tree, |(_, tree)| tree);
    100.0 * scenario.received(outcome, &during)[0] / tree.rate()
}

fn ns_a_kilobyte(cpus: f64, scenario: &Scenario, outcome: &Outcome) -> f64 {
    let mbit: f64 = scenario.received(outcome, &scenario.steady()).iter().sum();
    cpus * 1e9 / (mbit * 125.0)
}
