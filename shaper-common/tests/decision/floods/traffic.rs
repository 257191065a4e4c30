//! Clients and floods on the test clock, with a server that answers whom a real one would.

use std::ops::Range;

use shaper_common::abi::time::TICKS_PER_NS;
use shaper_engine::{
    attacks::{PERIOD, Tracker},
    report::{attacks::Attack, events::Event},
};
use shaper_lab::{
    attack::Kind,
    frame::{Frame, Segment},
};
use shaper_policy::model::calendar::Moment;

use crate::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
};

/// Packets a second.
pub const POOL: u64 = 400;

/// Sections, with semicolons for line breaks.
pub fn policy(engine: Engine, sections: &str) -> Rig {
    Rig::new(engine, &sections.replace(';', "\n"))
}

/// A defended pool of [`POOL`] with a rule for each source, and more keys for both.
pub fn rig(engine: Engine, pool: &str, rule: &str) -> Rig {
    let pool = format!("[[pool]]; name = 'p'; rate = '{POOL}pps'; defend = true; {pool}");
    policy(engine, &format!("{pool}; [[rule]]; name = 'a'; per = 'src'; pool = 'p'; {rule}"))
}

pub fn client_frame(number: u32, is_v6: bool) -> Frame {
    let (high, low) = (number >> 16, number & 0xffff);
    match is_v6 {
        true => Frame::between(&format!("2001:db8:{low:x}:{high:x}::1"), "2001:db8::2"),
        false => Frame::from_source(number),
    }
}

pub fn segment(flags: u8, sequence: u32, acknowledged: u32) -> Segment {
    Segment { sequence, acknowledged, flags, window: 60_000, ..Segment::default() }
}

impl Rig {
    pub fn sends(&mut self, frame: &[u8]) -> bool {
        self.egress = true;
        let passes = self.passes(frame);
        self.egress = false;
        passes
    }

    /// What the last challenge has acknowledged.
    pub fn challenge_number(&self, frame: &Frame) -> u32 {
        u32::from_be_bytes(*self.sent[frame.transport_offset() + 8..].first_chunk().unwrap())
    }

    /// Tells whether a handshake gets through with no timeout.
    pub fn connects(&mut self, client: &Frame, answers_challenge: bool) -> bool {
        let syn = client.carrying(&segment(Segment::SYN, 1000, 0));
        let has_come = self.passes(&syn)
            || (self.is_challenged && answers_challenge) && {
                let reset = segment(Segment::RST, self.challenge_number(client), 0);
                self.passes(&client.carrying(&reset));
                self.passes(&syn)
            };
        has_come
            && self.sends(&client.reversed().carrying(&segment(
                Segment::SYN | Segment::ACK,
                5000,
                1001,
            )))
            && self.passes(&client.carrying(&segment(Segment::ACK, 1001, 5001)))
    }
}

type Act = dyn FnMut(&mut Rig, u32) -> bool;

/// Does something at a steady rate, and notes whether it gets through. Its times are in milliseconds.
pub struct Host {
    act: Box<Act>,
    /// How often it has acted after so many milliseconds.
    count: Box<dyn Fn(u64) -> u64>,
    active: Range<u64>,
    log: Vec<(u64, bool)>,
}

impl Host {
    /// `act` gets the number of each turn.
    pub fn new(
        per_second: u64,
        active: Range<u64>,
        act: impl FnMut(&mut Rig, u32) -> bool + 'static,
    ) -> Self {
        let count = Box::new(move |ms| ms * per_second / 1000 + 1);
        Self { act: Box::new(act), count, active, log: Vec::new() }
    }

    /// Nobody answers it.
    pub fn sender(frame: Frame, per_second: u64, active: Range<u64>) -> Self {
        let bytes = frame.bytes();
        Self::new(per_second, active, move |rig, _| rig.passes(&bytes))
    }

    pub fn client(number: u32, is_v6: bool, per_second: u64, active: Range<u64>) -> Self {
        Self::sender(client_frame(number, is_v6), per_second, active)
    }

    /// The server answers each frame.
    pub fn answered(
        per_second: u64,
        active: Range<u64>,
        mut frame: impl FnMut(u32) -> Frame + 'static,
    ) -> Self {
        Self::new(per_second, active, move |rig, turn| {
            let frame = frame(turn);
            rig.passes(&frame.bytes()) && rig.sends(&frame.reversed().bytes())
        })
    }

    pub fn player(frame: Frame, per_second: u64, active: Range<u64>) -> Self {
        Self::answered(per_second, active, move |_| frame.clone())
    }

    /// Each turn is a connection from a new address.
    pub fn visitors(
        port: u16,
        is_v6: bool,
        answers_challenge: bool,
        per_second: u64,
        active: Range<u64>,
    ) -> Self {
        Self::new(per_second, active, move |rig, turn| {
            rig.connects(&client_frame(1000 + turn, is_v6).to_port(port), answers_challenge)
        })
    }

    /// One connection, which does not slow down.
    pub fn upload(frame: Frame, per_second: u64, active: Range<u64>) -> Self {
        let data = frame.carrying(&Segment { payload: 1400, ..segment(Segment::ACK, 1001, 5001) });
        Self::new(per_second, active, move |rig, turn| {
            if turn == 0 { rig.connects(&frame, true) } else { rig.passes(&data) }
        })
    }

    /// The server's own queries, each from another port.
    pub fn lookups(is_v6: bool, per_second: u64, active: Range<u64>) -> Self {
        Self::new(per_second, active, move |rig, turn| {
            let answer =
                Frame { sport: 53, dport: 30_000 + turn as u16, ..client_frame(53, is_v6) };
            rig.sends(&answer.reversed().bytes()) && rig.passes(&answer.sized(482).bytes())
        })
    }

    pub fn flood_of(
        per_second: u64,
        active: Range<u64>,
        mut frame: impl FnMut(&mut fastrand::Rng) -> Frame + 'static,
    ) -> Self {
        let mut random = fastrand::Rng::with_seed(2);
        Self::new(per_second, active, move |rig, _| rig.passes(&frame(&mut random).bytes()))
    }

    /// With so many times [`POOL`].
    pub fn flood(kind: Kind, is_v6: bool, times: u64, active: Range<u64>) -> Self {
        Self::flood_of(times * POOL, active, move |random| kind.frame(is_v6, random))
    }

    /// Its rate grows evenly from nothing.
    pub fn growing(self) -> Self {
        let (count, length) = (self.count, self.active.end - self.active.start);
        Self { count: Box::new(move |ms| count(ms) * ms / (2 * length)), ..self }
    }

    pub fn passed(&self, during: Range<u64>) -> u64 {
        self.log.iter().filter(|(at, passed)| during.contains(at) && *passed).count() as u64
    }

    pub fn loss_from(&self, start: u64) -> f64 {
        let offered = self.log.iter().filter(|it| it.0 >= start).count();
        1.0 - self.passed(start..u64::MAX) as f64 / offered as f64
    }

    pub fn first_loss(&self) -> Option<u64> {
        self.log.iter().find(|it| !it.1).map(|it| it.0)
    }
}

#[derive(Default)]
pub struct Daemon {
    pub tracker: Tracker,
    /// Each with its time.
    pub events: Vec<(u64, Event)>,
}

impl Daemon {
    pub fn attacks(&self) -> Vec<Attack> {
        self.tracker.attacks().attacks
    }

    #[track_caller]
    pub fn only_attack(&self) -> Attack {
        let [attack] = self.attacks().try_into().unwrap_or_else(|all| panic!("{all:?}"));
        attack
    }
}

/// With a daemon that starts afresh.
pub fn run(rig: &mut Rig, hosts: &mut [Host], until: u64) -> Daemon {
    let mut daemon = Daemon::default();
    run_with(rig, hosts, 0..until, Some(&mut daemon));
    daemon
}

pub fn run_with(
    rig: &mut Rig,
    hosts: &mut [Host],
    during: Range<u64>,
    mut daemon: Option<&mut Daemon>,
) {
    for now in during {
        rig.ns = SECOND + now * MS;
        let ticks = rig.ns * TICKS_PER_NS;
        if let Some(daemon) = daemon.as_mut().filter(|_| ticks.is_multiple_of(PERIOD)) {
            let events = daemon.tracker.look(&rig.view, Moment { ticks, wall: Default::default() });
            daemon.events.extend(events.into_iter().map(|event| (now, event)));
        }
        for host in hosts.iter_mut().filter(|it| it.active.contains(&now)) {
            while (host.log.len() as u64) < (host.count)(now - host.active.start) {
                rig.ns += 1000;
                let passed = (host.act)(rig, host.log.len() as u32);
                host.log.push((now, passed));
            }
        }
    }
}
