//! Delay beside another program that ends the TC chain.

use serde_json::json;
use shaper_lab::{
    containers::{Pod, Runtime, feed},
    neighbour::{self, BPF_FILTER},
    net::{Namespace, Pair, stdout_of},
    shaper::expect_failure,
    traffic::Udp,
    wait_until,
};

use crate::{shaper, started};

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_container_is_policed_where_its_packets_would_miss_the_queue_or_else_refused() {
    let (host, pod) = (Namespace::create(), Pod::new("web", json!({})));
    let mut shaper = shaper(&host);
    shaper.write("policy.toml", "[daemon]");
    shaper.start("--config policy.toml");
    let runtime = Runtime::new(&shaper);
    let result = runtime.add(&pod);
    let device = result["interfaces"][1]["name"].as_str().unwrap();
    // Policed, it may send five frames, and hardly any more with time.
    let config = json!({
        "cniVersion": "1.0.0", "name": "lab", "runDir": shaper.path("run"), "prevResult": result,
        "egressRate": 24, "egressBurst": 36_000,
    });
    let call = |verb| feed(runtime.plugin("shaper", verb, &pod), &config.to_string());
    let container = || shaper.request("GET", "/v1/containers", "")[0].take();
    let udp = Udp::new(&pod.namespace, &host, "192.0.2.1:5000");
    let expect_policed = |neighbour: &str| {
        wait_until("it is policed", || {
            let container = container();
            container["action"] == "police" && container["error"].is_null()
        });
        assert!(container()["container"]["policed_because"].as_str().unwrap().contains(neighbour));
        (0..20).for_each(|number| udp.send(number, 1000));
        udp.expect(5);
        stdout_of(call("CHECK"));
        stdout_of(call("DEL"));
    };
    let add_filter = |filter| {
        host.tc(&format!(
            "qdisc replace dev {device} clsact; filter add dev {device} ingress {filter}"
        ));
    };

    stdout_of(call("ADD"));
    assert_eq!(container()["action"], "delay");
    add_filter(BPF_FILTER);
    expect_policed("the filter `bpf`");

    host.tc(&format!("filter delete dev {device} ingress"));
    add_filter("priority 1 matchall action ok");
    let added = call("ADD");
    if neighbour::tcx(&host, "lo").is_none() {
        let why = "the filter `matchall` at priority 1 stays ahead";
        expect_failure(&added, 1, &[why]);
        // The same where the policy has met the veth first, and has failed.
        shaper.write("policy.toml", "[[interface]]\nname = 'pod*'");
        shaper.ok("apply policy.toml");
        host.ip(&format!("link property add dev {device} altname pod0"));
        wait_until("status tells", || shaper.ok("status").contains(why));
        return expect_failure(&call("ADD"), 1, &[why]);
    }
    stdout_of(added);
    expect_policed("the filter `matchall`");

    host.tc(&format!("filter delete dev {device} ingress"));
    stdout_of(call("ADD"));
    assert_eq!(container()["action"], "delay");
    let _links = neighbour::tcx(&host, device);
    expect_policed("the TCX program");
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_rule_still_limits_what_misses_its_queue_and_status_tells() {
    let pair = Pair::create();
    let flags = "eth0 --proto udp --action delay --rate 1/min --capacity 9 --no-early-drop";
    let shaper = started(&pair.receiver, flags);
    pair.receiver.tc(&format!("filter add dev eth0 ingress {BPF_FILTER}"));
    wait_until("status tells", || shaper.ok("status").contains("policed instead of delayed"));
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    (0..30).for_each(|number| udp.send(number, 100));
    assert_eq!(shaper.settled("default", 30), [10, 20]);
    udp.expect(10);
}
