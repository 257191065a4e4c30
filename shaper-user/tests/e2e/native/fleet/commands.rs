use std::{fs, process::Output};

use futures_util::TryStreamExt;
use lapin::{BasicProperties, Connection};
use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value as Json, json};
use shaper_lab::{
    broker::Broker,
    frame::Frame,
    net::stdout_of,
    shaper::{Shaper, expect_failure},
    traffic::Wire,
    wait_until,
};

use super::{RULE, fleet, host, node, running_broker, wait_until_connected};
use crate::shaper;

fn call(desk: &Shaper, line: &str) -> Output {
    fleet(desk, &format!("--timeout 60s {line}")).output().unwrap()
}

fn rate(node: &Shaper) -> Json {
    node.request("GET", "/v1/status", "")["rules"][0]["rate"].take()
}

#[test]
#[ignore = "needs root"]
fn commands_go_by_topic_and_limit_real_packets() {
    let broker = running_broker();
    let (desk, pairs) = (shaper(&broker.namespace), [(); 3].map(|()| host(&broker)));
    let settings = [("eu.ams.edge1", "eu.#"), ("eu.ams.edge2", "eu.*"), ("us.edge1", "us")];
    let nodes = [0, 1, 2].map(|index| {
        let (name, topic) = settings[index];
        let lines =
            format!("node = '{name}'\nsubscribe = ['all', '{topic}']\naccept_commands = true");
        node(&pairs[index], &lines)
    });
    nodes.iter().for_each(wait_until_connected);
    let manual = include_str!("../../../../../docs/fleet.md").lines();
    for line in manual.filter_map(|line| line.strip_prefix("shaper fleet --topic")) {
        stdout_of(call(&desk, &format!("--topic {line}")));
    }
    assert_eq!(nodes.each_ref().map(rate), ["5 Mbit/s", "5 Mbit/s", "1 Mbit/s"]);

    stdout_of(call(&desk, "--topic eu --expect 1 set default --rate 1/hour --capacity 9"));
    stdout_of(call(&desk, "--topic us.edge1 --expect 1 set default --rate 1/hour --capacity 4"));
    for (pair, node) in pairs.iter().zip(&nodes) {
        Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 25);
        node.settled("default", 25);
    }
    let stats = stdout_of(call(&desk, "--topic all --expect 3 stats --json"));
    let stats: Json = serde_json::from_str(&stats).unwrap();
    let passed = |stats: &Json| stats["rules"][0]["passed"]["packets"].as_u64().unwrap();
    assert_eq!([0, 1, 2].map(|index| passed(&stats["nodes"][index]["answer"])), [10, 25, 5]);
    assert_eq!(passed(&stats["total"]), 40);

    desk.write("banned.txt", "203.0.113.0/24");
    desk.write("plans.csv", "name,addresses,download,upload\nann,192.0.2.7,5mbit,1mbit");
    let sections = "[[rule]]\nname = 'ban'\nsrc_file = 'banned.txt'\naction = 'drop'
        [[subscribers]]\nfile = 'plans.csv'";
    desk.write_policy(sections);
    stdout_of(call(&desk, "--topic all --expect 3 apply policy.toml"));
    assert!(nodes[2].ok("explain --src 203.0.113.9 --dst 192.0.2.2").contains("ban"));
    assert!(
        nodes[2].ok("config").contains("us.edge1") && nodes[2].rule("ann")["subscriber"] == true
    );
    for section in ["[daemon]\non_exit = 'keep'", "[fleet]\nnode = 'us.edge1'"] {
        desk.write_policy(&format!("{RULE}\n{section}"));
        let refusal = call(&desk, "--topic us --expect 1 apply policy.toml");
        expect_failure(&refusal, 1, &["us.edge1", "REFUSED", "leave that section out"]);
    }
    desk.write_policy("[fleet]\nnode = 'us.edge1'\nurl = 'amqp://node:secret@broker'");
    expect_failure(&call(&desk, "--topic us apply policy.toml"), 2, &["would get the password"]);
    expect_failure(&call(&desk, "--topic all --expect 3 remove bam"), 1, &["3 nodes refused"]);
    expect_failure(&call(&desk, "--topic asia status"), 1, &["no node subscribes to `asia`"]);
    assert!(nodes[0].log().contains("(by operator, over the fleet)"));
}

#[test]
#[ignore = "needs root"]
fn a_node_catches_up_in_order_and_one_that_is_cut_off_goes_back() {
    let broker = running_broker();
    let (desk, pair) = (shaper(&broker.namespace), host(&broker));
    let mut node = node(&pair, "node = 'a'\nsubscribe = ['all', 'old']");
    wait_until_connected(&node);
    expect_failure(&call(&desk, "--topic a --expect 1 status"), 1, &["accept_commands"]);
    node.stop(SIGTERM);

    for line in [
        "--topic all add extra --dport 53 --rate 1pps",
        "--topic a set extra --rate 2pps",
        "--topic old set default --rate 8mbit",
        "--topic all --expires 1ms set default --rate 9mbit",
    ] {
        let mut unanswered = fleet(&desk, &format!("--timeout 1s --expect 1 {line}"));
        expect_failure(&unanswered.output().unwrap(), 1, &["0 nodes of 1", "still gets it"]);
    }
    let policy = fs::read_to_string(node.path("policy.toml")).unwrap();
    let policy = policy.replace(", 'old']", "]\naccept_commands = true").replace("eth0", "*0");
    node.write("policy.toml", policy);
    node.start("--config policy.toml");
    stdout_of(call(&desk, "--topic a --expect 1 status"));
    let rules = node.json("status")["rules"].take();
    assert_eq!([&rules[0]["rate"], &rules[1]["rate"]], ["1 Mbit/s", "2 pps"]);

    let cut = "add cut --direction both --action drop --confirm-within 3s";
    let unanswered = fleet(&desk, &format!("--topic a --timeout 1s {cut}")).output().unwrap();
    expect_failure(&unanswered, 1, &["0 nodes"]);
    wait_until("the node goes back", || node.log().contains("not confirmed in time"));
    assert!(!stdout_of(call(&desk, "--topic a --expect 1 status --json")).contains("cut"));
}

/// Publishes as another program would, and gives the node's reply if one is asked for.
fn publish(broker: &Broker, user: &str, [exchange, key]: [&str; 2], text: &str) -> Json {
    let exchange = async {
        let connection = Connection::connect(&Broker::url("amqp", user), <_>::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(<_>::default()).await?;
        let (mut properties, mut replies) = (BasicProperties::default(), None);
        if user == "operator" {
            let inbox = channel.queue_declare("".into(), <_>::default(), <_>::default()).await?;
            properties = properties.with_reply_to(inbox.name().clone());
            let (inbox, tag) = (inbox.name().clone(), "".into());
            replies =
                Some(channel.basic_consume(inbox, tag, <_>::default(), <_>::default()).await?);
        }
        let (exchange, key, text) = (exchange.into(), key.into(), text.as_bytes());
        channel.basic_publish(exchange, key, <_>::default(), text, properties).await?.await?;
        let Some(mut replies) = replies else { return lapin::Result::Ok(Json::Null) };
        Ok(serde_json::from_slice(&replies.try_next().await?.unwrap().data).unwrap())
    };
    broker.namespace.within(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let patience = std::time::Duration::from_secs(60);
        runtime.block_on(async { tokio::time::timeout(patience, exchange).await }).unwrap().unwrap()
    })
}

#[test]
#[ignore = "needs root"]
fn a_repeat_is_not_carried_out_and_nothing_bad_blocks_the_queue() {
    let broker = running_broker();
    let pair = host(&broker);
    let mut node = node(&pair, "node = 'a'\nsubscribe = '#'\naccept_commands = true");
    wait_until_connected(&node);
    let send = |command: &Json| {
        publish(&broker, "operator", ["shaper.control", "a"], &command.to_string())
    };
    let set = |id: &str, fields: Json| {
        json!({
            "version": 1, "id": id, "expires": "2999-01-01T00:00:00Z",
            "method": "PATCH", "target": "/v1/rules/default", "body": fields.to_string(),
        })
    };
    let [first, second] =
        [("1", "2mbit"), ("2", "3mbit")].map(|(id, it)| set(id, json!({"rate": it})));
    assert_eq!([&first, &second].map(|it| send(it)["answer"]["changed"].take()), [true; 2]);
    node.ok("set default --rate 4mbit");
    node.stop(SIGKILL);
    node.start("--config policy.toml");
    assert_eq!(send(&first)["answer"]["changed"], false);
    // As if it had died after the change, and before it could write that down.
    node.stop(SIGKILL);
    fs::remove_file(node.path("data/fleet.redb")).unwrap();
    node.start("--config policy.toml");
    assert_eq!(send(&second)["answer"]["changed"], false);

    node.write("local.txt", "203.0.113.9");
    let with = |key: &str, value: Json| {
        let mut command = set(key, json!({"rate": "5mbit"}));
        command[key] = value;
        command
    };
    for (command, why) in [
        (json!("rubbish"), "no command"),
        (with("version", 2.into()), "version"),
        (with("expires", "2001-01-01T00:00:00Z".into()), "expired"),
        (with("target", "/v1/quotas/reset".into()), "not open"),
        (with("body", "{".into()), "JSON"),
        (set("list", json!({"src_file": node.path("local.txt")})), "lacks the text"),
    ] {
        let reply = send(&command);
        assert!(reply["error"].as_str().is_some_and(|error| error.contains(why)), "{reply}");
    }
    publish(
        &broker,
        "node",
        ["", "shaper.node.a"],
        &set("3", json!({"rate": "6mbit"})).to_string(),
    );
    assert_eq!(send(&set("4", json!({"overhead": 1})))["answer"]["changed"], true);
    assert_eq!(rate(&node), "4 Mbit/s");
}
