//! The slow checks that a release must pass, beyond those of `test`.

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::Shell;

use crate::{
    arch::Arch,
    arm64, build, crates, dist, musl,
    outcome::Outcome,
    placement::Task,
    released, service, setup, soak,
    stages::{self, Choice},
    suite::Suite,
    vm::{self, Kernel},
};

const SOAK: soak::Options = soak::Options { seed: None, seconds: 600, kills: 500 };

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Stage {
    /// The upgrade from the first release and a simulation of a large fleet, on this kernel
    Kernel,
    /// The repeats on Debian's kernels that `test` leaves out
    Vm,
    /// What shaper says on a kernel that is too old
    OldKernel,
    /// The .deb and the .rpm under systemd in a VM, from an upgrade to a reboot
    Service,
    /// The packages, the demo and the races on an arm64 kernel
    Arm64,
    /// The tests that start the program, with the static one
    Shipped,
    /// Ten minutes of random faults
    Soak,
    /// All that `dist` makes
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
    let suite = || -> Result<Suite> {
        let mut suite = Suite::read(sh, &build::tests(sh)?)?.with_tools(sh)?;
        suite.variables.push(("SHAPER_FIRST_RELEASE", released::build_first(sh)?));
        Ok(suite)
    };
    let mut outcome = choice.run(Stage::Kernel, || stages::here(&suite()?, tasks, filter));
    outcome.add(
        choice.run(Stage::Vm, || stages::in_vms(sh, &suite()?, Kernel::TESTED, tasks, filter)),
    );
    outcome.add(choice.check(Stage::OldKernel, || old_kernel(sh)));
    outcome.add(choice.check(Stage::Service, || service::check(sh)));
    outcome.add(choice.run(Stage::Arm64, || arm64::check(sh)));
    outcome.add(choice.run(Stage::Shipped, || shipped(sh, filter)));
    outcome.add(choice.check(Stage::Soak, || soak::run(sh, &SOAK)));
    outcome.add(choice.check(Stage::Packages, || dist::run(sh, Arch::value_variants())));
    // It comes last because it removes the build of our own crates.
    outcome.add(choice.check(Stage::Crates, || crates::check(sh)));
    outcome.report()
}

fn old_kernel(sh: &Shell) -> Result<()> {
    let shaper = vm::on_the_host(&musl::shaper(sh, Arch::Amd64)?);
    let names_the_lack = |command| format!("{shaper} {command} 2>&1 | grep 'lacks.*bpf_loop'");
    vm::run(
        sh,
        Kernel::V5_10,
        &["doctor", "demo", "run lo --rate 1mbit"].map(names_the_lack).join(" && "),
    )
}

fn shipped(sh: &Shell, filter: &str) -> Result<Outcome> {
    let built = build::tests(sh)?;
    let mut suite = Suite::read(sh, &built)?.with_tools(sh)?;
    suite.programs.retain(|program| program.path == built.e2e);
    suite.variables.push(("SHAPER_PROGRAM", musl::shaper(sh, Arch::NATIVE)?));
    suite.variables.push(("SHAPER_DYNAMIC", built.shaper));
    stages::here(&suite, &[Task::Test], filter)
}
