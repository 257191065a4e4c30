//! Real daemons around a real broker.

mod bans;
mod brokers;
mod commands;
mod events;
mod shares;
mod subscribers;

use std::{fs, process::Command};

use shaper_lab::{
    broker::{ADDRESS, Broker},
    net::Pair,
    shaper::{Shaper, expect_failure},
    wait_until,
};

use crate::shaper;

const RULE: &str = "[[rule]]\nname = 'default'\nproto = 'udp'\nrate = '1mbit'";

fn running_broker() -> Broker {
    let mut broker = Broker::create();
    broker.start();
    broker
}

fn host(broker: &Broker) -> Pair {
    let pair = Pair::create();
    broker.connect(&pair.receiver);
    pair
}

/// Starts a daemon with these lines in its `[fleet]`, beside a URL.
fn node<'a>(pair: &'a Pair, lines: &str) -> Shaper<'a> {
    let mut node = shaper(&pair.receiver);
    node.start_with(&format!("{RULE}\n[fleet]\nurl = '{}'\n{lines}", Broker::url("amqp", "node")));
    node
}

fn fleet_status(node: &Shaper) -> serde_json::Value {
    node.request("GET", "/v1/status", "")["fleet"].take()
}

#[track_caller]
fn wait_until_connected(node: &Shaper) {
    wait_until("the node is connected", || {
        ["events", "commands"].iter().all(|it| fleet_status(node)[it]["connected"] == true)
    });
}

/// `shaper fleet` as the operator, from the folder and namespace of `desk`.
fn fleet(desk: &Shaper, line: &str) -> Command {
    let mut command = desk.command(&format!("fleet {line}"));
    command.env("SHAPER_FLEET_URL", Broker::url("amqp", "operator"));
    command
}

#[test]
#[ignore = "needs root"]
fn tls_verifies_the_broker_and_no_password_shows() {
    let broker = running_broker();
    let pair = host(&broker);
    let (mut node, ca) = (shaper(&pair.receiver), broker.path("ca.pem").display().to_string());
    let policy = |url: &str, more: &str| {
        format!("{RULE}\n[fleet]\nnode = 'a'\naccept_commands = true\nurl = '{url}'\n{more}")
    };
    let (url, trust) = (Broker::url("amqps", "node"), format!("ca_file = '{ca}'"));
    for (policy, why) in
        [(policy(&url, ""), "UnknownIssuer"), (policy(&url.replace("word", "x"), &trust), "ACCESS")]
    {
        node.start_with(&policy);
        wait_until(why, || node.ok("status").contains(why));
        node.ok("set default --rate 2mbit");
        node.stop(nix::sys::signal::SIGTERM);
    }
    node.write_policy(&policy(&url, &trust));
    node.start("-v --config policy.toml");
    wait_until_connected(&node);

    let call = |url: &str| format!("fleet --url {url} --topic a --expect 1 status");
    let url = Broker::url("amqps", "operator");
    let mut said = node.ok(&format!("{} --ca-file {ca}", call(&url)));
    let desk = shaper(&broker.namespace);
    for (line, status, why) in [
        (call(&url), 1, "UnknownIssuer"),
        (
            format!("{} --ca-file {ca}", call(&url.replace(ADDRESS, "127.0.0.1"))),
            1,
            "not valid for",
        ),
        (call(&url.replace("%2F", "/")), 2, "%2F"),
        (call(&format!("{url}:9")), 1, "refused"),
    ] {
        let output = desk.output(&line);
        expect_failure(&output, status, &[why]);
        said += &String::from_utf8_lossy(&output.stderr);
    }

    node.write("printed.toml", node.ok("config"));
    assert_eq!(node.json("apply printed.toml")["changed"], false);
    node.write_policy(&policy(&Broker::url("amqps", "node").replace("word", "new"), &trust));
    node.fails("apply policy.toml", 2, &["[fleet]", "restart"]);
    said.extend(["config", "--json config", "status", "--json status"].map(|line| node.ok(line)));
    said += &(node.log() + &fs::read_to_string(node.path("run/state/policy.json")).unwrap());
    assert!(!said.contains("s3cret"), "{said}");
}
