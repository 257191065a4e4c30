//! Sends a scenario's flows along a path, through one limiter. `fair` and `window` share it.

pub mod limiter;
pub mod load;
pub mod scenario;
pub mod tree;
pub mod usage;

use std::{
    sync::{Mutex, mpsc::channel},
    thread,
};

use shaper_lab::path::Path;

use self::{
    limiter::Limiter,
    load::{Clock, Record},
    scenario::Scenario,
    usage::Usage,
};
use crate::Bench;

pub struct Outcome {
    /// For each flow.
    pub records: Vec<Record>,
    pub usage: Usage,
}

impl Outcome {
    /// How far the senders of UDP fell behind. If that is much, the machine was too busy.
    pub fn lag(&self) -> f64 {
        self.records.iter().fold(0.0, |worst, record| record.lag.max(worst))
    }
}

/// Each run has a path of its own. None starts before all are set up.
pub fn side_by_side(bench: &Bench, runs: &[(Limiter, &Scenario)]) -> Vec<Outcome> {
    // Unlike a barrier, a channel also lets the others go on if one thread panics.
    let (setting_up, all_set_up) = channel::<()>();
    let all_set_up = &Mutex::new(all_set_up);
    thread::scope(|scope| {
        let threads = Vec::from_iter(runs.iter().map(|&(limiter, scenario)| {
            let setting_up = setting_up.clone();
            let wait_for_the_others = move || {
                drop(setting_up);
                all_set_up.lock().unwrap().recv().ok();
            };
            scope.spawn(move || run(bench, limiter, scenario, wait_for_the_others))
        }));
        drop(setting_up);
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn run(
    bench: &Bench,
    limiter: Limiter,
    scenario: &Scenario,
    when_set_up: impl FnOnce(),
) -> Outcome {
    let path = Path::create(scenario.layout);
    for (subscriber, round_trip) in scenario.round_trips.iter().enumerate() {
        path.set_round_trip(subscriber, *round_trip);
    }
    let shaper = limiter.install(bench, &path, scenario);
    when_set_up();
    let clock = Clock::start();
    thread::scope(|scope| {
        let usage = scope.spawn(|| Usage::during(scenario.steady(), clock, shaper.as_ref()));
        if let Some((time, tree)) = &scenario.change {
            scope.spawn(|| {
                clock.sleep_until(*time);
                limiter.change(&path, shaper.as_ref(), tree);
            });
        }
        scope.spawn(|| {
            for (time, mbit) in &scenario.line {
                clock.sleep_until(*time);
                path.set_link(*mbit);
            }
            if let Some((time, round_trip)) = scenario.reroute {
                clock.sleep_until(time);
                (0..scenario.tree.subscribers.len())
                    .for_each(|it| path.set_round_trip(it, round_trip));
            }
        });
        let records = load::run(&path, &scenario.flows, scenario.seconds, clock);
        Outcome { records, usage: usage.join().unwrap() }
    })
}
