//! The floods that a site meets.

use std::{
    net::IpAddr,
    ops::Range,
    time::{Duration, Instant},
};

use super::{DNS, GAME, WEB, clients};
use crate::{
    attack::Kind,
    frame::{Frame, Segment},
    traffic::Wire,
};

const BATCHES_A_SECOND: u32 = 2000;
const PRIMED_SOURCES: u64 = 1500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flood {
    /// Like the players' packets, from random addresses.
    Forged,
    /// The same from 2,000 hosts.
    Botnet,
    /// 1,500 sources that have sent a packet a second beforehand.
    Primed,
    Reflected,
    /// Reflection that grows evenly from nothing.
    Growing,
    /// Reflection for 0.45 s in each 3 s.
    Pulses,
    /// Real DNS queries from random addresses.
    Queries,
    Syn,
    /// Each SYN comes again a second later.
    SynTwice,
}

impl Flood {
    pub const ALL: [Self; 9] = [
        Self::Forged,
        Self::Botnet,
        Self::Primed,
        Self::Reflected,
        Self::Growing,
        Self::Pulses,
        Self::Queries,
        Self::Syn,
        Self::SynTwice,
    ];

    /// The share of its full rate that it has at a time. `peacetime` is the time before it starts.
    pub fn strength(
        self,
        since_start: Duration,
        peacetime: Duration,
        lasts: Duration,
        rate: f64,
    ) -> f64 {
        match (self, since_start.checked_sub(peacetime)) {
            (Self::Primed, None) => PRIMED_SOURCES as f64 / rate,
            (_, None) => 0.0,
            (Self::Growing, Some(time)) => time.div_duration_f64(lasts),
            (Self::Pulses, Some(time)) => f64::from(time.as_millis() % 3000 < 450),
            _ => 1.0,
        }
    }

    /// Its packet with this number, of a flood with so many a second.
    pub fn packet(self, number: u64, rate: f64, dst: IpAddr) -> Vec<u8> {
        let seed = match self {
            Self::Primed => number % PRIMED_SOURCES,
            Self::SynTwice if number % 2 == 1 => (number - 1).wrapping_sub(rate as u64 & !1),
            _ => number,
        };
        let frame = |kind: Kind, dport| Frame {
            dst,
            dport,
            ..kind.frame(dst.is_ipv6(), &mut fastrand::Rng::with_seed(seed))
        };
        match self {
            Self::Forged | Self::Primed => frame(Kind::Forged, GAME).datagram(&[]),
            Self::Botnet => frame(Kind::Botnet, GAME).datagram(&[]),
            Self::Reflected | Self::Growing | Self::Pulses => {
                frame(Kind::Reflected, GAME).datagram(&[])
            }
            Self::Queries => frame(Kind::Forged, DNS).datagram(clients::QUERY),
            Self::Syn | Self::SynTwice => {
                let syn = Segment {
                    flags: Segment::SYN,
                    sequence: seed as u32,
                    window: 64_240,
                    options: Segment::offer(7),
                    ..Segment::default()
                };
                frame(Kind::Syn, WEB).carrying(&syn)
            }
        }
    }

    /// Gives how many packets it has sent after its start, and the CPU time that sending them took. On a
    /// veth that includes all that the kernel does with them at the far end.
    pub(super) fn send(
        self,
        wire: &Wire,
        dst: IpAddr,
        rate: f64,
        start: Instant,
        during: Range<Instant>,
    ) -> (u64, Duration) {
        let cpu_time =
            || Duration::from(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
        let (peacetime, lasts) = (during.start - start, during.end - during.start);
        let (mut due, mut sent, mut counted, mut took) = (0.0, 0, 0, Duration::ZERO);
        for tick in clients::ticks(BATCHES_A_SECOND, start..during.end)
            .take_while(|_| Instant::now() < during.end)
        {
            due += rate * self.strength(tick - start, peacetime, lasts, rate)
                / f64::from(BATCHES_A_SECOND);
            let batch =
                Vec::from_iter((sent..due as u64).map(|number| self.packet(number, rate, dst)));
            let before = cpu_time();
            wire.send_all(&batch);
            sent += batch.len() as u64;
            if during.contains(&tick) && !batch.is_empty() {
                (counted, took) = (counted + batch.len() as u64, took + cpu_time() - before);
            }
        }
        (counted, took)
    }
}
