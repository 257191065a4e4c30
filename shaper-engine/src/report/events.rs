//! Things that have happened.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    /// `docs/api.md` lists the kinds, with the details of each.
    pub kind: String,
    pub message: String,
    #[serde(flatten)]
    pub details: Map<String, Json>,
}

impl Event {
    pub const KINDS: [&str; 19] = [
        "flow_limited",
        "flow_released",
        "quota_low",
        "quota_spent",
        "rate_lowered",
        "rate_restored",
        "shedding_started",
        "shedding_ended",
        "attack_started",
        "attack_ended",
        "banned",
        "unbanned",
        "table_pressure",
        "interface_added",
        "interface_removed",
        "interface_failed",
        "bypass_changed",
        "policy_changed",
        "events_lost",
    ];

    /// `details` is an object.
    pub fn new(kind: &str, message: String, details: Json) -> Self {
        debug_assert!(Self::KINDS.contains(&kind), "{kind} is not listed");
        let details = serde_json::from_value(details).unwrap_or_default();
        Self { time: Timestamp::now(), kind: kind.into(), message, details }
    }

    pub fn lost(count: u64, why: &str) -> Self {
        let message = format!("{} lost: {why}", crate::text::counted(count, "event"));
        Self::new("events_lost", message, serde_json::json!({"count": count}))
    }
}

impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let time = self.time.to_zoned(jiff::tz::TimeZone::system());
        let line = format!("{}  {:<17}  {}", time.strftime("%F %T"), self.kind, self.message);
        crate::text::Printable(&line).fmt(f)
    }
}
