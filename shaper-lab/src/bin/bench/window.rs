//! What real senders pay for a limit: in loss, in waiting and in goodput.

mod adapt;
mod cases;
mod columns;
mod scenarios;

use std::time::Duration;

use aya::sys::{Stats, enable_stats};
use shaper_lab::{allow_many_files, path::Side};

use self::{
    cases::{CASES, Case},
    columns::Column,
    scenarios::Setting,
};
use crate::{
    Bench,
    rig::{self, Outcome, limiter::Limiter, scenario::Scenario},
    table,
};

const LIMITERS: [Limiter; 6] = [
    Limiter::Adaptive,
    Limiter::Police,
    Limiter::Unclamped,
    Limiter::Htb,
    Limiter::Cake,
    Limiter::Nothing,
];
const CONGESTION_CONTROLS: [&str; 2] = ["cubic", "bbr"];

/// What the runs that share the machine may add up to.
struct Room {
    runs: usize,
    mbit: f64,
}

pub fn beside_htb(bench: &Bench) {
    let names = Vec::from_iter(CASES.iter().map(|case| case.name));
    assert!(names.iter().any(|name| bench.wants("row", name)), "the rows are {names:?}");
    for case in CASES.iter().filter(|case| bench.wants("row", case.name)) {
        measure(bench, case, &Room { runs: 18, mbit: 300.0 });
    }
}

/// An emulator keeps up with only one slow run at a time, so there is one round trip by default.
pub fn beside_cake(bench: &Bench) {
    let cases = CASES.iter().filter(|case| case.is_beside_cake);
    for case in cases.filter(|case| bench.wants("row", case.name)) {
        let limiters = &[Limiter::Police, Limiter::Htb, Limiter::Cake];
        let case = Case { limiters, mbits: &[8], round_trips_ms: &[20], ..*case };
        measure(bench, &case, &Room { runs: 1, mbit: 8.0 });
    }
}

pub fn adapting(bench: &Bench) {
    for case in adapt::CASES.iter().filter(|case| bench.wants("row", case.name)) {
        measure(bench, case, &Room { runs: 8, mbit: 300.0 });
    }
}

/// Under `delay`, and as slow as [`beside_cake`].
pub fn adapting_beside_cake(bench: &Bench) {
    let cases = adapt::CASES.iter().filter(|case| case.is_beside_cake);
    for case in cases.filter(|case| bench.wants("row", case.name)) {
        let limiters = &[Limiter::AdaptiveDelay, Limiter::Delay, Limiter::Cake];
        let (flows, round_trips_ms, congestion_controls) = (&[4], &[40], &["cubic"]);
        let case =
            Case { limiters, mbits: &[8], flows, round_trips_ms, congestion_controls, ..*case };
        measure(bench, &case, &Room { runs: 1, mbit: 8.0 });
    }
}

/// Prints a table for each rate.
fn measure(bench: &Bench, case: &Case, room: &Room) {
    allow_many_files();
    let _timing = case.times_programs.then(|| enable_stats(Stats::RunTime).unwrap());
    let named = |name: &str| LIMITERS.into_iter().find(|it| it.name() == name);
    let limiters = bench.list("limiter", case.limiters, named);
    let headings = Vec::from_iter(case.columns.iter().map(Column::heading)).join("|");
    for mbit in bench.list("mbit", case.mbits, |it| it.parse().ok()) {
        let settings = settings(bench, case, mbit);
        let scenarios = Vec::from_iter(settings.iter().map(|it| scenario(bench, case, it)));
        let runs =
            scenarios.iter().flat_map(|it| limiters.iter().map(move |limiter| (*limiter, it)));
        let runs = Vec::from_iter(runs);
        let fitting = (room.mbit / case.cost / mbit as f64) as usize;
        let at_once = bench.number("at-once").unwrap_or(fitting.clamp(1, room.runs));
        let outcomes =
            Vec::from_iter(runs.chunks(at_once).flat_map(|runs| rig::side_by_side(bench, runs)));
        let groups = settings.iter().zip(&scenarios).zip(outcomes.chunks(limiters.len()));
        table(
            &format!(
                "`{}`: {}, at {mbit} Mbit/s for {} s",
                case.name, case.title, settings[0].seconds
            ),
            &format!("flows|round trip, ms|sender|limiter|{headings}|machine busy, %"),
            groups.flat_map(|((setting, scenario), outcomes)| {
                rows(
                    case,
                    setting,
                    scenario,
                    &Vec::from_iter(limiters.iter().copied().zip(outcomes)),
                )
            }),
        );
    }
}

/// An option takes the place of the case's own values, so it can also name others.
fn settings(bench: &Bench, case: &Case, mbit: usize) -> Vec<Setting> {
    let seconds = bench.number("seconds").unwrap_or(case.seconds) as f64;
    let named = |name: &str| CONGESTION_CONTROLS.into_iter().find(|it| *it == name);
    let mut settings = Vec::new();
    for flows in bench.list("flows", case.flows, |it| it.parse().ok()) {
        for round_trip_ms in bench.list("rtt", case.round_trips_ms, |it| it.parse().ok()) {
            for congestion in bench.list("cc", case.congestion_controls, named) {
                settings.push(Setting {
                    mbit: mbit as f64,
                    flows,
                    round_trip_ms,
                    congestion,
                    seconds,
                });
            }
        }
    }
    settings
}

fn scenario(bench: &Bench, case: &Case, setting: &Setting) -> Scenario {
    const FRAME_BITS: f64 = 1514.0 * 8.0;
    let mut scenario = (case.scenario)(setting);
    scenario.layout.round_trip = Duration::from_millis(setting.round_trip_ms);
    scenario.layout.side = match bench.options.get("side").map(String::as_str) {
        None | Some("far") => Side::Far,
        Some("near") => Side::Near,
        Some(other) => panic!("side cannot be `{other}`"),
    };
    // At least 100 ms, with which one CUBIC flow fills HTB's rate at each of the round trips.
    let packets = setting.mbit * 1e5 / FRAME_BITS;
    scenario.queue_packets = scenario.queue_packets.max(packets as u32);
    scenario
}

/// One for each limiter.
fn rows(
    case: &Case,
    setting: &Setting,
    scenario: &Scenario,
    outcomes: &[(Limiter, &Outcome)],
) -> Vec<String> {
    let Setting { flows, round_trip_ms, congestion, .. } = setting;
    Vec::from_iter(outcomes.iter().map(|(limiter, outcome)| {
        let cells = case.columns.iter().map(|column| column.cell(scenario, outcome, outcomes));
        let cells = Vec::from_iter(cells).join("|");
        let (limiter, busy) = (limiter.name(), outcome.usage.busy_percent());
        format!("{flows}|{round_trip_ms}|{congestion}|{limiter}|{cells}|{busy:.0}")
    }))
}
