//! Real clients of a real server under real floods.

mod flowspec;
mod records;

use std::time::Duration;

use nix::sys::signal::SIGKILL;
use shaper_lab::{
    attack::Kind,
    capture,
    frame::Frame,
    net::Namespace,
    shaper::Shaper,
    site::{Flood, Outcome, Site, Trial},
};

use crate::{shaper, started, started_with};

/// A second of capacity lets the clients catch up after the machine has stalled.
const WITH_A_RATE: &str = "--defend --rate 2000pps --capacity 1s";

fn trial(flood: Flood) -> Trial {
    let (peacetime, lasts) = (Duration::from_secs(1), Duration::from_secs(4));
    Trial { peacetime, lasts, ..Trial::new(Some(flood), 15_000.0) }
}

#[track_caller]
fn assert_served(outcome: &Outcome) {
    let served = outcome.served_within(Duration::MAX);
    assert!(
        outcome.players_lost <= 0.01 && outcome.lookups_answered >= 0.99 && served >= 0.99,
        "{outcome:?}"
    );
}

/// Each visitor who came after the limit had filled was challenged, and has answered.
#[track_caller]
fn assert_proved(shaper: &Shaper, outcome: &Outcome) {
    assert_served(outcome);
    let challenges = shaper.json("stats")["challenges"].take();
    assert!(
        challenges["answered"].as_u64().unwrap() > outcome.visits.len() as u64 / 2,
        "{challenges}"
    );
}

fn nft(shaper: &Shaper, host: &Namespace, rules: &str) {
    shaper.write("rules.nft", format!("table inet t {{\n{rules}\n}}"));
    host.run(&format!("nft -f {}", shaper.path("rules.nft").display()));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn visitors_prove_themselves_at_each_hook() {
    for (hook, is_v6, flags) in
        [("tc", false, "--defend"), ("xdp", true, WITH_A_RATE), ("xdp-generic", false, WITH_A_RATE)]
    {
        let site = Site::new(is_v6, false);
        site.pair.sender.run("ethtool --offload eth0 gro on");
        let shaper = started(&site.pair.receiver, &format!("eth0 --hook {hook} {flags}"));
        assert_proved(&shaper, &trial(Flood::SynTwice).run(&site));
        assert_eq!(shaper.ok("status").contains("challenges to SYNs"), hook == "xdp");
    }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_challenge_gets_through_a_strict_nat_that_changes_ports() {
    let site = Site::new(false, false);
    let shaper = started(&site.pair.receiver, "eth0 --defend");
    let nat = "chain in { type filter hook prerouting priority 0; ct state invalid drop; }
               chain out { type filter hook output priority 0; ct state invalid drop; }
               chain nat { type nat hook postrouting priority 100;
               ip saddr 10.0.0.0/9 tcp dport 80 snat ip to 10.200.0.1-10.200.255.254 persistent,fully-random; }";
    nft(&shaper, &site.pair.sender, nat);
    assert_proved(&shaper, &trial(Flood::Syn).run(&site));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn it_works_in_front_of_conntrack_and_synproxy() {
    let site = Site::new(false, false);
    let (host, shaper) = (&site.pair.receiver, started(&site.pair.receiver, "eth0 --defend"));
    let proxy = "chain raw { type filter hook prerouting priority raw; tcp dport 80 tcp flags syn notrack; }
                 chain in { type filter hook input priority 0;
                 tcp dport 80 ct state invalid,untracked synproxy mss 1460 wscale 7 timestamp sack-perm
                 ct state invalid drop; }";
    nft(&shaper, host, proxy);
    host.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0");
    assert_proved(&shaper, &trial(Flood::Syn).run(&site));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_router_defends_the_server_behind_it_and_names_it() {
    for (is_v6, flood, victim) in
        [(false, Flood::Syn, "198.18.0.2"), (true, Flood::Reflected, "2001:db8:2::2")]
    {
        let site = Site::new(is_v6, true);
        let policy = "[[pool]]\nname = 'p'\nrate = '1mpps'\ndefend = true
                      [[rule]]\nname = 'a'\nper = 'dst'\nrate = '2000pps'\ncapacity = '1s'\npool = 'p'";
        let shaper = started_with(&site.pair.receiver, policy);
        let outcome = trial(flood).run(&site);
        if flood == Flood::Syn {
            assert_proved(&shaper, &outcome)
        } else {
            assert_served(&outcome)
        }
        assert_eq!(shaper.json("attacks")["attacks"][0]["victims"][0]["address"], victim);
    }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn clients_that_nobody_answers_get_through_with_no_daemon() {
    let site = Site::new(false, false);
    let mut shaper = started(&site.pair.receiver, &format!("eth0 {WITH_A_RATE}"));
    shaper.stop(SIGKILL);
    let trial =
        Trial { peacetime: Duration::from_secs(6), answers_players: false, ..trial(Flood::Syn) };
    assert_served(&trial.run(&site));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn an_upload_and_a_crowd_lose_nothing_and_are_no_attack() {
    let site = Site::new(false, false);
    let shaper = started(&site.pair.receiver, "eth0 --defend");
    let trial =
        Trial { flood: None, has_upload: true, visitors_per_second: 300, ..trial(Flood::Syn) };
    let outcome = trial.run(&site);
    assert_served(&outcome);
    assert!(outcome.uploaded_bytes > 0 && shaper.verdicts("default")[1] == 0);
    assert!(shaper.ok("attacks").contains("no defended pool"));
}

#[test]
#[ignore = "needs root"]
fn simulate_shows_floods_and_bans() {
    let (host, mut random) = (Namespace::create(), fastrand::Rng::with_seed(1));
    let frames = (0..60_000).filter_map(|tick: u64| match tick {
        _ if tick.is_multiple_of(100) => Some((tick, Frame::default().to_port(7))),
        ..35_000 => None,
        _ => Some((tick, Kind::Forged.frame(false, &mut random))),
    });
    let shaper = shaper(&host);
    shaper.write(
        "flood.pcap",
        capture::pcap(
            capture::ETHERNET,
            128,
            frames.map(|(tick, it)| (tick * 100_000, it.bytes())),
        ),
    );
    let simulate = |flags: &str| {
        shaper.json(&format!("simulate flood.pcap --per src --total 1000pps {flags}"))
    };

    let clients_drops = |flags| {
        simulate(&format!("--rate 200pps {flags}"))["flows"][0]["dropped"]["packets"]
            .as_u64()
            .unwrap()
    };
    // With no defence it loses packets until the pool has overflowed and begins to share.
    let drops = ["", "--defend"].map(clients_drops);
    assert!(matches!(drops, [1..25, 0]), "{drops:?}");
    assert_eq!(simulate("--defend")["attacks"][0]["signatures"][0]["dport"], 5000);
    assert!(shaper.ok("simulate flood.pcap --rate 1000pps --defend").contains("ever new sources"));

    let report = simulate("--rate 1/hour --capacity 9 --ban-after 90/10s");
    assert_eq!(
        (&report["bans"][0]["address"], &report["ban_count"]),
        (&"192.0.2.1".into(), &1.into())
    );
    assert_eq!(
        [&report["bans"][0]["dropped"]["packets"], &report["banned"]["packets"]],
        [500, 500]
    );
    shaper.fails("simulate flood.pcap --rate 1mbit --packet-rate 500pps --defend", 2, &["--total"]);
    let report = shaper.json("simulate flood.pcap --per src --rate 1mbit --defend");
    assert!(report["pools"][0]["rate"].is_null() && report["attacks"][0]["active"] == true);
}
