//! Which hooks get the follower, and what it leaves alone.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value as Json, json};
use shaper_lab::{
    containers::{Pod, Runtime},
    flood::flood_during,
    frame::Frame,
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::{Udp, Wire},
    transfer::Connection,
};

use super::{
    Family, assert_no_bad_checksum, assert_untouched, connect, expect_clamped, offload_checksums,
    path,
};
use crate::{fingerprint, started};

/// The hooks that limit, and those that only follow.
fn hooks(shaper: &Shaper) -> Json {
    let interface = shaper.request("GET", "/v1/status", "")["interfaces"][0].take();
    json!([interface["attached"], interface["following"]])
}

/// The number of its links and filters.
fn programs(shaper: &Shaper) -> usize {
    let links = std::fs::read_dir(shaper.path("run/bpf/links")).map_or(0, Iterator::count);
    links + fingerprint(shaper.namespace).matches("direct-action").count()
}

#[test]
#[ignore = "needs root"]
fn the_follower_is_there_only_while_something_is_clamped() {
    let pair = Pair::create();
    let before = fingerprint(&pair.receiver);
    let flags = "eth0 --rate 100pps";
    let mut shaper = started(&pair.receiver, flags);
    let alone = json!([["tc-ingress"], null]);
    let followed = json!([["tc-ingress"], ["tc-egress"]]);
    for (change, expected, count) in [
        ("--rate 200pps", &alone, 1),
        ("--rate 1mbit", &followed, 2),
        ("--no-clamp-window", &alone, 1),
        ("--direction both --clamp-window", &json!([["tc-ingress", "tc-egress"], null]), 2),
        ("--direction ingress", &followed, 2),
    ] {
        shaper.ok(&format!("set default {change}"));
        assert_eq!((&hooks(&shaper), programs(&shaper)), (expected, count), "{change}");
    }
    assert!(shaper.ok("status").contains("tc-ingress, tc-egress (follows TCP)"));

    let counts_what_leaves = |shaper: &Shaper| {
        let unmatched = || shaper.json("stats")["unmatched"].take();
        let before = unmatched();
        Wire::open(&pair.receiver, "eth0").repeat(&Frame::default(), 5);
        unmatched() != before
    };
    assert!(!counts_what_leaves(&shaper));
    // The next daemon finds the program that limits, and has a policy that does not need it.
    shaper.ok("add outgoing --direction egress --dport 9 --action drop");
    assert!(counts_what_leaves(&shaper));
    shaper.stop(SIGKILL);
    shaper.start("eth0 --rate 2mbit");
    assert_eq!((hooks(&shaper), counts_what_leaves(&shaper)), (followed, false));
    shaper.stop(SIGTERM);
    assert_eq!((fingerprint(&pair.receiver), programs(&shaper)), (before, 0));
}

#[test]
#[ignore = "needs root"]
fn a_change_that_fails_leaves_the_limits_of_a_hook_that_it_would_have_freed() {
    let pair = Pair::create();
    let clamping = "[[rule]]\nname = 'in'\nrate = '1mbit'\n";
    let closed = "[[rule]]\nname = 'out'\ndirection = 'egress'\nproto = 'udp'\naction = 'drop'";
    let shaper = crate::started_with(&pair.receiver, &format!("{clamping}{closed}"));
    shaper.write_policy(&format!("{clamping}{}", crate::CANNOT_ATTACH));
    let udp = Udp::new(&pair.receiver, &pair.sender, "192.0.2.1:5000");
    let refuse = || (0..5).for_each(|_| shaper.fails("apply policy.toml", 1, &["cannot attach"]));
    flood_during(5000.0, || udp.send(0, 100), refuse);
    assert!(udp.received().is_empty() && shaper.verdicts("out")[1] > 0);
}

#[test]
#[ignore = "needs root"]
fn a_connection_stays_clamped_while_its_hooks_swap_programs() {
    let path = path();
    offload_checksums(&path);
    let shaper = started(&path.router, "lan --rate 4mbit");
    let upload = [connect(&path, Family::V6).upload()];
    for direction in ["both", "ingress"] {
        shaper.ok(&format!("set default --direction {direction}"));
        expect_clamped(&upload);
    }
    shaper.ok("set default --no-clamp-window");
    shaper_lab::wait_until("the window opens", || upload[0].window() >= super::LOWERED);
    assert_untouched(&upload);
    upload.into_iter().for_each(|it| it.assert_intact());
    assert_no_bad_checksum(&path.clients);
}

#[test]
#[ignore = "needs root"]
fn a_policed_container_is_clamped_and_the_policys_rules_do_not_reach_it() {
    let host = Namespace::create();
    let mut shaper = crate::shaper(&host);
    let closed = "[[rule]]\nname = 'closed'\ndirection = 'both'\naction = 'drop'";
    shaper.write("policy.toml", format!("[[interface]]\nname = 'lo'\n{closed}"));
    shaper.start("--config policy.toml");
    let mut runtime = Runtime::new(&shaper);
    let cases = [
        ("ingressRate", true, false, json!(["tc-ingress"])),
        ("egressRate", true, true, json!(["tc-egress"])),
        ("ingressRate", false, true, json!(["tc-ingress"])),
        ("ingressRate", false, false, Json::Null),
    ];
    for (key, clamps, measures, following) in cases {
        let plugin = json!({"type": "shaper", "clampWindow": clamps, "measure": measures});
        runtime.configure("1.0.0", plugin);
        let pod = Pod::new("web", json!({key: 4_000_000}));
        let result = runtime.add(&pod);
        // Where the kernel could delay, a request with a reason has it policed all the same.
        let mut container = shaper.request("GET", "/v1/containers", "")[0]["container"].take();
        container["policed_because"] = "this is a test".into();
        shaper.request("POST", "/v1/containers", &container.to_string());
        assert_eq!(shaper.json("status")["interfaces"][1]["following"], following);

        let address = result["ips"][0]["address"].as_str().unwrap().split('/').next().unwrap();
        let client = (&pod.namespace, address.parse().unwrap());
        let connection = Connection::open(client, (&host, [192, 0, 2, 1].into()));
        let transfer =
            [if key == "ingressRate" { connection.download() } else { connection.upload() }];
        if clamps {
            expect_clamped(&transfer)
        } else {
            assert_untouched(&transfer)
        }
        transfer.into_iter().for_each(|it| it.assert_intact());
        runtime.del(&pod);
    }
}
