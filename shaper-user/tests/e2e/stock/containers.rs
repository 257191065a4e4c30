//! The CNI plugin, where the kernel can delay.

use std::time::{Duration, Instant};

use serde_json::json;
use shaper_lab::{
    containers::{Pod, Runtime, feed},
    net::{Namespace, stdout_of},
    traffic::Udp,
};

use super::delay::qdiscs;
use crate::shaper;

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_container_is_delayed_both_ways_and_policed_where_its_qdisc_is_taken() {
    let (host, pod) = (Namespace::create(), Pod::new("web", json!({})));
    let mut shaper = shaper(&host);
    shaper.write("policy.toml", "[daemon]");
    shaper.start("--config policy.toml");
    let runtime = Runtime::new(&shaper);
    let result = runtime.add(&pod);
    let config = json!({
        "cniVersion": "1.0.0", "name": "lab", "runDir": shaper.path("run"), "prevResult": result,
        "ingressRate": 80_000, "ingressBurst": i32::MAX, "egressRate": 40_000, "egressBurst": 80_000,
    });
    let call = |verb| stdout_of(feed(runtime.plugin("shaper", verb, &pod), &config.to_string()));
    let state = || ["ip -oneline link show type ifb", "tc qdisc show"].map(|it| host.run(it));
    let (before, device) = (state(), result["interfaces"][1]["name"].as_str().unwrap());

    call("ADD");
    assert_eq!(shaper.json("status")["containers"][0]["action"], "delay");
    assert_eq!(qdiscs(&host, device), [0, 1]);
    for (udp, milliseconds) in [
        (Udp::new(&host, &pod.namespace, "192.0.2.2:5000"), 100),
        (Udp::new(&pod.namespace, &host, "192.0.2.1:5000"), 200),
    ] {
        let start = Instant::now();
        (0..5).for_each(|number| udp.send(number, 1000));
        udp.expect(5);
        assert!(start.elapsed() >= Duration::from_millis(4 * milliseconds));
    }
    call("DEL");
    assert_eq!(state(), before);

    host.tc(&format!("qdisc add dev {device} root handle 7: netem delay 1ms"));
    call("ADD");
    assert_eq!(shaper.json("status")["containers"][0]["action"], "police");
    assert!(shaper.ok("status").contains("configured its qdisc, `netem`"));
    assert_eq!(state()[0], "");
    call("CHECK");
}
