//! How UDP, TCP and a ping beside it fare in a queue. It needs a stock kernel.

use std::{io::read_to_string, process::Stdio, time::Duration};

use shaper_lab::{
    net::{Namespace, Pair, Process},
    traffic::{Udp, iperf, pace},
};

use crate::{
    Bench, median, table,
    tcp::{limit, shares},
};

pub fn queueing(bench: &Bench) {
    let limiters = [
        ("egress", "shaper --action delay --direction egress", &[1, 10, 50][..]),
        ("ingress", "shaper --action delay", &[1, 10, 50]),
        ("cake", "cake", &[10]),
    ];
    let rows = limiters.into_iter().flat_map(|(name, limiter, rates)| {
        let pair = Pair::create();
        pair.receiver.receive_in_order();
        let shaper = limit(bench, &pair, limiter, 10);
        Vec::from_iter(rates.iter().map(|&mbit| {
            shaper.as_ref().map(|shaper| shaper.ok(&format!("set default --rate {mbit}mbit")));
            let (udp, reordered) = udp_at_twice(&pair, mbit);
            let [marked, dropped] = [true, false].map(|ecn| tcp_and_ping(&pair, mbit, ecn));
            pair.receiver.run("tc qdisc add dev eth0 root netem delay 20ms limit 10000");
            let far = tcp_and_ping(&pair, mbit, true);
            pair.receiver.run("tc qdisc del dev eth0 root");
            format!("{name}|{mbit}|{udp:.2}|{reordered}|{marked}|{dropped}|{far}")
        }))
    });
    table(
        "Queues. For TCP: goodput, retransmits, and what a ping waits more",
        "queue|Mbit/s|UDP, %|reordered|TCP with ECN|without|with ECN, 20 ms away",
        rows,
    );
}

fn tcp_and_ping(pair: &Pair, mbit: u32, ecn: bool) -> String {
    pair.sender.sysctl("net.ipv4.tcp_ecn", if ecn { "1" } else { "0" });
    // What the last run has left in the queue drains first.
    median_ms(ping(&pair.sender, 5));
    let idle = median_ms(ping(&pair.sender, 9));
    let beside = ping(&pair.sender, 80);
    let report = iperf(&pair.sender, &pair.receiver, "--time 8 --congestion cubic");
    let (goodput, _, retransmits) = shares(&report, mbit);
    format!("{goodput:.1}%, {retransmits}, {:.1} ms", median_ms(beside) - idle)
}

pub fn ping(from: &Namespace, count: u32) -> Process {
    let arguments = format!("-n -s 16 -i 0.1 -W 1 -c {count} 192.0.2.2");
    Process::spawn(from.command("ping").args(arguments.split(' ')).stdout(Stdio::piped()))
}

pub fn median_ms(mut ping: Process) -> f64 {
    let answers = read_to_string(ping.0.stdout.take().unwrap()).unwrap();
    median(
        answers.split("time=").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap()),
    )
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
