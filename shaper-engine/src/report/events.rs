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
    /// `details` is an object.
    pub fn new(kind: &str, message: String, details: Json) -> Self {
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
