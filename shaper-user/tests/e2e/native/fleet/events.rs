use std::{
    fs::{self, File},
    io::Write,
    process::Stdio,
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::signal::{SIGKILL, SIGTERM},
};
use serde_json::Value as Json;
use shaper_lab::{broker::Broker, net::Process, shaper::Shaper, wait_until};

use super::{fleet, fleet_status, host, node, running_broker, wait_until_connected};
use crate::shaper;

fn follow_into(desk: &Shaper, name: &str, arguments: &str, stdout: impl Into<Stdio>) -> Process {
    let log = desk.path(&format!("{name}.log"));
    let mut command = fleet(desk, &format!("events --json {arguments}"));
    let follower = Process::spawn(command.stdout(stdout).stderr(File::create(&log).unwrap()));
    wait_until("it follows", || fs::read_to_string(&log).unwrap().contains("following"));
    follower
}

fn follow(desk: &Shaper, name: &str, arguments: &str) -> Process {
    follow_into(desk, name, arguments, File::create(desk.path(name)).unwrap())
}

fn events(desk: &Shaper, name: &str) -> Vec<Json> {
    let text = fs::read_to_string(desk.path(name)).unwrap();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Makes an event that [`numbers`] finds.
fn change(node: &Shaper, number: u32) {
    node.request("PATCH", "/v1/rules/default", &format!("{{\"overhead\": {number}}}"));
}

fn numbers(desk: &Shaper, name: &str) -> Vec<u32> {
    let number = |event: &Json| event["changes"][0].as_str()?.rsplit(' ').next()?.parse().ok();
    events(desk, name).iter().filter_map(number).collect()
}

#[test]
#[ignore = "needs root"]
fn no_event_is_lost_or_overtaken_when_broker_and_daemon_die() {
    let mut broker = running_broker();
    let (office, pair) = (host(&broker), host(&broker));
    let desk = shaper(&office.receiver);
    let _archive = follow(&desk, "archive", "--queue archive");
    let mut node = node(&pair, "node = 'eu.a'");
    wait_until_connected(&node);
    (1..=60).for_each(|number| change(&node, number));
    broker.kill();
    (61..=80).for_each(|number| change(&node, number));
    node.stop(SIGTERM);
    node.start("--config policy.toml");
    wait_until("the spool is open", || fleet_status(&node)["spooled"].as_u64() > Some(20));
    let spooled = fleet_status(&node)["spooled"].as_u64().unwrap();
    (81..=100).for_each(|number| change(&node, number));
    wait_until("all is spooled", || fleet_status(&node)["spooled"].as_u64() >= Some(spooled + 20));
    node.stop(SIGKILL);
    node.start("--config policy.toml");

    broker.start();
    wait_until("the last event has come", || numbers(&desk, "archive").contains(&100));
    assert_eq!(numbers(&desk, "archive"), Vec::from_iter(1..=100));
    let first = &events(&desk, "archive")[0];
    assert_eq!([&first["node"], &first["kind"]], ["eu.a", "interface_added"]);
    wait_until("the spool is empty", || fleet_status(&node)["spooled"] == 0);
}

#[test]
#[ignore = "needs root"]
fn patterns_choose_and_what_a_reader_has_not_written_goes_to_another() {
    let broker = running_broker();
    let (desk, pairs) = (shaper(&broker.namespace), [(); 2].map(|()| host(&broker)));
    let (_unread, mut full) = std::io::pipe().unwrap();
    let room = fcntl(&full, FcntlArg::F_GETPIPE_SZ).unwrap();
    full.write_all(&vec![0; room as usize]).unwrap();
    let shared = "#.policy_changed --queue archive";
    let (stuck, _other) =
        (follow_into(&desk, "stuck", shared, full), follow(&desk, "other", shared));
    let _us = follow(&desk, "us", "us.*.*");
    let nodes = [node(&pairs[0], "node = 'eu.a'"), node(&pairs[1], "node = 'us.a'")];
    (1..=6).for_each(|number| change(&nodes[number as usize / 6], number));

    wait_until("all but one are written", || numbers(&desk, "other").len() == 5);
    drop(stuck);
    wait_until("that one is too", || numbers(&desk, "other").len() == 6);
    wait_until("the pattern's event has come", || numbers(&desk, "us").contains(&6));
    assert!(events(&desk, "us").iter().all(|event| event["node"] == "us.a"));
}

#[test]
#[ignore = "needs root"]
fn with_no_broker_the_spool_overflows_and_nothing_else_suffers() {
    let broker = Broker::create();
    let pair = host(&broker);
    let mut node = node(&pair, "node = 'a'\nmax_spooled_events = 5");
    (1..=20).for_each(|number| change(&node, number));
    wait_until("the loss is counted", || fleet_status(&node)["overflowed"] == 16);
    let metrics = pair
        .receiver
        .run(&format!("curl -s --unix-socket {} shaper/metrics", node.socket().display()));
    assert!(metrics.contains("shaper_fleet_spooled_events 5"));
    assert!(node.stop(SIGTERM).success());

    node.write("data/fleet.redb", "damaged");
    node.start("--config policy.toml");
    crate::expect_missing(&node, &["spool"]);
    change(&node, 21);
    assert!(node.stop(SIGTERM).success());
    assert_eq!(fs::read(node.path("data/fleet.redb")).unwrap(), b"damaged");
}
