//! The tests that need root, and where each of them runs.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    build, released, setup,
    system::{self, quote},
};

/// These depend on the kernel's version or modules too, and have no `kernel::` in their path.
const ALSO_IN_VMS: &[&str] = &[
    "bytecode::",
    "changes::the_hook_can_change_live",
    "devices::an_interface_is_limited_when_it_comes",
    "devices::neighbours_keep_running",
    "devices::where_xdp_is_refused",
    "life_cycle::a_stop_leaves_the_host",
    "life_cycle::a_user_with_three_capabilities",
    "life_cycle::the_next_daemon_takes_over",
    "life_cycle::with_no_way_to_pin",
    "packets::",
    "traffic::a_flood_gets_its_limit",
    "traffic::the_demo_checks_itself",
];

#[derive(Clone, Copy)]
pub enum Place {
    ThisKernel,
    DebianKernel,
}

impl Place {
    pub fn runs(self, test: &str) -> bool {
        let is_under = |module| test.split("::").any(|it| it == module);
        match self {
            Self::ThisKernel => !is_under("stock") && !test.starts_with("systemd::"),
            Self::DebianKernel => {
                let is_listed = ALSO_IN_VMS.iter().any(|start| test.starts_with(start));
                is_under("stock") || is_under("kernel") || is_listed
            }
        }
    }
}

/// A test program, and the tests in it that plain `cargo test` ignores.
pub struct Program {
    path: PathBuf,
    tests: Vec<String>,
}

impl Program {
    pub fn read(sh: &Shell, path: &Path) -> Result<Self> {
        let list = cmd!(sh, "{path} --ignored --list").read()?;
        let tests = list.lines().filter_map(|line| line.strip_suffix(": test"));
        Ok(Self { path: path.into(), tests: tests.map(String::from).collect() })
    }

    /// The shell command that runs the chosen tests, if there are any. One runs at a time, since
    /// some load every CPU or count the kernel's objects.
    pub fn command(&self, is_chosen: impl Fn(&str) -> bool) -> Option<String> {
        let chosen =
            Vec::from_iter(self.tests.iter().map(String::as_str).filter(|it| is_chosen(it)));
        let program = quote(&self.path.to_string_lossy());
        let options = "--ignored --color=never --test-threads=1 --exact";
        (!chosen.is_empty()).then(|| format!("{program} {options} {}", chosen.join(" ")))
    }
}

/// A shell script that runs all the tests of a place. There is none if the filter leaves no test.
pub fn script(sh: &Shell, place: Place, filter: Option<&str>) -> Result<Option<String>> {
    let built = build::tests(sh)?;
    let programs = built.all.iter().map(|it| Program::read(sh, it)).collect::<Result<Vec<_>>>()?;
    for start in ALSO_IN_VMS {
        let exists = programs.iter().flat_map(|it| &it.tests).any(|it| it.starts_with(start));
        ensure!(exists, "no test is called {start}…: correct the list in {}", file!());
    }
    let is_chosen = |test: &str| place.runs(test) && test.contains(filter.unwrap_or_default());
    let commands = Vec::from_iter(programs.iter().filter_map(|it| it.command(is_chosen)));
    if commands.is_empty() {
        eprintln!("No test of this stage has that in its name.");
        return Ok(None);
    }
    let mut script = export("SHAPER_RELEASED", &released::build(sh)?);
    script += &export("SHAPER_FIRST_RELEASE", &released::build_first(sh)?);
    script.extend(setup::rabbitmq_4(sh)?.map(|prefix| export("SHAPER_RABBITMQ4", &prefix)));
    script.extend(setup::cnitool(sh)?.map(|program| export("SHAPER_CNITOOL", &program)));
    Ok(Some(script + &commands.join(" && ")))
}

pub fn export(variable: &str, path: &Path) -> String {
    format!("export {variable}={}; ", quote(&path.to_string_lossy()))
}

pub fn run_here(sh: &Shell, script: &str) -> Result<()> {
    // The error of `run` would repeat the name of every test.
    let status =
        std::process::Command::from(system::as_root(sh, "sh")?.args(["-c", script])).status()?;
    ensure!(status.success(), "a test has failed");
    Ok(())
}
