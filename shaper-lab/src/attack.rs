//! Floods of several kinds, and real clients that try to get through them.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use nix::sys::socket::{
    self, AddressFamily, SockFlag, SockType, SockaddrStorage, setsockopt, sockopt,
};

use crate::{
    frame::{Frame, TCP},
    net::Pair,
    traffic::{Wire, pace},
};

pub const PORT: u16 = 5000;
pub const REFLECTED_PORT: u16 = 123;
/// Of floods and of clients alike.
pub const FRAME_BYTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Looks like the clients' traffic, from random addresses.
    Forged,
    /// From one port of 5,000 servers.
    Reflected,
    /// Looks like the clients' traffic, from 2,000 hosts.
    Botnet,
    /// From random addresses.
    Syn,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Forged, Self::Reflected, Self::Botnet, Self::Syn];

    /// Its next frame, for the receiver of a [`Pair`].
    pub fn frame(self, is_v6: bool, random: &mut fastrand::Rng) -> Frame {
        let host = match self {
            Self::Forged | Self::Syn => random.u64(..),
            Self::Reflected => fastrand::Rng::with_seed(random.u64(..5000)).u64(..),
            Self::Botnet => fastrand::Rng::with_seed(random.u64(..2000)).u64(..),
        };
        let frame = match is_v6 {
            true => Frame {
                src: Ipv6Addr::from_bits(1 << 125 | u128::from(host) << 61 | 1).into(),
                ..Frame::v6()
            },
            false => Frame {
                src: Ipv4Addr::from_bits((11 << 24) + host as u32 % (115 << 24)).into(),
                ..Frame::default()
            },
        };
        let frame = Frame { sport: (host >> 48) as u16, dport: PORT, len: FRAME_BYTES, ..frame };
        match self {
            Self::Forged | Self::Botnet => frame,
            Self::Reflected => Frame { sport: REFLECTED_PORT, len: 482, ..frame },
            Self::Syn => Frame { proto: TCP, syn: true, len: 0, ..frame },
        }
    }
}

/// Ten clients send for `calm`. Then the flood starts, and a second later two more clients join
/// and forty hosts open a TCP connection each.
pub struct Attack {
    pub kind: Kind,
    pub is_v6: bool,
    pub packets_per_second: f64,
    pub calm: Duration,
}

#[derive(Debug)]
pub struct Outcome {
    /// The share of their packets that the first clients have lost, from the flood's start on.
    pub clients_lost: f64,
    /// The same for those that joined, after their first 3 s.
    pub joiners_lost: f64,
    /// The share of the connections that were made within 3 s.
    pub connected: f64,
    /// What the flood has reached.
    pub packets_per_second: f64,
}

const CLIENTS: u8 = 10;
const JOINERS: u8 = 2;
const CONNECTIONS: u8 = 40;
const SECOND: Duration = Duration::from_secs(1);

impl Attack {
    pub const CLIENT_RATE: f64 = 50.0;
    pub const LASTS: Duration = Duration::from_secs(6);

    /// 2 is the receiver.
    fn address(&self, host: u8) -> IpAddr {
        let text = if self.is_v6 { format!("2001:db8::{host}") } else { format!("192.0.2.{host}") };
        text.parse().unwrap()
    }

    pub fn run(&self, pair: &Pair) -> Outcome {
        let hosts = |first: u8, count: u8| (first..first + count).map(|host| self.address(host));
        let (mask, count) =
            (if self.is_v6 { "64 nodad" } else { "24" }, CLIENTS + JOINERS + CONNECTIONS);
        pair.sender.ip(&String::from_iter(
            hosts(10, count).map(|it| format!("address add {it}/{mask} dev eth0;")),
        ));
        pair.receiver.ip(&String::from_iter(
            hosts(10, count)
                .map(|it| format!("neighbour add {it} lladdr 02:00:00:00:00:01 dev eth0;")),
        ));
        let server = SocketAddr::new(self.address(2), PORT);
        let (udp, _tcp) = pair
            .receiver
            .within(|| (UdpSocket::bind(server).unwrap(), TcpListener::bind(server).unwrap()));
        setsockopt(&udp, sockopt::RcvBufForce, &(256 << 20)).unwrap();
        let (wire, mut random) = (Wire::open(&pair.sender, "eth0"), fastrand::Rng::with_seed(1));

        let flood_starts = Instant::now() + self.calm;
        let (joining, end) = (flood_starts + SECOND, flood_starts + Self::LASTS);
        // Each packet says which group it counts for. Those of the flood have only zeros.
        let play = |hosts: Vec<IpAddr>, start: Instant, counts_from: Instant, group: u8| {
            let sockets = pair.sender.within(|| {
                Vec::from_iter(hosts.iter().map(|it| UdpSocket::bind((*it, 0)).unwrap()))
            });
            let mut payload = vec![0; FRAME_BYTES - if self.is_v6 { 62 } else { 42 }];
            let mut counted = 0;
            thread::sleep(start.saturating_duration_since(Instant::now()));
            pace(Self::CLIENT_RATE * hosts.len() as f64, end - start - SECOND / 10, |number| {
                payload[0] = if Instant::now() >= counts_from { group } else { 0 };
                counted += u32::from(payload[0] != 0);
                sockets[number as usize % sockets.len()].send_to(&payload, server).unwrap();
            });
            counted
        };
        let (sent, connected, flooded) = thread::scope(|scope| {
            let clients = scope.spawn(|| {
                play(hosts(10, CLIENTS).collect(), flood_starts - self.calm, flood_starts, 1)
            });
            let joiners = scope.spawn(|| {
                play(hosts(10 + CLIENTS, JOINERS).collect(), joining, joining + 3 * SECOND, 2)
            });
            let connections = Vec::from_iter(
                hosts(10 + CLIENTS + JOINERS, CONNECTIONS).zip(0..).map(|(host, number)| {
                    scope.spawn(move || {
                        thread::sleep(
                            (joining + SECOND * number / CONNECTIONS.into())
                                .saturating_duration_since(Instant::now()),
                        );
                        pair.sender.within(|| connects(host, server))
                    })
                }),
            );
            thread::sleep(flood_starts.saturating_duration_since(Instant::now()));
            let (mut flooded, batch) = (0, (self.packets_per_second / 2000.0).ceil());
            pace(self.packets_per_second / batch, Self::LASTS, |_| {
                if Instant::now() < end {
                    wire.send_all(&Vec::from_iter(
                        (0..batch as u32).map(|_| self.kind.frame(self.is_v6, &mut random).bytes()),
                    ));
                    flooded += batch as u32;
                }
            });
            let connected =
                connections.into_iter().map(|it| u32::from(it.join().unwrap())).sum::<u32>();
            ([clients, joiners].map(|it| it.join().unwrap()), connected, flooded)
        });

        let (mut arrived, mut group) = ([0; 256], [0]);
        udp.set_read_timeout(Some(SECOND / 5)).unwrap();
        while udp.recv(&mut group).is_ok() {
            arrived[usize::from(group[0])] += 1;
        }
        let lost = |group: usize| 1.0 - f64::from(arrived[group]) / f64::from(sent[group - 1]);
        Outcome {
            clients_lost: lost(1),
            joiners_lost: lost(2),
            connected: f64::from(connected) / f64::from(CONNECTIONS),
            packets_per_second: f64::from(flooded) / Self::LASTS.as_secs_f64(),
        }
    }
}

fn connects(from: IpAddr, to: SocketAddr) -> bool {
    let family = if from.is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
    let stream = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
    socket::bind(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(from, 0))).unwrap();
    setsockopt(&stream, sockopt::SendTimeout, &nix::sys::time::TimeVal::new(3, 0)).unwrap();
    socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(to)).is_ok()
}
