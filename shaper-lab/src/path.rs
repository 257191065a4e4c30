//! A server, a router and many clients, with a round trip between them and perhaps a slow link.
//!
//! ```text
//! server ── wan [router] lan ── [access] ── clients
//!    └ the far delay               └ the near delay, and the link
//! ```
//!
//! Both directions cross both of the router's devices, in frames of a wire's size. Their checksums
//! are complete, and the receiver checks them. Not every kernel has netem, so a relay makes the
//! round trip. It holds only what the clients send, which in a download is the smaller part.

mod relay;

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
    thread::available_parallelism,
    time::Duration,
};

use self::relay::Relay;
use crate::{net::Namespace, raw::compute_checksums};

/// The router's devices. Each host has an `eth0` towards the router.
pub const TO_SERVER: &str = "wan";
pub const TO_CLIENTS: &str = "lan";
/// The device of `access` that has the link.
const LINK: &str = "link0";

pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const SERVER6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
const CLIENTS: [&str; 2] = ["10.1.0.0/16", "2001:db8:1::/48"];

/// The numbers of the clients in the upper half of the range, and their prefix.
pub const UNLISTED: Range<usize> = 0x7fff..0xffff;
pub const UNLISTED_PREFIX: &str = "10.1.128.0/17";

/// A socket in `clients` can bind any of these, from 10.1.0.1 on.
pub fn client_address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 1, 0, 1).to_bits() + number as u32)
}

/// Each client has a /64, from 2001:db8:1:1::1 on.
pub fn client_address6(number: usize) -> Ipv6Addr {
    Ipv6Addr::new(0x2001, 0xdb8, 1, number as u16 + 1, 0, 0, 0, 1)
}

/// Where the round trip is spent, as the router sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Side {
    /// Towards the server.
    #[default]
    Far,
    /// Towards the clients.
    Near,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub round_trip: Duration,
    pub side: Side,
    /// More of it, on the other side.
    pub other_round_trip: Option<Duration>,
    /// The rate of a link from the router to the clients. Its queue holds half a second.
    pub link_mbit: Option<f64>,
}

pub struct Path {
    relay: Relay,
    other_relay: Option<Relay>,
    pub server: Namespace,
    pub router: Namespace,
    pub access: Namespace,
    pub clients: Namespace,
}

impl Path {
    pub fn create(layout: Layout) -> Self {
        let [server, router, access, clients] = std::array::from_fn(|_| host());
        let ([clients4, clients6], everywhere) = (CLIENTS, ["0.0.0.0/0", "::/0"]);
        join(0, [(&server, "eth0", CLIENTS), (&router, TO_SERVER, everywhere)]);
        join(1, [(&router, TO_CLIENTS, CLIENTS), (&access, "eth0", everywhere)]);
        join(2, [(&access, LINK, CLIENTS), (&clients, "eth0", everywhere)]);
        clients
            .ip(&format!("route add local {clients4} dev lo; route add local {clients6} dev lo"));
        // Under XDP a veth has a ring of 256 frames. Since Linux 6.16 a qdisc holds what does not fit.
        server.tc("qdisc add dev eth0 root pfifo limit 10000");
        let (routers_cpu, relays_cpu) = next_cpus();
        // Or TCP resends what one CPU has overtaken on another.
        router.receive_on(TO_SERVER, routers_cpu);
        let mut places = [(&server, "eth0"), (&access, LINK)];
        if layout.side == Side::Near {
            places.reverse();
        }
        let start = |(host, device), delay| Relay::start(host, device, delay, relays_cpu);
        let relay = start(places[0], layout.round_trip);
        let other_relay = layout.other_round_trip.map(|it| start(places[1], it));
        let path = Self { relay, other_relay, server, router, access, clients };
        layout.link_mbit.inspect(|mbit| path.set_link(*mbit));
        path
    }

    /// Gives the link to the clients this speed, from now on.
    pub fn set_link(&self, mbit: f64) {
        self.access.slow_down(LINK, mbit);
    }

    /// Makes some clients share a link of this speed, as on bad Wi-Fi. It does not go with the link of all.
    pub fn set_wifi(&self, clients: &[usize], mbit: f64) {
        let queue = (mbit * 30_000.0) as u32;
        let filters = clients.iter().map(|it| {
            format!(
                ";filter add dev {LINK} parent 1: protocol ip u32 match ip dst {} flowid 1:1",
                client_address(*it)
            )
        });
        self.access.tc(&format!(
            "qdisc add dev {LINK} root handle 1: htb;
             class add dev {LINK} parent 1: classid 1:1 htb rate {mbit}mbit quantum 1514;
             qdisc add dev {LINK} parent 1:1 bfifo limit {queue}{}",
            String::from_iter(filters)
        ));
    }

    pub fn set_other_round_trip(&self, client: usize, round_trip: Duration) {
        self.other_relay.as_ref().unwrap().set_delay(client_address(client).into(), round_trip);
    }

    /// Gives one client a round trip of its own, from now on.
    pub fn set_round_trip(&self, client: usize, round_trip: Duration) {
        self.relay.set_delay(client_address(client).into(), round_trip);
        self.relay.set_delay(client_address6(client).into(), round_trip);
    }
}

/// Two that differ, since one is too slow for 1,000 Mbit/s. Paths take the CPUs in turn.
fn next_cpus() -> (usize, usize) {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let (turn, cpus) = (MADE.fetch_add(1, Ordering::Relaxed), available_parallelism().unwrap());
    (turn % cpus, (turn + 1) % cpus)
}

fn host() -> Namespace {
    let host = Namespace::create();
    for (name, value) in [
        ("ipv4.ip_forward", "1"),
        ("ipv6.conf.all.forwarding", "1"),
        ("ipv6.ip_nonlocal_bind", "1"),
        ("ipv4.conf.all.rp_filter", "0"),
        ("ipv4.conf.default.rp_filter", "0"),
        // A packet that has found its socket is not forwarded to the relay.
        ("ipv4.ip_early_demux", "0"),
        // No connection learns from an earlier one.
        ("ipv4.tcp_no_metrics_save", "1"),
        // Enough for 1,000 Mbit/s at 80 ms.
        ("ipv4.tcp_rmem", "4096 131072 33554432"),
        ("ipv4.tcp_wmem", "4096 16384 33554432"),
    ] {
        host.sysctl(&format!("net.{name}"), value);
    }
    host
}

/// Makes the veth of one hop. An end is a host, its device, and the prefixes that lie beyond it.
fn join(hop: usize, ends: [(&Namespace, &str, [&str; 2]); 2]) {
    let [(left, device, _), (right, peer, _)] = ends;
    left.ip(&format!("link add {device} type veth peer name {peer} netns {}", right.name));
    let [first, second] = [4 * hop + 1, 4 * hop + 2];
    let numbers = [(first, second), (second, first)];
    for ((host, device, [beyond4, beyond6]), (own, other)) in ends.into_iter().zip(numbers) {
        compute_checksums(host, device);
        // The neighbours are fixed, since a host with a relay answers no ARP.
        host.ip(&format!(
            "link set lo up; link set {device} address 02:00:00:00:00:{own:02x} addrgenmode none;
             link set {device} up; address add 192.0.2.{own}/30 dev {device};
             address add 2001:db8::{own:x}/126 dev {device} nodad;
             neighbour add 192.0.2.{other} lladdr 02:00:00:00:00:{other:02x} dev {device};
             neighbour add 2001:db8::{other:x} lladdr 02:00:00:00:00:{other:02x} dev {device};
             route add {beyond4} via 192.0.2.{other}; route add {beyond6} via 2001:db8::{other:x}"
        ));
    }
    ends.iter().for_each(|(host, device, _)| host.wait_until_up(device));
}
