//! Interfaces that come and go, and other programs on them.

mod clocks;
mod kernel;
mod many;
mod neighbours;
pub mod warnings;

use nix::sys::signal::{SIGCONT, SIGSTOP, SIGTERM};
use serde_json::Value as Json;
use shaper_lab::{
    frame::Frame,
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use crate::{TEN_PACKETS, fingerprint, shaper, started};

fn wait_for_interfaces(shaper: &Shaper, expected: impl Fn(&[Json]) -> bool) {
    wait_until("the interfaces are followed", || {
        expected(shaper.request("GET", "/v1/status", "")["interfaces"].as_array().unwrap())
    });
}

#[test]
#[ignore = "needs root"]
fn an_interface_is_limited_when_it_comes_and_when_it_comes_again() {
    let pair = Pair { sender: Namespace::create(), receiver: Namespace::create() };
    let mut shaper = shaper(&pair.receiver);
    shaper.write("policy.toml", "[[interface]]\nname = 'eth*'\n[[rule]]\nname = 'a'\ninterface = 'eth0'\nproto = 'udp'\nper = 'interface'\nrate = '1/hour'\ncapacity = 9");
    shaper.start("--config policy.toml");
    assert_eq!(shaper.json("status")["waiting_for"][0], "eth*");
    for (sent, verdicts) in [(8, [8, 0]), (16, [10, 6])] {
        pair.connect("");
        wait_for_interfaces(&shaper, |all| all.len() == 1);
        Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 8);
        assert_eq!(shaper.settled("a", sent), verdicts);
        pair.receiver.ip("link delete eth0");
        wait_for_interfaces(&shaper, <[_]>::is_empty);
    }
}

#[test]
#[ignore = "needs root"]
fn lost_events_hide_nothing() {
    let pair = Pair::create();
    pair.receiver.ip("link add veth0 index 77 type veth peer name peer0; link add br0 type bridge");
    let shaper = started(&pair.receiver, &format!("veth* {TEN_PACKETS}"));
    shaper.daemon.as_ref().unwrap().signal(SIGSTOP);
    pair.receiver.ip(&(0..600)
        .map(|step| format!("link set br0 mtu {};", 1300 + step % 2))
        .collect::<String>());
    pair.receiver.ip(
        "link delete veth0; link add veth0 index 77 type veth peer name peer0; link add veth1 type veth peer name peer1;
         link set veth0 up; link set peer0 up",
    );
    shaper.daemon.as_ref().unwrap().signal(SIGCONT);
    wait_for_interfaces(&shaper, |all| all.len() == 2);
    let wire = Wire::open(&pair.receiver, "peer0");
    wait_until("the new veth0 is limited", || {
        wire.repeat(&Frame::default(), 1);
        shaper.verdicts("default")[1] > 0
    });
}

#[test]
#[ignore = "needs root"]
fn where_xdp_is_refused_auto_takes_tc_and_a_forced_one_leaves_nothing() {
    let pair = Pair::create();
    pair.receiver.ip("link add br0 type bridge");
    let holder = started(&pair.receiver, &format!("eth0 --hook xdp {TEN_PACKETS}"));
    let (mut shaper, before) = (shaper(&pair.receiver), fingerprint(&pair.receiver));
    shaper.fails("run br0 --hook xdp --rate 1mbit", 1, &["no XDP", "`tc`"]);
    shaper.fails(
        "run eth0 --hook xdp-generic --rate 1mbit",
        1,
        &["another program holds its XDP hook"],
    );
    assert!(fingerprint(&pair.receiver) == before && !shaper.path("run").exists());

    shaper.start("eth0 br0 --proto udp --action drop");
    assert!(
        shaper.json("status")["interfaces"].as_array().unwrap().iter().all(|it| it["hook"] == "tc")
    );
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 12);
    assert_eq!([holder.settled("default", 12), shaper.settled("default", 10)], [[10, 2], [0, 10]]);
}

#[test]
#[ignore = "needs root"]
fn neighbours_keep_running_and_survive_our_exit() {
    let pair = Pair::create();
    let mut first = started(&pair.receiver, "eth0 --proto udp --rate 1gbit");
    let second = started(&pair.receiver, "eth0 --proto udp --rate 1gbit");
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::default(), 5);
    assert_eq!([first.settled("default", 5), second.settled("default", 5)], [[5, 0]; 2]);
    first.stop(SIGTERM);
    wire.repeat(&Frame::default(), 5);
    second.settled("default", 10);
}
