//! The options that every command takes.

use std::path::PathBuf;

use anyhow::Result;
use serde::de::DeserializeOwned;
use shaper_datapath::host;

use crate::{
    api::client::{Client, Request},
    state::run_dir::RunDir,
};

#[derive(Clone, clap::Args)]
pub struct Global {
    /// Report as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Work in this namespace of `ip netns`
    #[arg(long, global = true, value_name = "NAME")]
    pub netns: Option<String>,
    /// The folder for the socket, pinned maps and running policy [default: under /run/shaper, for each namespace]
    #[arg(long, global = true, env = "SHAPER_RUN_DIR", value_name = "DIR")]
    pub run_dir: Option<PathBuf>,
    /// The folder for what outlives a reboot: quotas, bans and history [default: under /var/lib/shaper]
    #[arg(long, global = true, env = "SHAPER_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Also log a sample of dropped packets, and the verifier's reasons
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

impl Global {
    pub fn run_dir(&self) -> Result<RunDir> {
        RunDir::new(self.run_dir.as_deref())
    }

    /// Where this namespace's data is kept. It goes by the namespace's name, the only thing about
    /// it that survives a reboot.
    pub fn data_dir(&self) -> PathBuf {
        let own = || host::namespace_name().map_or("host".into(), |name| format!("netns-{name}"));
        self.data_dir.clone().unwrap_or_else(|| PathBuf::from("/var/lib/shaper").join(own()))
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client { socket: self.run_dir()?.socket() })
    }

    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.client()?.ask(request)
    }
}
