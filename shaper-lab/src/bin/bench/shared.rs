//! How well a fleet holds one limit, and how soon a ban reaches it.

use std::{thread, time::Instant};

use shaper_lab::{
    broker::Broker,
    fleet::{Hosts, policy, wait_until_joined},
    frame::Frame,
    shaper::Shaper,
    traffic::{Wire, iperf},
    wait_until,
};

use crate::{Bench, median, seconds, table};

const NODES: usize = 20;
const BYTES_A_SECOND: f64 = 2_500_000.0;
/// Each row lasts for 9 s, in steps of a quarter of a second.
const STEPS: usize = 36;

pub fn one_limit(bench: &Bench) {
    let mut broker = Broker::create();
    broker.start();
    let hosts = Hosts::around(&broker, NODES);
    let nodes = Vec::from_iter(hosts.pairs.iter().enumerate().map(|(number, pair)| {
        let mut node = bench.shaper(&pair.receiver);
        node.start_with(&policy(number).replace("[fleet]", "[fleet]\nshare_bans = true"));
        node
    }));
    wait_until_joined(&nodes);
    let bans = ban_times(&hosts, &nodes);

    let mut rows = Vec::from_iter(
        [("one node", 0..1), ("another node", 1..2), ("five others", 5..10)].map(|(name, busy)| {
            let start = |node: usize| {
                iperf(
                    &hosts.pairs[node].sender,
                    &hosts.pairs[node].receiver,
                    "--time 10 --congestion cubic",
                )
            };
            thread::scope(|scope| {
                busy.clone().for_each(|node| _ = scope.spawn(move || start(node)));
                row(&format!("TCP|{name}"), || counted(&hosts, &nodes[busy.clone()]))
            })
        }),
    );
    hosts.flow_during(|| {
        let mut measure = |name: &str, demand: &dyn Fn(usize) -> f64| {
            hosts.demand(demand);
            rows.push(row(&format!("UDP|{name}"), || hosts.watch(0.25).total()));
        };
        measure("one node", &|node| if node == 0 { 2.0 } else { 0.0 });
        measure("another node", &|node| if node == 1 { 2.0 } else { 0.0 });
        measure("one node, beside 19 at 60% of their part", &|node| {
            if node == 2 { 2.0 } else { 0.03 }
        });
        measure("one node again", &|node| if node == 0 { 2.0 } else { 0.0 });
        measure("all at once", &|_| 0.2);
        measure("one node again", &|node| if node == 0 { 2.0 } else { 0.0 });
        broker.kill();
        measure("all, as the broker dies", &|_| 0.2);
    });
    table(
        "20 nodes share 20 Mbit/s, and the demand shifts",
        "traffic|demand goes to|within 90 to 105% after, s|total from 3 s on|lowest second|highest second",
        rows,
    );
    let row = format!("{:.0}|{:.0}", median(bans.clone()), bans.into_iter().fold(0.0, f64::max));
    table("An automatic ban, from the offence until all 20 nodes have it", "ms|slowest, ms", [row]);
}

/// `step` gives the total of the next quarter of a second.
fn row(name: &str, mut step: impl FnMut() -> f64) -> String {
    let steps = Vec::from_iter((0..STEPS).map(|_| step()));
    let mean = |steps: &[f64]| 100.0 * steps.iter().sum::<f64>() / steps.len() as f64;
    let seconds = Vec::from_iter(steps.windows(4).map(mean));
    let settled = seconds.iter().position(|total| (90.0..=105.0).contains(total));
    let [lowest, highest] =
        [f64::min, f64::max].map(|pick| seconds[12..].iter().copied().reduce(pick).unwrap());
    let settled = settled.map_or("never".into(), |step| format!("{:.2}", step as f64 / 4.0));
    format!("{name}|{settled}|{:.1}%|{lowest:.0}%|{highest:.0}%", mean(&steps[12..]))
}

/// TCP is counted in frames, as the pool does.
fn counted(hosts: &Hosts, nodes: &[Shaper]) -> f64 {
    let passed =
        || nodes.iter().map(|it| it.rule("a")["passed"]["bytes"].as_f64().unwrap()).sum::<f64>();
    let (start, before) = (Instant::now(), passed());
    hosts.watch(0.25);
    (passed() - before) / start.elapsed().as_secs_f64() / BYTES_A_SECOND
}

fn ban_times(hosts: &Hosts, nodes: &[Shaper]) -> Vec<f64> {
    nodes[0].ok("add trap --dport 23 --action drop --ban-after 1/10s");
    let wire = Wire::open(&hosts.pairs[0].sender, "eth0");
    let time = |source: u32| {
        wire.repeat(&Frame::from_source(source).to_port(23), 1);
        let has_it =
            |node: &Shaper| node.request("GET", "/v1/status", "")["bans"]["automatic"] == source;
        nodes.iter().for_each(|node| wait_until("the ban is there", || has_it(node)));
    };
    (1..=11).map(|source| 1000.0 * seconds(|| time(source))).collect()
}
