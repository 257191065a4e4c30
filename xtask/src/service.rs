//! Runs the tests under `systemd::`, which install the .deb and the .rpm, in a VM.

use anyhow::{Context, Result};
use xshell::Shell;

use crate::{
    arch::Arch,
    build,
    dist::{self, rpm},
    released,
    suite::{Program, export},
    system,
    vm::{self, Kernel},
};

/// The test of each boot.
const BOOTS: [&str; 2] = ["systemd::before_a_reboot", "systemd::after_a_reboot"];

pub fn check(sh: &Shell) -> Result<()> {
    let (built, scratch) = (build::tests(sh)?, sh.create_temp_dir()?);
    let packages = dist::build(sh, Arch::NATIVE)?;
    system::install(sh, &["dnf"])?;
    let variables = String::from_iter([
        export("SHAPER_DEB", &packages.deb),
        export("SHAPER_RPM", &packages.rpm),
        export("SHAPER_RELEASED_DEB", &released::deb(sh, scratch.path())?),
        export("SHAPER_BASE_RPM", &rpm::build_base(sh, scratch.path())?),
    ]);
    let e2e = Program::read(sh, &built.e2e)?;
    let commands = BOOTS.iter().map(|name| {
        let command = e2e
            .command(|test| test == *name)
            .with_context(|| format!("no test is called {name}"))?;
        Ok(format!("{variables}{command} --nocapture"))
    });
    // On this one every hook is a link, which goes with its daemon unless it is pinned.
    vm::run_under_systemd(sh, Kernel::V6_12, &commands.collect::<Result<Vec<_>>>()?)
}
