//! Real drivers, on the cards that QEMU emulates.

use std::fs;

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::Value as Json;
use shaper_lab::{
    cards::{self, VIRTIO, VMXNET3, carrier_changes},
    frame::Frame,
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::{Udp, Wire},
    wait_until,
};

use super::delay::qdiscs;
use crate::{fingerprint, shaper, started};

const LRO: &str = "large-receive-offload: on";
const FLAGS: &str = "eth0 --proto udp --rate 1000pps --capacity 1s --no-early-drop";

/// The driver has had it since Linux 6.6.
pub fn vmxnet3_has_xdp() -> bool {
    !fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.")
}

fn interface(shaper: &Shaper) -> Json {
    shaper.request("GET", "/v1/status", "")["interfaces"][0].take()
}

fn settings(host: &Namespace) -> String {
    fingerprint(host) + &host.run("ethtool --show-features eth0")
}

/// Frames of this length arrive, and the rule counts each once.
#[track_caller]
fn expect_counted(pair: &Pair, shaper: &Shaper, len: usize) {
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    let [before, _] = shaper.verdicts("default");
    (0..5).for_each(|number| udp.send(number, len));
    udp.expect(5);
    assert_eq!(shaper.verdicts("default"), [before + 5, 0]);
}

fn set_jumbo_mtu(pair: &Pair) {
    [&pair.sender, &pair.receiver].iter().for_each(|host| host.ip("link set eth0 mtu 9000"));
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn by_default_a_vmxnet3_is_never_restarted_and_takes_a_jumbo_mtu() {
    let pair = cards::pair(VMXNET3);
    pair.set_up();
    let (host, before) = (&pair.receiver, settings(&pair.receiver));
    let changes = carrier_changes(host);
    let mut shaper = started(host, &format!("{FLAGS} --action delay"));
    shaper.ok("set default --action police");
    assert_eq!(interface(&shaper)["why"], "a move to XDP would restart it");
    shaper.stop(SIGTERM);
    shaper.start(FLAGS);
    assert_eq!((settings(host).contains(LRO), carrier_changes(host)), (true, changes));

    set_jumbo_mtu(&pair);
    expect_counted(&pair, &shaper, 9000);
    shaper.stop(SIGTERM);
    host.ip("link set eth0 mtu 1500");
    wait_until("the card is as it was", || settings(host) == before);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_card_can_be_set_up_after_the_start_as_at_boot() {
    let pair = cards::pair(VMXNET3);
    let shaper = started(&pair.receiver, FLAGS);
    set_jumbo_mtu(&pair);
    pair.set_up();
    expect_counted(&pair, &shaper, 9000);
    assert!(interface(&shaper)["why"].as_str().unwrap().contains("found down"));
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn no_change_of_rules_restarts_a_card_that_has_xdp_and_it_gets_its_lro_back() {
    let pair = cards::pair(VMXNET3);
    pair.set_up();
    let (host, before) = (&pair.receiver, settings(&pair.receiver));
    assert!(before.contains(LRO), "{before}");
    let mut shaper = started(host, &format!("{FLAGS} --hook xdp-generic"));
    assert!(!settings(host).contains(LRO));
    shaper.stop(SIGKILL);
    shaper.ok("detach");
    assert_eq!(settings(host), before);
    if !vmxnet3_has_xdp() {
        return;
    }

    shaper.start(&format!("{FLAGS} --hook xdp"));
    shaper.stop(SIGKILL);
    let changes = carrier_changes(host);
    shaper.start(FLAGS);
    for (action, hook) in [("delay", "tc"), ("police", "xdp"), ("delay", "tc")] {
        shaper.ok(&format!("set default --action {action}"));
        assert_eq!(interface(&shaper)["hook"], hook);
        expect_counted(&pair, &shaper, 100);
    }
    assert_eq!(carrier_changes(host), changes);
    shaper.stop(SIGTERM);
    wait_until("the card is as it was", || settings(host) == before);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn limits_outlast_a_driver_that_loses_or_refuses_xdp() {
    let pair = cards::pair(VMXNET3);
    pair.set_up();
    let (host, flags) = (&pair.receiver, format!("{FLAGS} --hook xdp"));
    if !vmxnet3_has_xdp() {
        return shaper(host).fails(&format!("run {flags}"), 1, &["no XDP"]);
    }
    let shaper = started(host, &flags);
    host.ip("link set eth0 down; link set eth0 up");
    let wire = Wire::open(&pair.sender, "eth0");
    wait_until("the driver runs the program again", || {
        wire.repeat(&Frame::default(), 1);
        shaper.verdicts("default")[0] > 0
    });

    set_jumbo_mtu(&pair);
    wait_until("XDP has gone", || !host.run("ip link show eth0").contains("xdp"));
    assert_eq!(interface(&shaper)["attached"][0], "tc-ingress");
    assert!(interface(&shaper)["error"].as_str().unwrap().contains("MTU 9000"));
    expect_counted(&pair, &shaper, 100);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn virtio_gets_an_fq_for_each_queue_that_it_uses_and_is_left_as_it_was() {
    let pair = cards::pair(VIRTIO);
    pair.set_up();
    let (host, before) = (&pair.receiver, settings(&pair.receiver));
    let mut shaper = started(host, &format!("{FLAGS} --direction both --action delay"));
    assert_eq!(qdiscs(host, "eth0"), [1, 2]);
    host.run("ethtool --set-channels eth0 combined 3");
    wait_until("the new queue has its fq", || qdiscs(host, "eth0") == [1, 3]);
    expect_counted(&pair, &shaper, 100);
    shaper.stop(SIGTERM);
    host.run("ethtool --set-channels eth0 combined 2");

    shaper.start(&format!("{FLAGS} --hook xdp"));
    expect_counted(&pair, &shaper, 100);
    shaper.stop(SIGTERM);
    assert_eq!(settings(host), before);
}
