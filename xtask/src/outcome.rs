//! Counts the tests that have passed and failed, over all programs and kernels.

use std::{
    io::{BufRead, BufReader},
    process::{Command, ExitStatus, Stdio},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};

#[derive(Default)]
pub struct Outcome {
    pub passed: usize,
    /// The name of each test, or the error of a stage.
    pub failed: Vec<String>,
    /// The name of each test that this machine cannot run, and why.
    pub not_run: Vec<String>,
}

impl Outcome {
    pub fn of_one(name: String, has_passed: bool) -> Self {
        match has_passed {
            true => Self { passed: 1, ..Self::default() },
            false => Self { failed: vec![name], ..Self::default() },
        }
    }

    pub fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed.extend(other.failed);
        self.not_run.extend(other.not_run);
    }

    /// Runs each job on a thread of its own, and adds up their outcomes.
    pub fn of_all(
        jobs: impl Iterator<Item = impl FnOnce() -> Result<Self> + Send>,
    ) -> Result<Self> {
        thread::scope(|scope| {
            let mut sum = Self::default();
            for thread in Vec::from_iter(jobs.map(|job| scope.spawn(job))) {
                sum.add(thread.join().expect("a job panicked")?);
            }
            Ok(sum)
        })
    }

    /// Runs a command that prints libtest's output, and repeats each line after `label`.
    pub fn follow(command: &mut Command, label: &str) -> Result<(Self, ExitStatus)> {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("the command has no output")?);
        let (mut outcome, mut running, mut start) = (Self::default(), None, Instant::now());
        for line in output.split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            // What a test prints past the capture comes between its name and its result.
            let rest = match line.strip_prefix("test ").and_then(|it| it.split_once(" ...")) {
                // Another stage runs it.
                Some((_, rest)) if rest.starts_with(" ignored") => continue,
                Some((name, rest)) => {
                    running = Some(format!("{label}{name}"));
                    rest.trim_start()
                }
                None => &line,
            };
            match running.take_if(|_| matches!(rest, "ok" | "FAILED")) {
                Some(name) => {
                    println!("{label}{line} ({} s)", start.elapsed().as_secs());
                    outcome.add(Self::of_one(name, rest == "ok"));
                }
                None => println!("{label}{line}"),
            }
            if running.is_none() {
                start = Instant::now();
            }
        }
        Ok((outcome, child.wait()?))
    }

    /// A program may also fail outside any test, as when it crashes.
    pub fn ending_with(mut self, end: Result<()>) -> Self {
        if let Err(error) = end
            && self.failed.is_empty()
        {
            self.failed.push(format!("{error:#}"));
        }
        self
    }

    /// Prints the summary, and fails if any test has.
    pub fn report(self) -> Result<()> {
        self.not_run.iter().for_each(|test| println!("not run: {test}"));
        self.failed.iter().for_each(|test| println!("FAILED: {test}"));
        let [failed, not_run] = [self.failed.len(), self.not_run.len()];
        println!("{} passed, {failed} failed, {not_run} not run", self.passed);
        ensure!(failed == 0, "see the lines above that start with FAILED");
        ensure!(self.passed > 0, "no test has run");
        Ok(())
    }
}
