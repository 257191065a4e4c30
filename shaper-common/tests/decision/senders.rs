//! Senders on the test clock: steady ones, and ones that keep a window as CUBIC does.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use shaper_lab::frame::Frame;

use super::rig::{Rig, SECOND};

pub const MS: u64 = SECOND / 1000;

pub struct Sender {
    frame: Vec<u8>,
    pace: Pace,
    active: Range<u64>,
    /// Random bits that each packet has at an offset.
    spray: (usize, u16),
    /// When each packet was sent, and when it left; `None` if it was dropped.
    pub log: Vec<(u64, Option<u64>)>,
}

enum Pace {
    Steady { gap: u64 },
    Cubic { cubic: Cubic, round_trip: u64, in_flight: f64 },
}

/// A congestion window, in segments.
#[derive(Clone, Default)]
pub struct Cubic {
    pub window: f64,
    /// The window at the last loss, and when that was.
    peak: Option<(f64, u64)>,
    /// Slow start goes on up to this window, also after a loss.
    threshold: f64,
}

impl Cubic {
    const FIRST_WINDOW: f64 = 10.0;

    pub fn new() -> Self {
        Self { window: Self::FIRST_WINDOW, peak: None, threshold: f64::INFINITY }
    }

    /// Hears that a packet was lost which was sent at `then`.
    pub fn lose(&mut self, then: u64, now: u64) {
        if self.peak.is_none_or(|(_, cut)| then > cut) {
            (self.peak, self.window) = (Some((self.window, now)), (self.window * 0.7).max(2.0));
            self.threshold = self.window;
        }
    }

    pub fn grow(&mut self, segments: f64, then: u64, now: u64) {
        match self.peak {
            _ if self.window < self.threshold => self.window += segments,
            Some((peak, cut)) if then > cut => {
                let seconds = (now - cut) as f64 / SECOND as f64;
                let cubic = 0.4 * (seconds - (peak * 0.3 / 0.4).cbrt()).powi(3) + peak;
                let step = (cubic - self.window).clamp(0.53, self.window / 2.0 + 0.53);
                self.window += segments * step / self.window;
            }
            _ => {}
        }
    }

    /// After a time with nothing to send.
    pub fn restart(&mut self) {
        self.threshold = self.threshold.max(self.window * 0.75);
        self.window = self.window.min(Self::FIRST_WINDOW);
    }
}

impl Sender {
    pub fn steady(frame: Frame, mbit: f64) -> Self {
        let gap = (frame.len as f64 * 8000.0 / mbit) as u64;
        Self {
            frame: frame.bytes(),
            pace: Pace::Steady { gap },
            active: 0..u64::MAX,
            spray: (0, 0),
            log: Vec::new(),
        }
    }

    pub fn cubic(frame: Frame, round_trip: u64) -> Self {
        let pace = Pace::Cubic { cubic: Cubic::new(), round_trip, in_flight: 0.0 };
        Self { pace, ..Self::steady(frame, 1.0) }
    }

    /// Gives each packet one of `1 << bits` values in the two bytes at `offset`.
    pub fn spraying(self, offset: usize, bits: u32) -> Self {
        Self { spray: (offset, ((1u32 << bits) - 1) as u16), ..self }
    }

    pub fn during(self, seconds: Range<u64>) -> Self {
        Self { active: seconds.start * SECOND..seconds.end * SECOND, ..self }
    }

    fn within(&self, seconds: &Range<u64>) -> impl Iterator<Item = (u64, Option<u64>)> {
        let ns = seconds.start * SECOND..seconds.end * SECOND;
        self.log.iter().copied().filter(move |(sent, _)| ns.contains(sent))
    }

    pub fn mbit(&self, seconds: Range<u64>) -> f64 {
        let passed = self.within(&seconds).filter(|(_, left)| left.is_some()).count();
        (passed * self.frame.len() * 8) as f64 / 1e6 / (seconds.end - seconds.start) as f64
    }

    pub fn loss(&self) -> f64 {
        self.log.iter().filter(|(_, left)| left.is_none()).count() as f64 / self.log.len() as f64
    }

    /// The wait that 95% of its packets stay within.
    pub fn usual_wait(&self) -> u64 {
        let mut waits =
            Vec::from_iter(self.log.iter().filter_map(|(sent, left)| Some((*left)? - sent)));
        waits.sort_unstable();
        waits[waits.len() * 95 / 100]
    }

    pub fn is_in_order(&self) -> bool {
        self.log.iter().filter_map(|(_, left)| *left).is_sorted()
    }
}

/// Times count from the rig's present.
pub fn run(rig: &mut Rig, senders: &mut [Sender], seconds: u64) {
    let (start, mut random) = (rig.ns.max(SECOND), fastrand::Rng::with_seed(1));
    // When, who, and for a window: when the packet was sent that it hears of, and whether it was lost.
    let firsts = senders
        .iter()
        .enumerate()
        .map(|(index, it)| Reverse((it.active.start + random.u64(..20 * MS), index, None)));
    let mut events = BinaryHeap::from_iter(firsts);
    while let Some(Reverse((now, index, news))) =
        events.pop().filter(|it| it.0.0 < seconds * SECOND)
    {
        let Sender { frame, pace, active, spray, log } = &mut senders[index];
        if let (offset, most @ 1..) = *spray {
            frame[offset..][..2].copy_from_slice(&random.u16(..=most).to_be_bytes());
        }
        rig.ns = start + now;
        let mut send = || {
            let left = rig.passes(frame).then(|| rig.departure_ns.max(rig.ns) - start);
            log.push((now, left));
            left
        };
        match pace {
            _ if !active.contains(&now) => {}
            Pace::Steady { gap } => {
                send();
                events.push(Reverse((now + random.u64(*gap * 3 / 4..=*gap * 5 / 4), index, None)));
            }
            Pace::Cubic { cubic, round_trip, in_flight } => {
                if let Some((then, is_lost)) = news {
                    *in_flight -= 1.0;
                    if is_lost { cubic.lose(then, now) } else { cubic.grow(1.0, then, now) }
                }
                while *in_flight + 1.0 <= cubic.window {
                    let left = send();
                    *in_flight += 1.0;
                    let back = left.unwrap_or(now) + *round_trip + random.u64(..MS / 2);
                    events.push(Reverse((back, index, Some((now, left.is_none())))));
                }
            }
        }
    }
}
