//! rustfmt, clippy, and the committed object against its source.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::ebpf;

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
    cmd!(sh, "cargo clippy --locked --workspace --all-targets -- -Dwarnings").run()?;
    // Clippy links nothing, so libFuzzer need not be compiled.
    cmd!(sh, "cargo clippy --locked --manifest-path fuzz/Cargo.toml -- -Dwarnings")
        .env("CUSTOM_LIBFUZZER_PATH", "/dev/null")
        .run()?;
    ebpf::clippy(sh)?;
    ebpf::check_committed(sh)
}
