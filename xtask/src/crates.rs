//! Checks the ways to install shaper from its source.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{build, dist::check_demo, system::root};

/// In the dev profile, whose dependencies the tests have built already.
pub fn check(sh: &Shell) -> Result<()> {
    let _apart = build::apart(sh, &root().join("target/crates"));
    // Cargo would take what it has built of our crates from one source for those of the next.
    let crates = ["common", "policy", "engine", "datapath", "user"];
    let crates = &crates.map(|name| format!("--package=shaper-{name}"));
    let clean = || cmd!(sh, "cargo clean --quiet {crates...}").run();

    // With `--git`, cargo builds the last commit, and does not look for the checkout's settings.
    let (url, settings) =
        (format!("file://{}", root().display()), root().join(".cargo/config.toml"));
    let commit = cmd!(sh, "git rev-parse HEAD").read()?;
    for source in
        [&["--git", &url, "--rev", &commit, "shaper-user"][..], &["--path", "shaper-user"]]
    {
        clean()?;
        let scratch = sh.create_temp_dir()?;
        let folder = scratch.path();
        cmd!(sh, "cargo install --debug --locked --config {settings} --root {folder} {source...}")
            .run()?;
        check_demo(sh, &folder.join("bin/shaper"))?;
    }
    clean()?;
    let unpublished = ["--exclude=xtask", "--exclude=shaper-lab"];
    Ok(cmd!(sh, "cargo package --workspace --allow-dirty {unpublished...}").run()?)
}
