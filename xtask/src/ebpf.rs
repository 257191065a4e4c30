//! Compiles the eBPF crate. The shipped object is committed, so that users need only stable Rust.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell};

use crate::toolchain::Toolchain;

const COMMITTED: &str = "shaper-datapath/bpf/shaper.o";

#[derive(Clone, Copy)]
pub enum Object {
    Shaper,
    Baselines,
}

impl Object {
    fn target(self) -> &'static str {
        match self {
            Self::Shaper => "--lib",
            Self::Baselines => "--example=baselines",
        }
    }
}

pub fn update(sh: &Shell) -> Result<()> {
    Ok(sh.copy_file(build(sh, Object::Shaper)?, COMMITTED)?)
}

pub fn check_committed(sh: &Shell) -> Result<()> {
    let rebuilt = sh.read_binary_file(build(sh, Object::Shaper)?)?;
    ensure!(
        rebuilt == sh.read_binary_file(COMMITTED)?,
        "{COMMITTED} differs from its source: run `cargo xtask build-ebpf` and commit the result"
    );
    Ok(())
}

pub fn build(sh: &Shell, object: Object) -> Result<PathBuf> {
    let toolchain = Toolchain::ensure(sh)?;
    cargo(sh, &toolchain, "rustc", object)?.arg("--crate-type=cdylib").run()?;
    let (linked, stripped) = match object {
        Object::Shaper => ("libshaper_ebpf.so", "shaper.o"),
        Object::Baselines => ("examples/libbaselines.so", "baselines.o"),
    };
    let folder = sh.current_dir().join("target/bpf/bpfel-unknown-none/bpf");
    let [linked, stripped] = [linked, stripped].map(|name| folder.join(name));
    toolchain
        .llvm_tool(sh, "rust-objcopy")?
        .arg("--strip-debug")
        .args([&linked, &stripped])
        .run()?;
    Ok(stripped)
}

pub fn clippy(sh: &Shell) -> Result<()> {
    let toolchain = Toolchain::ensure(sh)?;
    for object in [Object::Shaper, Object::Baselines] {
        cargo(sh, &toolchain, "clippy", object)?.args(["--", "-Dwarnings"]).run()?;
    }
    Ok(())
}

fn cargo<'a>(sh: &'a Shell, toolchain: &Toolchain, verb: &str, object: Object) -> Result<Cmd<'a>> {
    let cargo_home = PathBuf::from(env::var_os("CARGO_HOME").context("run this through cargo")?);
    // BTF records source paths, which must not depend on who builds.
    let mut paths = vec![(sh.current_dir(), "."), (toolchain.library.clone(), "library")];
    let registries = sh.read_dir(cargo_home.join("registry/src")).unwrap_or_default();
    paths.extend(registries.into_iter().map(|registry| (registry, "crates")));
    let mut flags = vec![
        // The programs use nothing that depends on it, but aya-ebpf must be told one.
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        // Or zeroing a struct calls a `memset` that goes byte by byte.
        "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
        format!("-Clinker={}", toolchain.bpf_linker(sh)?.display()),
    ];
    // A call is slow, takes a frame of the stack, and has five arguments at most. So all is inlined
    // that is not marked `inline(never)`.
    for threshold in ["inline-threshold", "inline-cold-callsite-threshold"] {
        flags.push(format!("-Cllvm-args=-{threshold}=1000000"));
        flags.push(format!("-Clink-arg=--llvm-args=-{threshold}=1000000"));
    }
    flags.extend(
        paths.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())),
    );
    Ok(toolchain
        .building_std(toolchain.cargo(sh))
        .args([verb, "--locked", "--package=shaper-ebpf", object.target(), "--profile=bpf"])
        .args(["--target=bpfel-unknown-none", "--target-dir=target/bpf", "-Zbuild-std=core"])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}
