//! The tests that plain `cargo test` ignores, and the variables that they read.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{build, placement, released, setup, system::quote};

pub const RABBITMQ_4: &str = "SHAPER_RABBITMQ4";
pub const CNITOOL: &str = "SHAPER_CNITOOL";

pub struct Test {
    pub name: String,
    /// As in `#[ignore = "needs root and a quiet machine"]`.
    pub reason: String,
}

/// A test program, and its ignored tests.
pub struct Program {
    pub path: PathBuf,
    pub tests: Vec<Test>,
}

impl Program {
    pub fn read(sh: &Shell, path: &Path) -> Result<Self> {
        let list = cmd!(sh, "{path} --ignored --list").read()?;
        let names = Vec::from_iter(list.lines().filter_map(|line| line.strip_suffix(": test")));
        if names.is_empty() {
            return Ok(Self { path: path.into(), tests: Vec::new() });
        }
        // The list has no reasons. Libtest prints them as it leaves the tests out of a run.
        let count = names.len();
        let run = cmd!(sh, "{path} --color=never --exact {names...}").read()?;
        let tests = Vec::from_iter(run.lines().filter_map(|line| {
            let (name, reason) = line.strip_prefix("test ")?.split_once(" ... ignored, ")?;
            Some(Test { name: name.into(), reason: reason.into() })
        }));
        ensure!(tests.len() == count, "each ignored test must give its reason:\n{run}");
        Ok(Self { path: path.into(), tests })
    }

    /// The shell command that runs the chosen tests one after another, if there are any.
    pub fn command(&self, is_chosen: impl Fn(&str) -> bool) -> Option<String> {
        let names = self.tests.iter().map(|test| test.name.as_str());
        let chosen = Vec::from_iter(names.filter(|it| is_chosen(it)));
        let program = quote(&self.path.to_string_lossy());
        let options = "--ignored --color=never --test-threads=1 --exact";
        (!chosen.is_empty()).then(|| format!("{program} {options} {}", chosen.join(" ")))
    }
}

pub struct Suite {
    pub programs: Vec<Program>,
    pub variables: Vec<(&'static str, PathBuf)>,
}

impl Suite {
    /// With no variables.
    pub fn read(sh: &Shell, built: &build::Tests) -> Result<Self> {
        let programs = built.all.iter().map(|it| Program::read(sh, it));
        let programs = programs.collect::<Result<Vec<_>>>()?;
        for start in placement::listed() {
            let mut tests = programs.iter().flat_map(|it| &it.tests);
            let exists = tests.any(|it| it.name.starts_with(start));
            ensure!(exists, "no test is called {start}…: correct xtask/src/placement.rs");
        }
        Ok(Self { programs, variables: Vec::new() })
    }

    /// Builds or installs the other programs that the tests start.
    pub fn with_tools(mut self, sh: &Shell) -> Result<Self> {
        self.variables.push(("SHAPER_RELEASED", released::build(sh)?));
        self.variables.extend(setup::rabbitmq_4(sh)?.map(|prefix| (RABBITMQ_4, prefix)));
        self.variables.extend(setup::cnitool(sh)?.map(|program| (CNITOOL, program)));
        Ok(self)
    }

    pub fn has(&self, variable: &str) -> bool {
        self.variables.iter().any(|(name, _)| *name == variable)
    }

    /// A shell script that runs all the chosen tests, if there are any, and fails if any does.
    pub fn script(&self, is_chosen: impl Fn(&str) -> bool) -> Option<String> {
        let commands = self.programs.iter().filter_map(|it| it.command(&is_chosen));
        let commands = String::from_iter(commands.map(|it| format!("{it} || status=1; ")));
        let exports = self.variables.iter().map(|(variable, path)| export(variable, path));
        let exports = String::from_iter(exports);
        (!commands.is_empty()).then(|| format!("{exports}status=0; {commands}exit $status"))
    }
}

pub fn export(variable: &str, path: &Path) -> String {
    format!("export {variable}={}; ", quote(&path.to_string_lossy()))
}
