//! Real clients under real floods.

use std::time::Duration;

use nix::sys::signal::SIGKILL;
use shaper_lab::{
    attack::{Attack, Kind},
    capture,
    frame::Frame,
    net::{Namespace, Pair, Process},
    wait_until,
};

use crate::{shaper, started};

/// A second of capacity lets the clients catch up after the machine has stalled.
const FLAGS: &str = "--rate 1000pps --capacity 1s --defend";

fn attack(kind: Kind, is_v6: bool) -> Attack {
    Attack { kind, is_v6, packets_per_second: 10_000.0, calm: Duration::from_secs(5) }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_reflected_flood_is_named_and_limited_first() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, &format!("eth0 {FLAGS} --metrics 127.0.0.1:9469"));
    let log = std::fs::File::create(shaper.path("events")).unwrap();
    let _reader = Process::spawn(shaper.command("--json events").stdout(log));
    assert!(shaper.ok("attacks").contains("no defended pool"));

    let is_in_status = || shaper.ok("status").contains("`total` (ingress) has been flooded");
    let events = || std::fs::read_to_string(shaper.path("events")).unwrap();
    let outcome = attack(Kind::Reflected, true).run(&pair);
    // An attack counts as going on for two seconds after its last packet.
    wait_until("status tells of it", || is_in_status() || events().contains("attack_ended"));
    assert!(
        outcome.clients_lost <= 0.01 && outcome.joiners_lost <= 0.05 && outcome.connected >= 0.95,
        "{outcome:?}"
    );
    wait_until("the attack is over", || events().contains("attack_ended"));
    assert!(events().contains("attack_started") && !is_in_status());
    let attack = shaper.json("attacks")["attacks"][0].take();
    assert_eq!((&attack["pool"], &attack["active"]), (&"total".into(), &false.into()));
    assert_eq!(attack["signatures"][0]["sport"], 123);
    assert!(
        shaper.ok("attacks").contains("udp sport 123 dst 2001:db8::2 dport 5000 482 B"),
        "{attack}"
    );
    let metrics = pair.receiver.run("curl -sf http://127.0.0.1:9469/metrics");
    assert!(metrics.contains(r#"shaper_attack_active{direction="ingress",pool="total"} 0"#));
    assert!(!metrics.contains(r#"shaper_attacks_total{direction="ingress",pool="total"} 0"#));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn clients_get_through_a_syn_flood_with_no_daemon() {
    let pair = Pair::create();
    let mut shaper = started(&pair.receiver, &format!("eth0 --hook xdp {FLAGS}"));
    shaper.stop(SIGKILL);
    let outcome = attack(Kind::Syn, false).run(&pair);
    assert!(
        outcome.clients_lost <= 0.01 && outcome.joiners_lost <= 0.05 && outcome.connected >= 0.95,
        "{outcome:?}"
    );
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
    for flags in ["--per src --rate 1mbit", "--rate 1mbit --packet-rate 500pps"] {
        shaper.fails(&format!("simulate flood.pcap {flags} --defend"), 2, &["--total"]);
    }
}
