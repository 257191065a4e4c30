//! The section of a policy that is about the daemon and not about packets.

use std::{fmt, net::SocketAddr, str::FromStr};

use serde::Serialize;

use crate::syntax::{
    fields::is_on,
    problems::Problems,
    section::Section,
    values::{Number, OnExit, WhenFull},
};

/// The upper bound keeps the table under the 4 GiB that older kernels allow an array.
pub type MaxFlows = Number<4, { 1 << 25 }>;
pub type MaxQuotaKeys = Number<8, 10_000_000>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Settings {
    pub max_flows: u32,
    pub on_exit: OnExit,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<Listen>,
    pub metrics_per_subscriber: bool,
    pub max_quota_keys: u32,
    pub on_quota_table_full: WhenFull,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_flows: 262_144,
            on_exit: OnExit::Detach,
            metrics: None,
            metrics_per_subscriber: false,
            max_quota_keys: 100_000,
            on_quota_table_full: WhenFull::Pass,
        }
    }
}

impl Settings {
    pub fn read(section: &Section, problems: &mut Problems) -> Self {
        let keys = [
            "max_flows",
            "on_exit",
            "metrics",
            "metrics_per_subscriber",
            "max_quota_keys",
            "on_quota_table_full",
        ];
        section.allow_only(&keys, problems);
        let default = Self::default();
        let max_flows: Option<MaxFlows> = section.get("max_flows", problems);
        let max_quota_keys: Option<MaxQuotaKeys> = section.get("max_quota_keys", problems);
        let on_quota_table_full = section.get("on_quota_table_full", problems);
        Self {
            max_flows: max_flows.map_or(default.max_flows, |it| it.0),
            on_exit: section.get("on_exit", problems).unwrap_or(default.on_exit),
            metrics: section.get("metrics", problems),
            metrics_per_subscriber: is_on(section.get("metrics_per_subscriber", problems)),
            max_quota_keys: max_quota_keys.map_or(default.max_quota_keys, |it| it.0),
            on_quota_table_full: on_quota_table_full.unwrap_or(default.on_quota_table_full),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse()
            .map(Self)
            .map_err(|_| format!("`{text}` is no address and port: write one like 127.0.0.1:9469"))
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
