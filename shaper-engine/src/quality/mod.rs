//! How well TCP is doing for each rule, subscriber and pool, from what the kernel
//! [measures](shaper_common::limiter::meter).

mod monitor;
mod routes;
mod sketch;
mod window;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

pub use self::monitor::{ALL_SUBSCRIBERS, Monitor, PERIOD, Recent};

/// The part of a path on one side of shaper. It indexes a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Towards the subscriber, the container or the local host.
    Near,
    Far,
}

impl End {
    pub const BOTH: [Self; 2] = [Self::Near, Self::Far];

    pub fn other(self) -> Self {
        if self == Self::Near { Self::Far } else { Self::Near }
    }

    pub fn name(self) -> &'static str {
        ["near", "far"][self as usize]
    }
}

/// The figures of one span of time. The history stores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quality {
    /// By [`End`].
    pub round_trips: [Option<Percentiles>; 2],
    /// These two are by side.
    pub segments: [Segments; 2],
    pub rates: [Option<RateSummary>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Percentiles {
    pub samples: u64,
    pub p50_us: u32,
    pub p95_us: u32,
}

/// TCP's data segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segments {
    pub all: u64,
    /// Those that were resent since shaper has dropped them.
    pub dropped: u64,
    /// Those that were resent for another reason, by the [`End`] at which they were lost.
    pub lost: [u64; 2],
    pub reordered: u64,
}

/// What an adaptive rate has been, in bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateSummary {
    pub readings: u64,
    pub mean: f32,
    pub lowest: f32,
    /// The longest queue that has made it go down, in milliseconds.
    pub queue_ms: u16,
}

fn mean(a: (f64, u64), b: (f64, u64)) -> f64 {
    (a.0 * a.1 as f64 + b.0 * b.1 as f64) / (a.1 + b.1).max(1) as f64
}

impl Percentiles {
    /// Percentiles do not add up, so this is their mean.
    fn and(self, other: Self) -> Self {
        let both = |a: u32, b: u32| {
            mean((a.into(), self.samples), (b.into(), other.samples)).round() as u32
        };
        Self {
            samples: self.samples + other.samples,
            p50_us: both(self.p50_us, other.p50_us),
            p95_us: both(self.p95_us, other.p95_us),
        }
    }
}

impl RateSummary {
    pub fn and(self, other: Self) -> Self {
        let [ours, theirs] = [self, other].map(|it| (it.mean.into(), it.readings));
        Self {
            readings: self.readings + other.readings,
            mean: mean(ours, theirs) as f32,
            lowest: self.lowest.min(other.lowest),
            queue_ms: self.queue_ms.max(other.queue_ms),
        }
    }
}

impl Segments {
    pub fn resent(&self) -> u64 {
        self.dropped + self.lost[0] + self.lost[1]
    }
}

impl AddAssign for Segments {
    fn add_assign(&mut self, other: Self) {
        self.all += other.all;
        self.dropped += other.dropped;
        self.lost = [0, 1].map(|end| self.lost[end] + other.lost[end]);
        self.reordered += other.reordered;
    }
}

impl AddAssign for Quality {
    fn add_assign(&mut self, other: Self) {
        for at in 0..2 {
            let round_trips = self.round_trips[at].into_iter().chain(other.round_trips[at]);
            self.round_trips[at] = round_trips.reduce(Percentiles::and);
            self.segments[at] += other.segments[at];
            self.rates[at] =
                self.rates[at].into_iter().chain(other.rates[at]).reduce(RateSummary::and);
        }
    }
}
