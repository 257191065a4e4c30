//! A container behind shaper's CNI plugin, and behind the reference plugin `bandwidth`.

use std::time::Duration;

use serde_json::json;
use shaper_lab::{
    containers::{Pod, Runtime},
    net::Namespace,
    traffic::iperf,
};

use crate::{
    Bench,
    delay::{median_ms, ping},
    median, seconds, table,
    tcp::shares,
};

const MBIT: u32 = 10;
/// What containerd sends for a pod that names no burst, and 100 ms at the rate.
const BURSTS: [(&str, u32); 2] = [("none", u32::MAX), ("1Mbit", 1_000_000)];
const HEADINGS: &str = "plugin|burst|receiving|sending|ADD of the chain, ms";

pub fn beside_bandwidth(bench: &Bench) {
    let time = Duration::from_secs(bench.number("seconds").unwrap_or(5) as u64);
    let bursts = BURSTS.into_iter().filter(|(name, _)| bench.wants("row", name));
    let cases = bursts.flat_map(|burst| ["shaper", "bandwidth"].map(|plugin| (plugin, burst)));
    let cases = cases.filter(|(plugin, _)| bench.wants("limiter", plugin));
    table(&title(), HEADINGS, cases.map(|(plugin, burst)| row(bench, plugin, burst, time)));
}

fn title() -> String {
    format!(
        "A container at {MBIT} Mbit/s. For one CUBIC flow: goodput, retransmits, and what a ping waits more"
    )
}

fn row(bench: &Bench, plugin: &str, (burst, bits): (&str, u32), time: Duration) -> String {
    let (host, rate) = (Namespace::create(), MBIT * 1_000_000);
    let mut shaper = bench.shaper(&host);
    shaper.write("policy.toml", "[daemon]");
    shaper.start("--config policy.toml");
    let mut runtime = Runtime::new(&shaper);
    runtime.configure("1.0.0", json!({"type": plugin}));
    let bandwidth =
        json!({"ingressRate": rate, "ingressBurst": bits, "egressRate": rate, "egressBurst": bits});
    let pods = ["a", "b", "c", "d", "e"].map(|name| Pod::new(name, bandwidth.clone()));
    let adding = median(pods.iter().map(|pod| 1000.0 * seconds(|| runtime.add(pod))));
    let [receiving, sending] = ["", "--reverse"].map(|way| {
        // What the last run has left in the queue drains first.
        median_ms(ping(&host, 5));
        let idle = median_ms(ping(&host, 5));
        let beside = ping(&host, 10 * time.as_secs() as u32);
        let arguments = format!("--time {} --congestion cubic {way}", time.as_secs());
        let (goodput, _, retransmits) = shares(&iperf(&host, &pods[0].namespace, &arguments), MBIT);
        format!("{goodput:.1}%, {retransmits}, {:.1} ms", median_ms(beside) - idle)
    });
    let status = shaper.json("status");
    let action = status["containers"][0]["action"].as_str();
    let action = action.map(|action| format!(", {action}")).unwrap_or_default();
    format!("{plugin}{action}|{burst}|{receiving}|{sending}|{adding:.0}")
}
