//! The readings that could not be saved yet. Each keeps its time, so that its traffic is billed in
//! the step in which it flowed, and not in the one in which the disk recovers.

use std::collections::VecDeque;

use jiff::{Timestamp, tz::TimeZone};
use shaper_engine::history::periods::{Resolution, step_of};

use crate::state::history::Reading;

/// In all readings together, which is 72 MB.
const MOST_ROWS: usize = 1_000_000;
/// Each takes a commit of its own.
const MOST_READINGS: usize = 500;

/// Oldest first. Each reading has all that the ones before it have, so to drop one loses no traffic.
#[derive(Default)]
pub struct Backlog(pub VecDeque<(Timestamp, Reading)>);

impl Backlog {
    pub fn push(&mut self, at: Timestamp, zone: &TimeZone, reading: Reading) {
        let most = (MOST_ROWS / reading.current.len().max(1)).clamp(2, MOST_READINGS);
        self.0.pop_back_if(|(last, _)| step_of(*last) == step_of(at));
        self.0.push_back((at, reading));
        while self.0.len() > most {
            // Bills go by days, so the last reading of a day is the last to go.
            let day_of = |index: usize| Resolution::DAYS.start_of(self.0[index].0, zone);
            let within_a_day = (0..self.0.len() - 1).find(|it| day_of(*it) == day_of(it + 1));
            self.0.remove(within_a_day.unwrap_or(0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_failure_keeps_the_end_of_each_day_and_the_latest_steps() {
        let (mut backlog, minutes_in_a_day) = (Backlog::default(), 24 * 60);
        for minute in 0..5 * minutes_in_a_day {
            backlog.push(
                Timestamp::from_second(minute * 60).unwrap(),
                &TimeZone::UTC,
                Reading::default(),
            );
        }
        let minutes = Vec::from_iter(backlog.0.iter().map(|(at, _)| at.as_second() / 60 + 1));
        assert_eq!(minutes.len(), MOST_READINGS);
        assert_eq!(minutes[..3], [1, 2, 3].map(|day| day * minutes_in_a_day));
        assert!(minutes[3..].windows(2).all(|pair| pair[1] - pair[0] == 5));
    }
}
