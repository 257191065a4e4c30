//! Traffic on all CPUs under random changes, kills, upgrades, link events and full disks, held
//! against a model.
//!
//! A soak is a series of trials, each on a new host that starts with the release. The seed decides
//! what is done, but not how the threads interleave. No check depends on the machine's speed.

mod bound;
mod changes;
mod figures;
mod links;
mod model;
mod streams;
mod traffic;
mod trial;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

pub use figures::Figures;

/// It goes on until both `time` and `kills` are reached.
pub struct Soak {
    pub shaper: PathBuf,
    pub release: PathBuf,
    pub seed: u64,
    pub time: Duration,
    pub kills: u64,
}

impl Soak {
    /// Panics at the first fault.
    pub fn run(&self) -> Figures {
        let (start, mut figures) = (Instant::now(), Figures::default());
        let is_done = |it: &Figures| it.kills >= self.kills && start.elapsed() >= self.time;
        let mut seed = self.seed;
        while !is_done(&figures) {
            // A soak with this seed starts with this trial.
            println!("seed {seed}, after {} s and {} kills", figures.seconds, figures.kills);
            trial::run([&self.release, &self.shaper], seed, &mut figures, is_done);
            figures.seconds = start.elapsed().as_secs();
            seed = seed.wrapping_add(1);
        }
        figures
    }
}
