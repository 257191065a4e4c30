//! Everything that must hold before a change lands.

use anyhow::Result;
use clap::ValueEnum;
use xshell::Shell;

use crate::{
    build, lint,
    outcome::Outcome,
    placement::{Place, Task},
    runner, setup,
    stages::{self, Choice},
    suite::{CNITOOL, Suite},
    system::side_by_side,
    vm::Kernel,
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Stage {
    /// rustfmt, clippy, the checks of the web page, and the committed object against its source
    Lint,
    /// The tests that need no root
    Unit,
    /// The tests that load programs and send traffic, on this kernel
    Kernel,
    /// Those that depend on the kernel's version or modules, on Debian's kernels
    Vm,
}

pub fn run(sh: &Shell, choice: &Choice<Stage>) -> Result<()> {
    let filter = &choice.filter;
    let needs_root = choice.has(&Stage::Kernel) || choice.has(&Stage::Vm);
    let install = |sh: &Shell| {
        if needs_root {
            setup::for_tests(sh)?;
        }
        if choice.has(&Stage::Vm) { setup::for_vms(sh) } else { Ok(()) }
    };
    let compile = |sh: &Shell| {
        let built = needs_root.then(|| build::tests(sh)).transpose()?;
        Ok((built, choice.run(Stage::Unit, || stages::unit(sh, filter))))
    };
    setup::basics(sh)?;
    // Downloads mostly wait, and neither the compiler nor the unit tests need them.
    let ((), (built, mut outcome)) = side_by_side(install, compile)?;
    let suite = built.map(|built| Suite::read(sh, &built)?.with_tools(sh)).transpose()?;

    let lint = |sh: &Shell| Ok(choice.check(Stage::Lint, || lint::run_in_idle_time(sh)));
    let root_tests = |sh: &Shell| {
        let Some(suite) = &suite else { return Ok(Outcome::default()) };
        let (kernels, tasks) = (Kernel::TESTED, &[Task::Test]);
        let mut outcome = choice.run(Stage::Kernel, || stages::here(suite, tasks, filter));
        outcome.add(choice.run(Stage::Vm, || stages::in_vms(sh, suite, kernels, tasks, filter)));
        Ok(outcome)
    };
    let (linted, tested) = side_by_side(lint, root_tests)?;
    outcome.add(tested);
    outcome.add(linted);
    if suite.is_some_and(|suite| !suite.has(CNITOOL)) {
        println!("note: cnitool is missing, so the tests have called the CNI plugins themselves");
    }
    outcome.report()
}

/// Leaves out what starts a daemon, and the long runs of the bytecode under `native::`.
pub fn quick(sh: &Shell) -> Result<()> {
    setup::basics(sh)?;
    lint::run(sh)?;
    let mut outcome = stages::unit(sh, "")?;
    let built = build::tests(sh)?;
    let mut suite = Suite::read(sh, &built)?;
    suite.programs.retain(|program| program.path != built.e2e);
    outcome.add(runner::run(&suite, |test| {
        Place::ThisKernel.task_of(test).is_some() && !test.contains("native")
    })?);
    outcome.report()
}

/// Runs all that `test` and `release-check` run on one of Debian's kernels, or on both.
pub fn in_vms(sh: &Shell, only: Option<Kernel>, filter: &str) -> Result<()> {
    setup::for_tests(sh)?;
    let kernels = if only.is_some() { only.as_slice() } else { Kernel::TESTED };
    let suite = Suite::read(sh, &build::tests(sh)?)?.with_tools(sh)?;
    stages::in_vms(sh, &suite, kernels, &[Task::Test, Task::ReleaseCheck], filter)?.report()
}
