//! Stops, crashes and take-overs.

mod files;

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use nix::sys::signal::{SIGINT, SIGKILL, SIGTERM, SIGUSR2};
use serde_json::json;
use shaper_lab::{
    frame::Frame,
    net::{Pair, stdout_of},
    shaper::Shaper,
    traffic::{Udp, Wire},
    wait_until,
};

use crate::{TEN_PACKETS, fingerprint, shaper, started, started_with, this_version};

fn programs_attached(shaper: &Shaper) -> String {
    shaper.namespace.run("ip link show eth0").split("prog/xdp").nth(1).unwrap_or_default().into()
}

#[test]
#[ignore = "needs root"]
fn a_stop_leaves_the_host_as_it_was() {
    let pair = Pair::create();
    let (before, udp) =
        (fingerprint(&pair.receiver), Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000"));
    for (hook, signal) in [("xdp", SIGINT), ("tc", SIGTERM)] {
        let mut shaper =
            started(&pair.receiver, &format!("eth0 --hook {hook} --direction both --action drop"));
        udp.send(0, 100);
        wait_until("it is dropped", || shaper.verdicts("default")[1] > 0);
        assert!(shaper.stop(signal).success());
        udp.send(1, 100);
        assert_eq!(udp.expect(1), [1]);
        assert_eq!(fingerprint(&pair.receiver), before);
        assert!(!shaper.path("run").exists());
    }
}

#[test]
#[ignore = "needs root"]
fn the_next_daemon_takes_over_buckets_counters_and_changes() {
    for hook in ["xdp", "tc"] {
        let pair = Pair::create();
        let (before, wire) = (fingerprint(&pair.receiver), Wire::open(&pair.sender, "eth0"));
        let flags = format!("eth0 --hook {hook} {TEN_PACKETS}");
        let mut shaper = started(&pair.receiver, &flags);
        shaper.ok("add late --dport 9 --action drop");
        shaper.ok("set default --dport 5000 --for 1h");
        let (config, program) = (shaper.ok("config"), programs_attached(&shaper));
        wire.repeat(&Frame::default(), 4);
        shaper.settled("default", 4);

        shaper.stop(SIGKILL);
        shaper.fails("status", 1, &["in force on eth0, with no daemon"]);
        wire.repeat(&Frame::default(), 4);
        shaper.start(&flags);
        wire.repeat(&Frame::default(), 4);
        assert_eq!((shaper.settled("default", 12), shaper.ok("config")), ([10, 2], config));
        assert!(shaper.json("status")["temporary"][0]["seconds_left"].as_f64().unwrap() < 3600.0);
        assert!(
            hook == "tc" || programs_attached(&shaper) != program,
            "the programs are the new daemon's"
        );

        // Other flags mean another policy, and here another table. The bucket moves into it.
        assert!(shaper.stop(SIGUSR2).success());
        shaper.start(&format!("{flags} --max-flows 64 --on-exit keep"));
        wire.repeat(&Frame::default(), 4);
        assert_eq!(shaper.settled("default", 16), [10, 6]);
        assert!(!shaper.ok("config").contains("late"));

        assert!(shaper.stop(SIGTERM).success());
        assert_eq!(shaper.json("detach")["changed"], true);
        shaper.fails("status", 1, &["nothing is attached"]);
        assert_eq!(fingerprint(&pair.receiver), before);
    }
}

#[test]
#[ignore = "needs root"]
fn a_take_over_that_fails_leaves_the_limits_in_force() {
    let pair = Pair::create();
    pair.receiver.ip("link add br0 type bridge");
    let flags = "eth0 --hook xdp --proto udp --per all --quota 1B/day";
    let mut shaper = started(&pair.receiver, flags);
    shaper.stop(SIGKILL);
    shaper.fails("run eth0 br0 --hook xdp --rate 1mbit", 1, &["stay in force", "no XDP"]);
    shaper.fails(
        "run eth0 --rate 1mbit --metrics 192.0.2.9:9469",
        1,
        &["stay in force", "cannot serve metrics"],
    );

    let swap = |a: &str, b: &str| fs::rename(shaper.path(a), shaper.path(b)).unwrap();
    swap("run/bpf/v2", "run/bpf/v999");
    shaper.fails(&format!("run {flags}"), 1, &["stay in force", "layout v999"]);
    swap("run/bpf/v999", "run/bpf/v2");
    swap("run/bpf/v2/secret", "run/bpf/v2/rules-1");
    shaper.fails(&format!("run {flags}"), 1, &["stay in force", "not the map"]);
    fs::remove_file(shaper.path("run/bpf/v2/rules-1")).unwrap();

    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 3);
    shaper.start(flags);
    assert_eq!(shaper.settled("default", 3), [0, 3]);
}

#[test]
#[ignore = "needs root"]
fn a_restart_keeps_live_changes_only_under_the_file_that_they_grew_from() {
    let pair = Pair::create();
    let [good, bad] =
        ["1mbit", "2mbit"].map(|rate| format!("[[rule]]\nname = 'a'\nrate = '{rate}'"));
    let mut shaper = started_with(&pair.receiver, &good);
    shaper.write("run/state/notes.txt", "not shaper's");
    let ban = r#"{"src_file": "ban", "files": {"ban": "10.0.0.1"}, "action": "drop"}"#;
    shaper.request("PUT", "/v1/rules/ban", ban);
    let config = shaper.ok("config");
    shaper.write_policy(&bad);
    shaper.ok("apply policy.toml --confirm-within 100ms");
    wait_until("it is undone", || shaper.ok("config") == config);

    shaper.stop(SIGKILL);
    shaper.start_with(&good);
    assert_eq!(shaper.ok("config"), config);
    shaper.fails("confirm", 1, &["too late"]);
    shaper.stop(SIGKILL);
    shaper.start_with(&bad);
    assert_eq!(shaper.json("config")["rule"], json!([{"name": "a", "rate": "2 Mbit/s"}]));
    shaper.stop(SIGTERM);
    assert!(shaper.path("run/state/notes.txt").exists());
}

#[test]
#[ignore = "needs root"]
fn a_user_with_three_capabilities_can_run_it_and_take_over() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    fs::set_permissions(shaper.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    // The checkout may be closed to others.
    fs::copy(this_version(), shaper.path("shaper")).unwrap();
    shaper.ok("prepare --user nobody");
    let as_nobody = |shaper: &Shaper| -> Command {
        let (mut command, capabilities) = (shaper.tool("prlimit"), "-all,+bpf,+net_admin,+perfmon");
        command.args([
            "--memlock=65536",
            "setpriv",
            "--reuid=nobody",
            "--regid=nogroup",
            "--clear-groups",
        ]);
        command.args(
            ["inh-caps", "ambient-caps", "bounding-set"]
                .map(|set| format!("--{set}={capabilities}")),
        );
        command.args(["./shaper", "run", "eth0"]).args(TEN_PACKETS.split(' '));
        command
    };
    let wire = Wire::open(&pair.sender, "eth0");
    for (signal, sent, verdicts) in [(SIGKILL, 8, [8, 0]), (SIGTERM, 16, [10, 6])] {
        shaper.start_command(as_nobody(&shaper));
        wire.repeat(&Frame::default(), 8);
        assert_eq!(shaper.settled("default", sent), verdicts);
        shaper.stop(signal);
    }
    shaper.fails("status", 1, &["nothing is attached"]);
}

#[test]
#[ignore = "needs root"]
fn a_run_directory_serves_one_namespace_until_that_has_gone() {
    let (first, second) = (Pair::create(), Pair::create());
    let before = fingerprint(&second.receiver);
    let mut shaper = shaper(&second.receiver);
    let in_first = format!("--netns {}", first.receiver.name);
    let cure = format!("give {in_first}");
    shaper.start_command(shaper.command(&format!("{in_first} run eth0 {TEN_PACKETS}")));
    shaper.stop(SIGKILL);
    for line in ["status", "detach", "run eth0 --rate 1mbit"] {
        shaper.fails(line, 1, &[&cure]);
    }
    shaper.fails(&format!("{in_first} status"), 1, &["in force on eth0"]);
    assert_eq!(fingerprint(&second.receiver), before);

    drop(first);
    shaper.fails("status", 1, &["nothing is attached"]);
    shaper.start("eth0 --rate 1mbit");
    Wire::open(&second.sender, "eth0").repeat(&Frame::default(), 3);
    assert_eq!(shaper.settled("default", 3), [3, 0]);
    assert!(shaper.stop(SIGTERM).success());
    assert_eq!(fingerprint(&second.receiver), before);
}

#[test]
#[ignore = "needs root"]
fn with_no_way_to_pin_it_says_so_and_limits_all_the_same() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let mut setpriv = shaper.tool("setpriv");
    setpriv
        .args(["--bounding-set=-sys_admin", this_version(), "run", "eth0"])
        .args(TEN_PACKETS.split(' '));
    shaper.start_command(setpriv);
    assert!(shaper.log().contains("will not outlive"));
    pair.receiver.ip("link set eth0 mtu 1400");
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 12);
    assert_eq!(shaper.settled("default", 12), [10, 2]);
    assert!(stdout_of(shaper.output("status")).contains("do not outlive"));
}
