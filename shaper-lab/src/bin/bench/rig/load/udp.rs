//! Flows of UDP, which take no notice of loss.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    net::UdpSocket,
    thread::{self, sleep},
};

use shaper_lab::{
    path::{Path, UNLISTED, client_address},
    traffic::{Udp, pin_to_cpu},
};

use super::{CPUS, Clock, Flow, Kind, Record, TICK};

const UDP_PORT: u16 = 5000;
const UDP_HEADERS: usize = 42;
/// A datagram's number is its flow, above the microsecond at which it was sent.
const TIME_BITS: u32 = 40;

/// Gives a record for each flow, which is empty for those of another kind.
pub fn run(path: &Path, flows: &[Flow], until: f64, clock: Clock) -> Vec<Record> {
    let udp = Udp::new(&path.clients, &path.clients, &format!("0.0.0.0:{UDP_PORT}"));
    udp.stamp_arrivals();
    let mut records = vec![Record::default(); flows.len()];
    thread::scope(|scope| {
        let senders = Vec::from_iter((0..CPUS).map(|cpu| {
            scope.spawn(move || path.server.within(|| send_datagrams(flows, cpu, clock)))
        }));
        while clock.now() < until {
            sleep(TICK);
            for (number, time) in udp.arrivals() {
                let index = (number >> TIME_BITS) as usize;
                let time = time.as_secs_f64() - clock.start;
                let sent = (number % (1 << TIME_BITS)) as f64 / 1e6;
                let Kind::Udp { len, .. } = flows[index].kind else { unreachable!() };
                records[index].arrivals.push((time, len as f64));
                records[index].trips.push((sent, time - sent));
            }
        }
        for datagram in senders.into_iter().flat_map(|sender| sender.join().unwrap()) {
            let record = &mut records[datagram.flow];
            record.sent.push(datagram.micros as f64 / 1e6);
            record.lag = record.lag.max(datagram.lag);
        }
    });
    records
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
