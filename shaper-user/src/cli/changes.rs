//! `shaper changes`.

use anyhow::Result;
use jiff::tz::TimeZone;
use shaper_engine::{report::changes::Changes, text::grouped};

use super::{global::Global, output::lines};
use crate::api::{TextQuery, client::Request};

pub fn run(query: &TextQuery, global: &Global) -> Result<()> {
    global.report(&global.ask(Request::get("changes").query(query)?)?, describe)
}

fn describe(Changes { changes, has_more }: &Changes) -> String {
    let records = changes.iter().map(|it| {
        let time = it.time.to_zoned(TimeZone::system()).strftime("%F %T");
        let more = it.count.checked_sub(it.changes.len()).filter(|more| *more > 0);
        let more = more.map(|it| format!("; and {} more", grouped(it as u64))).unwrap_or_default();
        format!("{time}  {}{more} ({})", it.changes.join("; "), it.cause)
    });
    let ending = match (has_more, changes.is_empty()) {
        (true, _) => Some("there are older ones, which --top shows".into()),
        (false, true) => Some("no such change is in the log".into()),
        (false, false) => None,
    };
    lines(records.chain(ending))
}
