//! Other programs that end the TC chain.

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use shaper_lab::{
    frame::Frame,
    neighbour::{self, BPF_FILTER, U32_FILTER},
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use crate::{fingerprint, shaper, started};

const DROP: &str = "eth0 --proto udp --direction both --action drop";

fn add_filters(host: &Namespace, filter: &str) {
    host.tc(&format!(
        "qdisc replace dev eth0 clsact;
         filter add dev eth0 ingress {filter}; filter add dev eth0 egress {filter}"
    ));
}

/// Waits until the rule meets each packet exactly once, both ways.
#[track_caller]
fn expect_limited(pair: &Pair, shaper: &Shaper) {
    let wires = [&pair.sender, &pair.receiver].map(|host| Wire::open(host, "eth0"));
    let dropped = || shaper.verdicts("default")[1];
    wait_until("shaper runs first", || {
        wires.iter().all(|wire| {
            let before = dropped();
            wire.repeat(&Frame::default(), 3);
            dropped() == before + 3
        })
    });
    assert_eq!(shaper.request("GET", "/v1/status", "")["interfaces"][0].get("error"), None);
}

#[test]
#[ignore = "needs root"]
fn shaper_gets_ahead_of_a_bpf_filter_that_comes_before_or_after_it() {
    let pair = Pair::create();
    let host = &pair.receiver;
    add_filters(host, BPF_FILTER);
    let before = fingerprint(host);
    let mut shaper = started(host, DROP);
    expect_limited(&pair, &shaper);

    let remove = || {
        let filter = "protocol all priority 1 handle 1 bpf";
        host.tc(&format!(
            "filter delete dev eth0 ingress {filter}; filter delete dev eth0 egress {filter}"
        ));
    };
    remove();
    add_filters(host, BPF_FILTER);
    expect_limited(&pair, &shaper);

    shaper.stop(SIGKILL);
    remove();
    add_filters(host, BPF_FILTER);
    shaper.start(DROP);
    expect_limited(&pair, &shaper);
    shaper.stop(SIGTERM);
    assert_eq!(fingerprint(host), before);
}

#[test]
#[ignore = "needs root"]
fn shaper_gets_ahead_of_any_program_with_tcx_and_without_it_says_why_not() {
    let pair = Pair::create();
    let host = &pair.receiver;
    add_filters(host, U32_FILTER);
    let (mut shaper, before) = (shaper(host), fingerprint(host));
    if let Some(_earlier) = neighbour::tcx(host, "eth0") {
        shaper.start(DROP);
        expect_limited(&pair, &shaper);
        let _later = neighbour::tcx(host, "eth0");
        expect_limited(&pair, &shaper);
        shaper.stop(SIGKILL);
        let _meanwhile = neighbour::tcx(host, "eth0");
        shaper.start(DROP);
        expect_limited(&pair, &shaper);
    } else {
        let why = "the filter `u32` at priority 1 stays ahead";
        shaper.fails(&format!("run {DROP}"), 1, &[why, "priority 2"]);
        assert_eq!(fingerprint(host), before);

        let remove = || {
            host.tc("filter delete dev eth0 ingress priority 1; filter delete dev eth0 egress priority 1");
        };
        remove();
        shaper.start(DROP);
        let daemon = shaper.daemon.as_ref().unwrap();
        daemon.signal(SIGSTOP);
        remove();
        add_filters(host, U32_FILTER);
        daemon.signal(SIGCONT);
        wait_until("status tells", || shaper.ok("status").contains(why));
        shaper.stop(SIGKILL);
        shaper.start(DROP);
        assert!(shaper.ok("status").contains(why));
        remove();
        wait_until("status no longer tells", || !shaper.ok("status").contains(why));
        expect_limited(&pair, &shaper);
    }
}

#[test]
#[ignore = "needs root"]
fn a_filter_ahead_of_the_hook_that_only_bans_need_is_a_warning() {
    let pair = Pair::create();
    let host = &pair.receiver;
    host.tc(&format!("qdisc replace dev eth0 clsact; filter add dev eth0 ingress {U32_FILTER}"));
    let has_tcx = neighbour::tcx(host, "lo").is_some();
    let shaper = started(host, "eth0 --proto udp --direction egress --action drop");
    assert_eq!(shaper.ok("status").contains("bans may not hold on eth0"), !has_tcx);
    assert_eq!(shaper.request("GET", "/v1/status", "")["interfaces"][0].get("error"), None);
    Wire::open(host, "eth0").repeat(&Frame::default(), 3);
    assert_eq!(shaper.settled("default", 3), [0, 3]);
}
