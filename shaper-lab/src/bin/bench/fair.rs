//! Who gets what of a busy pool, under shaper and under its rivals.

mod cases;

use std::{fs, time::Duration};

use self::cases::{CASES, Case};
use crate::{
    Bench, plot,
    rig::{self, limiter::Limiter},
    table,
};

const PLOT: &str = "target/shares.svg";
const ROUND_TRIPS_MS: [u64; 3] = [0, 20, 80];

struct Part {
    limiters: &'static [Limiter],
    mbit: f64,
    seconds: usize,
    /// Runs that share the machine.
    at_once: usize,
}

pub fn policing(bench: &Bench) {
    let limiters = &[Limiter::Police, Limiter::Htb, Limiter::Nftables];
    measure(bench, &Part { limiters, mbit: 60.0, seconds: 24, at_once: 3 });
}

/// An emulator keeps up with only one slow run at a time.
pub fn delaying(bench: &Bench) {
    let limiters = &[Limiter::Delay, Limiter::Htb, Limiter::Cake];
    measure(bench, &Part { limiters, mbit: 8.0, seconds: 15, at_once: 1 });
}

fn measure(bench: &Bench, part: &Part) {
    let seconds = bench.number("seconds").unwrap_or(part.seconds);
    let at_once = bench.number("at-once").unwrap_or(part.at_once);
    let mut measured = false;
    for case in CASES.iter().filter(|case| bench.wants("row", case.name)) {
        let scenario = (case.scenario)(part.mbit, seconds as f64);
        let limiters = part.limiters.iter().copied();
        let limiters = limiters.filter(|it| bench.wants("limiter", it.name()));
        let limiters = limiters.filter(|it| it.can_express(&scenario.tree));
        // A sender of UDP takes no notice of the round trip.
        let round_trips = match scenario.flows.iter().any(|flow| flow.is_tcp()) {
            true => ROUND_TRIPS_MS
                .into_iter()
                .filter(|ms| bench.wants("rtt", &ms.to_string()))
                .map(Some)
                .collect(),
            false => vec![None],
        };
        let runs = round_trips.iter().flat_map(|&ms| limiters.clone().map(move |it| (it, ms)));
        let runs = Vec::from_iter(runs);
        measured |= !runs.is_empty();
        let results = runs
            .chunks(at_once)
            .flat_map(|runs| side_by_side(bench, case, part.mbit, seconds, runs));
        let (rows, received): (Vec<_>, Vec<_>) = results.unzip();
        table(
            &format!("`{}`: {}, at {} Mbit/s for {seconds} s", case.name, case.title, part.mbit),
            &format!("limiter|round trip, ms|{}|senders' worst lag, ms", case.headings),
            rows,
        );
        if case.name == "mix" && runs.contains(&(Limiter::Police, Some(20))) {
            let plotted = runs.iter().zip(received).filter(|((_, ms), _)| *ms == Some(20));
            let bars = Vec::from_iter(plotted.map(|((limiter, _), mbit)| (limiter.name(), mbit)));
            fs::write(PLOT, plot::shares(part.mbit, &bars)).unwrap();
            println!("The plot is in {PLOT}.\n");
        }
    }
    assert!(
        measured,
        "nothing is chosen: the rows are {:?}, the limiters {:?} and the round trips {ROUND_TRIPS_MS:?}",
        CASES.map(|case| case.name),
        Vec::from_iter(part.limiters.iter().map(|it| it.name())),
    );
}

/// For each run: its row, and the Mbit/s that each subscriber has received.
fn side_by_side(
    bench: &Bench,
    case: &Case,
    mbit: f64,
    seconds: usize,
    runs: &[(Limiter, Option<u64>)],
) -> Vec<(String, Vec<f64>)> {
    let scenarios = Vec::from_iter(runs.iter().map(|(_, ms)| {
        let mut scenario = (case.scenario)(mbit, seconds as f64);
        scenario.layout.round_trip = Duration::from_millis(ms.unwrap_or(0));
        scenario
    }));
    let limited = Vec::from_iter(runs.iter().map(|(limiter, _)| *limiter).zip(&scenarios));
    let outcomes = rig::side_by_side(bench, &limited);
    let results = runs.iter().zip(&scenarios).zip(outcomes);
    Vec::from_iter(results.map(|(((limiter, ms), scenario), outcome)| {
        let ms = ms.map_or("any".into(), |ms| ms.to_string());
        let cells = (case.cells)(scenario, &outcome);
        let row = format!("{}|{ms}|{cells}|{:.0}", limiter.name(), outcome.lag() * 1e3);
        (row, scenario.received(&outcome, &scenario.steady()))
    }))
}
