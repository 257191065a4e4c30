//! Packets in the shapes that only a real device gives them.

mod charged_once;
mod fragments;
mod link_control;
mod marks;
mod stock;
mod tunnels;
mod wrappings;

use std::{fs::File, io::Write, net::UdpSocket, os::fd::AsRawFd};

use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use shaper_lab::{
    frame::Frame,
    net::{Namespace, Pair},
    raw,
    traffic::{Udp, Wire},
};

use crate::{HOOKS, TEN_PACKETS, started};

/// The two ways in which the program reads a packet.
const XDP_AND_TC: [&str; 2] = ["xdp", "tc"];

#[test]
#[ignore = "needs root"]
fn stacked_tags_and_jumbo_frames_on_each_hook() {
    for hook in HOOKS {
        let pair = Pair::create();
        pair.sender.ip("link set eth0 mtu 9000");
        pair.receiver.ip("link set eth0 mtu 9000");
        let shaper = started(
            &pair.receiver,
            &format!("eth0 --hook {hook} --vlan 208 --dport 5000 --action drop"),
        );
        let wire = Wire::open(&pair.sender, "eth0");
        wire.repeat(&Frame { tags: vec![4, 208], ..Frame::default() }, 3);
        wire.repeat(&Frame { tags: vec![0xa000 | 208, 4], ..Frame::default() }.sized(8000), 2);
        wire.repeat(&Frame { tags: vec![208], pppoe: true, ..Frame::v6() }, 1);
        shaper.settled("default", 3);
        assert_eq!(shaper.rule("default")["dropped"]["bytes"], 16_100, "{hook}");
    }
}

#[test]
#[ignore = "needs root"]
fn an_aggregate_counts_as_its_segments_both_ways() {
    let pair = Pair::create();
    let ends = [(&pair.sender, "egress"), (&pair.receiver, "ingress")];
    let ends = ends.map(|(host, direction)| {
        started(host, &format!("eth0 --proto udp --direction {direction} --rate 1gbit"))
    });
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    setsockopt(&udp.from, sockopt::UdpGsoSegment, &1000).unwrap();
    udp.from.send(&[0; 20_500]).unwrap();
    udp.expect(21);
    for shaper in ends {
        assert_eq!(
            shaper.rule("default")["passed"],
            json!({"packets": 21, "bytes": 20_500 + 21 * 42})
        );
    }
}

/// Writes a TCP aggregate over IPv4, with 1,000 bytes to a segment.
fn write_aggregate(tap: &mut File, frame: &[u8]) {
    let (needs_checksum, tcp_v4) = (1, 1);
    let offsets = [54u16, 1000, 34, 16].map(u16::to_ne_bytes);
    tap.write_all(&[&[needs_checksum, tcp_v4], offsets.as_flattened(), frame].concat()).unwrap();
}

#[test]
#[ignore = "needs root"]
fn an_aggregate_with_a_total_length_of_zero_matches_its_port() {
    let host = Namespace::create();
    let mut tap = raw::open_tap(&host, "tap0");
    let shaper = started(&host, "tap0 --proto tcp --dport 5000 --action drop");
    for port in [5001, 5000] {
        let mut frame =
            Frame { proto: 6, ..Frame::default() }.to_port(port).sized(54 + 9500).bytes();
        frame[16..18].fill(0);
        write_aggregate(&mut tap, &frame);
    }
    assert_eq!(shaper.settled("default", 10), [0, 10]);
}

#[test]
#[ignore = "needs root"]
fn an_aggregate_from_a_tap_counts_as_its_segments() {
    let host = Namespace::create();
    let mut tap: File = raw::open_tap(&host, "tap0");
    let shaper = started(&host, "tap0 --proto tcp --rate 1gbit");
    write_aggregate(&mut tap, &Frame { proto: 6, ..Frame::default() }.sized(54 + 9500).bytes());
    shaper.settled("default", 10);
    assert_eq!(shaper.rule("default")["passed"]["bytes"], 9500 + 10 * 54);
}

#[test]
#[ignore = "needs root"]
fn a_device_with_no_link_header_matches_alike() {
    let host = Namespace::create();
    let mut tun = raw::open_tun(&host, "tun0");
    host.ip("address add 192.0.2.2/24 dev tun0");
    let shaper =
        started(&host, &format!("tun0 --direction both --per all --port 5000 {TEN_PACKETS}"));
    for frame in [Frame::default(), Frame::v6(), Frame::default().to_port(1)] {
        (0..6).for_each(|_| tun.write_all(&frame.bytes()[14..]).unwrap());
    }
    host.within(|| {
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(&[0; 58], "192.0.2.1:5000").unwrap()
    });
    assert_eq!(shaper.settled("default", 13), [11, 2]);
    assert_eq!(shaper.rule("default")["passed"]["bytes"], 11 * 86);
}

#[test]
#[ignore = "needs root"]
fn headers_outside_the_linear_part_are_read() {
    let pair = Pair::create();
    let shaper = started(&pair.sender, "eth0 --direction egress --dport 5000 --action drop");
    let wire = Wire::open(&pair.sender, "eth0");
    raw::send_through_ring(wire.0.as_raw_fd(), &Frame::v6().sized(1000).bytes());
    assert_eq!(shaper.settled("default", 1), [0, 1]);
}
