//! The last release, built from its commit, for the tests of the upgrade and for the benchmark.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    build,
    deb::{Recipe, Scripts},
    system::root,
};

const COMMIT: &str = "2cae114";

const MAINTAINER_SCRIPTS: Scripts = [
    (
        "postinst",
        "systemd-sysusers shaper.conf\n[ ! -d /run/systemd/system ] || { systemctl daemon-reload; systemctl try-restart shaper; }",
    ),
    (
        "prerm",
        "[ \"$1\" != remove ] || [ ! -d /run/systemd/system ] || systemctl disable --now shaper",
    ),
    ("postrm", "[ ! -d /run/systemd/system ] || systemctl daemon-reload"),
];

/// Its own xtask could make the .deb only with a build in the release profile.
pub fn recipe(sh: &Shell) -> Result<Recipe> {
    let source = source(sh)?;
    let packager = sh.read_file(source.join("xtask/src/dist.rs"))?;
    for (name, commands) in MAINTAINER_SCRIPTS {
        ensure!(packager.contains(&format!("{commands:?}")), "{COMMIT} has another {name}");
    }
    Ok(Recipe { shaper: build(sh)?, source, scripts: MAINTAINER_SCRIPTS })
}

/// Gives the program. `SHAPER_RELEASED` may name one that is there already.
pub fn build(sh: &Shell) -> Result<PathBuf> {
    if let Some(program) = sh.var_os("SHAPER_RELEASED") {
        return Ok(program.into());
    }
    let folder = root().join("target/released").join(COMMIT);
    let program = folder.join("debug/shaper");
    if !program.exists() {
        eprintln!("Building the release, {COMMIT}");
        let _in_source = sh.push_dir(source(sh)?);
        let _apart = build::apart(sh, &folder);
        // Cargo would take the release's crates for the workspace's if their profiles were the same.
        let _no_debug_info = sh.push_env("CARGO_PROFILE_DEV_DEBUG", "false");
        // It has no examples. Asking for them gives the dependencies the features that tests do.
        cmd!(sh, "cargo build --quiet --locked --package=shaper-user --bins --examples")
            .quiet()
            .run()?;
    }
    Ok(program)
}

/// The same, in the release profile.
pub fn optimised(sh: &Shell) -> Result<PathBuf> {
    if let Some(program) = sh.var_os("SHAPER_RELEASED") {
        return Ok(program.into());
    }
    let folder = root().join("target/released").join(COMMIT);
    let program = folder.join("release/shaper");
    if !program.exists() {
        let _in_source = sh.push_dir(source(sh)?);
        cmd!(sh, "cargo build --locked --release --package=shaper-user --target-dir {folder}")
            .run()?;
    }
    Ok(program)
}

fn source(sh: &Shell) -> Result<PathBuf> {
    let folder = sh.create_dir(root().join("target/released").join(COMMIT).join("source"))?;
    let archive = cmd!(sh, "git archive {COMMIT}").output().with_context(|| {
        format!("the tests need commit {COMMIT}: use a full clone, or `git fetch --unshallow`")
    })?;
    cmd!(sh, "tar --extract --directory {folder}").stdin(archive.stdout).quiet().run()?;
    Ok(folder)
}
