//! Limits, queue types and alarms, on both versions of RabbitMQ.

use std::process::Output;

use nix::sys::signal::SIGTERM;
use shaper_lab::{
    broker::{Broker, Version},
    net::stdout_of,
    shaper::{Shaper, expect_failure},
    wait_until,
};

use super::{RULE, fleet, fleet_status, host, node, wait_until_connected};
use crate::shaper;

const SETTINGS: &str = "node = 'a'\naccept_commands = true";

fn call(desk: &Shaper, line: &str) -> Output {
    fleet(desk, &format!("--timeout 60s --topic a --expect 1 {line}")).output().unwrap()
}

fn error_of(node: &Shaper, side: &str) -> String {
    fleet_status(node)[side]["error"].as_str().unwrap_or_default().into()
}

/// `further` has what only this version does.
fn check(version: Version, further: impl FnOnce(&Shaper)) {
    let mut broker = Broker::of(version);
    broker.start();
    let (desk, pair) = (shaper(&broker.namespace), host(&broker));
    let node = node(&pair, SETTINGS);
    wait_until_connected(&node);
    a_twin_gets_no_commands(&broker, &desk, &node);
    an_alarm_shows_and_holds_no_command_back(&broker, &desk, &node);
    a_large_policy_arrives(&desk, &node);
    further(&desk);
}

#[test]
#[ignore = "needs root"]
fn version_3() {
    check(Version::Three, |_| ());
}

#[test]
#[ignore = "needs root and RabbitMQ 4"]
fn version_4() {
    check(Version::Four, |desk| {
        let too_large = ["too large for the broker", "max_message_size"];
        expect_failure(&call(desk, "stats --json"), 1, &too_large);
        stdout_of(call(desk, "stats"));
        stdout_of(call(desk, "stats s7"));
        let nobody = fleet(desk, "--topic b status").output().unwrap();
        expect_failure(&nobody, 1, &["no node subscribes"]);
    });
}

fn a_twin_gets_no_commands(broker: &Broker, desk: &Shaper, first: &Shaper) {
    let pair = host(broker);
    let mut twin = node(&pair, SETTINGS);
    wait_until("it is refused", || error_of(&twin, "commands").contains("another node is named"));
    for rate in [2, 3, 4] {
        stdout_of(call(desk, &format!("set default --rate {rate}mbit")));
        assert!(first.ok("config").contains(&format!("{rate} Mbit/s")));
    }
    assert!(twin.ok("config").contains("1 Mbit/s") && twin.stop(SIGTERM).success());
}

fn an_alarm_shows_and_holds_no_command_back(broker: &Broker, desk: &Shaper, node: &Shaper) {
    broker.set_memory_alarm(true);
    let mut overheads = 1..1000;
    wait_until("the alarm shows", || {
        node.ok(&format!("set default --overhead {}", overheads.next().unwrap()));
        error_of(node, "events").contains("alarm")
    });
    assert!(node.ok("status").contains("low on memory"));
    expect_failure(&call(desk, "add late --dport 9 --action drop"), 1, &["not sent", "alarm"]);
    broker.set_memory_alarm(false);
    wait_until_connected(node);
    wait_until("the spool is empty", || fleet_status(node)["spooled"] == 0);
    stdout_of(call(desk, "add brief --dport 8 --action drop --for 1ms"));
    wait_until("that rule has ended", || node.log().contains("removed rule `brief`"));
    assert!(!node.log().contains("`late`"));
}

/// It is over 16 MiB, and so are its statistics.
fn a_large_policy_arrives(desk: &Shaper, node: &Shaper) {
    let rows = (0..30_000u32).map(|n| format!("s{n},10.0.{}.{},5mbit,1mbit\n", n >> 8, n & 0xff));
    desk.write("plans.csv", format!("name,addresses,download,upload\n{}", String::from_iter(rows)));
    desk.write("ban", format!("# {}\n", "-".repeat(998)).repeat(17_000) + "203.0.113.9");
    desk.write_policy(&format!(
        "[[rule]]\nname = 'ban'\nsrc_file = 'ban'\naction = 'drop'\n{RULE}\n[[subscribers]]\nfile = 'plans.csv'"
    ));
    stdout_of(call(desk, "apply policy.toml"));
    assert_eq!(node.json("stats")["rules"].as_array().unwrap().len(), 30_002);
}
