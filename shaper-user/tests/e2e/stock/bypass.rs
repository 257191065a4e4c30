//! A bypass between real drivers, on the cards that QEMU emulates.

use std::net::IpAddr;

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use shaper_lab::{
    cards::{self, VIRTIO, VMXNET3},
    frame::Frame,
    inline::Inline,
    shaper::Shaper,
    traffic::{Listener, Udp, Wire},
    transfer::Connection,
    wait_until,
};

use super::cards::vmxnet3_has_xdp;
use crate::started_with;

const RULES: &str = "bypass = true
    [[rule]]\nname = 'queued'\ndirection = 'both'\nproto = 'udp'\ndport = 7\naction = 'delay'
    rate = '500kbit'\ncapacity = '2s'\nearly_drop = false
    [[rule]]\nname = 'ten'\ndirection = 'both'\nproto = 'udp'\ndport = 9\nrate = '1/hour'\ncapacity = 9
    [[rule]]\nname = 'tcp'\ndirection = 'both'\nproto = 'tcp'\nper = 'all'\nrate = '4mbit'";

fn streams(Inline { inside, outside, .. }: &Inline, port: u16) -> [Udp; 2] {
    inside.run("ping -c1 -w60 192.0.2.2");
    [(inside, outside, 2), (outside, inside, 1)]
        .map(|(from, to, host)| Udp::new(from, to, &format!("192.0.2.{host}:{port}")))
}

/// A frame's usual receiver is the vmxnet3.
fn to_a_stranger(frame: Frame) -> Vec<u8> {
    [&[2, 0, 0, 0, 0, 0x77], &frame.bytes()[6..]].concat()
}

fn expect_obstacle(shaper: &Shaper, words: &str) {
    wait_until(words, || shaper.bypass()["why"].as_str().is_some_and(|why| why.contains(words)));
}

fn expect_limits(inline: &Inline, shaper: &Shaper) {
    for udp in streams(inline, 9) {
        (0..15).for_each(|number| udp.send(number, 100));
        udp.expect(10);
    }
    assert_eq!(shaper.settled("ten", 30), [20, 10]);
}

fn expect_tcp(inline: &Inline, shaper: &Shaper) {
    let [client, server] = ["192.0.2.1", "192.0.2.2"].map(|it| it.parse::<IpAddr>().unwrap());
    for start in [Connection::download, Connection::upload] {
        let [before, _] = shaper.bypassed();
        let transfer = start(Connection::open((&inline.inside, client), (&inline.outside, server)));
        wait_until("the transfer is under way", || transfer.received() > 1_000_000);
        transfer.assert_intact();
        assert!(shaper.bypassed()[0] - before > 500);
    }
    assert!(shaper.rule("tcp")["clamped"]["packets"].as_u64().unwrap() > 0);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn two_virtio_cards_carry_tcp_and_what_waits_takes_the_stack_in_order() {
    let inline @ Inline { inside, middle, outside } = &cards::inline(VIRTIO);
    let mut shaper = started_with(middle, RULES);
    shaper.wait_for_bypass();
    expect_limits(inline, &shaper);
    expect_tcp(inline, &shaper);

    let tap = Listener::open(middle, "eth0");
    for udp in streams(inline, 7) {
        (0..30).for_each(|number| udp.send(number, 1000));
        assert_eq!(udp.expect(30), Vec::from_iter(0..30));
    }
    assert_eq!(shaper.settled("queued", 60), [60, 0]);
    assert_eq!(tap.frames().iter().filter(|frame| frame.len() == 1000).count(), 60);

    let tagged = to_a_stranger(Frame { tags: vec![7], ..Frame::default() });
    let listener = Listener::open(outside, "eth0");
    outside.ip("link set eth0 promisc on");
    Wire::open(inside, "eth0").send(&tagged);
    wait_until("the tag arrives", || listener.frames().contains(&tagged));

    assert!(shaper.ok("doctor eth0").contains(" receive queues, with interrupts on"));
    middle.ip("link set br0 type bridge vlan_filtering 1");
    expect_obstacle(&shaper, "VLAN filtering");
    middle.ip(
        "link set br0 type bridge vlan_filtering 0; link add link eth1 name tagged type vlan id 7",
    );
    expect_obstacle(&shaper, "tagged takes some of the frames");
    shaper.stop(SIGKILL);
    shaper.ok("detach");
    inside.run("ping -c1 -w60 192.0.2.2");
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_vmxnet3_has_to_keep_its_tags() {
    let inline @ Inline { inside, middle, .. } = &cards::inline(VMXNET3);
    let mut shaper = started_with(middle, RULES);
    expect_obstacle(&shaper, if vmxnet3_has_xdp() { "rx-vlan-hw-parse off" } else { "has no XDP" });
    expect_limits(inline, &shaper);
    if vmxnet3_has_xdp() {
        middle.run("ethtool -K eth0 rx-vlan-hw-parse off");
        shaper.wait_for_bypass();
        expect_tcp(inline, &shaper);
    }
    shaper.stop(SIGTERM);
    inside.run("ping -c1 -w60 192.0.2.2");
}

/// With the daemon stopped, nothing ends the bypass before the frames come.
#[test]
#[ignore = "needs root and a stock kernel"]
fn frames_that_a_card_cannot_send_are_counted() {
    let Inline { inside, middle, .. } = &cards::inline(VIRTIO);
    let shaper = started_with(middle, "bypass = true");
    shaper.wait_for_bypass();
    assert!(shaper.bypass().get("uncounted").is_none());
    let (wire, daemon) = (Wire::open(inside, "eth0"), shaper.daemon.as_ref().unwrap());
    let received = || {
        middle
            .run("ethtool -S eth0")
            .lines()
            .filter(|it| it.contains("xdp_redirects"))
            .collect::<String>()
    };
    daemon.signal(SIGSTOP);
    middle.ip("link set eth1 down");
    let before = received();
    wire.send(&to_a_stranger(Frame::default()));
    wait_until("it has been redirected", || received() != before);
    daemon.signal(SIGCONT);
    assert_eq!(shaper.bypassed(), [1, 1]);
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn a_bond_is_not_bypassed() {
    let inline = Inline::create();
    inline.middle.ip("link add bond0 type bond; link set eth1 nomaster down;
                      link set eth1 master bond0; link set bond0 master br0 up");
    expect_obstacle(&started_with(&inline.middle, RULES), "the port bond0 is a bond");
}
