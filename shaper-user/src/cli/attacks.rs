//! `shaper attacks`.

use anyhow::Result;
use shaper_engine::{
    report::attacks::{Attack, Attacks},
    text::{duration, grouped, scaled},
};

use super::{Global, output::Table};
use crate::api::client::Request;

pub fn run(global: &Global) -> Result<()> {
    global.report(&global.ask(Request::get("attacks"))?, |it: &Attacks| describe(&it.attacks))
}

pub fn describe(attacks: &[Attack]) -> String {
    if attacks.is_empty() {
        return "no defended pool has been flooded".into();
    }
    let mut table =
        Table::new(["POOL", "STARTED", ">DURATION", "STATE", ">RATE", ">DROPPED", "SIGNATURE"]);
    for attack in attacks {
        let rates = [
            scaled(attack.bytes_per_second * 8.0, "bit/s"),
            scaled(attack.packets_per_second, "pps"),
        ];
        table.row([
            format!("{} ({})", attack.pool, attack.direction),
            attack.started_at.to_zoned(jiff::tz::TimeZone::system()).strftime("%F %T").to_string(),
            duration(attack.seconds),
            if attack.active { "going on" } else { "over" }.into(),
            rates.join(", "),
            grouped(attack.dropped.packets),
            attack.signature.clone(),
        ]);
    }
    table.to_string()
}
