//! The slow checks that a release must pass, beyond those of `test`.

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::Shell;

use crate::{
    build,
    outcome::Outcome,
    packages,
    placement::Task,
    released, service, setup, soak,
    stages::{self, Choice},
    suite::Suite,
    vm::Kernel,
};

const SOAK: soak::Options = soak::Options { seed: None, seconds: 600, kills: 500 };

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Stage {
    /// The upgrade from the first release and a simulation of a large fleet, on this kernel
    Kernel,
    /// The repeats on Debian's kernels that `test` leaves out
    Vm,
    /// The .deb under systemd in a VM, from its upgrade to a reboot
    Service,
    /// The stages `unit` and `kernel` of `test`, in the release profile
    Shipped,
    /// Ten minutes of random faults
    Soak,
    /// The .deb and the tarball
    Packages,
    /// `cargo install`, from a path and from git, and `cargo package`
    Crates,
}

pub fn run(sh: &Shell, choice: &Choice<Stage>) -> Result<()> {
    setup::for_tests(sh)?;
    // `test` can go on without these, and says so. A release cannot.
    setup::rabbitmq_4(sh)?.context("install micromamba, or set SHAPER_RABBITMQ4")?;
    setup::cnitool(sh)?.context("install micromamba, or set SHAPER_CNITOOL")?;

    let (filter, tasks) = (&choice.filter, &[Task::ReleaseCheck]);
    let suite = || Suite::read(sh, &build::tests(sh)?)?.with_tools(sh);
    let mut outcome = choice.run(Stage::Kernel, || {
        let mut suite = suite()?;
        suite.variables.push(("SHAPER_FIRST_RELEASE", released::build_first(sh)?));
        stages::here(&suite, tasks, filter)
    });
    outcome.add(
        choice.run(Stage::Vm, || {
            stages::in_vms(sh, &suite()?, Kernel::value_variants(), tasks, filter)
        }),
    );
    outcome.add(choice.check(Stage::Service, || service::check(sh)));
    outcome.add(choice.run(Stage::Shipped, || shipped(sh, filter)));
    outcome.add(choice.check(Stage::Soak, || soak::run(sh, &SOAK)));
    outcome.add(choice.check(Stage::Packages, || packages::dist(sh)));
    // It comes last because it removes the build of our own crates.
    outcome.add(choice.check(Stage::Crates, || packages::check_crates(sh)));
    outcome.report()
}

fn shipped(sh: &Shell, filter: &str) -> Result<Outcome> {
    let suite = Suite::read(sh, &build::tests_with(sh, &["--release"])?)?.with_tools(sh)?;
    let mut outcome = stages::unit(sh, &["--release"], filter)?;
    outcome.add(stages::here(&suite, &[Task::Test], filter)?);
    Ok(outcome)
}
