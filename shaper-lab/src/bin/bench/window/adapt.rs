//! A rate that follows its line, beside a fixed one. The rate is nine tenths of the line at its best.

use std::{ops::Range, time::Duration};

use super::{
    cases::{BULK, Case},
    columns::{Column, LOSS, WAIT},
    scenarios::Setting,
};
use crate::{
    median, percentile,
    rig::{
        Outcome,
        limiter::Limiter::{Adaptive, Htb, Nothing, Police},
        load::Kind,
        scenario::Scenario,
        tree::Tree,
    },
};

const HEADROOM: f64 = 1.1;
/// In seconds: when the line falls by half, and when it recovers.
const FALLS: f64 = 5.0;
const RECOVERS: f64 = 20.0;

const FALL: Case = Case {
    name: "fall",
    title: "a pool's link falls by half for 15 s",
    scenario: |setting| falling(in_a_pool(setting)),
    columns: &[
        Column::new("ping within 30 ms after, s", 1, time_to_drain),
        Column::new("from 3 s on: added wait, median ms", 0, |_, it| {
            wait_ms(50, it, FALLS + 3.0..RECOVERS)
        }),
        Column::new("p95", 0, |_, it| wait_ms(95, it, FALLS + 3.0..RECOVERS)),
        Column::new("line used, %", 0, |scenario, it| {
            line_used(scenario, it, FALLS + 3.0..RECOVERS)
        }),
        Column::new("90% of the rate again after, s", 1, time_to_recover),
    ],
    limiters: &[Adaptive, Police],
    mbits: &[20],
    flows: &[1, 4],
    round_trips_ms: &[20, 80],
    seconds: 32,
    cost: 0.9,
    ..BULK
};

const STEADY: Case = Case {
    name: "steady",
    title: "a home line that keeps its speed",
    scenario: at_home,
    columns: &[Column::new("used, %", 1, Scenario::used).beside(Police), WAIT],
    seconds: 16,
    is_beside_cake: false,
    ..FALL
};

pub const CASES: &[Case] = &[
    FALL,
    Case {
        name: "fall-home",
        title: "a home line falls by half for 15 s",
        scenario: |setting| falling(at_home(setting)),
        ..FALL
    },
    Case {
        name: "mobile",
        title: "a home line changes its speed every second, between 30% and all of it",
        scenario: mobile,
        columns: &[
            Column::new("added wait, median ms", 0, |scenario, it| {
                wait_ms(50, it, scenario.steady())
            }),
            WAIT,
            LOSS,
            Column::new("line used, %", 0, |scenario, it| {
                line_used(scenario, it, scenario.steady())
            }),
        ],
        limiters: &[Adaptive, Police, Htb, Nothing],
        flows: &[4],
        round_trips_ms: &[40],
        seconds: 60,
        ..FALL
    },
    STEADY,
    Case {
        name: "reroute",
        title: "the round trip of a home line grows by 60 ms, after 5 s",
        scenario: |setting| {
            let round_trip = Duration::from_millis(setting.round_trip_ms + 60);
            Scenario { reroute: Some((FALLS, round_trip)), ..at_home(setting) }
        },
        ..STEADY
    },
];

/// The first flow stands for a ping. Each download has a subscriber of its own.
fn in_a_pool(setting: &Setting) -> Scenario {
    let downloads = (0..setting.flows).map(|it| (it, Kind::Tcp(setting.congestion)));
    let tree = Tree::flat(setting.mbit, setting.flows);
    let mut scenario = Scenario::light_beside(tree, Kind::LIGHT, downloads, setting.seconds);
    scenario.layout.link_mbit = Some(HEADROOM * setting.mbit);
    scenario
}

fn at_home(setting: &Setting) -> Scenario {
    Scenario { is_at_home: true, ..in_a_pool(setting) }
}

fn falling(scenario: Scenario) -> Scenario {
    let best = HEADROOM * scenario.tree.rate();
    Scenario { line: vec![(FALLS, best / 2.0), (RECOVERS, best)], ..scenario }
}

/// A random walk with steps of up to a quarter, and a sudden change in one second of ten.
fn mobile(setting: &Setting) -> Scenario {
    let (mut random, mut part) = (fastrand::Rng::with_seed(1), 0.8);
    let line = (FALLS as u32..setting.seconds as u32).map(|second| {
        part = match random.u8(..10) {
            0 => 0.3 + 0.7 * random.f64(),
            _ => (part * 1.25_f64.powf(2.0 * random.f64() - 1.0)).clamp(0.3, 1.0),
        };
        (second.into(), part * HEADROOM * setting.mbit)
    });
    Scenario { line: line.collect(), ..at_home(setting) }
}

/// Beyond that of the first second, in which the ping is alone.
fn wait_ms(percent: usize, outcome: &Outcome, during: Range<f64>) -> f64 {
    let ping = &outcome.records[0];
    percentile(percent, ping.trips_ms(during)) - median(ping.trips_ms(0.0..1.0))
}

fn line_used(scenario: &Scenario, outcome: &Outcome, during: Range<f64>) -> f64 {
    let speeds = scenario.line.iter();
    let speed_at = |time: f64| speeds.clone().rfind(|it| it.0 <= time).map(|it| it.1);
    let speeds = Vec::from_iter(tenths(during.clone()).filter_map(speed_at));
    let mean = speeds.iter().sum::<f64>() / speeds.len() as f64;
    100.0 * scenario.received(outcome, &during).iter().sum::<f64>() / mean
}

fn tenths(during: Range<f64>) -> impl Iterator<Item = f64> {
    (0..).map(move |it| during.start + f64::from(it) / 10.0).take_while(move |it| *it < during.end)
}

/// Until a second begins in which the wait stays that short.
fn time_to_drain(_: &Scenario, outcome: &Outcome) -> f64 {
    let is_short = |from: &f64| wait_ms(99, outcome, *from..from + 1.0) <= 30.0;
    tenths(FALLS..RECOVERS - 1.0).find(is_short).map_or(f64::INFINITY, |it| it - FALLS)
}

/// Until a second ends in which that much is used. The first still has what the line's queue held.
fn time_to_recover(scenario: &Scenario, outcome: &Outcome) -> f64 {
    let is_used = |until: &f64| scenario.used_during(outcome, &(until - 1.0..*until)) >= 90.0;
    tenths(RECOVERS + 1.0..scenario.seconds).find(is_used).map_or(f64::INFINITY, |it| it - RECOVERS)
}
