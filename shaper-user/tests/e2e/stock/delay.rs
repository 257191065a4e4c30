//! Delay, with the kernel's `fq`.

use std::time::{Duration, Instant};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{
    net::Pair,
    traffic::{Udp, pace},
    wait_until,
};

use crate::{fingerprint, shaper, started};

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
    let qdiscs = pair.sender.run("tc qdisc show dev eth0");
    assert_eq!(["qdisc mq ", "qdisc fq "].map(|kind| qdiscs.matches(kind).count()), [1, 4]);
    let (udp, start) = (Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000"), Instant::now());
    (0..11).for_each(|number| udp.send(number, 100));
    assert_eq!(udp.expect(11), Vec::from_iter(0..11));
    assert!(start.elapsed() >= Duration::from_millis(200));
    shaper.stop(SIGTERM);
    assert_eq!(fingerprint(&pair.sender), before);
}
