//! Hosts that share one pool, and traffic for each of them. Sockets tell what has passed.

use std::{
    sync::Mutex,
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::Value as Json;

use crate::{
    broker::Broker, flood::flood_during, net::Pair, shaper::Shaper, traffic::Udp, wait_until,
};

/// The pool's rate, in frames a second.
const RATE: f64 = 2000.0;
const FRAME: usize = 1250;

pub struct Hosts {
    pub pairs: Vec<Pair>,
    streams: Mutex<Vec<Stream>>,
}

struct Stream {
    udp: Udp,
    demand: f64,
    /// The frames that are due, and as of when.
    owed: (f64, Instant),
    /// Sent and arrived.
    counts: [u64; 2],
}

/// What each host was sent and has let through, as shares of the pool's rate.
#[derive(Debug)]
pub struct Window {
    pub seconds: f64,
    pub sent: Vec<f64>,
    pub passed: Vec<f64>,
}

impl Window {
    pub fn total(&self) -> f64 {
        self.passed.iter().sum()
    }
}

/// For `start_with`.
pub fn policy(node: usize) -> String {
    let (url, bits) = (Broker::url("amqp", "node"), RATE * FRAME as f64 * 8.0);
    format!(
        "[daemon]\nmax_flows = 1024\n[fleet]\nurl = '{url}'\nnode = 'n{node}'
        [[pool]]\nname = 'tenant'\nrate = '{bits}bit'\nshared = true
        [[rule]]\nname = 'a'\nper = 'all'\npool = 'tenant'\npriority = 0"
    )
}

pub fn shared_pool(node: &Shaper) -> Json {
    node.request("GET", "/v1/status", "")["fleet"]["shared_pools"][0].clone()
}

/// Until each has heard the others, and has taken its equal part.
#[track_caller]
pub fn wait_until_joined(nodes: &[Shaper]) {
    let equal_part = RATE * FRAME as f64 / nodes.len() as f64;
    for node in nodes {
        wait_until("a node has its part", || {
            let pool = shared_pool(node);
            pool["nodes"] == nodes.len()
                && pool["stale"] == false
                && pool["part"]["bytes_per_second"].as_f64() > Some(0.999 * equal_part)
        });
    }
}

impl Hosts {
    pub fn around(broker: &Broker, count: usize) -> Self {
        let pairs = Vec::from_iter((0..count).map(|_| Pair::create()));
        let streams = pairs.iter().map(|pair| {
            broker.connect(&pair.receiver);
            let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
            Stream { udp, demand: 0.0, owed: (0.0, Instant::now()), counts: [0; 2] }
        });
        Self { streams: Mutex::new(streams.collect()), pairs }
    }

    /// Sends each host its demand for as long as `work` runs.
    pub fn flow_during<T>(&self, work: impl FnOnce() -> T) -> T {
        flood_during(500.0, || self.streams.lock().unwrap().iter_mut().for_each(Stream::send), work)
    }

    /// By host, as shares of the pool's rate.
    pub fn demand(&self, of: impl Fn(usize) -> f64) {
        for (host, stream) in self.streams.lock().unwrap().iter_mut().enumerate() {
            stream.demand = of(host) * RATE;
        }
    }

    pub fn watch(&self, seconds: f64) -> Window {
        let counts = || Vec::from_iter(self.streams.lock().unwrap().iter().map(|it| it.counts));
        let (start, before) = (Instant::now(), counts());
        sleep(Duration::from_secs_f64(seconds));
        let (after, seconds) = (counts(), start.elapsed().as_secs_f64());
        let [sent, passed] = [0, 1].map(|kind| {
            let gains = before.iter().zip(&after).map(|(before, after)| after[kind] - before[kind]);
            gains.map(|gain| gain as f64 / seconds / RATE).collect()
        });
        Window { seconds, sent, passed }
    }

    /// As a cable that breaks further on: neither end is told.
    pub fn cut_off(&self, host: usize, is_cut_off: bool) {
        let queue =
            if is_cut_off { "add dev wan0 root pfifo limit 0" } else { "del dev wan0 root" };
        self.pairs[host].receiver.tc(&format!("qdisc {queue}"));
    }
}

impl Stream {
    fn send(&mut self) {
        // After a stall, a burst would only overflow the pool.
        let elapsed = self.owed.1.elapsed().as_secs_f64().min(0.05);
        let due = self.owed.0 + elapsed * self.demand;
        self.owed = (due.fract(), Instant::now());
        (0..due as u64).for_each(|number| self.udp.send(number, FRAME));
        if due >= 1.0 {
            self.counts =
                [self.counts[0] + due as u64, self.counts[1] + self.udp.received().len() as u64];
        }
    }
}
