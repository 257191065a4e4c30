//! A pool that nodes share, while they are upgraded one at a time.

use nix::sys::signal::{SIGKILL, SIGUSR2};
use shaper_lab::{
    broker::Broker,
    fleet::{Hosts, policy, shared_pool, wait_until_joined},
    wait_until,
};

use super::{host::RUN, released};

/// Waits until the hosts pass these shares of the pool's rate. Beyond the pool's burst, their total
/// may never be above it.
#[track_caller]
fn wait_for_shares(hosts: &Hosts, what: &str, shares: [f64; 2]) {
    let (mut seconds, mut passed) = (0.0, 0.0);
    wait_until(what, || {
        let window = hosts.watch(1.0);
        (seconds, passed) = (seconds + window.seconds, passed + window.total() * window.seconds);
        assert!(passed <= 1.05 * seconds + 0.75, "{what}: {window:?}");
        window.passed.iter().zip(shares).all(|(passed, share)| (passed - share).abs() < 0.1)
    });
}

#[test]
#[ignore = "needs root"]
fn a_node_keeps_its_part_and_lends_to_a_node_of_either_age() {
    let mut broker = Broker::create();
    broker.start();
    let hosts = Hosts::around(&broker, 2);
    let mut nodes = Vec::from_iter(hosts.pairs.iter().map(|pair| released(&pair.receiver)));
    nodes.iter_mut().enumerate().for_each(|(number, node)| node.start_with(&policy(number)));
    wait_until_joined(&nodes);
    let part = shared_pool(&nodes[0])["part"].take();

    hosts.flow_during(|| {
        assert!(nodes[0].stop(SIGUSR2).success());
        nodes[0].program = crate::this_version().into();
        nodes[0].start(RUN);
        hosts.demand(|node| [1.5, 0.0][node]);
        wait_for_shares(&hosts, "the release lends to this version", [1.0, 0.0]);
        hosts.demand(|node| [0.0, 1.5][node]);
        wait_for_shares(&hosts, "this version lends to the release", [0.0, 1.0]);

        // With no broker, only what the release has saved can give a node more than a newcomer's part.
        hosts.demand(|_| 1.0);
        broker.kill();
        nodes[1].stop(SIGKILL);
        nodes[1].program = crate::this_version().into();
        nodes[1].start(RUN);
        wait_until("it has its part", || shared_pool(&nodes[1])["part"] == part);
        assert_eq!(shared_pool(&nodes[1])["nodes"], 2);
        wait_for_shares(&hosts, "each has its half", [0.5, 0.5]);
    });
}
