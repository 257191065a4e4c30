//! Runs each target of `fuzz/` under libFuzzer.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{system, toolchain::cache};

pub fn run(sh: &Shell, seconds: u32, mut targets: Vec<String>) -> Result<()> {
    system::install(sh, &["g++"])?;
    let root = cache()?.join("cargo-fuzz");
    let fuzz = root.join("bin/cargo-fuzz");
    if !fuzz.exists() {
        cmd!(sh, "cargo install cargo-fuzz --locked --root {root}").run()?;
    }
    let limit = format!("-max_total_time={seconds}");
    if targets.is_empty() {
        targets.extend(cmd!(sh, "{fuzz} list").read()?.lines().map(String::from));
    }
    for target in targets {
        let corpus = sh.create_dir(format!("fuzz/corpus/{target}"))?;
        // The readers have no unsafe code, so what there is to find is a panic.
        cmd!(sh, "{fuzz} run --sanitizer=none {target} {corpus} examples -- {limit} -max_len=2000")
            .run()?;
    }
    Ok(())
}
