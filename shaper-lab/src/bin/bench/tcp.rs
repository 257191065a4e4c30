//! How TCP and UDP fare under shaper and under its rivals. `delay` needs a stock kernel.

use std::{fmt::Write, fs, process::Stdio, time::Duration};

use serde_json::Value as Json;
use shaper_lab::{
    net::{Pair, Process, stdout_of},
    shaper::Shaper,
    traffic::{Udp, iperf, pace},
};

use crate::{Bench, median, table};

const PLOT: &str = "target/throughput.svg";

/// Limits what the sender sends to the receiver. `limiter` is a rival's name or shaper's flags.
fn limit<'a>(bench: &Bench, pair: &'a Pair, limiter: &str, mbit: u32) -> Option<Shaper<'a>> {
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
fn shares(report: &Json, mbit: u32) -> (f64, Vec<f64>, u64) {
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
    let cases = [10, 100, 1000]
        .into_iter()
        .flat_map(|mbit| ["shaper", "nftables", "tbf", "htb"].map(|limiter| (limiter, mbit)));
    let rows = cases.chain([("shaper --early-drop", 100)]).map(|(limiter, mbit)| {
        let pair = Pair::create();
        let _shaper = limit(bench, &pair, limiter, mbit);
        let shares =
            shares(&iperf(&pair.sender, &pair.receiver, "--time 8 --congestion cubic"), mbit);
        curves
            .extend((mbit == 100 && !limiter.contains("--")).then(|| (limiter, shares.1.clone())));
        row(limiter, mbit, &shares)
    });
    table(
        "One CUBIC flow on a veth, for 8 s",
        "limiter|Mbit/s|goodput, %|each second, %|retransmits",
        rows,
    );
    fs::write(PLOT, plot(&curves)).unwrap();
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

pub fn delaying(bench: &Bench) {
    let rows = ["shaper --action delay --direction egress", "shaper --action delay", "cake"]
        .into_iter()
        .flat_map(|limiter| {
            let pair = Pair::create();
            pair.sender.sysctl("net.ipv4.tcp_ecn", "1");
            let shaper = limit(bench, &pair, limiter, 10);
            let rates: &[u32] = if shaper.is_some() { &[1, 10, 50] } else { &[10] };
            Vec::from_iter(rates.iter().map(|&mbit| {
                shaper.as_ref().map(|shaper| shaper.ok(&format!("set default --rate {mbit}mbit")));
                let mut ping = Process::spawn(
                    pair.sender
                        .command("ping")
                        .args("-n -i 0.1 -c 45 -w 8 192.0.2.2".split(' '))
                        .stdout(Stdio::piped()),
                );
                let (goodput, _, retransmits) = shares(
                    &iperf(&pair.sender, &pair.receiver, "--time 5 --congestion cubic"),
                    mbit,
                );
                let pings = std::io::read_to_string(ping.0.stdout.take().unwrap()).unwrap();
                let wait = median(
                    pings
                        .split("time=")
                        .skip(1)
                        .map(|rest| rest.split(' ').next().unwrap().parse().unwrap()),
                );
                let (udp, reordered) = udp_at_twice(&pair, mbit);
                format!(
                    "{limiter}|{mbit}|{udp:.2}|{reordered}|{goodput:.1}|{retransmits}|{wait:.1}"
                )
            }))
        });
    table(
        "Queues",
        "limiter|Mbit/s|UDP, %|reordered|TCP goodput with ECN, %|retransmits|ping beside it, ms",
        rows,
    );
}

/// What leaves, in percent of the rate, and how many packets were overtaken.
fn udp_at_twice(pair: &Pair, mbit: u32) -> (f64, usize) {
    const LEN: usize = 1250;
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    udp.stamp_arrivals();
    pace(f64::from(mbit) * 200.0, Duration::from_secs(3), |number| udp.send(number, LEN));
    let arrivals = udp.arrivals();
    let steady = &arrivals[arrivals.len() / 4..];
    let seconds = (steady[steady.len() - 1].1 - steady[0].1).as_secs_f64();
    let percent = ((steady.len() - 1) * LEN * 8) as f64 / seconds / 1e4 / f64::from(mbit);
    (percent, arrivals.windows(2).filter(|pair| pair[0].0 > pair[1].0).count())
}

fn plot(curves: &[(&str, Vec<f64>)]) -> String {
    let y = |percent: f64| 290.0 - percent.min(210.0) * 1.2;
    let mut svg = String::from(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 330" font-family="sans-serif" font-size="13">
<rect width="640" height="330" fill="white"/><text x="50" y="22">Goodput of one CUBIC flow under a limit of 100 Mbit/s, in each second</text>"##,
    );
    for percent in [0, 50, 100, 150, 200] {
        let y = y(percent.into());
        writeln!(svg, r##"<path d="M50 {y}H540" stroke="#ddd"/><text x="45" y="{y}" dy="4" text-anchor="end">{percent}%</text>"##).unwrap();
    }
    (0..8).for_each(|second| {
        writeln!(
            svg,
            r#"<text x="{}" y="312" text-anchor="middle">{} s</text>"#,
            50 + 70 * second,
            second + 1
        )
        .unwrap()
    });
    for (index, ((name, seconds), colour)) in
        curves.iter().zip(["#0072b2", "#d55e00", "#009e73", "#999999"]).enumerate()
    {
        let points = Vec::from_iter(
            (0..8)
                .zip(seconds)
                .map(|(second, share)| format!("{},{:.1}", 50 + 70 * second, y(*share))),
        )
        .join(" ");
        writeln!(
            svg,
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        )
        .unwrap();
        writeln!(svg, r#"<text x="560" y="{}" fill="{colour}">{name}</text>"#, 60 + 20 * index)
            .unwrap();
    }
    svg + "</svg>\n"
}
