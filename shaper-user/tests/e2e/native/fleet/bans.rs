//! Bans for a whole fleet.

use nix::sys::signal::{SIGTERM, SIGUSR2};
use serde_json::Value as Json;
use shaper_lab::{
    frame::Frame,
    net::{Pair, stdout_of},
    shaper::Shaper,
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
