//! Builds the workspace's programs, and finds them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value as Json;
use xshell::{Cmd, PushEnv, Shell, cmd};

use crate::system::{self, root};

/// What the tests are made of.
pub struct Tests {
    pub shaper: PathBuf,
    pub e2e: PathBuf,
    /// Every program with tests in it, `e2e` included.
    pub all: Vec<PathBuf>,
}

/// `shaper`, or one of the lab's programs.
pub fn release(sh: &Shell, program: &str) -> Result<PathBuf> {
    let package = if program == "shaper" { "shaper-user" } else { "shaper-lab" };
    release_with(sh, program, &["--package", package])
}

/// The benchmark, with its QUIC stack.
pub fn bench(sh: &Shell) -> Result<PathBuf> {
    release_with(sh, "bench", &["--package", "shaper-lab", "--features", "quic"])
}

fn release_with(sh: &Shell, name: &str, options: &[&str]) -> Result<PathBuf> {
    system::install_compiler(sh)?;
    program(cmd!(sh, "cargo build --release --bin {name} {options...}"), &[], name)
}

/// Runs a build, and gives the program of that name.
pub fn program(cargo: Cmd, for_rustc: &[&str], name: &str) -> Result<PathBuf> {
    let built = executables(cargo, for_rustc)?.into_iter().find(|it| it.name == name);
    Ok(built.with_context(|| format!("cargo has not built {name}"))?.path)
}

/// In the dev profile.
pub fn tests(sh: &Shell) -> Result<Tests> {
    system::install_compiler(sh)?;
    let built = executables(cmd!(sh, "cargo test --no-run"), &[])?;
    let find = |name: &str, is_test: bool| {
        let found = built.iter().find(|it| it.name == name && it.is_test == is_test);
        found.map(|it| it.path.clone()).with_context(|| format!("cargo has not built {name}"))
    };
    Ok(Tests {
        shaper: find("shaper", false)?,
        e2e: find("e2e", true)?,
        all: built.iter().filter(|it| it.is_test).map(|it| it.path.clone()).collect(),
    })
}

/// Until this is dropped, cargo puts its results in `folder`, and shares the workspace's build of
/// the dependencies.
pub fn apart<'a>(sh: &'a Shell, folder: &Path) -> [PushEnv<'a>; 3] {
    [
        sh.push_env("CARGO_BUILD_BUILD_DIR", root().join("target")),
        sh.push_env("CARGO_TARGET_DIR", folder),
        sh.push_env("CARGO_INCREMENTAL", "0"),
    ]
}

struct Executable {
    name: String,
    is_test: bool,
    path: PathBuf,
}

fn executables(cargo: Cmd, for_rustc: &[&str]) -> Result<Vec<Executable>> {
    let cargo =
        cargo.args(["--locked", "--message-format=json-render-diagnostics", "--"]).args(for_rustc);
    let executable = |line: &str| {
        let artifact: Json = serde_json::from_str(line).ok()?;
        Some(Executable {
            name: artifact["target"]["name"].as_str()?.into(),
            is_test: artifact["profile"]["test"] == true,
            path: artifact["executable"].as_str()?.into(),
        })
    };
    Ok(cargo.read()?.lines().filter_map(executable).collect())
}
