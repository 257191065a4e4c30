//! The last few seconds of something that is measured now and then. Times are in seconds.

use super::{Segments, sketch::Sketch};

/// A window has two halves. Each lasts at least the first time, and up to the second until it has
/// enough.
const SHORTEST: f64 = 1.5;
const LONGEST: f64 = 10.0;
/// After a silence, a window starts afresh.
const SILENCE: f64 = 3.0;
/// For how long it still tells of its last traffic.
const KEPT: f64 = 300.0;

pub trait Contents: Default + Clone {
    fn is_enough(&self) -> bool;
    fn merge(&mut self, other: &Self);
}

#[derive(Default)]
pub struct Window<T> {
    older: T,
    newer: T,
    since: f64,
    last: Option<f64>,
}

impl<T: Contents> Window<T> {
    /// The half to which what is new belongs.
    pub fn open(&mut self, now: f64) -> &mut T {
        let age = now - self.since;
        if self.last.replace(now).is_none_or(|last| now - last > SILENCE) {
            (self.older, self.newer, self.since) = (T::default(), T::default(), now);
        } else if age >= LONGEST || (age >= SHORTEST && self.newer.is_enough()) {
            (self.older, self.since) = (std::mem::take(&mut self.newer), now);
        }
        &mut self.newer
    }

    pub fn age(&self, now: f64) -> f64 {
        self.last.map_or(f64::INFINITY, |last| now - last)
    }

    pub fn is_empty(&self, now: f64) -> bool {
        self.age(now) > KEPT
    }

    pub fn read(&self, now: f64) -> T {
        let mut both = T::default();
        if !self.is_empty(now) {
            both.clone_from(&self.older);
            both.merge(&self.newer);
        }
        both
    }
}

#[derive(Clone, Default)]
pub struct RoundTrips {
    pub times: Sketch,
    /// What each is longer than the shortest of its connection.
    pub queues: Sketch,
}

impl Contents for RoundTrips {
    fn is_enough(&self) -> bool {
        self.times.samples() >= 4
    }

    fn merge(&mut self, other: &Self) {
        self.times.merge(&other.times);
        self.queues.merge(&other.queues);
    }
}

impl Contents for Segments {
    /// For a loss of 1% to show.
    fn is_enough(&self) -> bool {
        self.all >= 1000
    }

    fn merge(&mut self, other: &Self) {
        *self += *other;
    }
}
