//! Senders and receivers. Every loop is bounded in packets and in time.

use std::{
    io::IoSlice,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::{AsRawFd, OwnedFd},
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::{
    libc,
    net::if_::if_nametoindex,
    sched::{CpuSet, sched_setaffinity},
    sys::socket::{
        AddressFamily, ControlMessage, ControlMessageOwned, LinkAddr, MsgFlags, MultiHeaders,
        SockFlag, SockType, SockaddrLike, bind, recvmsg, sendmmsg, setsockopt, socket, sockopt,
    },
    unistd::Pid,
};
use serde_json::Value as Json;

use crate::{
    frame::Frame,
    net::{Namespace, Pair, Process, stdout_of},
    wait_until,
};

/// It receives the frames of `protocol`, and none for zero.
fn packet_socket(host: &Namespace, device: &str, protocol: u16) -> OwnedFd {
    host.within(|| {
        let wire =
            socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None).unwrap();
        let raw = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_ifindex: if_nametoindex(device).unwrap() as i32,
            sll_protocol: protocol.to_be(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the pointer is to a whole `sockaddr_ll`.
        let address = unsafe { LinkAddr::from_raw((&raw const raw).cast(), None) };
        bind(wire.as_raw_fd(), &address.unwrap()).unwrap();
        wire
    })
}

/// Copies the frames that a device's stack sees, both ways.
pub struct Listener(OwnedFd);

impl Listener {
    pub fn open(host: &Namespace, device: &str) -> Self {
        let socket = packet_socket(host, device, libc::ETH_P_ALL as u16);
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).unwrap();
        let (on, len) = (1_i32, size_of::<i32>() as u32);
        // SAFETY: the option's value is an integer.
        let result = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_PACKET,
                libc::PACKET_AUXDATA,
                (&raw const on).cast(),
                len,
            )
        };
        assert_eq!(result, 0);
        Self(socket)
    }

    /// Those since the last call, each with the VLAN tag that the kernel has taken out of it.
    pub fn frames(&self) -> Vec<Vec<u8>> {
        let next = || {
            let (mut frame, mut control) =
                (vec![0; 1 << 16], nix::cmsg_space!(libc::tpacket_auxdata));
            let mut buffers = [std::io::IoSliceMut::new(&mut frame)];
            let flags = MsgFlags::MSG_DONTWAIT;
            let message =
                recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut control), flags).ok()?;
            let Some(ControlMessageOwned::Unknown(notes)) = message.cmsgs().unwrap().next() else {
                panic!("no notes")
            };
            let len = message.bytes;
            // SAFETY: that is what the option asks for.
            let notes = unsafe {
                notes.data_bytes.as_ptr().cast::<libc::tpacket_auxdata>().read_unaligned()
            };
            frame.truncate(len);
            if notes.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
                frame.splice(
                    12..12,
                    [notes.tp_vlan_tpid, notes.tp_vlan_tci].into_iter().flat_map(u16::to_be_bytes),
                );
            }
            Some(frame)
        };
        std::iter::from_fn(next).collect()
    }
}

/// Sends frames as they are. On a veth the far end's TC hook has run when a call returns.
pub struct Wire(pub OwnedFd);

impl Wire {
    pub fn open(host: &Namespace, device: &str) -> Self {
        Self(packet_socket(host, device, 0))
    }

    /// A frame that a hook on the way out drops counts as sent.
    pub fn send(&self, frame: &[u8]) {
        let sent = nix::unistd::write(&self.0, frame);
        assert!(matches!(sent, Ok(_) | Err(nix::Error::ENOBUFS)), "{sent:?}");
    }

    pub fn repeat(&self, frame: &Frame, times: u64) {
        let bytes = frame.bytes();
        (0..times).for_each(|_| self.send(&bytes));
    }

    pub fn send_all(&self, frames: &[Vec<u8>]) {
        const BATCH: usize = 64;
        let mut headers = MultiHeaders::<LinkAddr>::preallocate(BATCH, None);
        for batch in frames.chunks(BATCH) {
            let slices = Vec::from_iter(batch.iter().map(|frame| [IoSlice::new(frame)]));
            let none: [ControlMessage; 0] = [];
            let sent = sendmmsg(
                self.0.as_raw_fd(),
                &mut headers,
                &slices,
                [None; BATCH],
                none,
                MsgFlags::empty(),
            );
            assert_eq!(sent.unwrap().count(), batch.len());
        }
    }
}

/// What a sender has done. The time from its first packet to its last lies between two bounds.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub packets: u64,
    pub at_least: Duration,
    pub at_most: Duration,
}

impl Sent {
    /// Asserts that `passed` is within 1% of `capacity + rate * time`, all in packets.
    #[track_caller]
    pub fn assert_limited(&self, passed: u64, capacity: f64, rate: f64) {
        let [least, most] =
            [self.at_least, self.at_most].map(|time| capacity + rate * time.as_secs_f64());
        assert!(
            (least * 0.99..=most * 1.01).contains(&(passed as f64)),
            "{passed} is not {least:.0} to {most:.0}: {self:?}"
        );
    }
}

/// Calls `send` with 0, 1, … at `rate` a second, as far as the machine can.
///
/// A bucket leaks while the sender is held up. After a stall near the end, the sender goes on for
/// as long again, so that a test finds the bucket full. It never takes more than twice `time`.
pub fn pace(rate: f64, time: Duration, mut send: impl FnMut(u64)) -> Sent {
    let stall = Duration::from_secs_f64(2.0 / rate) + Duration::from_millis(5);
    let before = Instant::now();
    send(0);
    let (start, mut end) = (Instant::now(), time);
    let mut sent = Sent { packets: 1, at_least: Duration::ZERO, at_most: Duration::ZERO };
    loop {
        let now = start.elapsed();
        if now >= end || sent.packets as f64 >= rate * end.as_secs_f64() {
            break;
        }
        if sent.packets as f64 > now.as_secs_f64() * rate {
            sleep(Duration::from_micros(200));
            continue;
        }
        let gap = now - sent.at_least;
        if gap > stall {
            end = end.max(now + gap).min(2 * time);
        }
        sent.at_least = now;
        send(sent.packets);
        sent.packets += 1;
    }
    Sent { at_most: before.elapsed(), ..sent }
}

pub fn pin_to_cpu(cpu: usize) {
    let mut cpus = CpuSet::new();
    cpus.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
}

/// A UDP socket in each of two namespaces.
pub struct Udp {
    pub from: UdpSocket,
    pub to: UdpSocket,
}

impl Udp {
    pub fn new(from: &Namespace, to: &Namespace, address: &str) -> Self {
        let is_v4 = address.parse::<SocketAddr>().unwrap().is_ipv4();
        Self::from_source(from, if is_v4 { "0.0.0.0" } else { "::" }, to, address)
    }

    /// `source` is one of the addresses of `from`. With port 0 in `address`, the kernel chooses one.
    pub fn from_source(from: &Namespace, source: &str, to: &Namespace, address: &str) -> Self {
        let (source, address): (IpAddr, SocketAddr) =
            (source.parse().unwrap(), address.parse().unwrap());
        let to = to.within(|| UdpSocket::bind(address).unwrap());
        let from = from.within(|| UdpSocket::bind((source, 0)).unwrap());
        let port = to.local_addr().unwrap().port();
        from.connect((address.ip(), port)).unwrap();
        to.set_nonblocking(true).unwrap();
        setsockopt(&to, sockopt::RcvBufForce, &(256 << 20)).unwrap();
        setsockopt(&from, sockopt::SndBufForce, &(256 << 20)).unwrap();
        Self { from, to }
    }

    /// Sends a frame of `len` bytes, whose payload starts with `number`.
    pub fn send(&self, number: u64, len: usize) {
        let headers = if self.to.local_addr().unwrap().is_ipv4() { 42 } else { 62 };
        let mut payload = number.to_be_bytes().to_vec();
        payload.resize(len - headers, 0);
        self.from.send(&payload).unwrap();
    }

    /// The numbers of the packets that have come since the last call.
    pub fn received(&self) -> Vec<u64> {
        let mut number = [0; 8];
        std::iter::from_fn(|| self.to.recv(&mut number).ok().map(|_| u64::from_be_bytes(number)))
            .collect()
    }

    pub fn stamp_arrivals(&self) {
        setsockopt(&self.to, sockopt::ReceiveTimestampns, &true).unwrap();
    }

    /// Like `received`, with the time at which the kernel had each packet.
    pub fn arrivals(&self) -> Vec<(u64, Duration)> {
        let next = || {
            let (mut number, mut control) = ([0; 8], nix::cmsg_space!(libc::timespec));
            let mut buffers = [std::io::IoSliceMut::new(&mut number)];
            let message = recvmsg::<()>(
                self.to.as_raw_fd(),
                &mut buffers,
                Some(&mut control),
                MsgFlags::empty(),
            )
            .ok()?;
            let ControlMessageOwned::ScmTimestampns(time) = message.cmsgs().ok()?.next()? else {
                return None;
            };
            Some((u64::from_be_bytes(number), time.into()))
        };
        std::iter::from_fn(next).collect()
    }

    /// Waits for exactly so many packets.
    #[track_caller]
    pub fn expect(&self, count: u64) -> Vec<u64> {
        let mut numbers = Vec::new();
        wait_until("the packets arrive", || {
            numbers.extend(self.received());
            numbers.len() as u64 >= count
        });
        assert_eq!(numbers.len() as u64, count);
        numbers
    }
}

/// Runs iperf3 from `client` to 192.0.2.2 in `server`, and gives its report.
pub fn iperf(client: &Namespace, server: &Namespace, arguments: &str) -> Json {
    let _server = Process::spawn(
        server.command("iperf3").args(["--server", "--one-off", "--json"]).stdout(Stdio::null()),
    );
    wait_until("iperf3 listens", || server.run("ss -Hltn sport = :5201").contains("5201"));
    let mut iperf = client.command("timeout");
    iperf
        .args(["120", "iperf3", "--client", "192.0.2.2", "--json", "--get-server-output"])
        .args(arguments.split_whitespace());
    serde_json::from_str(&stdout_of(iperf.output().unwrap())).unwrap()
}

impl Pair {
    /// Gives the sender one more IPv4 address, and opens a stream from that to the receiver.
    pub fn udp_from(&self, source: &str, address: &str) -> Udp {
        self.sender.ip(&format!("address replace {source} dev eth0"));
        self.receiver.ip(&format!("route replace {source} via 192.0.2.1"));
        Udp::from_source(&self.sender, source, &self.receiver, address)
    }
}
