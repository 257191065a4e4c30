//! How TCP fares under shaper's policing and under its rivals.

use std::fs;

use serde_json::Value as Json;
use shaper_lab::{
    net::{Pair, stdout_of},
    shaper::Shaper,
    traffic::iperf,
};

use crate::{Bench, plot, table};

const PLOT: &str = "target/throughput.svg";

/// Limits what the sender sends to the receiver. `limiter` is a rival's name or shaper's flags.
pub fn limit<'a>(bench: &Bench, pair: &'a Pair, limiter: &str, mbit: u32) -> Option<Shaper<'a>> {
    let (tc, bytes) = (|line: String| drop(pair.sender.run(&format!("tc {line}"))), mbit * 125_000);
    match limiter {
        "nftables" => {
            let chain = format!(
                "table netdev t {{ chain c {{ type filter hook ingress device eth0 priority 0; limit rate over {bytes} bytes/second drop; }}; }}"
            );
            stdout_of(pair.receiver.command("nft").arg(chain).output().unwrap());
        }
        "tbf" => tc(format!(
            "qdisc add dev eth0 root tbf rate {mbit}mbit burst {} latency 25ms",
            (bytes / 100).max(15_000)
        )),
        "cake" => tc(format!("qdisc add dev eth0 root cake bandwidth {mbit}mbit")),
        "htb" => {
            tc("qdisc add dev eth0 root handle 1: htb default 1".into());
            tc(format!("class add dev eth0 parent 1: classid 1:1 htb rate {mbit}mbit"));
        }
        "tc police" => {
            pair.receiver.run("tc qdisc add dev eth0 clsact");
            pair.receiver.run(&format!("tc filter add dev eth0 ingress matchall action police rate {mbit}mbit burst {} mtu 70000 drop", bytes / 4));
        }
        flags => {
            let mut shaper =
                bench.shaper(if flags.contains("egress") { &pair.sender } else { &pair.receiver });
            shaper.start(&format!(
                "eth0 --per all --rate {mbit}mbit {}",
                flags.trim_start_matches("shaper")
            ));
            return Some(shaper);
        }
    }
    None
}

/// Goodput in percent of the rate, over all and in each second, and the retransmits.
pub fn shares(report: &Json, mbit: u32) -> (f64, Vec<f64>, u64) {
    let share = |sum: &Json| sum["bits_per_second"].as_f64().unwrap() / 1e4 / f64::from(mbit);
    let seconds =
        report["server_output_json"]["intervals"].as_array().unwrap().iter().map(|it| &it["sum"]);
    let seconds = seconds.filter(|sum| sum["seconds"].as_f64().unwrap() > 0.9).map(share).collect();
    (
        share(&report["end"]["sum_received"]),
        seconds,
        report["end"]["sum_sent"]["retransmits"].as_u64().unwrap(),
    )
}

fn row(name: &str, mbit: u32, (all, seconds, retransmits): &(f64, Vec<f64>, u64)) -> String {
    let (least, most) = seconds
        .iter()
        .fold((f64::MAX, 0.0f64), |(least, most), it| (least.min(*it), most.max(*it)));
    format!("{name}|{mbit}|{all:.1}|{least:.0} to {most:.0}|{retransmits}")
}

pub fn policing(bench: &Bench) {
    let mut curves = Vec::new();
    let mbit = 100;
    let rows = ["shaper", "nftables", "tbf", "htb", "shaper --early-drop"].map(|limiter| {
        let pair = Pair::create();
        let _shaper = limit(bench, &pair, limiter, mbit);
        let shares =
            shares(&iperf(&pair.sender, &pair.receiver, "--time 8 --congestion cubic"), mbit);
        curves.extend((!limiter.contains("--")).then(|| (limiter, shares.1.clone())));
        row(limiter, mbit, &shares)
    });
    table(
        "One CUBIC flow on a veth, for 8 s",
        "limiter|Mbit/s|goodput, %|each second, %|retransmits",
        rows,
    );
    fs::write(PLOT, plot::goodput(&curves)).unwrap();
    println!("The plot is in {PLOT}.\n");
}

pub fn policing_at_a_distance(bench: &Bench) {
    let rows = ["shaper", "tc police"].into_iter().flat_map(|limiter| {
        let pair = Pair::create();
        pair.receiver.run("tc qdisc add dev eth0 root netem delay 50ms limit 10000");
        let _shaper = limit(bench, &pair, limiter, 15);
        ["cubic", "bbr"].map(|algorithm| {
            let report =
                iperf(&pair.sender, &pair.receiver, &format!("--time 10 --congestion {algorithm}"));
            row(&format!("{limiter}, {algorithm}"), 15, &shares(&report, 15))
        })
    });
    table(
        "One flow with a round trip of 50 ms, for 10 s",
        "limiter|Mbit/s|goodput, %|each second, %|retransmits",
        rows,
    );
}
