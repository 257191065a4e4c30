//! A bucket as a queue: its word is the time at which the next packet may leave.
//!
//! A bulk sender would keep any queue full, so it is told to slow down early, in the manner of
//! CoDel. The wait is known on arrival, which spares the signal a trip through the queue.

use crate::{
    abi::time::{TICKS_PER_SECOND, Ticks},
    bucket::{Bucket, Limits},
    parse::Packet,
};

const TARGET: Ticks = 6 * TICKS_PER_SECOND / 1000;
/// Senders that take so many signals are near or numerous, and stay busy with half the target.
const MANY_SIGNALS: u64 = 2;
const INTERVAL: Ticks = TICKS_PER_SECOND / 10;
const FULL_FRAME: u64 = 1514;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Congestion {
    None,
    /// Marks cost nothing, so they need not wait for a standing queue. This is no reason to drop.
    Sudden,
    /// The level has stood too high for too long: mark or drop this packet.
    Standing,
}

/// What a bucket with no ceiling keeps in its second word: a time, and a state in its lowest bits.
#[derive(Clone, Copy)]
struct Control(u64);

impl Control {
    const STATE: u64 = 0xffff;
    /// The level is above the target, and the time is that of the next signal.
    const ABOVE: u64 = 0x8000;
    /// How many signals there have been lately.
    const COUNT: u64 = 0x3fff;
    /// The time is that at which packets that were queued under other limits have left.
    const HOLD: u64 = 0x4000;

    #[inline(always)]
    fn new(time: Ticks, state: u64) -> Self {
        Self((time + Self::STATE) & !Self::STATE | state)
    }

    #[inline(always)]
    fn time(self) -> Ticks {
        self.0 & !Self::STATE
    }

    #[inline(always)]
    fn held_until(self) -> Ticks {
        if self.0 & Self::HOLD == 0 { 0 } else { self.time() }
    }
}

impl Bucket {
    /// Charges a packet that there is room for, and gives the time at which it is to leave.
    #[inline(always)]
    pub fn enqueue(&self, limits: &Limits, packet: &Packet, now: Ticks) -> Ticks {
        // New limits void the level, but no packet may overtake those that are waiting.
        if !self.is_under(limits) {
            let last_departure = self.last_departure();
            let held_until =
                if last_departure == 0 { 0 } else { Control(self.second.get()).held_until() };
            self.empty_at.set(0);
            self.second.set(Control::new(last_departure.max(held_until), Control::HOLD).0);
        }
        // Under two rates, a packet holds the queue for the longer of its two times.
        let cost = self.cost(&limits.rate, packet).max(self.cost(&limits.ceiling, packet));
        let seen = self.empty_at.get();
        let restarts = seen < now && self.empty_at.compare_and_swap(seen, now + cost) == seen;
        let departure = if restarts { now } else { self.empty_at.fetch_add(cost) };
        self.record(limits, packet, cost, restarts);
        departure.max(Control(self.second.get()).held_until())
    }

    /// Asks whether the next packet should carry a signal. Races cost a signal more or less.
    #[inline(always)]
    pub fn congestion(
        &self,
        limits: &Limits,
        packet: &Packet,
        can_mark: bool,
        now: Ticks,
    ) -> Congestion {
        let (rate, capacity) = (&limits.rate, limits.rate.capacity);
        let ([ahead, _], own) = (self.levels(limits, now), self.cost(rate, packet));
        // As the last segment of an aggregate would find it.
        let level = ahead + own - own / u64::from(packet.segments.max(1));
        let frame = rate.cost(rate.units(FULL_FRAME, 1), 0);
        // A slow queue needs two frames in it to stay busy. A policer's level delays nobody.
        let (target, sudden) = if limits.is_queue() {
            let is_brisk = self.second.get() & Control::COUNT >= MANY_SIGNALS;
            let target = (TARGET >> u32::from(is_brisk)).max(2 * frame);
            (target, target.max(capacity / 8))
        } else {
            (capacity / 4, capacity / 2)
        };
        // After a loss TCP waits for a timer, unless enough is on its way to bring acknowledgements.
        let is_thin = ahead + TARGET < 6 * frame || self.last_departure() <= now;
        let is_spared = is_thin && !can_mark && limits.is_queue() && level >= target;
        if limits.ceiling.capacity == 0
            && self.is_under(limits)
            && !is_spared
            && self.signal_is_due(level >= target, now)
        {
            Congestion::Standing
        } else if level > sudden {
            Congestion::Sudden
        } else {
            Congestion::None
        }
    }

    #[inline(always)]
    fn signal_is_due(&self, is_above: bool, now: Ticks) -> bool {
        let control = Control(self.second.get());
        let (was_above, count) = (control.0 & Control::ABOVE != 0, control.0 & Control::COUNT);
        if control.held_until() > now
            || (is_above == was_above && (!is_above || now < control.time()))
        {
            return false;
        }
        let next = if !is_above {
            Control::new(now, count)
        } else if was_above {
            let count = (count + 1).min(Control::COUNT);
            Control::new(now + INTERVAL * 16 / root(count * 256), Control::ABOVE | count)
        } else {
            // A sender that was held back just now needs about as many signals again.
            let count =
                if now < control.time() + 16 * INTERVAL { count.saturating_sub(2) } else { 0 };
            Control::new(now + INTERVAL, Control::ABOVE | count)
        };
        self.second.set(next.0);
        is_above && was_above
    }
}

/// Newton's square root, close enough for `256..1 << 22`. `isqrt` would need a table.
#[inline(always)]
fn root(square: u64) -> u64 {
    (0..6).fold(128, |guess: u64, _| ((guess + square / guess) / 2) | 1)
}

/// Sets "congestion experienced" in the first bytes of an IP header.
#[inline(always)]
pub fn mark(header: &mut [u8; 12]) {
    const EXPERIENCED: u8 = 0b11;
    if header[0] >> 4 == 6 {
        header[1] |= EXPERIENCED << 4;
        return;
    }
    // RFC 1624: what the header gains, its checksum loses.
    let sum = u32::from(!u16::from_be_bytes([header[10], header[11]]))
        + u32::from(!header[1] & EXPERIENCED);
    header[1] |= EXPERIENCED;
    [header[10], header[11]] = (!((sum + (sum >> 16)) as u16)).to_be_bytes();
}
