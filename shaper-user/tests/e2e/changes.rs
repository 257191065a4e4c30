//! Live changes.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use nix::sys::signal::{SIGHUP, SIGKILL};
use serde_json::json;
use shaper_lab::{
    frame::Frame,
    net::Pair,
    shaper::Shaper,
    traffic::{Wire, pace},
    wait_until,
};

use crate::{fingerprint, shaper, started, started_with};

fn rate(shaper: &Shaper) -> String {
    shaper.request("GET", "/v1/status", "")["rules"][0]["rate"].as_str().unwrap().into()
}

#[test]
#[ignore = "needs root"]
fn changing_one_rule_leaves_the_others_alone() {
    let pair = Pair::create();
    let rules = "[[rule]]\nname = 'a'\ndport = 1\nrate = '1mbit'
                 [[rule]]\nname = 'roomy'\ndport = 2\nrate = '1gbit'
                 [[rule]]\nname = 'full'\ndport = 3\nrate = '1/hour'\ncapacity = 9";
    let shaper = started_with(&pair.receiver, rules);
    let (wire, is_done) = (Wire::open(&pair.sender, "eth0"), AtomicBool::new(false));
    let sent = thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let frames = [1, 2, 3].map(|port| Frame::default().to_port(port).bytes());
            let burst = |_| {
                pace(1000.0, Duration::from_millis(100), |_| {
                    frames.iter().for_each(|it| wire.send(it))
                })
                .packets
            };
            (0..900).take_while(|_| !is_done.load(Relaxed)).map(burst).sum()
        });
        for round in 2..102 {
            shaper.request(
                "PATCH",
                "/v1/rules/a",
                &json!({"rate": format!("{round}mbit")}).to_string(),
            );
            // A rule ahead of the others moves them.
            match round % 10 {
                2 => drop(shaper.request(
                    "PUT",
                    "/v1/rules/new?before=a",
                    r#"{"dport": 9, "action": "drop"}"#,
                )),
                7 => drop(shaper.request("DELETE", "/v1/rules/new", "")),
                _ => {}
            }
        }
        is_done.store(true, Relaxed);
        traffic.join().unwrap()
    });
    shaper.settled("a", sent);
    assert_eq!(
        [shaper.settled("roomy", sent), shaper.settled("full", sent)],
        [[sent, 0], [10, sent - 10]]
    );
}

#[test]
#[ignore = "needs root"]
fn changes_say_what_they_do_and_can_undo_themselves() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --leak-rate 1mbit");
    assert_eq!(shaper.json("set default --rate 1000kbit")["changed"], false);
    assert!(shaper.ok("set default --rate 2mbit --dry-run").contains("rate 1 Mbit/s → 2 Mbit/s"));
    assert_eq!(rate(&shaper), "1 Mbit/s");
    for flag in ["--for", "--confirm-within"] {
        assert_eq!(shaper.json(&format!("set default --rate 2mbit {flag} 300ms"))["changed"], true);
        wait_until("it is undone", || rate(&shaper) == "1 Mbit/s");
    }
    shaper.fails("confirm", 1, &["too late"]);
    shaper.ok("set default --rate 3mbit --burst 9kB --observe --confirm-within 1h");
    assert_eq!(
        [shaper.json("confirm")["changed"].take(), shaper.json("confirm")["changed"].take()],
        [true, false]
    );
    shaper.ok("set default --no-observe --unset capacity");
    assert_eq!(
        shaper.json("config")["rule"],
        json!([{"name": "default", "rate": "3 Mbit/s", "observe": false}])
    );

    let name = "a/b?\"\u{1b}[2J%20é\u{202e}";
    shaper.write("list", "192.0.2.1");
    shaper.ok(&format!("add {name} --src-file list --action drop"));
    assert_eq!(shaper.json("stats")["rules"][0]["name"], name);
    let reports =
        ["stats", "status", "config"].map(|it| shaper.ok(it) + &shaper.ok(&format!("--json {it}")));
    assert!(!(reports.concat() + &shaper.log()).contains(['\u{1b}', '\u{202e}']));
    shaper.write("printed.toml", shaper.ok("config"));
    assert_eq!(shaper.json("apply printed.toml")["changed"], false);
    shaper.ok(&format!("remove {name}"));
}

#[test]
#[ignore = "needs root"]
fn a_rule_for_a_time_outlives_a_crash_and_then_ends() {
    let pair = Pair::create();
    let flags = "eth0 --proto udp --rate 1gbit";
    let mut shaper = started(&pair.receiver, flags);
    let add = |lasts: &str| format!("add ban --proto udp --action drop --for {lasts}");
    assert_eq!(shaper.json(&add("1h"))["changes"][1], "this lasts for 1 h");
    shaper.stop(SIGKILL);
    shaper.start(flags);
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::default(), 3);
    assert_eq!(shaper.settled("ban", 3), [0, 3]);
    let temporary = shaper.json("status")["temporary"][0].take();
    assert!(temporary["rule"] == "ban" && temporary["seconds_left"].as_f64() < Some(3600.0));

    assert_eq!(shaper.json(&add("100ms"))["changes"], json!(["this lasts for 100 ms"]));
    wait_until("it has ended", || !shaper.ok("config").contains("ban"));
    wire.repeat(&Frame::default(), 3);
    assert_eq!(shaper.settled("default", 3), [3, 0]);
    shaper.stop(SIGKILL);
    shaper.start(flags);
    assert!(!shaper.ok("config").contains("ban"));
}

#[test]
#[ignore = "needs root"]
fn subscribers_are_limited_changed_and_read_again() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    shaper.write(
        "plans.csv",
        "\u{feff}name;addresses;download;upload\r\nann;10.0.0.1;1/hour;1/hour\r\n",
    );
    shaper.start_with("[[subscribers]]\nfile = 'plans.csv'\ncapacity = 9");
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::from_source(1), 20);
    assert_eq!(shaper.settled("ann", 20), [10, 10]);
    assert!(shaper.json("set ann --unset download")["warnings"].to_string().contains("plans.csv"));
    shaper.ok("set ann --download 1Mpps");
    wire.repeat(&Frame::from_source(1), 20);
    shaper.ok("set ann --upload 1Mpps --capacity 99");
    wire.repeat(&Frame::from_source(1), 20);
    assert_eq!(shaper.settled("ann", 60), [30, 30]);

    shaper.write("plans.csv", "name,addresses,download,upload\nbob,10.0.0.2,1mbit,fast");
    shaper.daemon.as_ref().unwrap().signal(SIGHUP);
    wait_until("the fault is logged", || shaper.log().contains("stays as it was"));
    shaper.write(
        "plans.csv",
        "name,addresses,download,upload\nbob,10.0.0.2,1pps,1pps\nann,10.0.0.1,1pps,1pps",
    );
    shaper.daemon.as_ref().unwrap().signal(SIGHUP);
    wait_until("the file is read", || shaper.log().contains("read the policy again"));
    assert_eq!([shaper.verdicts("ann"), shaper.verdicts("bob")], [[30, 30], [0, 0]]);
}

#[test]
#[ignore = "needs root"]
fn a_change_that_fails_leaves_everything_as_it_was() {
    let pair = Pair::create();
    pair.receiver.ip("link add br0 type bridge");
    let shaper = started_with(
        &pair.receiver,
        "[[rule]]\nname = 'a'\nproto = 'udp'\nper = 'interface'\nrate = '1/hour'\ncapacity = 9",
    );
    let before = (shaper.ok("config"), fingerprint(&pair.receiver));
    shaper.write_policy("hook = 'xdp'\n[[interface]]\nname = 'br0'\nhook = 'xdp'");
    shaper.fails("apply policy.toml", 1, &["br0", "no XDP"]);
    shaper.write("policy.toml", "[[interface]]\nname = 'br0'\nhook = 'xdp'");
    shaper.fails("apply policy.toml", 1, &["br0", "no XDP"]);
    shaper.write_policy("[daemon]\nmax_flows = 64");
    shaper.fails("apply policy.toml", 2, &["restart"]);
    assert_eq!((shaper.ok("config"), fingerprint(&pair.receiver)), before);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 12);
    assert_eq!(shaper.settled("a", 12), [10, 2]);
    assert_eq!(shaper.json("flows")["flows"][0]["key"], json!({"interface": "eth0"}));
}

#[test]
#[ignore = "needs root"]
fn the_hook_can_change_live() {
    let pair = Pair::create();
    let rule = "[[rule]]\nname = 'a'\nproto = 'udp'\nrate = '1/hour'\ncapacity = 100";
    let shaper = started_with(&pair.receiver, rule);
    for (hook, round) in ["xdp", "xdp-generic", "xdp", "tc"].into_iter().zip(1..) {
        shaper.write_policy(&format!("hook = '{hook}'\n{rule}"));
        shaper.ok("apply policy.toml");
        Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 5);
        assert_eq!(shaper.settled("a", 5 * round), [5 * round, 0]);
    }
}
