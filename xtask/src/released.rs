//! Earlier releases, built from their commits, for the tests of the upgrade and for the benchmark.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    arch::Arch,
    build,
    dist::{deb, layout::Layout},
    system::root,
};

struct Release {
    commit: &'static str,
    /// It may name a program that is there already.
    variable: &'static str,
    /// Releases share the workspace's build folder, where Cargo tells crates apart only by name,
    /// version and profile. So each gets a number of its own for the crate that the rest depend on.
    codegen_units: u32,
}

const LAST: Release = Release { commit: "ef0bfcf", variable: "SHAPER_RELEASED", codegen_units: 17 };
const FIRST: Release =
    Release { commit: "2cae114", variable: "SHAPER_FIRST_RELEASE", codegen_units: 16 };

/// The last release's .deb. Its own xtask could make that only with a build in the release profile.
pub fn deb(sh: &Shell, folder: &Path) -> Result<PathBuf> {
    let source = LAST.source(sh)?;
    let packager = sh.read_file(source.join("xtask/src/deb.rs"))?;
    // It is packed with today's scripts. An upgrade runs the old package's `prerm` and `postrm`.
    for (name, commands) in
        deb::maintainer_scripts().iter().filter(|(name, _)| name.ends_with("rm"))
    {
        ensure!(packager.contains(commands), "{} has another {name}", LAST.commit);
    }
    let shaper = build(sh)?;
    deb::build(sh, &Layout { arch: Arch::NATIVE, native: shaper.clone(), shaper, source }, folder)
}

/// The last release's program.
pub fn build(sh: &Shell) -> Result<PathBuf> {
    LAST.build(sh)
}

/// The first release's program, for the tests under `upgrade::first_release::`.
pub fn build_first(sh: &Shell) -> Result<PathBuf> {
    FIRST.build(sh)
}

impl Release {
    fn build(&self, sh: &Shell) -> Result<PathBuf> {
        if let Some(program) = sh.var_os(self.variable) {
            return Ok(program.into());
        }
        let program = self.folder().join("debug/shaper");
        if !program.exists() {
            eprintln!("Building the release {}", self.commit);
            let _in_source = sh.push_dir(self.source(sh)?);
            let _apart = build::apart(sh, &self.folder());
            let _no_debug_info = sh.push_env("CARGO_PROFILE_DEV_DEBUG", "false");
            let profile =
                format!("profile.dev.package.shaper-common.codegen-units={}", self.codegen_units);
            // It has no examples. Asking for them gives the dependencies the features that tests do.
            let targets = ["--package=shaper-user", "--bins", "--examples"];
            cmd!(sh, "cargo build --quiet --locked {targets...} --config {profile}")
                .quiet()
                .run()?;
        }
        Ok(program)
    }

    fn source(&self, sh: &Shell) -> Result<PathBuf> {
        let commit = self.commit;
        let folder = sh.create_dir(self.folder().join("source"))?;
        let archive = cmd!(sh, "git archive {commit}").output().with_context(|| {
            format!("the tests need commit {commit}: use a full clone, or `git fetch --unshallow`")
        })?;
        cmd!(sh, "tar --extract --directory {folder}").stdin(archive.stdout).quiet().run()?;
        Ok(folder)
    }

    fn folder(&self) -> PathBuf {
        root().join("target/released").join(self.commit)
    }
}
