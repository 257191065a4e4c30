//! The rate of one direction of a link. Rates are in bytes a second, and times in seconds.

use super::{
    peers::Delay,
    traffic::{Reading, Traffic},
};
use crate::quality::End;

/// The part of the link's capacity from which a rate rises again after a cut.
const AFTER_A_CUT: f64 = 0.9;
/// A cut aims to empty the queue in this time, and leaves between these parts of the capacity for it.
const DRAINED_IN: f64 = 0.6;
const FOR_DRAINING: [f64; 2] = [0.12, 0.35];
/// How fast a rate rises, as a part of itself in a second: with little load, near the last known
/// capacity, and at most.
const IDLE_RISE: f64 = 0.02;
const SLOW_RISE: f64 = 0.03;
const FAST_RISE: f64 = 0.5;
/// From this part of the last known capacity on, the link has shown that it is faster now.
const BEYOND: f64 = 1.03;
/// Longer round trips than this bring the news late, and slow the rise down.
const PROMPT: f64 = 0.15;
/// The time over which load is measured, and the part of the rate that counts as full.
const RECENT: f64 = 0.5;
const FULL: f64 = 0.75;
const REMEMBERED: f64 = 4.0;
/// Shorter frames are acknowledgements, which follow the other direction.
const BULK_FRAME: f64 = 300.0;

pub struct Direction {
    pub ceiling: f64,
    pub floor: f64,
    pub rate: f64,
    /// Where its traffic goes.
    pub receiver: End,
    /// What the link carried at the last cut, and how long its queue was then.
    pub capacity: f64,
    pub queue: f64,
    full_at: f64,
    loaded_at: f64,
    traffic: Traffic,
}

impl Direction {
    pub fn new(ceiling: f64, floor: f64, receiver: End) -> Self {
        Self {
            ceiling,
            floor,
            rate: ceiling,
            receiver,
            capacity: ceiling,
            queue: 0.0,
            full_at: f64::NEG_INFINITY,
            loaded_at: f64::NEG_INFINITY,
            traffic: Traffic::default(),
        }
    }

    pub fn is_cut(&self) -> bool {
        self.rate < self.ceiling
    }

    pub fn set_rate(&mut self, rate: f64) {
        self.rate = rate.clamp(self.floor, self.ceiling);
    }

    pub fn add(&mut self, reading: Reading) {
        self.traffic.add(reading);
        let load = self.load(reading.at);
        if load >= FULL {
            self.full_at = reading.at;
        }
        if load * self.rate >= FULL * self.floor {
            self.loaded_at = reading.at;
        }
    }

    /// As a part of the rate.
    pub fn load(&self, now: f64) -> f64 {
        self.load_between(now - RECENT, now)
    }

    pub fn load_between(&self, from: f64, to: f64) -> f64 {
        let (rate, packets) =
            (self.traffic.rate(from, to), self.traffic.between(from, to, |it| it.packets));
        if rate * (to - from) < packets * BULK_FRAME { 0.0 } else { rate / self.rate }
    }

    /// Whether it has passed clearly more in the second half of the time `since` then than in the first.
    pub fn is_rising(&self, since: f64, now: f64) -> bool {
        let middle = (since + now) / 2.0;
        self.load_between(middle, now) > 1.06 * self.load_between(since, middle)
    }

    /// A link that is full sends evenly. Senders that wait for their windows do not.
    pub fn is_even(&self, from: f64, to: f64) -> bool {
        const PARTS: u32 = 5;
        let at = |part: u32| from + (to - from) * f64::from(part) / f64::from(PARTS);
        let mean = self.traffic.rate(from, to);
        (0..PARTS).all(|it| (self.traffic.rate(at(it), at(it + 1)) - mean).abs() < 0.04 * mean)
    }

    /// Shortly before that time, or since.
    pub fn was_full(&self, time: f64) -> bool {
        time - self.full_at < REMEMBERED
    }

    /// Likewise, with so much that a lower rate could shorten a queue.
    pub fn was_loaded(&self, time: f64) -> bool {
        time - self.loaded_at < REMEMBERED
    }

    /// What the link has carried between two round trips that both found a queue at its `end`.
    pub fn carried(&self, end: End, first: Delay, last: Delay) -> f64 {
        if end == self.receiver {
            // What went in between the two packets has come out between their answers.
            let [from, to] = [first, last].map(|it| it.at - it.round_trip);
            self.traffic.between(from, to, |it| it.passed) / (last.at - first.at)
        } else {
            self.traffic.between(first.at, last.at, |it| it.offered) / (last.at - first.at)
        }
    }

    pub fn cut(&mut self, capacity: f64, queue: f64) {
        (self.capacity, self.queue) = (capacity.clamp(self.floor, self.ceiling), queue);
        let [least, most] = FOR_DRAINING;
        let draining = self.capacity * (1.0 - (queue / DRAINED_IN).clamp(least, most));
        self.set_rate(draining.min(self.rate * (1.0 - least)));
    }

    /// Whether it has crept up to about what the link carried last time.
    pub fn is_probing(&self, now: f64) -> bool {
        self.is_cut()
            && self.load(now) >= FULL
            && (0.95..1.15).contains(&(self.rate / self.capacity))
    }

    pub fn end_cut(&mut self) {
        self.set_rate(self.capacity * AFTER_A_CUT);
    }

    /// `round_trip` is `None` while nothing would tell of a queue.
    pub fn raise(&mut self, round_trip: Option<f64>, elapsed: f64, now: f64) {
        let rise = match round_trip.filter(|_| self.was_full(now)) {
            Some(round_trip) => {
                let beyond =
                    (self.load(now).min(1.0) * self.rate / self.capacity - BEYOND).max(0.0);
                (SLOW_RISE + 2.5 * beyond).min(FAST_RISE) * (PROMPT / round_trip).min(1.0)
            }
            None => IDLE_RISE,
        };
        self.set_rate(self.rate * (1.0 + rise * elapsed));
    }
}
