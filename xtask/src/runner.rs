//! Runs tests as root on this machine's kernel, each in a process of its own.
//!
//! Most tests spend their time waiting, and run side by side. One whose `#[ignore]` asks for
//! "a quiet machine" runs alone.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
    sync::Mutex,
    thread,
    time::Instant,
};

use anyhow::Result;
use xshell::Shell;

use crate::{
    outcome::Outcome,
    suite::{RABBITMQ_4, Suite, Test},
    system,
};

const TESTS_PER_CPU: usize = 2;
/// No more than the memory allows: a test may start a broker, or twenty daemons.
const MOST_AT_ONCE: usize = 8;
/// Tests have deadlines of their own. This ends one that hangs all the same.
const TIMEOUT: &str = "15m";

type Job<'a> = (&'a Path, &'a Test);

pub fn run(suite: &Suite, is_chosen: impl Fn(&str) -> bool) -> Result<Outcome> {
    let (mut alone, mut side_by_side, mut outcome) = (Vec::new(), Vec::new(), Outcome::default());
    for program in &suite.programs {
        for test in program.tests.iter().filter(|test| is_chosen(&test.name)) {
            if test.reason.contains("RabbitMQ 4") && !suite.has(RABBITMQ_4) {
                outcome.not_run.push(format!("{} {}", test.name, test.reason));
            } else if test.reason.contains("a quiet machine") {
                alone.push((program.path.as_path(), test));
            } else {
                side_by_side.push((program.path.as_path(), test));
            }
        }
    }
    // The long tests start first, so that none is left to run by itself at the end.
    side_by_side.sort_by_key(|(_, test)| !test.name.contains("native"));
    let at_once = (TESTS_PER_CPU * thread::available_parallelism()?.get()).min(MOST_AT_ONCE);
    outcome.add(run_all(suite, side_by_side, at_once)?);
    outcome.add(run_all(suite, alone, 1)?);
    Ok(outcome)
}

fn run_all(suite: &Suite, jobs: Vec<Job>, at_once: usize) -> Result<Outcome> {
    if jobs.is_empty() {
        return Ok(Outcome::default());
    }
    println!("\nrunning {} tests, {at_once} at a time", jobs.len());
    let (queue, start) = (Mutex::new(jobs.into_iter()), Instant::now());
    let next = || queue.lock().expect("no worker panics").next();
    let work = || {
        let (sh, mut outcome) = (system::shell()?, Outcome::default());
        while let Some(job) = next() {
            outcome.add(run_one(&sh, suite, job)?);
        }
        Ok(outcome)
    };
    let outcome = Outcome::of_all((0..at_once).map(|_| work))?;
    println!(
        "\ntest result: {}. {} passed; {} failed; finished in {}s\n",
        if outcome.failed.is_empty() { "ok" } else { "FAILED" },
        outcome.passed,
        outcome.failed.len(),
        start.elapsed().as_secs()
    );
    Ok(outcome)
}

fn run_one(sh: &Shell, suite: &Suite, (program, test): Job) -> Result<Outcome> {
    let variables = suite.variables.iter().map(|(name, it)| format!("{name}={}", it.display()));
    let command = system::as_root(sh, "env")?
        .args(variables)
        .args(["timeout", "--verbose", "--foreground", TIMEOUT])
        .arg(program)
        .args(["--ignored", "--color=never", "--nocapture", "--exact", &test.name]);
    // A pipe would stay open for as long as any process that the test has left behind.
    let scratch = sh.create_temp_dir()?;
    let log_path = scratch.path().join("log");
    let (log, start) = (File::create(&log_path)?, Instant::now());
    let status = Command::from(command)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .status()?;

    let (name, seconds) = (&test.name, start.elapsed().as_secs());
    if status.success() {
        println!("test {name} ... ok ({seconds} s)");
        return Ok(Outcome { passed: 1, ..Outcome::default() });
    }
    let log = fs::read(log_path)?;
    let log = String::from_utf8_lossy(&log);
    let log = String::from_iter(log.lines().map(|line| format!("    | {line}\n")));
    println!("test {name} ... FAILED ({seconds} s)\n{log}");
    Ok(Outcome { failed: vec![name.clone()], ..Outcome::default() })
}
