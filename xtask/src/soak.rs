//! Runs the lab's soak on the program that is shipped.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use xshell::Shell;

use crate::{arch::Arch, build, musl, released, system};

#[derive(clap::Args)]
pub struct Options {
    /// [default: a random one]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Go on for at least so long
    #[arg(long, default_value_t = 60)]
    pub seconds: u64,
    /// Go on until the daemon has been killed so often
    #[arg(long, default_value_t = 0)]
    pub kills: u64,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    system::install(sh, &["iproute2"])?;
    let programs = [musl::shaper(sh, Arch::NATIVE)?, released::build(sh)?];
    let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(()) % 1_000_000_000);
    let numbers = [seed, options.seconds, options.kills].map(|it| it.to_string());
    Ok(system::as_root(sh, build::release(sh, "soak")?)?.args(programs).args(numbers).run()?)
}
