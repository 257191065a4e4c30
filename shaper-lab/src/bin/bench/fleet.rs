//! How long a change takes to reach a fleet.

use shaper_lab::{broker::Broker, net::Pair, wait_until};

use crate::{Bench, median, seconds, table};

const NODES: usize = 20;

pub fn one_change(bench: &Bench) {
    let mut broker = Broker::create();
    broker.start();
    let pairs = [(); NODES].map(|()| Pair::create());
    let nodes = Vec::from_iter(pairs.iter().enumerate().map(|(number, pair)| {
        broker.connect(&pair.receiver);
        let (mut node, url) = (bench.shaper(&pair.receiver), Broker::url("amqp", "node"));
        node.start_with(&format!(
            "[fleet]\nurl = '{url}'\nnode = 'n{number}'\naccept_commands = true
            [[rule]]\nname = 'a'\nrate = '1mbit'"
        ));
        node
    }));
    for node in &nodes {
        wait_until("the node listens", || {
            node.json("status")["fleet"]["commands"]["connected"] == true
        });
    }
    let (desk, url) = (bench.shaper(&broker.namespace), Broker::url("amqp", "operator"));
    let times = Vec::from_iter((2..13).map(|mbit| {
        let line =
            format!("fleet --url {url} --topic all --expect {NODES} set a --rate {mbit}mbit");
        seconds(|| desk.ok(&line)) * 1000.0
    }));
    let slowest = times.iter().copied().fold(0.0, f64::max);
    let row = format!("{NODES}|{:.0}|{slowest:.0}", median(times));
    table("`shaper fleet set`, from its start to the last answer", "nodes|ms|slowest, ms", [row]);
}
