//! Static programs for either processor. Zig brings musl, a C compiler and a linker for both, so
//! nothing of this machine's C library gets into them.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    arch::Arch,
    build,
    system::{self, root},
    toolchain::{Toolchain, cache, lock_cache},
};

const ZIG: &str = "0.15.2";
const ZIGBUILD: &str = "0.23.4";

/// The program that is shipped.
pub fn shaper(sh: &Shell, arch: Arch) -> Result<PathBuf> {
    build(sh, arch, "shaper", &["--package=shaper-user", "--bin=shaper"])
}

/// The tests of the packet decision.
pub fn decision_tests(sh: &Shell, arch: Arch) -> Result<PathBuf> {
    build(sh, arch, "decision", &["--package=shaper-common", "--test=decision"])
}

fn build(sh: &Shell, arch: Arch, name: &str, options: &[&str]) -> Result<PathBuf> {
    system::install_compiler(sh)?;
    let (toolchain, zig) = (Toolchain::ensure(sh)?, install_zig(sh)?);
    let cargo = toolchain
        .building_std(sh.cmd(zig.join("bin/cargo-zigbuild")))
        .args(["rustc", "--release", "-Zbuild-std=std"])
        .arg(format!("--target={}-unknown-linux-musl", arch.machine()))
        .args(options)
        .env("CARGO_TARGET_DIR", root().join("target/static"))
        .env("CARGO_ZIGBUILD_ZIG_PATH", zig.join("ziglang/zig"));
    // The start-up code is Zig's too. It makes a program that loads at a random address only if asked.
    build::program(cargo, &["-Clink-self-contained=no", "-Clink-arg=-pie"], name)
}

fn install_zig(sh: &Shell) -> Result<PathBuf> {
    let folder = cache()?.join(format!("zig-{ZIG}-{ZIGBUILD}"));
    let _lock = lock_cache(sh)?;
    if !folder.exists() {
        eprintln!("Zig {ZIG} is missing; installing it.");
        if cmd!(sh, "python3 -m pip --version").ignore_stderr().read().is_err() {
            system::install(sh, &["python3-pip"])?;
        }
        let partial = folder.with_added_extension("partial");
        sh.remove_path(&partial)?;
        cmd!(sh, "python3 -m pip install --quiet --only-binary=:all: --target {partial}")
            .args([format!("ziglang=={ZIG}"), format!("cargo-zigbuild=={ZIGBUILD}")])
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .quiet()
            .run()?;
        std::fs::rename(partial, &folder)?;
    }
    Ok(folder)
}
