//! `shaper attacks`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::{Timestamp, tz::TimeZone};
use serde_json::Value as Json;
use shaper_engine::{
    report::{
        Count,
        attacks::{Attack, Attacks, Party, SignatureReport},
    },
    text::{counted, duration, grouped, scaled},
};
use shaper_policy::diff::plain;

use super::{
    Global,
    output::{Table, lines, say},
};
use crate::api::{
    AttackQuery,
    client::{Request, block_on},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Show all that is known of this one
    #[arg(conflicts_with = "last")]
    id: Option<u64>,
    /// Also write a sample of its packets' headers to this file
    #[arg(long, value_name = "FILE", requires = "id")]
    pcap: Option<PathBuf>,
    #[command(flatten)]
    query: AttackQuery,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let Some(id) = self.id else {
            let attacks = global.ask(Request::get("attacks").query(&self.query)?)?;
            return global.report(&attacks, |Attacks { attacks, more }| match more {
                0 => describe(attacks),
                _ => format!("{}older ones are stored too: see --last", describe(attacks)),
            });
        };
        let attack: Attack = global.ask(Request::get(&format!("attacks/{id}")))?;
        if let Some(file) = &self.pcap {
            let pcap =
                block_on(global.client()?.fetch(Request::get(&format!("attacks/{id}/pcap"))))?;
            std::fs::write(file, pcap)
                .with_context(|| format!("cannot write {}", file.display()))?;
            say(format!("wrote a sample of its headers to {}", file.display()));
        }
        global.report(&attack, in_full)
    }
}

pub fn describe(attacks: &[Attack]) -> String {
    if attacks.is_empty() {
        return "no defended pool has been flooded\n".into();
    }
    let mut table = Table::new([
        ">ID",
        "POOL",
        "STARTED",
        ">DURATION",
        "STATE",
        ">RATE",
        ">DROPPED",
        "SIGNATURE",
    ]);
    for attack in attacks {
        table.row([
            attack.id.to_string(),
            format!("{} ({})", attack.pool, attack.direction),
            local(attack.started_at),
            duration(attack.seconds),
            if attack.active { "going on" } else { "over" }.into(),
            rates(attack.bytes_per_second, attack.packets_per_second),
            match attack.observe {
                true => format!("would drop {}", grouped(attack.would_drop.packets)),
                false => grouped(attack.dropped.packets),
            },
            attack.signature.clone(),
        ]);
    }
    table.to_string()
}

fn in_full(attack: &Attack) -> String {
    let Attack { id, pool, direction, clients, .. } = attack;
    let end = if attack.active {
        "and going on".into()
    } else {
        format!("to {}", local(attack.ended_at))
    };
    let (dropped, lost) = match attack.observe {
        true => (
            format!("nothing, as it only observes; it would drop {}", total(attack.would_drop)),
            "would lose",
        ),
        false => (total(attack.dropped), "lost"),
    };
    let loss = clients.lost.packets as f64 / clients.offered.packets.max(1) as f64;
    let proven = counted(clients.offered.packets, "proven packet");
    let mut said = vec![
        format!("attack     {id}, on pool {pool} ({direction})"),
        format!("time       {} {end}: {}", local(attack.started_at), duration(attack.seconds)),
        format!(
            "peak       {}",
            rates(attack.peak_bytes_per_second, attack.peak_packets_per_second)
        ),
        format!("total      {}", total(attack.offered)),
        format!("dropped    {dropped}"),
        format!(
            "clients    {lost} {} of {proven} ({:.2}%)",
            grouped(clients.lost.packets),
            100.0 * loss
        ),
        format!("victims    {}", parties(&attack.victims)),
        format!("sources    {}", parties(&attack.sources)),
    ];
    for signature in &attack.signatures {
        said.push(format!("signature  {signature}: {:.0}%", 100.0 * signature.share));
        said.push(format!("           as a rule: {}", flags(signature)));
        if signature.clients_share > 0.0 {
            let percent = 100.0 * signature.clients_share;
            said.push(format!(
                "           such a rule would stop {percent:.0}% of the clients' traffic too"
            ));
        }
    }
    lines(said)
}

fn local(time: Timestamp) -> String {
    time.to_zoned(TimeZone::system()).strftime("%F %T").to_string()
}

fn rates(bytes: f64, packets: f64) -> String {
    format!("{}, {}", scaled(bytes * 8.0, "bit/s"), scaled(packets, "pps"))
}

fn total(count: Count) -> String {
    format!("{}, {}", counted(count.packets, "packet"), scaled(count.bytes as f64, "B"))
}

fn parties(parties: &[Party]) -> String {
    let each = parties.iter().map(|it| format!("{} ({:.0}%)", it.address, 100.0 * it.share));
    if parties.is_empty() {
        "too many for any to stand out".into()
    } else {
        Vec::from_iter(each).join(", ")
    }
}

/// For `shaper add`.
fn flags(signature: &SignatureReport) -> String {
    let each = signature.conditions().entries().into_iter().map(|(key, value)| match value {
        Json::Bool(_) => format!("--{}", key.replace('_', "-")),
        // zsh would take a word that starts with `=` for a command.
        Json::String(text) if text.starts_with('=') => {
            format!("--{}={text}", key.replace('_', "-"))
        }
        _ => format!("--{} {}", key.replace('_', "-"), plain(&value)),
    });
    Vec::from_iter(each).join(" ")
}
