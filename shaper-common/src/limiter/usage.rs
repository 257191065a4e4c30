//! What one key has used of its allowance.
//!
//! **Problem.** Use must be exact on all CPUs, and must start again with each period, once, even if
//! no daemon is running.
//!
//! **Approach.** A usage knows when its period ends, on the kernel's steady clock, and the first
//! packet after that starts the next. Periods are numbered, and the count carries the number of the
//! one that it belongs to. So each of the two words is renewed by one compare-and-swap that can
//! succeed only once, whichever CPU makes it.

use crate::{
    abi::{
        quota::{Allowance, KNOWN_ENDS, Period, Usage},
        time::Ticks,
    },
    parse::Packet,
};

const COUNT: u64 = (1 << Usage::COUNT_BITS) - 1;
/// A compare-and-swap fails only if another CPU has counted a packet in the same nanoseconds.
const ATTEMPTS: usize = 4;

impl Allowance {
    pub fn units(&self, packet: &Packet) -> u64 {
        u64::from(packet.bytes) * u64::from(self.per_byte)
            + u64::from(packet.segments) * u64::from(self.per_segment)
    }

    fn in_packets(&self) -> bool {
        self.schedule & Usage::IN_PACKETS != 0
    }

    /// When the period ends that starts now, given the end of the key's last one.
    pub fn next_end(&self, now: Ticks, last_end: Ticks) -> Ticks {
        let furthest = self.ends[KNOWN_ENDS - 1];
        if furthest == 0 {
            return now + self.length;
        }
        // Stepping the wall clock moves the calendar. That must not make for a short extra period.
        let after = if last_end == 0 { now } else { now.max(last_end + self.length / 2) };
        let beyond = || furthest + ((after - furthest) / self.length.max(1) + 1) * self.length;
        self.ends.iter().copied().find(|end| *end > after).unwrap_or_else(beyond)
    }
}

/// A usage as plain numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub used: u64,
    pub granted: u64,
    pub schedule: u64,
    pub ends_at: Ticks,
}

impl Usage {
    pub fn period(&self) -> Period {
        Period(self.period.get())
    }

    pub fn used(&self) -> u64 {
        let used = self.used.get();
        if used >> Self::COUNT_BITS == self.period().number() { used & COUNT } else { 0 }
    }

    pub fn read(&self) -> Reading {
        let (ends_at, used) = (self.period().end(), self.used());
        Reading { used, granted: self.granted.get(), schedule: self.schedule.get(), ends_at }
    }

    /// Starts a period with what was counted elsewhere. The period comes last, so that a usage that
    /// is half written is not running.
    pub fn write(&self, reading: Reading) {
        let number = self.period().number();
        self.used.set(number << Self::COUNT_BITS | reading.used & COUNT);
        self.granted.set(reading.granted);
        self.schedule.set(reading.schedule);
        self.period
            .set(Period::new(reading.ends_at, reading.schedule & Self::IN_PACKETS != 0, number).0);
    }

    pub fn move_end(&self, end: Ticks) {
        let period = self.period();
        self.period.replace(period.0, Period::new(end, period.in_packets(), period.number()).0);
    }

    /// Whether what it has counted still counts. Bytes cannot be turned into packets.
    pub fn is_running(&self, allowance: &Allowance, now: Ticks) -> bool {
        is_running(self.period(), allowance, now)
    }

    pub fn is_on_schedule(&self, allowance: &Allowance) -> bool {
        (self.schedule.get() ^ allowance.schedule) & !(Self::SPENT | Self::OBSERVED) == 0
    }

    /// Whether [`Self::refresh`] has nothing to do.
    pub fn is_current(&self, allowance: &Allowance, now: Ticks) -> bool {
        let period = self.period();
        is_running(period, allowance, now)
            && self.schedule.get() & !Self::SPENT == allowance.schedule
            && self.used.get() >> Self::COUNT_BITS == period.number()
    }

    /// Starts a new period if the last is over, and follows a change of schedule.
    pub fn refresh(&self, allowance: &Allowance, now: Ticks) {
        let period = self.period();
        let is_running = is_running(period, allowance, now);
        if !is_running || self.schedule.get() & !Self::SPENT != allowance.schedule {
            let is_on_schedule = self.is_on_schedule(allowance);
            let end = match (period.end() > now, is_on_schedule) {
                (true, true) => period.end(),
                _ => allowance.next_end(now, if is_on_schedule { period.end() } else { 0 }),
            };
            let next =
                Period::new(end, allowance.in_packets(), period.number() + u64::from(!is_running));
            if !is_running {
                self.granted.set(0);
            }
            if self.period.replace(period.0, next.0) {
                self.schedule.set(allowance.schedule);
            }
        }
        for _ in 0..ATTEMPTS {
            // In this order, the count is never of a later period than the number.
            let (used, number) = (self.used.get(), self.period().number());
            if used >> Self::COUNT_BITS == number
                || self.used.replace(used, number << Self::COUNT_BITS)
            {
                return;
            }
        }
    }

    pub fn total(&self, allowance: &Allowance) -> u64 {
        allowance.amount + self.granted.get()
    }

    /// Takes `units` if they are left of `total`, and gives what was used before.
    pub fn take(&self, units: u64, total: u64) -> Option<u64> {
        let before = self.used.fetch_add(units);
        if (before & COUNT) + units <= total {
            return Some(before & COUNT);
        }
        // Given back only to the period that it was taken from.
        for _ in 0..ATTEMPTS {
            let seen = self.used.get();
            if (seen ^ before) & !COUNT != 0
                || seen & COUNT < units
                || self.used.replace(seen, seen - units)
            {
                break;
            }
        }
        None
    }

    /// Sets the count of the running period, unless a packet changes it meanwhile.
    pub fn replace_used(&self, expected: u64, used: u64) -> bool {
        let number = self.period().number() << Self::COUNT_BITS;
        self.used.replace(number | expected, number | used)
    }

    /// Tells whether this is news.
    pub fn flag_spent(&self) -> bool {
        let seen = self.schedule.get();
        seen & Self::SPENT == 0 && self.schedule.replace(seen, seen | Self::SPENT)
    }
}

fn is_running(period: Period, allowance: &Allowance, now: Ticks) -> bool {
    now < period.end() && period.in_packets() == allowance.in_packets()
}
