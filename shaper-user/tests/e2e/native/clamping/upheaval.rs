//! Data arrives intact, whatever happens to the limits and the daemon meanwhile.

use std::env;

use fastrand::Rng;
use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use shaper_lab::{path::Path, shaper::Shaper, transfer::Transfer, wait_until};

use super::{Family, assert_no_bad_checksum, connect, expect_clamped, offload_checksums, path};
use crate::{HOOKS, this_version, upgrade};

const ROUNDS: usize = 3;
const STEPS: usize = 12;
const TRANSFERS: usize = 4;
/// What each transfer has to move between two steps.
const PROGRESS_BYTES: u64 = 20_000;
const RUN: &str = "--config policy.toml";

struct Trial<'a> {
    path: &'a Path,
    shaper: Shaper<'a>,
    random: Rng,
    transfers: Vec<Transfer>,
}

#[test]
#[ignore = "needs root"]
fn data_arrives_intact_through_random_changes_kills_and_upgrades() {
    let seed = env::var("SHAPER_SEED").map_or_else(|_| fastrand::u64(..), |it| it.parse().unwrap());
    println!("SHAPER_SEED={seed} repeats these choices");
    let (path, mut random) = (path(), Rng::with_seed(seed));
    if random.bool() {
        offload_checksums(&path);
    }
    let shaper = upgrade::released(&path.router);
    let mut trial = Trial { path: &path, shaper, random, transfers: Vec::new() };
    for _ in 0..ROUNDS {
        trial.upgrade();
        (0..STEPS).for_each(|_| trial.step());
        trial.check_clamping();
        // This lifts the limits, so that the release can start again. The transfers go on.
        assert!(trial.shaper.stop(SIGTERM).success());
    }
    trial.transfers.drain(..).for_each(Transfer::assert_intact);
    [&path.server, &path.clients].into_iter().for_each(assert_no_bad_checksum);
}

impl Trial<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn upgrade(&mut self) {
        let (hook, signal) = (self.pick(&HOOKS), self.pick(&[SIGKILL, SIGUSR2]));
        println!("the release at {hook}, until {signal}");
        let policy = format!(
            "[[interface]]\nname = 'lan'\nhook = '{hook}'\n[[pool]]\nname = 'all'\nrate = '30mbit'
             [[rule]]\nname = 'each'\ndirection = 'both'\nrate = '4mbit'\npool = 'all'"
        );
        self.shaper.write("policy.toml", policy);
        self.shaper.program = upgrade::release();
        self.shaper.start(RUN);
        while self.transfers.len() < TRANSFERS {
            self.open();
        }
        self.wait_for_progress();
        self.shaper.stop(signal);
        self.shaper.program = this_version().into();
        self.shaper.start(RUN);
        (0..TRANSFERS / 2).for_each(|_| self.replace());
    }

    fn step(&mut self) {
        let mbit = self.random.u32(2..40);
        match self.random.u32(..8) {
            0 => self.set(&format!("each --rate {mbit}mbit")),
            1 => self.set(&format!("all --rate {}mbit", mbit * 2)),
            2 => self.set_either("each", ["--clamp-window", "--no-clamp-window"]),
            3 => self.set_either("each", ["--observe", "--no-observe"]),
            4 => self.set_either("each", ["--per flow", "--per all"]),
            5 => self.set_either("each", ["--direction ingress", "--direction both"]),
            6 => self.replace(),
            _ => {
                println!("a kill");
                self.shaper.stop(SIGKILL);
                self.wait_for_progress();
                self.shaper.start(RUN);
            }
        }
        self.wait_for_progress();
    }

    fn set(&self, change: &str) {
        println!("set {change}");
        self.shaper.ok(&format!("set {change}"));
    }

    fn set_either(&mut self, name: &str, flags: [&str; 2]) {
        let flag = self.pick(&flags);
        self.set(&format!("{name} {flag}"));
    }

    fn open(&mut self) {
        let connection = connect(self.path, self.pick(&[Family::V4, Family::V6]));
        let is_download = self.random.bool();
        self.transfers.push(if is_download { connection.download() } else { connection.upload() });
    }

    /// Ends the oldest transfer, and starts another.
    fn replace(&mut self) {
        println!("a new connection");
        self.transfers.remove(0).assert_intact();
        self.open();
    }

    fn wait_for_progress(&self) {
        let goals = Vec::from_iter(self.transfers.iter().map(|it| it.received() + PROGRESS_BYTES));
        wait_until("each transfer moves on", || {
            self.transfers.iter().zip(&goals).all(|(it, goal)| it.received() >= *goal)
        });
    }

    /// Or the data might be intact only because nothing is clamped.
    fn check_clamping(&mut self) {
        self.shaper.ok("apply policy.toml");
        self.replace();
        expect_clamped(&self.transfers[TRANSFERS - 1..]);
    }
}
