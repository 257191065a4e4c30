//! Bans for a whole fleet.

use nix::sys::signal::{SIGTERM, SIGUSR2};
use serde_json::{Value as Json, json};
use shaper_lab::{
    broker::Broker,
    frame::Frame,
    net::{Pair, stdout_of},
    shaper::{Shaper, expect_failure},
    traffic::Wire,
    wait_until,
};

use super::{fleet, fleet_status, host, node, running_broker};
use crate::shaper;

fn ban_of(node: &Shaper, source: u32) -> Json {
    node.request("GET", &format!("/v1/bans?address=10.0.0.{source}"), "")["bans"][0].clone()
}

fn seconds_left(node: &Shaper, source: u32) -> f64 {
    wait_until("the ban is there", || !ban_of(node, source).is_null());
    ban_of(node, source)["seconds_left"].as_f64().unwrap()
}

fn offend(pair: &Pair, source: u32) {
    Wire::open(&pair.sender, "eth0").repeat(&Frame::from_source(source).to_port(23), 3);
}

#[test]
#[ignore = "needs root"]
fn bans_reach_every_node_that_shares_them_and_end_together() {
    let mut broker = running_broker();
    let pairs = [(); 3].map(|()| host(&broker));
    let mut nodes = [(0, true), (1, true), (2, false)].map(|(n, shares)| {
        let node = node(
            &pairs[n],
            &format!("node = 'n{n}'\naccept_commands = true\nshare_bans = {shares}"),
        );
        super::wait_until_connected(&node);
        wait_until("it shares bans", || {
            !shares || fleet_status(&node)["bans"]["connected"] == true
        });
        node
    });
    nodes[0].ok("add trap --dport 23 --action drop --ban-after 3/10s --ban-for 1h");
    nodes[1].ok("add ssh --dport 22 --action pass --before default");
    nodes[1].ok("ban 10.0.0.2 --reason mine");
    [2, 1].into_iter().for_each(|source| offend(&pairs[0], source));
    seconds_left(&nodes[1], 1);
    assert_eq!(ban_of(&nodes[1], 1)["reason"], "too many drops under rule `trap` on n0");
    let wire = Wire::open(&pairs[1].sender, "eth0");
    [5000, 22].into_iter().for_each(|port| wire.repeat(&Frame::from_source(1).to_port(port), 2));
    assert_eq!(nodes[1].settled("ssh", 2), [2, 0]);
    assert_eq!(ban_of(&nodes[1], 1)["dropped"]["packets"], 2);

    // One is made while a node is away, and one while the broker is.
    nodes[0].ok("unban 10.0.0.1");
    assert!(nodes[1].stop(SIGTERM).success());
    offend(&pairs[0], 3);
    wait_until("the ban has aged", || seconds_left(&nodes[0], 3) < 3596.0);
    broker.kill();
    offend(&pairs[0], 4);
    broker.start();
    nodes[1].start("--config policy.toml");
    for source in [3, 4] {
        seconds_left(&nodes[1], source);
        let [before, there, after] = [0, 1, 0].map(|node| seconds_left(&nodes[node], source));
        assert!((after - 1.0..before + 1.0).contains(&there), "{before} {there} {after}");
    }
    assert_eq!([&ban_of(&nodes[1], 1)["node"], &ban_of(&nodes[1], 2)["reason"]], ["n0", "mine"]);
    // No restart sends a ban again, or that would have come ahead of the next.
    nodes[1].ok("unban 10.0.0.3");
    assert!(nodes[0].stop(SIGUSR2).success());
    nodes[0].start("--config policy.toml");
    offend(&pairs[0], 6);
    seconds_left(&nodes[1], 6);
    assert!(ban_of(&nodes[1], 3).is_null());
    nodes[1].ok("add trap --dport 23 --action drop --ban-after 3/10s");
    offend(&pairs[1], 5);
    seconds_left(&nodes[0], 5);
    assert!(ban_of(&nodes[0], 1).is_null());
    assert_eq!(nodes[2].json("bans")["ban_count"], 0);

    let desk = shaper(&broker.namespace);
    let call = |line: &str| {
        stdout_of(
            fleet(&desk, &format!("--topic all --expect 3 --timeout 60s {line}")).output().unwrap(),
        )
    };
    assert_eq!(
        call("ban 10.0.0.9 --for 1h --reason scans").matches("banned 10.0.0.9 for").count(),
        3
    );
    assert_eq!(call("bans 10.0.0.9").matches("scans").count(), 3);
    call("unban --all");
    assert!(nodes.iter().all(|node| node.json("bans")["ban_count"] == 0));
}

fn wait_until_sharing(node: &Shaper) {
    super::wait_until_connected(node);
    wait_until("it shares bans", || fleet_status(node)["bans"]["connected"] == true);
}

/// Each has a trap.
fn sharing_nodes(pairs: &[Pair; 2]) -> [Shaper<'_>; 2] {
    let trap = "[[rule]]\nname = 'trap'\ndport = 23\naction = 'drop'\nban_after = '3/10s'";
    [0, 1].map(|n| {
        let (mut node, url) = (shaper(&pairs[n].receiver), Broker::url("amqp", "node"));
        let settings =
            format!("url = '{url}'\nnode = 'n{n}'\naccept_commands = true\nshare_bans = true");
        node.start_with(&format!("{trap}\n[fleet]\n{settings}"));
        wait_until_sharing(&node);
        node
    })
}

/// Waits for the answer of the one node that is there.
fn call_one(desk: &Shaper, line: &str) {
    stdout_of(
        fleet(desk, &format!("--topic all --expect 1 --timeout 60s {line}")).output().unwrap(),
    );
}

/// The last numbers of the addresses.
fn banned(node: &Shaper) -> Vec<u32> {
    Vec::from_iter((1..=9).filter(|source| !ban_of(node, *source).is_null()))
}

#[test]
#[ignore = "needs root"]
fn a_node_that_returns_finds_bans_and_unbans_in_the_order_of_their_making() {
    let broker = running_broker();
    let pairs = [(); 2].map(|()| host(&broker));
    let [stays, mut leaves] = sharing_nodes(&pairs);
    let desk = shaper(&broker.namespace);
    let earn = |source| {
        offend(&pairs[0], source);
        seconds_left(&stays, source);
    };
    assert!(leaves.stop(SIGTERM).success());
    [1, 2].into_iter().for_each(earn);
    call_one(&desk, "ban 10.0.0.3 10.0.0.4 10.0.0.5");
    call_one(&desk, "ban 10.0.0.5 10.0.0.6 --for 5s");
    call_one(&desk, "unban 10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.6");
    [2, 8].into_iter().for_each(earn);
    call_one(&desk, "ban 10.0.0.9 --for 1h");
    let unanswered = fleet(&desk, "--topic n1 --timeout 1s unban 10.0.0.7").output().unwrap();
    expect_failure(&unanswered, 1, &["within 30 d still gets it"]);
    wait_until("the brief ban has ended", || ban_of(&stays, 5).is_null());
    let policy = std::fs::read_to_string(leaves.path("policy.toml")).unwrap();

    // It works off its commands first, and remembers the unbans through a restart. Before it is
    // back in the fleet, its administrator bans one address and unbans another.
    leaves.write("policy.toml", &policy[..policy.find("[fleet]").unwrap()]);
    leaves.start("--config policy.toml");
    leaves.ok("ban 10.0.0.6");
    leaves.ok("unban 10.0.0.4");
    assert!(leaves.stop(SIGTERM).success());
    leaves.write("policy.toml", policy.replace("share_bans = true", ""));
    leaves.start("--config policy.toml");
    seconds_left(&leaves, 9);
    assert_eq!(banned(&leaves), [6, 9]);
    assert!(leaves.stop(SIGTERM).success());
    leaves.write("policy.toml", &policy);
    leaves.start("--config policy.toml");
    seconds_left(&leaves, 8);
    assert_eq!(banned(&leaves), [2, 6, 8, 9]);
}

#[test]
#[ignore = "needs root"]
fn a_ban_that_is_shared_late_loses_to_an_unban_and_each_node_owns_its_own() {
    let broker = running_broker();
    let pairs = [(); 2].map(|()| host(&broker));
    let [stays, mut leaves] = sharing_nodes(&pairs);
    // With no daemon its kernel still bans, and nobody hears of it.
    assert!(leaves.stop(SIGUSR2).success());
    [1, 2].into_iter().for_each(|source| offend(&pairs[1], source));
    let tagged = Frame { tags: vec![7], ..Frame::from_source(3).to_port(23) };
    Wire::open(&pairs[1].sender, "eth0").repeat(&tagged, 3);
    offend(&pairs[0], 2);
    seconds_left(&stays, 2);
    stays.ok("unban 10.0.0.1");

    leaves.start("--config policy.toml");
    seconds_left(&stays, 3);
    assert_eq!(ban_of(&stays, 3)["network"], json!({"vlan": 7}));
    assert_eq!(banned(&stays), [2, 3]);
    for node in [&stays, &leaves] {
        wait_until("both own it", || node.json("bans 10.0.0.2")["ban_count"] == 2);
    }
}
