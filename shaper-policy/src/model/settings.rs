//! The section of a policy that is about the daemon and not about packets.

use std::{net::SocketAddr, str::FromStr};

use jiff::tz::TimeZone;
use serde::Serialize;

use super::web::{Origin, Web};
use crate::syntax::{
    fields::is_on,
    keys::keys,
    problems::Problems,
    quota::Zone,
    section::Section,
    values::{FileName, Number, OnExit, Switch, WhenFull, display_as_inner},
};

/// The upper bound keeps the table under the 4 GiB that older kernels allow an array.
pub type MaxFlows = Number<4, { 1 << 25 }>;
pub type MaxQuotaKeys = Number<8, 10_000_000>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Settings {
    pub max_flows: u32,
    pub on_exit: OnExit,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<Listen>,
    pub metrics_per_subscriber: bool,
    pub max_quota_keys: u32,
    pub on_quota_table_full: WhenFull,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timezone: Option<Zone>,
    #[serde(flatten)]
    pub web: Web,
}

keys! {
    /// The settings as they were written, before defaults.
    pub struct SettingKeys {
        max_flows: MaxFlows,
        on_exit: OnExit,
        metrics: Listen,
        metrics_per_subscriber: Switch,
        max_quota_keys: MaxQuotaKeys,
        on_quota_table_full: WhenFull,
        timezone: Zone,
        web: Listen,
        web_certificate: FileName,
        web_key: FileName,
        web_proxy: Origin,
    }
}

impl From<SettingKeys> for Settings {
    fn from(keys: SettingKeys) -> Self {
        Self {
            max_flows: keys.max_flows.map_or(262_144, |it| it.0),
            on_exit: keys.on_exit.unwrap_or(OnExit::Detach),
            metrics: keys.metrics,
            metrics_per_subscriber: is_on(keys.metrics_per_subscriber),
            max_quota_keys: keys.max_quota_keys.map_or(100_000, |it| it.0),
            on_quota_table_full: keys.on_quota_table_full.unwrap_or(WhenFull::Pass),
            timezone: keys.timezone,
            web: Web {
                address: keys.web,
                certificate: keys.web_certificate.map(|it| it.0),
                key: keys.web_key.map(|it| it.0),
                proxy: keys.web_proxy,
            },
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        SettingKeys::default().into()
    }
}

impl Settings {
    /// That of schedules, days and months.
    pub fn zone(&self) -> TimeZone {
        Zone::or_utc(self.timezone.as_ref())
    }

    pub fn read(section: &Section, problems: &mut Problems) -> Self {
        let mut keys = SettingKeys::default();
        let is_read = section.read(|key, json| keys.set(key, json), problems);
        let settings = Self::from(keys);
        if is_read && let Err(why) = settings.web.check() {
            problems.error(section.place_of("web"), why);
        }
        settings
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

display_as_inner!(Listen);
