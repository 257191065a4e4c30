//! A runtime tells of each container once, so the new daemon has to find those of the release.

use nix::sys::signal::{SIGTERM, SIGUSR2};
use serde_json::json;
use shaper_lab::{
    containers::{Pod, Runtime},
    flood::flood_during,
    net::{Namespace, stdout_of},
    traffic::Udp,
};

use super::{assert_includes, host::RUN, released};

const FRAME: usize = 1000;

#[test]
#[ignore = "needs root"]
fn a_container_keeps_its_limits_and_its_buckets() {
    let host = Namespace::create();
    let mut shaper = released(&host);
    shaper.write("policy.toml", "[daemon]\n");
    shaper.start(RUN);
    // The plugin stays the release's, as on a host that has a copy of it.
    let runtime = Runtime::new(&shaper);
    // It may receive ten frames and send five, and hardly any more with time.
    let bandwidth =
        json!({"ingressRate": 8, "ingressBurst": 76_000, "egressRate": 8, "egressBurst": 36_000});
    let pod = Pod::new("web", bandwidth);
    let result = runtime.add(&pod);
    let (address, _) = result["ips"][0]["address"].as_str().unwrap().split_once('/').unwrap();
    let inward = Udp::new(&host, &pod.namespace, &format!("{address}:5000"));
    let outward = Udp::new(&pod.namespace, &host, "192.0.2.1:5000");
    let send = |udp: &Udp, packets| (0..packets).for_each(|number| udp.send(number, FRAME));
    let before = shaper.request("GET", "/v1/containers", "");

    // One bucket is full and flooded during the upgrade, and the other is partly used.
    send(&inward, 12);
    send(&outward, 2);
    let mut sent = 14;
    assert_eq!(shaper.settled("shop/web", sent)[0], 12);
    let flood = || {
        send(&inward, 1);
        sent += 1;
    };
    flood_during(300.0, flood, || {
        assert!(shaper.stop(SIGUSR2).success());
        shaper.program = crate::this_version().into();
        shaper.start(RUN);
    });
    assert_includes(&shaper.request("GET", "/v1/containers", ""), &before);
    send(&outward, 10);
    assert_eq!(shaper.settled("shop/web", sent + 10)[0], 15);

    stdout_of(runtime.call("check", &pod));
    runtime.del(&pod);
    assert_eq!(shaper.request("GET", "/v1/containers", ""), json!([]));
}

#[test]
#[ignore = "needs root"]
fn a_container_is_read_from_what_a_stopped_release_has_saved() {
    let host = Namespace::create();
    let mut shaper = released(&host);
    shaper.write("policy.toml", "[daemon]\n");
    shaper.start(RUN);
    let pod = Pod::new("web", json!({"egressRate": 8, "egressBurst": 36_000}));
    Runtime::new(&shaper).add(&pod);
    let before = shaper.request("GET", "/v1/containers", "");
    assert!(shaper.stop(SIGTERM).success());

    shaper.program = crate::this_version().into();
    shaper.start(RUN);
    assert_includes(&shaper.request("GET", "/v1/containers", ""), &before);
    let outward = Udp::new(&pod.namespace, &host, "192.0.2.1:5000");
    (0..10).for_each(|number| outward.send(number, FRAME));
    assert_eq!(shaper.settled("shop/web", 10), [5, 5]);
}
