//! What keeps a link working passes a full limit, within a budget that makes it no tunnel.

use std::{
    net::{Ipv6Addr, SocketAddrV6, UdpSocket},
    time::Instant,
};

use nix::net::if_::if_nametoindex;
use shaper_lab::{
    frame::Frame,
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::{Udp, Wire},
    wait_until,
};

use super::XDP_AND_TC;
use crate::started;

/// A daemon at the receiver, whose one bucket each way is full.
fn full<'a>(pair: &'a Pair, hook: &str) -> Shaper<'a> {
    let arguments =
        format!("eth0 --hook {hook} --direction both --per all --rate 1/hour --capacity 9");
    let shaper = started(&pair.receiver, &arguments);
    for (host, frames) in [(&pair.sender, 1), (&pair.receiver, 2)] {
        Wire::open(host, "eth0").repeat(&Frame::between("203.0.113.1", "203.0.113.2"), 11);
        wait_until("the bucket is full", || shaper.verdicts("default")[1] >= frames);
    }
    shaper
}

fn dhcp_server(pair: &Pair) -> Udp {
    for device in ["all", "eth0"] {
        pair.receiver.sysctl(&format!("net.ipv4.conf.{device}.rp_filter"), "0");
    }
    Udp::new(&pair.receiver, &pair.receiver, "0.0.0.0:67")
}

fn dhcp_request(client: u8) -> Vec<u8> {
    let frame = Frame { sport: 68, ..Frame::between("0.0.0.0", "255.255.255.255") };
    let mut bytes = frame.to_port(67).sized(342).bytes();
    let end_of_source_mac = 11;
    bytes[end_of_source_mac] = client;
    bytes
}

#[test]
#[ignore = "needs root"]
fn neighbours_find_each_other_behind_a_full_limit() {
    for hook in XDP_AND_TC {
        let pair = Pair::create();
        let _shaper = full(&pair, hook);
        for host in [&pair.sender, &pair.receiver] {
            host.ip("neighbour flush dev eth0 nud permanent");
        }
        for (address, socket) in
            [("192.0.2.2", "192.0.2.2:5000"), ("2001:db8::2", "[2001:db8::2]:5000")]
        {
            let udp = Udp::new(&pair.sender, &pair.receiver, socket);
            udp.send(0, 100);
            wait_until("the neighbour answers", || {
                pair.sender.run(&format!("ip neighbour show {address}")).contains("REACHABLE")
            });
            assert!(udp.received().is_empty(), "{hook}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn dhcp_of_both_families_passes_a_full_limit() {
    const ALL_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
    for hook in XDP_AND_TC {
        let pair = Pair::create();
        pair.sender.ip("address add fe80::1/64 dev eth0 nodad");
        pair.receiver.ip("address add fe80::2/64 dev eth0 nodad");
        let _shaper = full(&pair, hook);

        let server = dhcp_server(&pair);
        Wire::open(&pair.sender, "eth0").send(&dhcp_request(1));
        server.expect(1);

        let [(client, link), (server, server_link)] = [(&pair.sender, 546), (&pair.receiver, 547)]
            .map(|(host, port)| {
                host.within(|| {
                    (
                        UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap(),
                        if_nametoindex("eth0").unwrap(),
                    )
                })
            });
        let receive = |socket: &UdpSocket| {
            socket.set_nonblocking(true).unwrap();
            wait_until("the message arrives", || socket.peek_from(&mut []).is_ok());
            socket.recv_from(&mut []).unwrap().1
        };
        server.join_multicast_v6(&ALL_SERVERS, server_link).unwrap();
        client.send_to(&[1; 100], SocketAddrV6::new(ALL_SERVERS, 547, 0, link)).unwrap();
        server.send_to(&[2; 100], receive(&server)).unwrap();
        assert_eq!(receive(&client).port(), 547, "{hook}");
    }
}

#[test]
#[ignore = "needs root"]
fn each_sender_has_a_budget_and_all_have_one_together() {
    for hook in XDP_AND_TC {
        // Each sends more than its burst, or all together do.
        for (clients, each, burst, rate) in [(1, 100, 20, 10.0), (200, 5, 400, 200.0)] {
            let pair = Pair::create();
            let (shaper, server) = (full(&pair, hook), dhcp_server(&pair));
            let (wire, dropped) = (Wire::open(&pair.sender, "eth0"), shaper.verdicts("default")[1]);
            let (start, mut arrived) = (Instant::now(), 0);
            for client in 0..clients {
                (0..each).for_each(|_| wire.send(&dhcp_request(client)));
            }
            wait_until("each has arrived or is dropped", || {
                arrived += server.received().len() as u64;
                arrived + shaper.verdicts("default")[1] - dropped >= u64::from(clients) * each
            });
            let most = burst + 1 + (rate * start.elapsed().as_secs_f64()) as u64;
            // The hosts' own reports of multicast groups may have taken a few.
            assert!((burst - 4..=most).contains(&arrived), "{hook}: {arrived} from {clients}");
        }
    }
}

fn forwarded(router: &Namespace) -> u64 {
    let counters = router.run("cat /proc/net/snmp6");
    let count = counters.lines().find_map(|line| line.strip_prefix("Ip6OutForwDatagrams"));
    count.unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs root"]
fn a_solicitation_for_a_host_behind_the_router_is_an_ordinary_packet() {
    let (icmpv6, solicitation, hop_limit_offset) = (58, 135 << 8, 21);
    let frames = [86, 1458].map(|len| {
        let frame = Frame {
            proto: icmpv6,
            sport: solicitation,
            ..Frame::between("2001:db8::1", "2001:db8:1::1")
        };
        let mut bytes = frame.sized(len).bytes();
        bytes[hop_limit_offset] = 255;
        bytes
    });
    for hook in XDP_AND_TC {
        let (pair, behind) = (Pair::create(), Namespace::create());
        let (router, wire) = (&pair.receiver, Wire::open(&pair.sender, "eth0"));
        router.sysctl("net.ipv6.conf.all.forwarding", "1");
        router.ip(&format!("link add lan up type veth peer name eth0 netns {}", behind.name));
        behind.ip("link set eth0 up");
        router.ip("route add 2001:db8:1::/64 dev lan");
        frames.iter().for_each(|frame| wire.send(frame));
        wait_until("both are routed on", || forwarded(router) == 2);

        let shaper = full(&pair, hook);
        let dropped = shaper.verdicts("default")[1];
        frames.iter().for_each(|frame| wire.send(frame));
        wait_until("both are dropped", || shaper.verdicts("default")[1] >= dropped + 2);
        assert_eq!(forwarded(router), 2, "{hook}");
    }
}
