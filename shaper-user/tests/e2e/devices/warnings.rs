//! Traffic that misses a hook, or looks different there, is warned of.

use nix::sys::signal::SIGTERM;
use shaper_lab::{
    frame::Frame,
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::{Udp, Wire},
    wait_until,
};

use crate::{shaper, started};

/// Each as `INTERFACE: TEXT`, which the log and `status` must both show.
pub fn warnings(shaper: &Shaper) -> Vec<String> {
    let mut all = Vec::new();
    for interface in shaper.json("status")["interfaces"].as_array().unwrap() {
        let (name, texts) = (interface["name"].as_str().unwrap(), &interface["warnings"]);
        let texts = texts.as_array().unwrap().iter().map(|text| text.as_str().unwrap());
        all.extend(texts.map(|text| format!("{name}: {text}")));
    }
    for warning in &all {
        wait_until("the warning is logged", || shaper.log().contains(warning));
        assert!(shaper.ok("status").contains(warning));
    }
    all
}

#[track_caller]
pub fn expect_warning(shaper: &Shaper, start: &str, end: &str) {
    let all = warnings(shaper);
    assert!(matches!(&*all, [one] if one.starts_with(start) && one.ends_with(end)), "{all:?}");
}

/// Hosts with a bridge `br0` between them, whose ports are `left` and `right`.
fn bridged() -> (Pair, Namespace) {
    let pair = Pair { sender: Namespace::create(), receiver: Namespace::create() };
    let switch = Namespace::create();
    switch.ip("link add br0 up type bridge");
    for (host, port, own) in [(&pair.sender, "left", 1), (&pair.receiver, "right", 2)] {
        let peer = format!("peer name eth0 netns {}", host.name);
        switch.ip(&format!("link add {port} up master br0 type veth {peer}"));
        host.ip(&format!("link set eth0 up; address add 192.0.2.{own}/24 dev eth0"));
    }
    wait_until("the bridge forwards", || {
        switch.run("bridge link show").matches("forwarding").count() == 2
    });
    (pair, switch)
}

#[test]
#[ignore = "needs root"]
fn a_bridge_names_the_ports_whose_traffic_it_does_not_see() {
    let (pair, switch) = bridged();
    let mut shaper = started(&switch, "br0 --proto udp --direction both --action drop");
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    udp.send(7, 100);
    assert_eq!(udp.expect(1), [7]);
    expect_warning(&shaper, "br0: traffic that it forwards", "name left, right");
    shaper.stop(SIGTERM);

    shaper.start("br0 left right --proto udp --action drop");
    udp.send(8, 100);
    assert_eq!(shaper.settled("default", 1), [0, 1]);
    assert_eq!(warnings(&shaper), [""; 0]);
    switch.ip("link add third master br0 type veth peer name peer");
    wait_until("the new port is named", || !warnings(&shaper).is_empty());
    expect_warning(&shaper, "br0: ", "name third");
}

#[test]
#[ignore = "needs root"]
fn traffic_between_macvlans_meets_only_the_parents_tc_ingress() {
    let pair = Pair::create();
    let host = &pair.receiver;
    host.ip("link add link eth0 name one up type macvlan mode bridge;
             link add link eth0 name two up address 02:00:00:00:00:09 type macvlan mode bridge");
    let mut frame = Frame::default().bytes();
    frame[5] = 9;
    for (flags, seen) in
        [("--hook tc", 1), ("--hook xdp-generic", 1), ("--hook xdp", 0), ("--direction egress", 0)]
    {
        let shaper = started(host, &format!("eth0 {flags} --proto udp --action drop"));
        Wire::open(host, "one").send(&frame);
        assert_eq!(shaper.settled("default", seen), [0, seen], "{flags}");
        match seen {
            0 => expect_warning(&shaper, "eth0: traffic between", "name one, two"),
            _ => assert_eq!(warnings(&shaper), [""; 0]),
        }
    }
}

#[test]
#[ignore = "needs root"]
fn xdp_beneath_another_limited_device_is_warned_of() {
    let pair = Pair::create();
    pair.receiver.ip("link add br0 type bridge; link set eth0 master br0;
                      link add link br0 name top type macvlan");
    let mut shaper = started(&pair.receiver, "eth0 top --hook xdp-generic --rate 1mbit");
    expect_warning(&shaper, "eth0: at XDP, a packet that also crosses top", "`tc`");
    shaper.stop(SIGTERM);
    shaper.start("eth0 top --rate 1mbit");
    assert!(shaper.ok("status").contains("its packets also cross top"));
    assert_eq!(warnings(&shaper), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn subscribers_on_the_outside_of_a_router_are_warned_of() {
    let (_pair, router) = bridged();
    router.sysctl("net.ipv4.ip_forward", "1");
    router.ip("link add wan up type veth peer name isp; link set isp up; link add lan up type veth peer name home;
               link set home up; address add 198.51.100.2/24 dev wan; route add default via 198.51.100.1");
    let mut shaper = shaper(&router);
    let place = |shaper: &Shaper, interface: &str, address: &str| {
        shaper.write(
            "plans.csv",
            format!("name,addresses,download,upload\nann,{address},9mbit,1mbit"),
        );
        let sections =
            format!("[[interface]]\nname = '{interface}'\n[[subscribers]]\nfile = 'plans.csv'");
        shaper.write("policy.toml", sections);
    };
    place(&shaper, "wan", "100.64.0.9");
    shaper.start("--config policy.toml");
    assert_eq!(warnings(&shaper), [""; 0]);
    router.ip("address add 100.64.0.1/24 dev lan; address add 203.0.113.1/24 dev lan");
    wait_until("the route is noticed", || !warnings(&shaper).is_empty());
    expect_warning(&shaper, "wan: the subscribers of", "put them on lan");

    for (interface, address) in [
        ("lan", "100.64.0.9"),
        ("?an", "100.64.0.9"),
        ("left", "100.64.0.9"),
        ("wan", "203.0.113.9"),
    ] {
        place(&shaper, interface, address);
        shaper.ok("apply policy.toml");
        assert_eq!(warnings(&shaper), [""; 0], "{address} on {interface}");
    }
}
