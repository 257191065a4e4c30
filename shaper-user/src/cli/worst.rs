//! `shaper worst`.

use anyhow::Result;
use jiff::tz::TimeZone;
use shaper_engine::{
    report::worst::{Measure, Worst},
    text::grouped,
};

use super::{
    global::Global,
    output::Table,
    quality::{HEADINGS, cells, percent},
};
use crate::api::{client::Request, history::WorstQuery};

pub fn run(query: &WorstQuery, global: &Global) -> Result<()> {
    global.report(&global.ask(Request::get("worst").query(query)?)?, describe)
}

fn describe(Worst { by, since, accounts, more }: &Worst) -> String {
    let when = since.map_or("lately".into(), |it| {
        format!("since {}", it.to_zoned(TimeZone::system()).strftime("%F %R %Z"))
    });
    if accounts.is_empty() && *more == 0 {
        return match by {
            Measure::Drops => format!("nothing was dropped {when}"),
            _ => format!("no TCP was measured {when}"),
        };
    }
    let headings = ["NAME", "CIRCUIT", "POOL"].into_iter().chain(HEADINGS).chain([">DROPPED"]);
    let rows = accounts.iter().map(|it| {
        let names = [Some(&it.name), it.circuit.as_ref(), it.pool.as_ref()];
        let names = names.map(|it| it.cloned().unwrap_or_default());
        names.into_iter().chain(cells(&it.tcp)).chain([percent(it.drops)])
    });
    let table = Table::of(headings, rows);
    match more {
        0 => table,
        more => format!("{table}and {} more, which --top shows", grouped(*more as u64)),
    }
}
