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
        .args(["--ignored", "--color=never", "--test-threads=1", "--exact", &test.name]);
    // A pipe would stay open for as long as any process that the test has left behind.
    let scratch = sh.create_temp_dir()?;
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| scratch.path().join(name));
    let mut command = Command::from(command);
    command.stdin(Stdio::null()).stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
    let start = Instant::now();
    let has_passed = command.status()?.success();

    let (name, seconds) = (&test.name, start.elapsed().as_secs());
    let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let (result, output) = match has_passed {
        true => ("ok", printed_past_the_capture(&read(stdout)?).to_owned()),
        false => ("FAILED", read(stdout)? + &read(stderr)?),
    };
    let output = String::from_iter(output.lines().map(|line| format!("\n    | {line}")));
    println!("test {name} ... {result} ({seconds} s){output}");
    Ok(Outcome::of_one(name.clone(), has_passed))
}

/// What a test has written to stdout itself, such as the verifier's figures.
fn printed_past_the_capture(stdout: &str) -> &str {
    let after_the_name = stdout.split_once(" ... ").unwrap_or_default().1;
    after_the_name.rsplit_once("ok\n\ntest result").unwrap_or_default().0
}
