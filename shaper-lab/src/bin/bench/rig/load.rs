//! Sends flows from two CPUs, and records what arrives. Times are in seconds since the start.

#[cfg(feature = "quic")]
mod quic;
mod tcp;
mod udp;

use std::{
    ops::Range,
    thread::{self, sleep},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use shaper_lab::path::Path;

const CPUS: usize = 2;
const TICK: Duration = Duration::from_millis(50);
/// Seconds before the start, in which connections are made.
const CONNECTING: f64 = 0.3;
/// Seconds after the end, for what is still in a queue.
const DRAINING: f64 = 0.5;

#[derive(Clone, Copy)]
pub enum Kind {
    /// A download with no end, by its congestion control.
    Tcp(&'static str),
    Fetches(Fetches),
    /// In frames of `len` bytes.
    Udp {
        mbit: f64,
        len: usize,
    },
}

impl Kind {
    /// 100 small packets a second, as of a game.
    pub const LIGHT: Self = Self::Udp { mbit: 0.12, len: 150 };

    pub fn udp(mbit: f64) -> Self {
        Self::Udp { mbit, len: 1250 }
    }
}

/// A client asks for `bytes` in each `period`, or as soon as it has the last ones.
#[derive(Clone, Copy)]
pub struct Fetches {
    pub over: Transport,
    pub congestion: &'static str,
    pub bytes: u64,
    pub period: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    /// One connection for all fetches.
    Tcp,
    /// A new one for each.
    FreshTcp,
    #[cfg(feature = "quic")]
    Quic,
}

impl Fetches {
    pub fn mbit(self) -> f64 {
        self.bytes as f64 * 8e-6 / self.period
    }

    fn times(self, during: &Range<f64>) -> impl Iterator<Item = f64> {
        let times = (0..).map(move |count| during.start + f64::from(count) * self.period);
        times.take_while(|time| *time < during.end)
    }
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
    /// When each datagram or fetch that arrived was begun, and how long it took.
    pub trips: Vec<(f64, f64)>,
    /// How far a sender of UDP fell behind.
    pub lag: f64,
    /// What the server of a connection has sent, in short spans of time.
    pub efforts: Vec<Effort>,
}

#[derive(Clone, Copy)]
pub struct Effort {
    /// The end of the span.
    pub time: f64,
    /// With those that were resent.
    pub bytes: u64,
    pub resent_bytes: u64,
}

impl Record {
    pub fn mbit(&self, during: &Range<f64>) -> f64 {
        let arrivals = self.arrivals.iter().filter(|(time, _)| during.contains(time));
        arrivals.map(|(_, bytes)| bytes).sum::<f64>() * 8e-6 / (during.end - during.start)
    }

    pub fn trips_ms(&self, begun: Range<f64>) -> impl Iterator<Item = f64> {
        self.trips.iter().filter(move |(time, _)| begun.contains(time)).map(|(_, took)| took * 1e3)
    }
}

/// The clock by which the kernel stamps arrivals.
#[derive(Clone, Copy)]
pub struct Clock {
    start: f64,
}

impl Clock {
    pub fn start() -> Self {
        Self { start: Self { start: 0.0 }.now() + CONNECTING }
    }

    pub fn now(self) -> f64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() - self.start
    }

    pub fn sleep_until(self, time: f64) {
        sleep(Duration::from_secs_f64((time - self.now()).max(0.0)));
    }
}

/// Gives a record for each flow.
pub fn run(path: &Path, flows: &[Flow], seconds: f64, clock: Clock) -> Vec<Record> {
    thread::scope(|scope| {
        let connections = Vec::from_iter(flows.iter().enumerate().filter_map(|(index, flow)| {
            let fetches = match flow.kind {
                Kind::Udp { .. } => return None,
                Kind::Fetches(fetches) => fetches,
                Kind::Tcp(congestion) => {
                    Fetches { over: Transport::Tcp, congestion, bytes: u64::MAX, period: seconds }
                }
            };
            let run = move || match fetches.over {
                Transport::Tcp | Transport::FreshTcp => {
                    tcp::run(path, flow, fetches, index % CPUS, clock)
                }
                #[cfg(feature = "quic")]
                Transport::Quic => quic::run(path, flow, fetches, clock),
            };
            Some((index, scope.spawn(run)))
        }));
        let mut records = udp::run(path, flows, seconds + DRAINING, clock);
        for (index, connection) in connections {
            records[index] = connection.join().unwrap();
        }
        records
    })
}
