//! Nodes and operators of both ages around one broker.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Output},
};

use nix::sys::signal::{SIGTERM, SIGUSR2};
use serde_json::Value as Json;
use shaper_lab::{
    broker::Broker,
    frame::Frame,
    net::{Pair, Process, stdout_of},
    shaper::{Shaper, expect_failure},
    traffic::Wire,
    wait_until,
};

use super::{release, released};
use crate::{shaper, this_version};

const RULE: &str = "[[rule]]\nname = 'default'\nproto = 'udp'\nrate = '1mbit'";

fn join(broker: &Broker, node: &mut Shaper, name: &str) {
    broker.connect(node.namespace);
    let url = Broker::url("amqp", "node");
    node.start_with(&format!(
        "{RULE}\n[fleet]\nurl = '{url}'\nnode = '{name}'\naccept_commands = true"
    ));
    wait_until("the node is connected", || status(node)["commands"]["connected"] == true);
}

fn status(node: &Shaper) -> Json {
    node.request("GET", "/v1/status", "")["fleet"].take()
}

fn fleet(desk: &Shaper, line: &str) -> Command {
    let mut command = desk.command(&format!("fleet {line}"));
    command.env("SHAPER_FLEET_URL", Broker::url("amqp", "operator"));
    command
}

fn call_both(desk: &Shaper, line: &str) -> Output {
    fleet(desk, &format!("--topic all --expect 2 --timeout 60s {line}")).output().unwrap()
}

fn follow(desk: &Shaper) -> Process {
    let [stdout, stderr] = ["events", "log"].map(|name| File::create(desk.path(name)).unwrap());
    let follower = Process::spawn(fleet(desk, "events --json").stdout(stdout).stderr(stderr));
    wait_until("it follows", || desk.log().contains("following"));
    follower
}

/// The changes of one node that `desk` has heard of.
fn changes(desk: &Shaper, node: &str) -> Vec<String> {
    let text = fs::read_to_string(desk.path("events")).unwrap();
    let events = text.lines().filter_map(|line| serde_json::from_str::<Json>(line).ok());
    let own = events.filter(|event| event["node"] == node);
    own.filter_map(|event| event["changes"][0].as_str().map(String::from)).collect()
}

#[test]
#[ignore = "needs root"]
fn either_operator_commands_and_follows_both_nodes() {
    let mut broker = Broker::create();
    broker.start();
    let pairs = [(); 2].map(|()| Pair::create());
    let mut nodes = [released(&pairs[0].receiver), shaper(&pairs[1].receiver)];
    join(&broker, &mut nodes[0], "old");
    join(&broker, &mut nodes[1], "new");
    let desks = [released(&broker.namespace), shaper(&broker.namespace)];

    for (desk, rule) in desks.iter().zip(["first", "second"]) {
        let _follower = follow(desk);
        desk.write("banned.txt", "203.0.113.0/24");
        desk.write_policy("[[rule]]\nname = 'ban'\nsrc_file = 'banned.txt'\naction = 'drop'");
        for line in [
            "apply policy.toml",
            &format!("add {rule} --proto udp --rate 1mbit --confirm-within 1h"),
            "confirm",
            &format!("set {rule} --rate 1/hour --capacity 9 --for 1h"),
            "remove ban",
            &format!("add brief-{rule} --dport 9 --action drop --for 1h"),
            "ban 203.0.113.9 --for 1h",
            "bans",
            "unban 203.0.113.9",
            "status",
            "stats",
        ] {
            stdout_of(call_both(desk, line));
        }
        for (pair, node) in pairs.iter().zip(&nodes) {
            Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 12);
            assert_eq!(node.settled(rule, 12), [10, 2]);
        }
        let stats: Json =
            serde_json::from_str(&stdout_of(call_both(desk, "stats --json"))).unwrap();
        let mut rules = stats["total"]["rules"].as_array().unwrap().iter();
        assert_eq!(rules.find(|it| it["name"] == rule).unwrap()["passed"]["packets"], 20);
        expect_failure(&call_both(desk, "remove ban"), 1, &["2 nodes refused"]);
        wait_until("both nodes are heard", || {
            ["old", "new"].iter().all(|node| changes(desk, node).len() >= 4)
        });
    }
}

#[test]
#[ignore = "needs root"]
fn nodes_of_both_ages_share_their_bans() {
    let mut broker = Broker::create();
    broker.start();
    let pairs = [(); 2].map(|()| Pair::create());
    let mut nodes = [released(&pairs[0].receiver), shaper(&pairs[1].receiver)];
    let trap = "[[rule]]\nname = 'trap'\naction = 'drop'\nproto = 'udp'\nban_after = '1/s'";
    for (node, name) in nodes.iter_mut().zip(["old", "new"]) {
        broker.connect(node.namespace);
        let url = Broker::url("amqp", "node");
        node.start_with(&format!(
            "{trap}\n[fleet]\nurl = '{url}'\nnode = '{name}'\nshare_bans = true"
        ));
        wait_until("it shares bans", || status(node)["bans"]["connected"] == true);
    }
    for (pair, source) in pairs.iter().zip(1..) {
        Wire::open(&pair.sender, "eth0").repeat(&Frame::from_source(source), 1);
    }
    for ((pair, node), source) in pairs.iter().zip(&nodes).zip([2, 1]) {
        wait_until("it has both", || node.json("bans")["ban_count"] == 2);
        Wire::open(&pair.sender, "eth0").repeat(&Frame::from_source(source), 1);
        wait_until("the other's ban drops", || node.json("stats")["banned"]["packets"] == 1);
    }
}

#[test]
#[ignore = "needs root"]
fn the_spool_and_the_queue_of_a_node_outlast_its_upgrade() {
    upgrade_with_a_spool_and_a_queue(&release());
}

pub fn upgrade_with_a_spool_and_a_queue(old: &Path) {
    let mut broker = Broker::create();
    broker.start();
    let pairs = [(); 2].map(|()| Pair::create());
    let mut nodes = pairs.each_ref().map(|pair| Shaper::new(old, &pair.receiver));
    let stops = [("kept", SIGUSR2), ("stopped", SIGTERM)];
    nodes.iter_mut().zip(stops).for_each(|(node, (name, _))| join(&broker, node, name));

    broker.kill();
    for (node, (_, signal)) in nodes.iter_mut().zip(stops) {
        (1..=5).for_each(|bytes| drop(node.ok(&format!("set default --overhead {bytes}"))));
        wait_until("all is spooled", || status(node)["spooled"].as_u64() >= Some(5));
        assert!(node.stop(signal).success());
    }
    broker.start();
    let desk = Shaper::new(old, &broker.namespace);
    let _follower = follow(&desk);
    let mut unanswered =
        fleet(&desk, "--topic all --expect 2 --timeout 1s set default --overhead 6");
    expect_failure(&unanswered.output().unwrap(), 1, &["still gets it"]);

    for (node, (name, _)) in nodes.iter_mut().zip(stops) {
        node.program = this_version().into();
        node.start("--config policy.toml");
        wait_until("the last event has come", || changes(&desk, name).len() >= 6);
        let last_words = changes(&desk, name).into_iter().map(|it| it.chars().last().unwrap());
        assert_eq!(String::from_iter(last_words), "123456");
    }
}
