//! What the commands say, and what they refuse.

use std::{
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    process::Stdio,
};

use serde_json::json;
use shaper_lab::{
    frame::Frame,
    net::{Pair, Process, stdout_of},
    shaper::expect_failure,
    traffic::Wire,
    wait_until,
};

use crate::{TEN_PACKETS, shaper, started, this_version};

#[test]
#[ignore = "needs root"]
fn reports_tell_what_happened() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, &format!("eth0 --per src -v {TEN_PACKETS}"));
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::default().sized(74), 100);
    wire.repeat(&Frame::v6(), 2);
    shaper.settled("default", 102);

    let rule = &shaper.json("stats")["rules"][0];
    assert_eq!(
        (&rule["dropped"], &rule["reasons"]),
        (&json!({"packets": 90, "bytes": 6660}), &json!({"overflow": 90}))
    );
    let flows = shaper.json("flows --top 1")["flows"].take();
    assert_eq!(
        (&flows[0]["key"], &flows[0]["passed"]["packets"], &flows[1]),
        (&json!({"src": "192.0.2.1"}), &json!(10), &json!(null))
    );
    for (command, words) in [
        ("stats", "6.66 kB  overflow 90"),
        ("flows", "src 2001:db8::1"),
        ("status", "virtual device (veth)"),
    ] {
        assert!(shaper.ok(command).contains(words), "{}", shaper.ok(command));
    }
    for (src, verdict) in [("192.0.2.1", "drop"), ("192.0.2.9", "pass")] {
        let explanation = shaper.json(&format!("explain --src {src} --dst 192.0.2.2 --proto udp"));
        assert_eq!(
            (&explanation["rule"], &explanation["verdict"]),
            (&json!("default"), &json!(verdict))
        );
    }
    assert_eq!(
        (shaper.verdicts("default"), shaper.json("flows")["flows"].as_array().unwrap().len()),
        ([12, 90], 2)
    );

    let mut watch =
        Process::spawn(shaper.command("stats --watch --interval 10ms").stdout(Stdio::piped()));
    assert!(
        BufReader::new(watch.0.stdout.take().unwrap())
            .lines()
            .take(50)
            .any(|line| line.unwrap().contains("DROPPING"))
    );
    assert!(watch.0.wait().unwrap().success(), "a closed pipe is no failure");
    wait_until("the datapath reports", || {
        shaper.log().contains("dropped a proper packet of 74 bytes")
    });
    assert!(shaper.log().matches("dropped a").count() < 45);
}

#[test]
#[ignore = "needs root"]
fn mistakes_name_their_cause_and_cure() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    shaper.fails("run eth1 --rate 1mbit", 1, &["no interface `eth1`", "`eth0`"]);
    shaper.fails("run eth0 --rate -1mbit", 2, &["negative"]);
    shaper.fails("run eth0", 2, &["needs `rate`"]);
    shaper.fails("stats", 1, &["no daemon is running", "shaper run"]);
    shaper.fails("--netns no-such status", 1, &["ip netns"]);
    shaper.start("eth0 --rate 1mbit");
    shaper.fails("run eth0 --rate 1mbit", 1, &["running already"]);
    shaper.fails("detach", 1, &["running already"]);
    shaper.fails("set defualt --rate 2mbit", 2, &["did you mean `default`"]);
    shaper.fails("set default --capacity 10", 2, &["64kB"]);
    assert_eq!(shaper.socket().metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
#[ignore = "needs root"]
fn each_missing_capability_is_named() {
    let pair = Pair::create();
    let shaper = shaper(&pair.receiver);
    for (capability, name) in
        [("bpf", "CAP_BPF"), ("net_admin", "CAP_NET_ADMIN"), ("perfmon", "CAP_PERFMON")]
    {
        for command in ["run eth0 --rate 1mbit", "doctor"] {
            let mut setpriv = shaper.tool("setpriv");
            setpriv
                .arg(format!("--bounding-set=-sys_admin,-{capability}"))
                .arg(this_version())
                .args(command.split(' '));
            expect_failure(&setpriv.output().unwrap(), 1, &[&format!("grant it {name}")]);
        }
    }
    assert_eq!(shaper.json("doctor eth0")["ok"], true);
}

#[test]
#[ignore = "needs root"]
fn namespaces_side_by_side_have_daemons_of_their_own() {
    let pair = Pair::create();
    let in_own_mounts = |host: &shaper_lab::net::Namespace, line: &str| {
        let mut command = std::process::Command::new("ip");
        command.args(["netns", "exec", &host.name, this_version()]).args(line.split(' '));
        command
    };
    let hosts = [(&pair.sender, "1 Mbit/s"), (&pair.receiver, "2 Mbit/s")];
    let daemons = hosts.map(|(host, rate)| {
        Process::spawn(in_own_mounts(host, "run eth0 --rate").arg(rate).stderr(Stdio::piped()))
    });
    for ((host, rate), mut daemon) in hosts.into_iter().zip(daemons) {
        let mut log = BufReader::new(daemon.0.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(log.next().unwrap().contains("will not outlive"));
        assert!(log.any(|line| line.contains("ready")));
        let by_flag = std::process::Command::new(this_version())
            .args(["--netns", &host.name, "config"])
            .output();
        let configs = [in_own_mounts(host, "config").output(), by_flag];
        daemon.signal(nix::sys::signal::SIGTERM);
        assert!(daemon.0.wait().unwrap().success());
        assert!(configs.into_iter().all(|config| stdout_of(config.unwrap()).contains(rate)));
    }
}
