//! Everything that must hold before a change lands.

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    build, lint, packages, service, setup,
    suite::{self, Place, Program},
    system::side_by_side,
    vm,
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Stage {
    /// rustfmt, clippy, and the committed object against its source
    Lint,
    /// The tests that need no root
    Unit,
    /// The tests that load programs and send traffic, on this kernel
    Kernel,
    /// Those that depend on the kernel's version or modules, on Debian's kernels
    Vm,
    /// The .deb under systemd in a VM, from its upgrade to a reboot
    Service,
    /// The .deb, `cargo install` and `cargo package`
    Packages,
}

impl Stage {
    fn run(self, sh: &Shell, filter: Option<&str>) -> Result<()> {
        let start = Instant::now();
        match self {
            Self::Lint => lint::run(sh)?,
            Self::Unit => cmd!(sh, "cargo test --locked {filter...}").run()?,
            Self::Kernel => {
                let script = suite::script(sh, Place::ThisKernel, filter)?;
                script.iter().try_for_each(|script| suite::run_here(sh, script))?;
            }
            Self::Vm => in_vms(sh, None, filter)?,
            Self::Service => service::check(sh)?,
            Self::Packages => packages::check(sh)?,
        }
        eprintln!("{self:?} passed in {} s", start.elapsed().as_secs());
        Ok(())
    }
}

pub fn run(sh: &Shell, stages: &[Stage], filter: Option<&str>) -> Result<()> {
    let is_chosen = |stage| stages.is_empty() || stages.contains(&stage);
    let run = |sh: &Shell, stages: &[Stage]| {
        stages.iter().filter(|it| is_chosen(**it)).try_for_each(|it| it.run(sh, filter))
    };
    let install = |sh: &Shell| {
        setup::for_tests(sh)?;
        if is_chosen(Stage::Vm) || is_chosen(Stage::Service) { setup::for_vms(sh) } else { Ok(()) }
    };
    setup::basics(sh)?;
    // Downloads mostly wait, and these two stages need no more of them.
    side_by_side(install, |sh| run(sh, &[Stage::Lint, Stage::Unit]))?;
    run(sh, &[Stage::Kernel, Stage::Vm])?;
    // The guest keeps one CPU busy, and leaves the others to the compiler.
    side_by_side(|sh| run(sh, &[Stage::Service]), |sh| run(sh, &[Stage::Packages]))
}

/// Leaves out what starts a daemon, and the long runs of the bytecode under `native::`.
pub fn quick(sh: &Shell) -> Result<()> {
    setup::basics(sh)?;
    [Stage::Lint, Stage::Unit].iter().try_for_each(|stage| stage.run(sh, None))?;
    let built = build::tests(sh)?;
    for path in built.all.iter().filter(|it| **it != built.e2e) {
        let is_quick = |test: &str| Place::ThisKernel.runs(test) && !test.contains("native");
        let command = Program::read(sh, path)?.command(is_quick);
        command.iter().try_for_each(|command| suite::run_here(sh, command))?;
    }
    Ok(())
}

pub fn in_vms(sh: &Shell, only: Option<vm::Kernel>, filter: Option<&str>) -> Result<()> {
    setup::for_tests(sh)?;
    let kernels = if only.is_some() { only.as_slice() } else { vm::Kernel::value_variants() };
    let script = suite::script(sh, Place::DebianKernel, filter)?;
    script.iter().try_for_each(|script| vm::run_side_by_side(sh, kernels, script))
}
