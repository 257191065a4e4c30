//! What `test` and `release-check` share: stages that all run, and one summary at the end.

use std::{fmt::Debug, process::Command, time::Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    outcome::Outcome,
    placement::{Place, Task},
    runner,
    suite::Suite,
    vm::{self, Kernel},
};

/// The part of a task that the command line has asked for.
#[derive(clap::Args)]
pub struct Choice<Stage: ValueEnum + Send + Sync + 'static> {
    /// Only these stages
    #[arg(value_enum)]
    pub stages: Vec<Stage>,
    /// Only tests with this in their name
    #[arg(long, default_value = "", hide_default_value = true)]
    pub filter: String,
}

impl<Stage: ValueEnum + Send + Sync + Debug + PartialEq> Choice<Stage> {
    pub fn has(&self, stage: &Stage) -> bool {
        self.stages.is_empty() || self.stages.contains(stage)
    }

    /// Runs a stage if it is chosen. An error counts as a failure, so later stages still run.
    pub fn run(&self, stage: Stage, work: impl FnOnce() -> Result<Outcome>) -> Outcome {
        if !self.has(&stage) {
            return Outcome::default();
        }
        let start = Instant::now();
        let outcome =
            work().unwrap_or_else(|error| Outcome::of_one(format!("{stage:?}: {error:#}"), false));
        let verdict = if outcome.failed.is_empty() { "passed" } else { "FAILED" };
        eprintln!("{stage:?} {verdict} in {} s", start.elapsed().as_secs());
        outcome
    }

    /// The same for a stage that is one check.
    pub fn check(&self, stage: Stage, work: impl FnOnce() -> Result<()>) -> Outcome {
        self.run(stage, || work().map(|()| Outcome { passed: 1, ..Outcome::default() }))
    }
}

/// Runs the tests that need no root.
pub fn unit(sh: &Shell, filter: &str) -> Result<Outcome> {
    let cargo = cmd!(sh, "cargo test --locked --no-fail-fast -- {filter}");
    let (outcome, status) = Outcome::follow(&mut Command::from(cargo), "")?;
    let end = || {
        ensure!(status.success(), "cargo test ended with {status}");
        Ok(())
    };
    Ok(outcome.ending_with(end()))
}

/// Runs the share that these tasks have of the tests on this machine's kernel.
pub fn here(suite: &Suite, tasks: &[Task], filter: &str) -> Result<Outcome> {
    runner::run(suite, |test| is_chosen(test, Place::ThisKernel, tasks, filter))
}

/// The same on Debian's kernels.
pub fn in_vms(
    sh: &Shell,
    suite: &Suite,
    kernels: &[Kernel],
    tasks: &[Task],
    filter: &str,
) -> Result<Outcome> {
    let scripts = kernels.iter().filter_map(|&kernel| {
        Some((kernel, suite.script(|test| is_chosen(test, Place::Vm(kernel), tasks, filter))?))
    });
    vm::run_tests(sh, &Vec::from_iter(scripts))
}

fn is_chosen(test: &str, place: Place, tasks: &[Task], filter: &str) -> bool {
    test.contains(filter) && place.task_of(test).is_some_and(|task| tasks.contains(&task))
}
