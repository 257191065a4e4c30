//! rustfmt, clippy, the checks of the web page, and the committed object against its source.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{ebpf, setup};

/// Takes only the CPU time that tests leave, and keeps its output out from among theirs.
pub fn run_in_idle_time(sh: &Shell) -> Result<()> {
    // The path of this program may have a newer file by now.
    let xtask = format!("/proc/{}/exe", std::process::id());
    let lint = cmd!(sh, "sh -c 'exec nice -n 19 \"$0\" lint 2>&1' {xtask}");
    let output = lint.env("CARGO_TERM_QUIET", "true").ignore_status().output()?;
    ensure!(output.status.success(), "\n{}", String::from_utf8_lossy(&output.stdout).trim_end());
    Ok(())
}

pub fn run(sh: &Shell) -> Result<()> {
    for component in ["rustfmt", "clippy"] {
        let subcommand = component.trim_start_matches("rust");
        if cmd!(sh, "cargo {subcommand} --version").ignore_stderr().read().is_err() {
            cmd!(sh, "rustup component add {component}").run()?;
        }
    }
    for manifest in ["Cargo.toml", "fuzz/Cargo.toml"] {
        cmd!(sh, "cargo fmt --manifest-path {manifest} --all --check").run()?;
    }
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --all-features -- -Dwarnings")
        .run()?;
    // Clippy links nothing, so libFuzzer need not be compiled. The folder is the workspace's, which
    // has most of the dependencies.
    cmd!(
        sh,
        "cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -Dwarnings"
    )
    .env("CUSTOM_LIBFUZZER_PATH", "/dev/null")
    .run()?;
    web_page(sh)?;
    ebpf::clippy(sh)?;
    ebpf::check_committed(sh)
}

/// TypeScript's checker, and Biome's linter and formatter.
fn web_page(sh: &Shell) -> Result<()> {
    setup::node(sh)?;
    let _web = sh.push_dir("shaper-user/web");
    cmd!(sh, "npm ci --ignore-scripts --no-audit --no-fund --prefer-offline")
        .ignore_stdout()
        .run()?;
    Ok(cmd!(sh, "npm run --silent check").run()?)
}
