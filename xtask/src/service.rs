//! Runs the tests under `systemd::`, which install the .deb, in a VM.

use anyhow::{Context, Result};
use xshell::Shell;

use crate::{
    build,
    deb::{Compression, Recipe},
    released,
    suite::{Program, export},
    vm::{self, Kernel},
};

/// The test of each boot.
const BOOTS: [&str; 2] = ["systemd::before_a_reboot", "systemd::after_a_reboot"];

pub fn check(sh: &Shell) -> Result<()> {
    let (built, scratch) = (build::tests(sh)?, sh.create_temp_dir()?);
    let mut variables = String::new();
    for (variable, recipe) in [
        ("SHAPER_DEB", Recipe::of_this_version(built.shaper)),
        ("SHAPER_RELEASED_DEB", released::recipe(sh)?),
    ] {
        let deb = recipe.build(sh, &scratch.path().join(variable), Compression::None)?;
        variables += &export(variable, &deb);
    }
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
