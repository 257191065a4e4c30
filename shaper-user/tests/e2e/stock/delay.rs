//! Delay, with the kernel's `fq`.

use std::{
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{
    net::{Namespace, Pair},
    traffic::{Udp, pace},
    wait_until,
};

use crate::{fingerprint, shaper, started};

/// How many `mq` a device has, and how many `fq`.
pub fn qdiscs(host: &Namespace, device: &str) -> [usize; 2] {
    let qdiscs = host.run(&format!("tc qdisc show dev {device}"));
    ["qdisc mq ", "qdisc fq "].map(|kind| qdiscs.matches(kind).count())
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_burst_is_spread_out_in_order_both_ways_and_all_is_put_back() {
    for direction in ["egress", "ingress"] {
        let pair = Pair::create();
        pair.receiver.receive_in_order();
        let host = if direction == "egress" { &pair.sender } else { &pair.receiver };
        let before = fingerprint(host);
        let mut shaper = started(
            host,
            &format!(
                "eth0 --proto udp --direction {direction} --action delay --rate 500kbit --capacity 1s --no-early-drop"
            ),
        );
        let (udp, start) =
            (Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000"), Instant::now());
        (0..30).for_each(|number| udp.send(number, 1000));
        assert_eq!(udp.expect(30), Vec::from_iter(0..30));
        assert!(start.elapsed() >= Duration::from_millis(29 * 16));

        let sent = pace(250.0, Duration::from_secs(2), |number| {
            udp.send(number, 1000);
            if number % 100 == 99 {
                shaper.request(
                    "PATCH",
                    "/v1/rules/default",
                    ["{\"rate\": \"5mbit\"}", "{\"rate\": \"500kbit\"}"][number as usize / 100 % 2],
                );
            }
        });
        assert!(udp.expect(shaper.settled("default", 30 + sent.packets)[0] - 30).is_sorted());
        assert_eq!(shaper.json("stats")["queues"][0]["dropped"], 0);
        shaper.stop(SIGKILL);
        shaper.ok("detach");
        assert_eq!(fingerprint(host), before);
    }
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_configured_qdisc_goes_only_when_told_to_and_a_swap_is_reported() {
    let pair = Pair::create();
    pair.sender.run("tc qdisc add dev eth0 root handle 7: netem delay 3ms limit 77");
    let (mut shaper, before) = (shaper(&pair.sender), fingerprint(&pair.sender));
    let flags = "eth0 --proto udp --direction egress --action delay --rate 1/min --capacity 9";
    shaper.fails(&format!("run {flags}"), 1, &["`netem`", "replace_qdisc"]);
    shaper.start(&format!("{flags} --replace-qdisc"));
    assert!(pair.sender.run("tc qdisc show dev eth0").contains("qdisc fq "));
    shaper.ok("set default --action police");
    assert!(pair.sender.run("tc qdisc show dev eth0").contains("limit 77 delay 3ms"));

    shaper.ok("set default --action delay");
    pair.sender.run("tc qdisc replace dev eth0 root handle 7: netem delay 3ms limit 77");
    wait_until("it is reported", || {
        shaper.request("GET", "/v1/status", "").to_string().contains("replaced its fq")
    });
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    (0..30).for_each(|number| udp.send(number, 100));
    assert!(shaper.settled("default", 30)[0] <= 10);
    shaper.stop(SIGTERM);
    assert_eq!(fingerprint(&pair.sender).lines().count(), before.lines().count());
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn each_queue_of_a_device_gets_its_own_fq() {
    let pair = Pair::create();
    pair.sender.ip("link delete eth0");
    pair.connect("numtxqueues 4 numrxqueues 4");
    pair.receiver.receive_in_order();
    let before = fingerprint(&pair.sender);
    let flags = "eth0 --proto udp --direction egress --action delay --rate 50pps --capacity 1s --no-early-drop";
    let mut shaper = started(&pair.sender, flags);
    assert_eq!(qdiscs(&pair.sender, "eth0"), [1, 4]);
    let (udp, start) = (Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000"), Instant::now());
    (0..11).for_each(|number| udp.send(number, 100));
    assert_eq!(udp.expect(11), Vec::from_iter(0..11));
    assert!(start.elapsed() >= Duration::from_millis(200));
    shaper.stop(SIGTERM);
    assert_eq!(fingerprint(&pair.sender), before);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn only_the_queues_in_use_get_an_fq() {
    let host = Namespace::create();
    host.ip("link add eth0 up numtxqueues 760 type veth peer name peer numrxqueues 4");
    host.run("ethtool --set-channels eth0 tx 1");
    let before = host.run("tc qdisc show");
    let mut shaper = started(&host, "eth0 --direction egress --action delay --rate 1mbit");
    assert_eq!(qdiscs(&host, "eth0"), [0, 1]);
    host.run("ethtool --set-channels eth0 tx 3");
    wait_until("each queue has its fq", || qdiscs(&host, "eth0") == [1, 3]);
    shaper.stop(SIGTERM);
    assert_eq!(host.run("tc qdisc show"), before);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn delayed_ingress_spreads_its_flows_over_a_queue_for_each_cpu() {
    let pair = Pair::create();
    pair.receiver.receive_in_order();
    let flags = "eth0 --proto udp --action delay --rate 100pps --capacity 5s --no-early-drop";
    let shaper = started(&pair.receiver, flags);
    let ifb = shaper.json("stats")["queues"][0]["device"].as_str().unwrap().to_owned();
    let cpus = thread::available_parallelism().unwrap().get();
    assert_eq!(qdiscs(&pair.receiver, &ifb), [1, cpus]);

    let flows = (0..32).map(|_| Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:0"));
    let flows = Vec::from_iter(flows);
    (0..4).for_each(|number| flows.iter().for_each(|udp| udp.send(number, 100)));
    flows.iter().for_each(|udp| assert_eq!(udp.expect(4), [0, 1, 2, 3]));
    let counts = pair.receiver.run(&format!("tc -statistics qdisc show dev {ifb}"));
    assert!(!counts.contains("Sent 0 bytes"), "{counts}");
}
