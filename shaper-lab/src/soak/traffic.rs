//! Sends the streams from every CPU, and notes what arrives. Sockets tell that, not shaper.

use std::{
    net::UdpSocket,
    sync::{
        Mutex, RwLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{RecvTimeoutError, channel},
    },
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use nix::{
    errno::Errno,
    sched::{CpuSet, sched_getaffinity},
    sys::socket::{setsockopt, sockopt},
    unistd::{Pid, write},
};

use super::{bound::Arrival, streams::Stream};
use crate::{
    frame::{Frame, RECEIVER_MAC, SENDER_MAC},
    net::Pair,
    traffic::{Wire, pin_to_cpu},
};

/// All CPUs wake at the same ticks, so that their packets meet.
const TICK: Duration = Duration::from_millis(4);
/// An hour's worth.
const MOST_TICKS: usize = 900_000;

pub struct Traffic<'a> {
    pair: &'a Pair,
    start: Instant,
    /// Towards the limited host, and from it.
    wires: RwLock<[Wire; 2]>,
    inboxes: Vec<Inbox>,
    pub streams: &'static [Stream],
    pub cpus: Vec<usize>,
    pub sent: AtomicU64,
}

struct Inbox {
    socket: UdpSocket,
    arrivals: Mutex<Vec<Arrival>>,
}

impl<'a> Traffic<'a> {
    pub fn new(pair: &'a Pair, streams: &'static [Stream]) -> Self {
        let inbox = |stream: &Stream| {
            let host = if stream.is_egress { &pair.sender } else { &pair.receiver };
            let socket = host.within(|| UdpSocket::bind(("0.0.0.0", stream.port)).unwrap());
            socket.set_nonblocking(true).unwrap();
            setsockopt(&socket, sockopt::RcvBufForce, &(256 << 20)).unwrap();
            Inbox { socket, arrivals: Mutex::default() }
        };
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
        Self {
            pair,
            start: Instant::now(),
            wires: RwLock::new(wires(pair)),
            inboxes: streams.iter().map(inbox).collect(),
            streams,
            cpus: (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu).unwrap()).collect(),
            sent: AtomicU64::new(0),
        }
    }

    pub fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub fn flow_during(&self, seed: u64, work: impl FnOnce()) {
        thread::scope(|scope| {
            let start_on = |&cpu| {
                // It is also dropped if `work` panics.
                let (working, is_working) = channel::<()>();
                scope.spawn(move || {
                    pin_to_cpu(cpu);
                    for _ in 0..MOST_TICKS {
                        let (now, tick) = (self.start.elapsed().as_micros(), TICK.as_micros());
                        let rest = Duration::from_micros((tick - now % tick) as u64);
                        if is_working.recv_timeout(rest) == Err(RecvTimeoutError::Disconnected) {
                            return;
                        }
                        // All CPUs choose the same stream at the same tick.
                        self.send_burst(&mut Rng::with_seed(seed ^ (now / tick) as u64));
                    }
                    panic!("the trial has outlasted its traffic");
                });
                working
            };
            let _working = Vec::from_iter(self.cpus.iter().map(start_on));
            work();
        });
    }

    /// Each burst has a packet that is denied, so that a gap of one tick shows.
    fn send_burst(&self, random: &mut Rng) {
        let chosen = random.usize(..self.streams.len());
        (0..random.u8(1..=5)).for_each(|_| self.send(&self.streams[chosen]));
        self.send(&self.streams[0]);
        self.read(&self.inboxes[chosen]);
    }

    pub fn send(&self, stream: &Stream) {
        self.send_to(stream.port, stream.is_egress);
    }

    /// The packet ends with the time.
    pub fn send_to(&self, port: u16, is_egress: bool) {
        let mut frame = Frame::default().to_port(port).sized(0);
        let mut macs = [RECEIVER_MAC, SENDER_MAC];
        if is_egress {
            (frame.src, frame.dst) = (frame.dst, frame.src);
            macs.reverse();
        }
        let payload = frame.transport_offset() + 8;
        let mut bytes = frame.sized(payload + size_of::<f64>()).bytes();
        bytes[..12].copy_from_slice(macs.as_flattened());
        bytes[payload..].copy_from_slice(&self.now().to_be_bytes());
        match write(&self.wires.read().unwrap()[usize::from(is_egress)].0, &bytes) {
            // A hook on the way out has dropped it, or the far end is down.
            Ok(_) | Err(Errno::ENOBUFS) => drop(self.sent.fetch_add(1, Relaxed)),
            Err(error) => assert_eq!(error, Errno::ENETDOWN),
        }
    }

    fn read(&self, inbox: &Inbox) {
        let (mut arrivals, mut sent) = (inbox.arrivals.lock().unwrap(), [0; size_of::<f64>()]);
        while inbox.socket.recv(&mut sent).is_ok() {
            arrivals.push(Arrival { sent: f64::from_be_bytes(sent), read: self.now() });
        }
    }

    pub fn arrivals(&self, stream: &Stream) -> Vec<Arrival> {
        let inbox =
            &self.inboxes[self.streams.iter().position(|it| it.port == stream.port).unwrap()];
        self.read(inbox);
        inbox.arrivals.lock().unwrap().clone()
    }

    /// Sends nothing during `work`, which may make the veth again.
    pub fn pause_while(&self, work: impl FnOnce()) {
        let mut held = self.wires.write().unwrap();
        work();
        *held = wires(self.pair);
    }
}

fn wires(pair: &Pair) -> [Wire; 2] {
    [&pair.sender, &pair.receiver].map(|host| Wire::open(host, "eth0"))
}
