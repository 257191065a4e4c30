//! `cargo xtask`: builds, tests, measures and packages shaper, and installs what that takes.

mod arch;
mod arm64;
mod bench;
mod build;
mod crates;
mod dist;
mod ebpf;
mod fuzz;
mod lint;
mod musl;
mod outcome;
mod placement;
mod release_check;
mod released;
mod runner;
mod service;
mod setup;
mod soak;
mod stages;
mod suite;
mod system;
mod test;
mod toolchain;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install all that the other tasks need
    Setup,
    /// Compile the eBPF programs into the committed object
    BuildEbpf,
    /// Build shaper and run its demo
    Demo,
    /// Run the linters and the quick tests, with those of the loaded bytecode
    Quick,
    /// Run the linters, and check the committed object against its source
    Lint,
    /// Run the linters and the tests, on this kernel and on Debian's
    Test(stages::Choice<test::Stage>),
    /// Run the slow checks that a release must pass, beyond those of `test`
    ReleaseCheck(stages::Choice<release_check::Stage>),
    /// Run the tests that depend on the kernel, or a command, on one of Debian's kernels under QEMU
    Vm {
        /// [default: 6.1 and 6.12 for the tests, 6.12 for a command]
        #[arg(long)]
        kernel: Option<vm::Kernel>,
        /// Only tests with this in their name
        #[arg(long, default_value = "", hide_default_value = true, conflicts_with = "command")]
        filter: String,
        /// Runs as root with `shaper` on its path. What it writes is gone afterwards
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Measure speed and memory
    Bench {
        /// Only these parts; `cargo xtask bench list` names them, and the options
        parts: Vec<String>,
    },
    /// Send traffic through random changes, kills, upgrades, link events and full disks
    Soak(soak::Options),
    /// Build a static program, a .deb, an .rpm and a tarball for each processor, in target/dist
    Dist {
        /// Only for these
        #[arg(value_enum, default_values = ["amd64", "arm64"])]
        arches: Vec<arch::Arch>,
    },
    /// Fuzz each reader of foreign input
    Fuzz {
        #[arg(long, default_value_t = 180)]
        seconds: u32,
        /// Only these
        targets: Vec<String>,
    },
}

fn run(task: Task) -> Result<()> {
    let sh = &system::shell()?;
    match task {
        Task::Setup => {
            setup::for_tests(sh)?;
            setup::for_vms(sh)?;
            system::install(sh, bench::PACKAGES)?;
            toolchain::Toolchain::ensure(sh)?.bpf_linker(sh).map(drop)
        }
        Task::Quick => test::quick(sh),
        Task::BuildEbpf => ebpf::update(sh),
        Task::Demo => Ok(system::as_root(sh, build::release(sh, "shaper")?)?.arg("demo").run()?),
        Task::Lint => lint::run(sh),
        Task::Test(choice) => test::run(sh, &choice),
        Task::ReleaseCheck(choice) => release_check::run(sh, &choice),
        Task::Vm { kernel, filter, command } if command.is_empty() => {
            test::in_vms(sh, kernel, &filter)
        }
        Task::Vm { kernel, command, .. } => {
            let kernel = kernel.unwrap_or(vm::Kernel::V6_12);
            let shaper = musl::shaper(sh, kernel.debian().arch)?;
            let path = format!("PATH={}:$PATH", vm::on_the_host(&shaper.with_file_name("")));
            let words = Vec::from_iter(command.iter().map(|word| system::quote(word)));
            vm::run(sh, kernel, &format!("{path} {}", words.join(" ")))
        }
        Task::Bench { parts } => bench::run(sh, &parts),
        Task::Soak(options) => soak::run(sh, &options),
        Task::Dist { arches } => dist::run(sh, &arches),
        Task::Fuzz { seconds, targets } => fuzz::run(sh, seconds, targets),
    }
}

/// `cargo run` describes xtask itself in these. Build scripts that watch them would run again each
/// time one goes from `cargo xtask` to plain `cargo`.
fn forget_own_package() {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            // SAFETY: there is no other thread.
            unsafe { std::env::remove_var(name) };
        }
    }
}

fn main() -> ExitCode {
    forget_own_package();
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
