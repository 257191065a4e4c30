//! TCP connections and UDP flows on the test clock, in both directions through the rig.
//!
//! ```text
//! sender ── [rig] ── receiver
//!    └───────┘ the round trip
//! ```

mod tcp;

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range, time::Duration};

use shaper_lab::frame::Frame;

pub use self::tcp::Tcp;
use super::{
    rig::{Rig, SECOND},
    senders::MS,
};

pub struct Transfer {
    frame: Frame,
    kind: Kind,
    during: Range<u64>,
    /// A link that it has to itself, in place of the common one, and when that is free.
    own_link: Option<(Link, u64)>,
    /// When each packet was sent, its length, and how long it waited at the link unless it was dropped.
    log: Vec<(u64, usize, Option<u64>)>,
}

enum Kind {
    /// A flood has another source in each packet.
    Udp {
        gap: u64,
        is_flood: bool,
    },
    Tcp(Box<Tcp>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Start,
    /// A datagram leaves the rig.
    Leaves(usize),
    Tcp(tcp::Event),
}

/// A link with a queue that has no end, in Mbit/s.
#[derive(Clone, Copy)]
pub enum Link {
    None,
    Behind(f64),
    /// As at home, where what is downloaded has crossed the line already.
    Ahead(f64),
}

/// What a transfer can do at one moment.
struct Network<'a> {
    rig: &'a mut Rig,
    now: u64,
    frame: &'a Frame,
    log: &'a mut Vec<(u64, usize, Option<u64>)>,
    link: Link,
    link_is_free_at: &'a mut u64,
    due: Vec<(u64, Event)>,
}

impl Network<'_> {
    fn cross_link(&mut self, len: usize, mbit: f64) -> u64 {
        *self.link_is_free_at =
            self.now.max(*self.link_is_free_at) + (len as f64 * 8000.0 / mbit) as u64;
        *self.link_is_free_at - self.now
    }

    /// How long a frame takes to reach the rig.
    fn approach(&mut self, len: usize) -> u64 {
        if let Link::Ahead(mbit) = self.link { self.cross_link(len, mbit) } else { 0 }
    }

    /// Gives how long the frame waits in the rig and its place in the log, unless it is dropped.
    fn send(&mut self, frame: &[u8], waited: u64) -> Option<(u64, usize)> {
        self.rig.egress = false;
        let wait =
            self.rig.passes(frame).then(|| self.rig.departure_ns.saturating_sub(self.rig.ns));
        self.log.push((self.now, frame.len(), wait.map(|it| it + waited)));
        wait.map(|wait| (wait, self.log.len() - 1))
    }

    /// How long the frame with this place in the log takes from the rig to its receiver.
    fn leave(&mut self, place: usize) -> u64 {
        let Link::Behind(mbit) = self.link else { return 0 };
        let wait = self.cross_link(self.log[place].1, mbit);
        self.log[place].2 = self.log[place].2.map(|it| it + wait);
        wait
    }

    /// Gives the window field that the receiver's frame goes on with, unless it is dropped.
    fn answer(&mut self, frame: &[u8]) -> Option<u16> {
        self.rig.egress = true;
        self.rig.passes(frame).then(|| self.frame.window_in(&self.rig.sent))
    }
}

impl Transfer {
    pub fn udp(frame: Frame, mbit: f64) -> Self {
        let gap = (frame.len as f64 * 8000.0 / mbit) as u64;
        Self {
            frame,
            kind: Kind::Udp { gap, is_flood: false },
            during: 0..u64::MAX,
            own_link: None,
            log: Vec::new(),
        }
    }

    pub fn flood(frame: Frame, mbit: f64) -> Self {
        let mut flood = Self::udp(frame, mbit);
        if let Kind::Udp { is_flood, .. } = &mut flood.kind {
            *is_flood = true;
        }
        flood
    }

    pub fn tcp(frame: Frame, tcp: Tcp) -> Self {
        Self { kind: Kind::Tcp(tcp.into()), ..Self::udp(frame, 1.0) }
    }

    pub fn during(self, seconds: Range<f64>) -> Self {
        Self { during: nanos(&seconds), ..self }
    }

    pub fn through(self, link: Link) -> Self {
        Self { own_link: Some((link, 0)), ..self }
    }

    fn within(&self, seconds: &Range<f64>) -> impl Iterator<Item = (usize, Option<u64>)> {
        let ns = nanos(seconds);
        self.log.iter().filter(move |it| ns.contains(&it.0)).map(|it| (it.1, it.2))
    }

    pub fn mbit(&self, seconds: Range<f64>) -> f64 {
        let bytes: usize =
            self.within(&seconds).filter_map(|(len, wait)| wait.and(Some(len))).sum();
        bytes as f64 * 8e-6 / (seconds.end - seconds.start)
    }

    /// The wait at the link that 95% of its packets stay within, in milliseconds.
    pub fn usual_wait(&self) -> f64 {
        self.wait_during(95, 0.0..f64::INFINITY)
    }

    pub fn wait_during(&self, percent: usize, seconds: Range<f64>) -> f64 {
        let mut waits = Vec::from_iter(self.within(&seconds).filter_map(|it| it.1));
        waits.sort_unstable();
        waits[waits.len() * percent / 100] as f64 / MS as f64
    }

    pub fn connection(&self) -> &Tcp {
        let Kind::Tcp(tcp) = &self.kind else { panic!("it is UDP") };
        tcp
    }
}

fn nanos(seconds: &Range<f64>) -> Range<u64> {
    (seconds.start * 1e9) as u64..(seconds.end * 1e9) as u64
}

pub fn mbit(transfers: &[Transfer], seconds: Range<f64>) -> f64 {
    transfers.iter().map(|it| it.mbit(seconds.clone())).sum()
}

/// The percentage of their packets that were dropped.
pub fn loss(transfers: &[Transfer], seconds: Range<f64>) -> f64 {
    let fates = Vec::from_iter(transfers.iter().flat_map(|it| it.within(&seconds)));
    100.0 * fates.iter().filter(|it| it.1.is_none()).count() as f64 / fates.len() as f64
}

pub fn run(rig: &mut Rig, transfers: &mut [Transfer], link: Link, seconds: u64) {
    run_with(rig, transfers, link, seconds, |_, _| ());
}

/// Calls `each_tick` ten times a second, with the number of the tick. Times count from the rig's present.
pub fn run_with(
    rig: &mut Rig,
    transfers: &mut [Transfer],
    link: Link,
    seconds: u64,
    each_tick: impl FnMut(&mut Rig, u64),
) {
    run_on(rig, transfers, |_| link, seconds, Duration::from_millis(100), each_tick);
}

/// `link` gives the link at each time in seconds.
pub fn run_on(
    rig: &mut Rig,
    transfers: &mut [Transfer],
    link: impl Fn(f64) -> Link,
    seconds: u64,
    tick: Duration,
    mut each_tick: impl FnMut(&mut Rig, u64),
) {
    let (start, mut random) = (rig.ns.max(SECOND), fastrand::Rng::with_seed(1));
    let link_is_free_at = &mut 0;
    // The second number keeps the events of one instant in order.
    let firsts = transfers.iter().enumerate();
    let firsts = firsts
        .map(|(index, it)| Reverse((it.during.start + random.u64(..MS), 0, index, Event::Start)));
    let (mut events, mut count, mut ticks) = (BinaryHeap::from_iter(firsts), 0, 0);
    while let Some(Reverse((now, _, index, event))) =
        events.pop().filter(|it| it.0.0 < seconds * SECOND)
    {
        let Transfer { frame, kind, during, own_link, log } = &mut transfers[index];
        rig.ns = start + now;
        while ticks * tick.as_nanos() as u64 <= now {
            each_tick(rig, ticks);
            ticks += 1;
        }
        let (link, link_is_free_at) = match own_link {
            Some((link, is_free_at)) => (*link, is_free_at),
            None => (link(now as f64 / 1e9), &mut *link_is_free_at),
        };
        let mut network = Network { rig, now, frame, log, link, link_is_free_at, due: Vec::new() };
        match (kind, event) {
            _ if !during.contains(&now) => {}
            (_, Event::Leaves(place)) => _ = network.leave(place),
            (Kind::Udp { gap, is_flood }, _) => {
                let src = if *is_flood {
                    Frame::from_source(random.u32(..1 << 24)).src
                } else {
                    frame.src
                };
                let waited = network.approach(frame.len);
                let sent = network.send(&Frame { src, ..frame.clone() }.bytes(), waited);
                network.due.extend(sent.map(|(wait, place)| (now + wait, Event::Leaves(place))));
                network.due.push((now + random.u64(*gap / 2..=*gap * 3 / 2), Event::Start));
            }
            (Kind::Tcp(tcp), Event::Start) => tcp.connect(&mut network),
            (Kind::Tcp(tcp), Event::Tcp(event)) => tcp.handle(event, &mut network),
        }
        for (time, event) in network.due {
            count += 1;
            events.push(Reverse((time, count, index, event)));
        }
    }
}
