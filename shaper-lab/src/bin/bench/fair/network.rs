//! A server that sends through a router to many clients. Their answers go back through two tun
//! devices and a relay, which holds each for the round trip, since not every kernel has netem.

use std::{
    fs::File,
    io::{Read, Write},
    net::Ipv4Addr,
    ops::Range,
    os::fd::AsRawFd,
    sync::mpsc::{TryRecvError, channel},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use nix::libc;
use shaper_lab::{net::Namespace, raw::open_tun, wait_until};

/// The router's devices.
pub const TO_SERVER: &str = "wan";
pub const TO_CLIENTS: &str = "lan";

/// The clients of these numbers are no subscribers.
pub const UNLISTED: Range<usize> = 0x7fff..0xffff;
pub const UNLISTED_PREFIX: &str = "10.1.128.0/17";

pub fn client_address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 1, 0, 1).to_bits() + number as u32)
}

pub struct Network {
    pub server: Namespace,
    pub router: Namespace,
    pub clients: Namespace,
    from_clients: File,
    to_server: File,
}

impl Network {
    pub fn create() -> Self {
        let [server, router, clients] = std::array::from_fn(|_| Namespace::create());
        for host in [&server, &router, &clients] {
            host.sysctl("net.ipv4.conf.all.rp_filter", "0");
            host.sysctl("net.ipv4.conf.default.rp_filter", "0");
            host.sysctl("net.ipv6.conf.default.disable_ipv6", "1");
        }
        router.sysctl("net.ipv4.ip_forward", "1");
        // Frames of a wire's size, and not aggregates.
        router.ip(&format!(
            "link add {TO_SERVER} up type veth peer name eth0 gso_max_segs 1 netns {};
             link add {TO_CLIENTS} up type veth peer name eth0 netns {};
             address add 192.0.2.2/24 dev {TO_SERVER}; address add 198.51.100.1/24 dev {TO_CLIENTS};
             route add 10.1.0.0/16 via 198.51.100.2",
            server.name, clients.name
        ));
        let [to_server, from_clients] = [&server, &clients].map(|host| open_tun(host, "tun0"));
        server.ip("link set eth0 up; address add 192.0.2.1/24 dev eth0; route add 10.1.0.0/16 via 192.0.2.2");
        clients.ip(
            "link set lo up; link set eth0 up; address add 198.51.100.2/24 dev eth0;
             route add local 10.1.0.0/16 dev lo; link set tun0 txqueuelen 10000; route add 192.0.2.1 dev tun0",
        );
        for host in [&server, &clients] {
            wait_until("the veth is up", || host.run("ip -brief link show eth0").contains(" UP "));
        }
        Self { server, router, clients, from_clients, to_server }
    }

    /// Relays the clients' packets while `work` runs.
    pub fn with_round_trip<T>(&self, round_trip: Duration, work: impl FnOnce() -> T) -> T {
        // It is also dropped if `work` panics.
        let (working, is_working) = channel::<()>();
        let (hold, held) = channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut packet = [0; 1500];
                while is_working.try_recv() != Err(TryRecvError::Disconnected) {
                    if is_readable(&self.from_clients) {
                        let len = (&self.from_clients).read(&mut packet).unwrap();
                        hold.send((Instant::now() + round_trip, packet[..len].to_vec())).unwrap();
                    }
                }
            });
            scope.spawn(move || {
                for (due, packet) in held {
                    sleep(due.saturating_duration_since(Instant::now()));
                    (&self.to_server).write_all(&packet).unwrap();
                }
            });
            let _working = working;
            work()
        })
    }
}

/// Waits for up to 100 ms.
fn is_readable(file: &File) -> bool {
    let mut wanted = libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one `pollfd`.
    unsafe { libc::poll(&raw mut wanted, 1, 100) == 1 }
}
