//! VLAN devices, tunnels, bonds and classic filters.

use nix::sys::signal::SIGTERM;
use serde_json::json;
use shaper_lab::{
    frame::Frame,
    net::Pair,
    traffic::{Udp, Wire},
};

use crate::{TEN_PACKETS, devices::warnings::expect_warning, fingerprint, shaper, started};

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_tag_in_metadata_matches_and_is_charged() {
    let pair = Pair::create();
    for (host, own) in [(&pair.sender, 1), (&pair.receiver, 2)] {
        host.ip(&format!("link add link eth0 name v type vlan id 208; link set v up; address add 198.51.100.{own}/24 dev v"));
    }
    let ends = [(&pair.sender, "egress"), (&pair.receiver, "ingress")];
    let ends = ends.map(|(host, direction)| {
        started(host, &format!("eth0 --vlan 208 --direction {direction} {TEN_PACKETS}"))
    });
    let udp = Udp::new(&pair.sender, &pair.receiver, "198.51.100.2:5000");
    (0..3).for_each(|number| udp.send(number, 100));
    udp.expect(3);
    for shaper in ends {
        assert_eq!(shaper.rule("default")["passed"], json!({"packets": 3, "bytes": 3 * 104}));
    }
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn wireguard_matches_like_any_device() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let hosts = [&pair.sender, &pair.receiver];
    let keys = [1, 2].map(|own| {
        let (host, key) = (hosts[own - 1], shaper.path("key"));
        shaper.write("key", host.run("wg genkey"));
        host.ip(&format!(
            "link add wg0 type wireguard; address add 198.51.100.{own}/24 dev wg0; link set wg0 up"
        ));
        host.run(&format!("wg set wg0 listen-port 51820 private-key {}", key.display()));
        host.run("wg show wg0 public-key")
    });
    for (host, other) in hosts.into_iter().zip([2, 1]) {
        host.run(&format!(
            "wg set wg0 peer {} endpoint 192.0.2.{other}:51820 allowed-ips 0.0.0.0/0",
            keys[other - 1]
        ));
    }
    shaper.start(&format!("wg0 --dport 5000 {TEN_PACKETS}"));
    let udp = Udp::new(&pair.sender, &pair.receiver, "198.51.100.2:5000");
    (0..12).for_each(|number| udp.send(number, 100));
    assert_eq!(shaper.settled("default", 12), [10, 2]);
    assert_eq!(shaper.rule("default")["passed"]["bytes"], 860);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_classic_filter_and_odd_devices() {
    let pair = Pair::create();
    pair.receiver.ip("link add dummy0 type dummy; link add bond0 type bond");
    pair.receiver.run("tc qdisc add dev eth0 clsact");
    pair.receiver.run("tc filter add dev eth0 ingress pref 9 protocol ip u32 match ip dport 5000 0xffff action drop");
    let before = fingerprint(&pair.receiver);
    let mut shaper = started(&pair.receiver, &format!("eth0 dummy0 bond0 {TEN_PACKETS}"));
    assert!(
        shaper.json("status")["interfaces"].as_array().unwrap().iter().all(|it| it["hook"] == "tc")
    );
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 12);
    assert_eq!(shaper.settled("default", 12), [10, 2]);
    assert!(pair.receiver.run("tc -s filter show dev eth0 ingress").contains("dropped 10"));
    shaper.stop(SIGTERM);
    assert_eq!(fingerprint(&pair.receiver), before);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_port_of_a_bond_names_the_bond() {
    let pair = Pair::create();
    pair.receiver.ip("link add bond0 type bond; link set eth0 down; link set eth0 master bond0;
                      link add other master bond0 type dummy");
    let shaper = started(&pair.receiver, "eth0 --rate 1mbit");
    expect_warning(&shaper, "eth0: traffic of bond0 also takes other", "name bond0");
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_tunnel_is_read_rightly_or_refused_by_name() {
    let pair = Pair::create();
    let kinds = [
        ("gre", "192.0.2."),
        ("ipip", "192.0.2."),
        ("ip6gre", "2001:db8::"),
        ("ip6tnl mode any", "2001:db8::"),
    ];
    for (host, own, other) in [(&pair.sender, 1, 2), (&pair.receiver, 2, 1)] {
        for (n, (kind, net)) in kinds.iter().enumerate() {
            host.ip(&format!(
                "link add t{n} up type {kind} local {net}{own} remote {net}{other}; address add 10.0.{n}.{own}/24 dev t{n}"
            ));
        }
        host.ip(&format!(
            "link add t4 up type sit local 192.0.2.{own} remote 192.0.2.{other}; address add fd00::{own}/64 dev t4 nodad"
        ));
    }
    let flags = "t* --src 10.0.0.0/16,fd00::1 --dport 5000 --direction both --rate 1gbit";
    let ends = [&pair.sender, &pair.receiver].map(|host| started(host, flags));
    for to in ["10.0.0.2", "10.0.1.2", "10.0.2.2", "10.0.3.2", "[fd00::2]"] {
        let udp = Udp::new(&pair.sender, &pair.receiver, &format!("{to}:5000"));
        udp.send(0, 100);
        udp.expect(1);
    }
    for shaper in ends {
        assert_eq!(shaper.rule("default")["passed"], json!({"packets": 5, "bytes": 5 * 86}));
    }

    pair.receiver
        .ip("link add hub type gre local 192.0.2.2 key 7; link add sec type xfrm dev eth0 if_id 7");
    let mut shaper = shaper(&pair.receiver);
    shaper.fails("run hub --rate 1mbit", 1, &["hub", "multipoint GRE"]);
    shaper.fails("run sec --rate 1mbit", 1, &["sec", "IPsec"]);
    shaper.start("hu? sec --direction egress --rate 1mbit");
    let interfaces = shaper.json("status")["interfaces"].take();
    assert!(interfaces[0]["error"].as_str().unwrap().contains("multipoint GRE"));
    assert_eq!(interfaces[1]["attached"], json!(["tc-egress"]));
}
