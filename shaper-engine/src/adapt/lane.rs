//! The rate of one direction of a link. Rates are in bytes a second, and times in seconds.

use super::{
    traffic::{Reading, Traffic},
    witnesses::Delay,
};
use crate::quality::End;

/// The part of the link's capacity from which a rate rises again after a cut.
const AFTER_A_CUT: f64 = 0.92;
/// A cut aims to empty the queue in this time, and leaves between these parts of the capacity for it.
const DRAINED_IN: f64 = 0.6;
const FOR_DRAINING: [f64; 2] = [0.12, 0.5];
/// How fast a rate rises, as a part of itself in a second: with little load, near the last known
/// capacity, and at most.
const IDLE_RISE: f64 = 0.02;
const SLOW_RISE: f64 = 0.04;
const FAST_RISE: f64 = 0.5;
/// From this part of the last known capacity on, the link has shown that it is faster now.
const BEYOND: f64 = 1.05;
/// Longer round trips than this bring the news late, and slow the rise down.
const PROMPT: f64 = 0.15;
/// The time over which load is measured, and the part of the rate that counts as full.
const RECENT: f64 = 0.5;
const FULL: f64 = 0.75;
/// Shorter frames are acknowledgements, which follow the other direction.
const BULK_FRAME: f64 = 300.0;

pub struct Lane {
    pub ceiling: f64,
    pub floor: f64,
    pub rate: f64,
    /// Where its traffic goes.
    pub receiver: End,
    /// What the link carried at the last cut, and how long its queue was then.
    pub capacity: f64,
    pub queue: f64,
    full_at: f64,
    traffic: Traffic,
}

impl Lane {
    pub fn new(ceiling: f64, floor: f64, receiver: End) -> Self {
        let (full_at, traffic) = (f64::NEG_INFINITY, Traffic::default());
        Self {
            ceiling,
            floor,
            rate: ceiling,
            receiver,
            capacity: ceiling,
            queue: 0.0,
            full_at,
            traffic,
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
        if self.load(reading.at) >= FULL {
            self.full_at = reading.at;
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

    pub fn was_full(&self, now: f64) -> bool {
        now - self.full_at < 8.0 * RECENT
    }

    /// Whether a lower rate could shorten a queue.
    pub fn is_loaded(&self, now: f64) -> bool {
        self.was_full(now) || self.load(now) * self.rate >= FULL * self.floor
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
        (self.capacity, self.queue) = (capacity.min(self.rate).max(self.floor), queue);
        let [least, most] = FOR_DRAINING;
        self.set_rate(self.capacity * (1.0 - (queue / DRAINED_IN).clamp(least, most)));
    }

    pub fn end_cut(&mut self) {
        self.set_rate(self.capacity * AFTER_A_CUT);
    }

    /// `round_trip` is `None` while nothing would tell of a queue.
    pub fn raise(&mut self, round_trip: Option<f64>, elapsed: f64, now: f64) {
        let rise = match round_trip.filter(|_| self.load(now) >= FULL) {
            Some(round_trip) => {
                let beyond = (self.rate / self.capacity - BEYOND).max(0.0);
                (SLOW_RISE + 2.0 * beyond).min(FAST_RISE) * (PROMPT / round_trip).min(1.0)
            }
            None => IDLE_RISE,
        };
        self.set_rate(self.rate * (1.0 + rise * elapsed));
    }
}
