//! What one side of a link has carried in the last few seconds. Rates are in bytes a second.

use std::collections::VecDeque;

const KEPT_SECONDS: f64 = 12.0;

/// Running totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub at: f64,
    pub packets: f64,
    pub passed: f64,
    /// With what was dropped.
    pub offered: f64,
}

/// The oldest first.
#[derive(Default)]
pub struct Traffic(VecDeque<Reading>);

impl Traffic {
    pub fn add(&mut self, reading: Reading) {
        self.0.pop_front_if(|it| reading.at - it.at > KEPT_SECONDS);
        self.0.push_back(reading);
    }

    /// By how much a total has grown between two times.
    pub fn between(&self, from: f64, to: f64, total: fn(&Reading) -> f64) -> f64 {
        (self.at(to, total) - self.at(from, total)).max(0.0)
    }

    pub fn rate(&self, from: f64, to: f64) -> f64 {
        self.between(from, to, |it| it.passed) / (to - from)
    }

    fn at(&self, time: f64, total: fn(&Reading) -> f64) -> f64 {
        let next = self.0.partition_point(|it| it.at < time);
        match (next.checked_sub(1).map(|it| &self.0[it]), self.0.get(next)) {
            (Some(a), Some(b)) => total(a) + (total(b) - total(a)) * (time - a.at) / (b.at - a.at),
            (only, other) => only.or(other).map_or(0.0, total),
        }
    }
}
