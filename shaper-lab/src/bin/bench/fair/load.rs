//! Sends flows from two CPUs, and records what arrives. Times are in seconds since the start.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    ops::Range,
    os::fd::AsRawFd,
    thread::{self, sleep},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use nix::{
    libc,
    sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, setsockopt, sockopt},
};
use shaper_lab::traffic::{Udp, pin_to_cpu};

use super::network::{Network, UNLISTED, client_address};

const CPUS: usize = 2;
const UDP_PORT: u16 = 5000;
const UDP_HEADERS: usize = 42;
/// A full frame over its payload, with timestamps.
const TCP_OVERHEAD: f64 = 1514.0 / 1448.0;
/// A datagram's number is its flow, above the microsecond at which it was sent.
const TIME_BITS: u32 = 40;
const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Kind {
    /// By its congestion control.
    Tcp(&'static str),
    /// In frames of `len` bytes.
    Udp { mbit: f64, len: usize },
}

#[derive(Clone)]
pub struct Flow {
    pub subscriber: usize,
    /// Each datagram goes to another unlisted address.
    pub is_sprayed: bool,
    pub kind: Kind,
    pub during: Range<f64>,
}

impl Flow {
    pub fn is_tcp(&self) -> bool {
        matches!(self.kind, Kind::Tcp(_))
    }
}

#[derive(Clone, Default)]
pub struct Record {
    /// When bytes arrived, and how many with their headers.
    pub arrivals: Vec<(f64, f64)>,
    /// When each datagram was sent.
    pub sent: Vec<f64>,
    /// When each datagram that arrived was sent, and how long it took.
    pub trips: Vec<(f64, f64)>,
}

impl Record {
    pub fn mbit(&self, during: &Range<f64>) -> f64 {
        let arrivals = self.arrivals.iter().filter(|(time, _)| during.contains(time));
        arrivals.map(|(_, bytes)| bytes).sum::<f64>() * 8e-6 / (during.end - during.start)
    }
}

pub struct Outcome {
    /// For each flow.
    pub records: Vec<Record>,
    /// How far the senders of UDP fell behind. If that is much, the machine was too busy.
    pub lag: f64,
}

/// The clock by which the kernel stamps arrivals.
#[derive(Clone, Copy)]
struct Clock {
    start: f64,
}

impl Clock {
    fn start() -> Self {
        Self { start: Self { start: 0.0 }.now() }
    }

    fn now(self) -> f64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() - self.start
    }

    fn sleep_until(self, time: f64) {
        sleep(Duration::from_secs_f64((time - self.now()).max(0.0)));
    }
}

pub fn run(network: &Network, flows: &[Flow], seconds: f64) -> Outcome {
    // Time for what is still in a queue.
    const DRAINING: f64 = 0.5;
    let udp = Udp::new(&network.clients, &network.clients, &format!("0.0.0.0:{UDP_PORT}"));
    udp.stamp_arrivals();
    let connections = flows.iter().enumerate().filter_map(|(index, flow)| match flow.kind {
        Kind::Tcp(algorithm) => Some((index, connect(network, flow.subscriber, algorithm))),
        Kind::Udp { .. } => None,
    });
    let (connections, clock) = (Vec::from_iter(connections), Clock::start());
    let mut outcome = Outcome { records: vec![Record::default(); flows.len()], lag: 0.0 };
    thread::scope(|scope| {
        let readers = Vec::from_iter(connections.into_iter().map(|(index, (from, to))| {
            scope.spawn(move || write(from, &flows[index].during, index % CPUS, clock));
            (index, scope.spawn(move || read(to, seconds, clock)))
        }));
        let senders = Vec::from_iter((0..CPUS).map(|cpu| {
            scope.spawn(move || network.server.within(|| send_datagrams(flows, cpu, clock)))
        }));
        while clock.now() < seconds + DRAINING {
            sleep(TICK);
            for (number, time) in udp.arrivals() {
                let (index, time) =
                    ((number >> TIME_BITS) as usize, time.as_secs_f64() - clock.start);
                let sent = (number % (1 << TIME_BITS)) as f64 / 1e6;
                let Kind::Udp { len, .. } = flows[index].kind else { unreachable!() };
                outcome.records[index].arrivals.push((time, len as f64));
                outcome.records[index].trips.push((sent, time - sent));
            }
        }
        for (index, reader) in readers {
            outcome.records[index].arrivals = reader.join().unwrap();
        }
        for datagram in senders.into_iter().flat_map(|sender| sender.join().unwrap()) {
            outcome.records[datagram.flow].sent.push(datagram.micros as f64 / 1e6);
            outcome.lag = outcome.lag.max(datagram.lag);
        }
    });
    outcome
}

/// Gives the server's end and the client's.
fn connect(network: &Network, subscriber: usize, algorithm: &str) -> (TcpStream, TcpStream) {
    let address = client_address(subscriber);
    let listener = network.clients.within(|| TcpListener::bind((address, 0)).unwrap());
    let from = network.server.within(|| {
        socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap()
    });
    // Before it connects: a socket that has started under BBR goes on pacing under any other.
    setsockopt(&from, sockopt::TcpCongestion, &algorithm.into()).unwrap();
    // Closing it discards what it has not sent.
    setsockopt(&from, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 }).unwrap();
    let address = std::net::SocketAddrV4::new(address, listener.local_addr().unwrap().port());
    socket::connect(from.as_raw_fd(), &SockaddrIn::from(address)).unwrap();
    (from.into(), listener.accept().unwrap().0)
}

fn write(mut stream: TcpStream, during: &Range<f64>, cpu: usize, clock: Clock) {
    pin_to_cpu(cpu);
    stream.set_write_timeout(Some(TICK)).unwrap();
    clock.sleep_until(during.start);
    while clock.now() < during.end {
        if let Err(error) = stream.write(&[0; 1 << 16]) {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
        }
    }
}

fn read(mut stream: TcpStream, until: f64, clock: Clock) -> Vec<(f64, f64)> {
    let (mut arrivals, mut buffer) = (Vec::new(), vec![0; 1 << 18]);
    stream.set_read_timeout(Some(TICK)).unwrap();
    // A little longer, so that the sender closes first.
    while clock.now() < until + 0.4 {
        match stream.read(&mut buffer) {
            Ok(len) => arrivals.push((clock.now(), len as f64 * TCP_OVERHEAD)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => break,
            Err(error) => panic!("{error}"),
        }
    }
    arrivals
}

struct Datagram {
    flow: usize,
    micros: u64,
    lag: f64,
}

/// Sends the flows that fall to one CPU. The gaps vary, so that no flow keeps in step with a bucket.
fn send_datagrams(flows: &[Flow], cpu: usize, clock: Clock) -> Vec<Datagram> {
    pin_to_cpu(cpu);
    let (mut random, mut sent) = (fastrand::Rng::with_seed(cpu as u64), Vec::new());
    // The flows of one subscriber differ by their socket.
    let sockets: [_; 8] = std::array::from_fn(|_| UdpSocket::bind("0.0.0.0:0").unwrap());
    let mut due = BinaryHeap::new();
    for (index, flow) in flows.iter().enumerate().skip(cpu).step_by(CPUS) {
        if let Kind::Udp { mbit, len } = flow.kind {
            let gap = (len as f64 * 8.0 / mbit) as u64;
            let first = (flow.during.start * 1e6) as u64 + random.u64(..gap);
            due.push(Reverse((first, index, gap, len)));
        }
    }
    let mut payload = [0; 1500];
    while let Some(Reverse((time, index, gap, len))) = due.pop() {
        clock.sleep_until(time as f64 / 1e6);
        let (now, flow) = (clock.now(), &flows[index]);
        if now < flow.during.end {
            let micros = (now * 1e6) as u64;
            payload[..8].copy_from_slice(&((index as u64) << TIME_BITS | micros).to_be_bytes());
            let client = if flow.is_sprayed { random.usize(UNLISTED) } else { flow.subscriber };
            let (socket, to) = (&sockets[index / CPUS % sockets.len()], client_address(client));
            socket.send_to(&payload[..len - UDP_HEADERS], (to, UDP_PORT)).unwrap();
            sent.push(Datagram { flow: index, micros, lag: now - time as f64 / 1e6 });
            due.push(Reverse((time + gap / 2 + random.u64(..=gap), index, gap, len)));
        }
    }
    sent
}
