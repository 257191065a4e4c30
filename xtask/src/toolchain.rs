//! What compiling for eBPF and for musl needs beyond stable Rust, installed on first use.

use std::{env, fs::File, os::unix::fs::symlink, path::PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

/// The committed object is reproducible with exactly these.
const RUST: &str = "1.95.0";
const LINKER: &str = "0.13.0";
const LINKER_FEATURE: &str = "llvm-22";

pub struct Toolchain {
    pub sysroot: PathBuf,
    /// The folder that holds the source of `core`.
    pub library: PathBuf,
}

/// Where tools and kernels are kept between checkouts.
pub fn cache() -> Result<PathBuf> {
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
    Ok(base.context("set HOME or XDG_CACHE_HOME")?.join("shaper"))
}

/// Keeps other checkouts from filling the cache, until it is dropped.
pub fn lock_cache(sh: &Shell) -> Result<File> {
    let folder = File::open(sh.create_dir(cache()?)?)?;
    folder.lock()?;
    Ok(folder)
}

impl Toolchain {
    pub fn ensure(sh: &Shell) -> Result<Self> {
        let sysroot = sysroot(sh)?;
        let mut toolchain = Self { library: sysroot.join("lib/rustlib/src/rust/library"), sysroot };
        toolchain.ensure_source(sh)?;
        Ok(toolchain)
    }

    pub fn cargo<'a>(&self, sh: &'a Shell) -> Cmd<'a> {
        self.with_compiler(sh.cmd(self.sysroot.join("bin/cargo")))
    }

    /// Lets a cargo compile the standard library, which rustup then need not have for the target.
    pub fn building_std<'a>(&self, cargo: Cmd<'a>) -> Cmd<'a> {
        self.with_compiler(cargo)
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library)
    }

    fn with_compiler<'a>(&self, command: Cmd<'a>) -> Cmd<'a> {
        let bin = self.sysroot.join("bin");
        let mut path = bin.clone().into_os_string();
        path.extend([":".into(), env::var_os("PATH").unwrap_or_default()]);
        let command = command.env("PATH", path).env("CARGO", bin.join("cargo"));
        command.env("RUSTC", bin.join("rustc")).quiet()
    }

    /// One of the LLVM tools that come with the compiler.
    pub fn llvm_tool<'a>(&self, sh: &'a Shell, name: &str) -> Result<Cmd<'a>> {
        let rustc = self.sysroot.join("bin/rustc");
        let lib = PathBuf::from(cmd!(sh, "{rustc} --print target-libdir").read()?);
        let tool = lib.with_file_name("bin").join(name);
        Ok(sh.cmd(tool).env("LD_LIBRARY_PATH", self.sysroot.join("lib")).quiet())
    }

    fn ensure_source(&mut self, sh: &Shell) -> Result<()> {
        let prefix = cache()?.join(format!("rust-src-{RUST}"));
        let from_conda = prefix.join("lib/rustlib/src/rust/library");
        if !self.library.exists() && !from_conda.exists() {
            eprintln!("The source of Rust's core library is missing; installing rust-src.");
            let name = self.sysroot.file_name().context("the sysroot has no name")?;
            if cmd!(sh, "rustup component add rust-src --toolchain {name}").run().is_err() {
                cmd!(
                    sh,
                    "micromamba create -qy -p {prefix} -c conda-forge --no-deps rust-src={RUST}"
                )
                .run()
                .context("neither rustup nor micromamba could install rust-src")?;
            }
        }
        if !self.library.exists() {
            self.library = from_conda;
        }
        Ok(())
    }

    /// Builds the linker against the compiler's own LLVM, so that the two always match.
    pub fn bpf_linker(&self, sh: &Shell) -> Result<PathBuf> {
        let root = cache()?.join(format!("bpf-linker-{LINKER}-{RUST}"));
        let linker = root.join("bin/bpf-linker");
        if linker.exists() {
            return Ok(linker);
        }
        eprintln!("bpf-linker {LINKER} is missing; building it takes a few minutes.");
        let lib = self.sysroot.join("lib");
        let llvm = sh
            .read_dir(&lib)?
            .into_iter()
            .find(|file| file.to_string_lossy().contains("/libLLVM.so."))
            .context("this Rust toolchain has no shared LLVM library")?;
        let prefix = sh.create_temp_dir()?;
        symlink(llvm, sh.create_dir(prefix.path().join("lib"))?.join("libLLVM.so"))?;
        self.cargo(sh)
            .args(["install", "bpf-linker", "--version", LINKER, "--locked"])
            .args(["--no-default-features", "--features", LINKER_FEATURE, "--root"])
            .arg(root)
            // LLVM does the linker's work, so optimising the rest would only make the build slow.
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
            .env("LLVM_PREFIX", prefix.path())
            .env("RUSTFLAGS", format!("-Clink-arg=-Wl,-rpath,{}", lib.display()))
            .run()?;
        Ok(linker)
    }
}

fn sysroot(sh: &Shell) -> Result<PathBuf> {
    if cmd!(sh, "rustc --version").read()?.split(' ').nth(1) == Some(RUST) {
        return Ok(cmd!(sh, "rustc --print sysroot").read()?.into());
    }
    let installed = cmd!(sh, "rustup run {RUST} rustc --print sysroot").ignore_stderr();
    if installed.read().is_err() {
        eprintln!("The eBPF object is built with Rust {RUST}, which is missing; installing it.");
        cmd!(sh, "rustup toolchain install {RUST} --profile minimal -c clippy -c rust-src")
            .run()?;
    }
    Ok(installed.read()?.into())
}
