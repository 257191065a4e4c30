//! What the table of connections has counted, and where that shows that clamping cannot work.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use shaper_common::abi::counters::{Counter, HostCounter};

use crate::view::{View, count::Counts};

/// [`Recent`] takes one each second, so it covers a minute.
const READINGS: usize = 60;
/// A stray SYN-ACK or two are no sign of a route.
const FEWEST_ONE_WAY: u64 = 3;
/// So many rules and subscribers stand for all, or a reading would take longer the more there are.
const SAMPLED_ENTRIES: usize = 4096;

/// TCP handshakes, by what became of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handshakes {
    /// To their end, so that the connection can be clamped.
    pub followed: u64,
    /// Only one of their directions was seen.
    pub one_way: u64,
    /// The table of connections was full.
    pub without_slot: u64,
}

impl Handshakes {
    pub fn read(view: &View) -> Self {
        Self {
            followed: view.host_count(HostCounter::Connection).packets,
            one_way: view.host_count(HostCounter::OneWay).packets,
            without_slot: view.host_count(HostCounter::NoConnectionSlot).packets,
        }
    }
}

/// What has kept TCP from being clamped in the last minute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClampingStatus {
    /// Only one direction of the connections crosses the limited interfaces.
    pub one_way: bool,
    /// New connections find no slot.
    pub table_full: bool,
}

impl ClampingStatus {
    pub fn warnings(self) -> impl Iterator<Item = &'static str> {
        let one_way = "only one direction of TCP crosses the limited interfaces, so it is policed \
                       and not clamped; route its replies through the same interface";
        let table_full = "the table of connections is full, so new ones are policed and not \
                          clamped, and do not count as proven; raise max_flows";
        self.one_way.then_some(one_way).into_iter().chain(self.table_full.then_some(table_full))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Reading {
    handshakes: Handshakes,
    /// Data packets.
    clamped: u64,
    unclamped: u64,
}

impl Reading {
    pub fn of(view: &View) -> Self {
        let mut counts = Counts::default();
        let sample = view.compiled_entries().take(SAMPLED_ENTRIES);
        sample.for_each(|entry| counts += view.total_counts(entry));
        Self {
            handshakes: Handshakes::read(view),
            clamped: counts[Counter::CLAMPED].packets,
            unclamped: counts[Counter::UNCLAMPED].packets,
        }
    }
}

/// The latest readings, the oldest first.
#[derive(Default)]
pub struct Recent(VecDeque<Reading>);

impl Recent {
    pub fn add(&mut self, reading: Reading) -> ClampingStatus {
        if self.0.len() > READINGS {
            self.0.pop_front();
        }
        self.0.push_back(reading);
        let growth = |count: fn(&Reading) -> u64| count(&reading).saturating_sub(count(&self.0[0]));
        // A flood of SYN-ACKs looks like one-way handshakes too. But it has no data, and the
        // connections beside it are still followed.
        let works = growth(|it| it.handshakes.followed) + growth(|it| it.clamped) > 0;
        let is_missed = growth(|it| it.unclamped) > 0;
        ClampingStatus {
            one_way: growth(|it| it.handshakes.one_way) >= FEWEST_ONE_WAY && is_missed && !works,
            table_full: growth(|it| it.handshakes.without_slot) > 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(followed: u64, one_way: u64, clamped: u64, unclamped: u64) -> Reading {
        let handshakes = Handshakes { followed, one_way, without_slot: 0 };
        Reading { handshakes, clamped, unclamped }
    }

    #[test]
    fn only_data_whose_handshakes_all_go_one_way_is_reported() {
        for (case, reading, expected) in [
            ("a route", reading(0, 3, 0, 10), true),
            ("a stray SYN-ACK beside an old connection", reading(0, 1, 0, 10), false),
            ("a flood alone", reading(0, 9000, 0, 0), false),
            ("a flood beside new connections", reading(1, 9000, 0, 10), false),
            ("a flood beside a long download", reading(0, 9000, 10, 10), false),
        ] {
            let mut recent = Recent::default();
            recent.add(Reading::default());
            assert_eq!(recent.add(reading).one_way, expected, "{case}");
        }
    }

    #[test]
    fn a_warning_ends_a_minute_after_its_cause() {
        let mut recent = Recent::default();
        recent.add(Reading::default());
        let mut last = reading(0, 3, 0, 10);
        last.handshakes.without_slot = 1;
        let warnings = (0..2 * READINGS).map(|_| recent.add(last).warnings().count());
        assert_eq!(Vec::from_iter(warnings), [[2; READINGS], [0; READINGS]].concat());
    }
}
