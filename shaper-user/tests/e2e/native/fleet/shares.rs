//! One limit for many daemons.

use std::fs;

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value as Json, json};
use shaper_lab::{
    broker::{Broker, Version},
    clock::WallClock,
    fleet::{Hosts, Window, policy, shared_pool, wait_until_joined},
    net::stdout_of,
    shaper::{Shaper, expect_failure},
    wait_until,
};

use super::{fleet, fleet_status, running_broker};
use crate::{shaper, started_with};

fn start(hosts: &Hosts, count: usize) -> Vec<Shaper<'_>> {
    (0..count).map(|node| started_with(&hosts.pairs[node].receiver, &policy(node))).collect()
}

/// Watches until the total is within its band and `condition` holds. Beyond the pool's burst, it may
/// never be above the band.
#[track_caller]
fn wait_for(hosts: &Hosts, what: &str, condition: impl Fn(&Window) -> bool) {
    let (mut seconds, mut passed) = (0.0, 0.0);
    wait_until(what, || {
        let window = hosts.watch(2.0);
        println!("{what}: {:.3}", window.total());
        (seconds, passed) = (seconds + window.seconds, passed + window.total() * window.seconds);
        assert!(passed <= 1.05 * seconds + 0.75, "{what}: {window:?}");
        (0.9..=1.05).contains(&window.total()) && condition(&window)
    });
}

#[track_caller]
fn wait_for_equal_parts(hosts: &Hosts, what: &str, count: usize) {
    hosts.demand(|node| if node < count { 2.0 / count as f64 } else { 0.0 });
    wait_for(hosts, what, |it| {
        it.passed[..count].iter().all(|passed| *passed > 0.8 / count as f64)
    });
}

#[track_caller]
fn give_all_to(hosts: &Hosts, busy: usize) {
    hosts.demand(|node| if node == busy { 1.5 } else { 0.0 });
    wait_for(hosts, "one node has it all", |_| true);
}

fn tree(desk: &Shaper, nodes: usize) -> Json {
    let output = fleet(desk, &format!("tree --json --expect {nodes} --timeout 60s")).output();
    serde_json::from_str::<Json>(&stdout_of(output.unwrap())).unwrap()["pools"][0].take()
}

#[test]
#[ignore = "needs root"]
fn twenty_daemons_hold_one_limit_through_faults() {
    let mut broker = running_broker();
    let hosts = Hosts::around(&broker, 21);
    let mut nodes = start(&hosts, 18);
    for (node, time) in [(18, "2001-01-01 00:00:00"), (19, "2035-01-01 00:00:00")] {
        let daemon = nodes.push_mut(shaper(&hosts.pairs[node].receiver));
        daemon.write_policy(&policy(node));
        WallClock::new(daemon, time).start(daemon, "--config policy.toml");
    }
    wait_until_joined(&nodes);
    hosts.flow_during(|| {
        give_all_to(&hosts, 18);
        hosts.demand(|node| if node == 19 { 1.5 } else { 0.03 * f64::from(node < 10) });
        wait_for(&hosts, "light nodes lose nothing", |it| it.passed[..10] == it.sent[..10]);
        let pool = tree(&shaper(&broker.namespace), 20);
        let mut listed = pool["nodes"].as_array().unwrap().iter();
        let busy = listed.find(|it| it["node"] == "n19").unwrap();
        let [demand, part] =
            ["demand", "part"].map(|it| busy[it]["bytes_per_second"].as_f64().unwrap());
        assert!(demand > part && part > 2_500_000.0 / 20.0, "{pool}");

        give_all_to(&hosts, 0);
        nodes[0].stop(SIGKILL);
        wait_for_equal_parts(&hosts, "a daemon is dead", 20);
        wait_until("its part is stale", || nodes[1].ok("status").contains("parts of n0 are stale"));
        nodes[0].start("--config policy.toml");

        give_all_to(&hosts, 1);
        (0..5).for_each(|node| hosts.cut_off(node, true));
        wait_for_equal_parts(&hosts, "five are cut off", 20);
        wait_until("they know it", || nodes[..5].iter().all(|it| shared_pool(it)["stale"] == true));
        nodes.push(started_with(&hosts.pairs[20].receiver, &policy(20)));
        wait_for_equal_parts(&hosts, "a node joins meanwhile", 21);
        (0..5).for_each(|node| hosts.cut_off(node, false));
        wait_until_joined(&nodes);

        give_all_to(&hosts, 2);
        broker.kill();
        wait_for_equal_parts(&hosts, "the broker is down", 21);
        wait_until("the status tells", || nodes[2].ok("status").contains("which is stale"));
        assert!(nodes[3].stop(SIGTERM).success());
        nodes[3].start("--config policy.toml");
        wait_for_equal_parts(&hosts, "a node has restarted without it", 21);
        broker.start();
        give_all_to(&hosts, 3);
    });
}

#[test]
#[ignore = "needs root"]
fn a_connection_that_was_given_up_while_it_asked_for_loans_takes_none() {
    let broker = running_broker();
    let hosts = Hosts::around(&broker, 3);
    let nodes = start(&hosts, 3);
    wait_until_joined(&nodes);
    hosts.flow_during(|| {
        give_all_to(&hosts, 0);
        give_all_to(&hosts, 1);
        hosts.cut_off(0, true);
        hosts.demand(|node| if node == 0 { 1.5 } else { 0.0 });
        wait_until("it gives up", || nodes[0].log().contains("heartbeats do not come back"));
        hosts.cut_off(0, false);
        wait_until_joined(&nodes);
        // The old connection's request is resent with a backoff.
        hosts.watch(8.0);
        give_all_to(&hosts, 1);
    });
}

#[test]
#[ignore = "needs root and RabbitMQ 4"]
fn nodes_come_disagree_and_go_on_version_4() {
    let mut broker = Broker::of(Version::Four);
    let hosts = Hosts::around(&broker, 3);
    let mut nodes = start(&hosts, 3);
    wait_until("it has a newcomer's part", || {
        shared_pool(&nodes[0])["part"] == json!({"bytes_per_second": 78_125.0})
    });
    broker.start();
    wait_until_joined(&nodes);
    let desk = shaper(&broker.namespace);
    let forget =
        |node: &str| fleet(&desk, &format!("forget {node} --timeout 60s")).output().unwrap();
    hosts.flow_during(|| {
        nodes[0].ok("set tenant --rate 60mbit");
        give_all_to(&hosts, 0);
        for node in &nodes {
            wait_until("each says so", || {
                node.ok("status").contains("the lowest, 20.0 Mbit/s, holds")
            });
        }
        assert!(
            stdout_of(fleet(&desk, "tree --expect 3 --timeout 60s").output().unwrap())
                .contains("has 60.0 Mbit/s")
        );
        nodes[0].ok("set tenant --rate 20mbit");

        expect_failure(&forget("n1"), 1, &["is running"]);
        nodes[1].stop(SIGKILL);
        nodes[1].ok("detach");
        wait_until("it is silent", || tree(&desk, 2)["nodes"][1]["stale"] == true);
        stdout_of(forget("n1"));
        assert!(nodes[2].stop(SIGTERM).success());
        wait_until_joined(&nodes[..1]);
        give_all_to(&hosts, 0);
    });
    assert_eq!(fleet_status(&nodes[0])["accept_commands"], false);

    nodes[0].stop(SIGKILL);
    let saved = nodes[0].path("data/shares.redb");
    fs::write(&saved, vec![7; fs::read(&saved).unwrap().len()]).unwrap();
    nodes[0].start("--config policy.toml");
    crate::expect_missing(&nodes[0], &["shares"]);
    wait_until_joined(&nodes[..1]);
    fs::remove_file(saved).unwrap();
    crate::expect_missing(&nodes[0], &[]);
}

#[test]
#[ignore = "needs root"]
fn only_a_node_of_a_fleet_can_share_a_pool() {
    let broker = running_broker();
    let hosts = Hosts::around(&broker, 2);
    let pool = "[[pool]]\nname = 'tenant'\nrate = '20mbit'";
    let alone = started_with(&hosts.pairs[0].receiver, pool);
    alone.fails("set tenant --shared", 2, &["needs a [fleet] section"]);
    alone.write_policy(&format!("{pool}\nshared = true"));
    alone.fails("check policy.toml", 2, &["needs a [fleet] section"]);

    let node = super::node(&hosts.pairs[1], "node = 'a'\naccept_commands = true");
    super::wait_until_connected(&node);
    assert_eq!(fleet_status(&node)["shares"], Json::Null);
    stdout_of(
        fleet(&alone, "--topic a --expect 1 --timeout 60s apply policy.toml").output().unwrap(),
    );
    wait_until_joined(std::slice::from_ref(&node));
    node.ok("set tenant --no-shared");
    wait_until("it has left the pool", || shared_pool(&node).is_null());
}
