//! A real server under floods and under ordinary traffic, beside its peers.

use std::time::Duration;

use shaper_lab::{
    net::Namespace,
    ordinary,
    site::{Flood, Outcome, Site, Trial, WEB},
};

use crate::{Bench, percentile, table};

const LIMITERS: [&str; 6] = ["none", "nftables", "synproxy", "plain", "rate", "defend"];
const FLOOD_RATE: f64 = 50_000.0;
const HEADINGS: &str = "Case|IP|Limiter|Players lose, %|Visitors served, %|With no timeout, %|Their p50, ms|p99, ms|\
                        Queries answered, %|Own lookups, %|Upload, Mbit/s|Flood, kpps|CPU a packet, ns|Listed";

/// Like shaper, it lets in what conntrack has seen answered, and limits the rest.
pub fn nftables(has_synproxy: bool, rate: u32) -> String {
    let [untrack, proxy] = [
        format!("tcp dport {WEB} tcp flags syn notrack"),
        format!("tcp dport {WEB} ct state invalid,untracked synproxy mss 1440 wscale 7 timestamp sack-perm"),
    ]
    .map(|rule| if has_synproxy { rule } else { String::new() });
    format!(
        "table inet t {{
         chain raw {{ type filter hook prerouting priority raw;\n{untrack}\n}}
         chain in {{ type filter hook input priority filter;
         iif lo accept
         ct state established,related accept\n{proxy}\nct state invalid drop
         limit rate over {rate}/second burst {} packets drop\n}}\n}}",
        rate / 4
    )
}

fn cases() -> Vec<(String, Trial)> {
    let peacetime = Trial::new(None, FLOOD_RATE);
    let floods = Flood::ALL.map(|flood| {
        let trial = Trial { flood: Some(flood), ..peacetime };
        let growing =
            Trial { lasts: Duration::from_secs(25), packets_per_second: 20_000.0, ..trial };
        (format!("{flood:?}").to_lowercase(), if flood == Flood::Growing { growing } else { trial })
    });
    let others = [
        ("upload", Trial { has_upload: true, ..peacetime }),
        ("crowd", Trial { visitors_per_second: 300, ..peacetime }),
        ("unanswered", Trial { flood: Some(Flood::Primed), answers_players: false, ..peacetime }),
        ("upload-in-flood", Trial { flood: Some(Flood::Reflected), has_upload: true, ..peacetime }),
    ];
    others.map(|(name, trial)| (name.into(), trial)).into_iter().chain(floods).collect()
}

pub fn beside_peers(bench: &Bench) {
    let mut rows = Vec::new();
    for (name, trial) in cases().into_iter().filter(|it| bench.wants("row", &it.0)) {
        for family in ["4", "6"].into_iter().filter(|it| bench.wants("family", it)) {
            for limiter in LIMITERS.into_iter().filter(|it| bench.wants("limiter", it)) {
                let (outcome, listed) = run(bench, &trial, family == "6", limiter);
                let row = format!("{name}|{family}|{limiter}|{}|{listed}", cells(&trial, &outcome));
                eprintln!("{row}");
                rows.push(row);
            }
        }
    }
    table("A server's clients", HEADINGS, rows);
}

/// Also gives how many attacks shaper has listed.
fn run(bench: &Bench, trial: &Trial, is_v6: bool, limiter: &str) -> (Outcome, String) {
    let site = Site::new(is_v6, false);
    let (host, mut shaper) = (&site.pair.receiver, bench.shaper(&site.pair.receiver));
    // The crowd has to fit, and so does what the primed sources send in advance.
    let is_busy = trial.visitors_per_second > 100 || trial.flood == Some(Flood::Primed);
    let rate = if is_busy { 4000 } else { 2000 };
    match limiter {
        "nftables" | "synproxy" => {
            shaper.write("rules.nft", nftables(limiter == "synproxy", rate));
            host.run(&format!("nft -f {}", shaper.path("rules.nft").display()));
            host.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0");
        }
        "plain" => shaper.start(&format!("eth0 --total {rate}pps --per src")),
        "rate" => shaper.start(&format!("eth0 --defend --rate {rate}pps")),
        "defend" => shaper.start("eth0 --defend"),
        _ => {}
    }
    let outcome = trial.run(&site);
    let attacks = shaper
        .daemon
        .is_some()
        .then(|| shaper.json("attacks")["attacks"].as_array().unwrap().len());
    (outcome, attacks.map(|it| it.to_string()).unwrap_or_default())
}

fn cells(trial: &Trial, outcome: &Outcome) -> String {
    let percent = |share: f64| format!("{:.1}", 100.0 * share);
    let waits = || outcome.visits.iter().flatten().map(|it| 1e3 * it.as_secs_f64());
    let seconds = trial.lasts.as_secs_f64();
    let only =
        |is_there: bool, value: f64| if is_there { format!("{value:.0}") } else { String::new() };
    let packets = outcome.flood_packets as f64;
    [
        percent(outcome.players_lost),
        percent(outcome.served_within(Duration::MAX)),
        percent(outcome.served_within(Duration::from_millis(200))),
        format!("{:.1}", percentile(50, waits())),
        format!("{:.1}", percentile(99, waits())),
        percent(outcome.queries_answered),
        percent(outcome.lookups_answered),
        only(trial.has_upload, outcome.uploaded_bytes as f64 * 8e-6 / seconds),
        only(packets > 0.0, packets / 1e3 / seconds),
        only(packets > 0.0, outcome.flood_cpu.as_nanos() as f64 / packets),
    ]
    .join("|")
}

/// `simulate` runs the kernel's decision and the daemon's analysis on the capture's clock.
pub fn ordinary_hour(bench: &Bench) {
    let host = Namespace::create();
    let shaper = bench.shaper(&host);
    shaper.write("hour.pcap", ordinary::capture(60));
    let rows = ["--defend", "--defend --rate 20kpps"].map(|flags| {
        let report = shaper
            .json(&format!("simulate hour.pcap --local {} {flags}", ordinary::LOCAL.join(",")));
        let (rule, attacks) = (&report["rules"][0], report["attacks"].as_array().unwrap().len());
        format!("`{flags}`|{}|{}|{attacks}", rule["passed"]["packets"], rule["dropped"]["packets"])
    });
    table("An hour of ordinary traffic", "Flags|Passed|Dropped|Attacks", rows);
}
