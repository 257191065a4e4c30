//! Slows a TCP sender down with no queue and no loss, by lowering the window that its receiver offers.
//!
//! **Problem.** A window of rate × round trip gives that rate, but only as exactly as the round trip
//! is known. It varies, and a queue further on makes it grow with the window.
//!
//! **Approach.** The window's right edge moves with the clock instead, at the stream's *pace*: the
//! rate that the limits on its way have for it. A sender cannot pass the edge, so it keeps to the
//! pace at any round trip. Each data packet sets the pace, and each acknowledgement moves the edge.
//! The edge never moves back.
//!
//! What a sender does not use must not pile up. So the window starts small, at most doubles in a round
//! trip as slow start does, and stays near pace × round trip. It grows less as a bucket fills.
//!
//! A near sender is too fast even with two segments in flight. Once it is far enough ahead, it gets
//! a window so small that it waits for a timer, and the bucket drains meanwhile.
//!
//! **Limits.** A bucket that is too small to outlast that timer polices such a sender instead.

use super::fair::{ONE, Pressure, Response, Smoothed, times};
use crate::{
    abi::{
        connection::{Handshake, Pace, Probe, Review, Sequence, Stream, Window, option},
        time::{TICKS_PER_MS, Ticks},
    },
    parse::Segment,
};

/// The units of the times in a [`Stream`], as shifts of ticks.
const MICROS: u32 = 14;
const ROUND_TRIP: u32 = 20;
const PAUSE: u32 = 26;
/// A pace is the cost of `1 << BYTES` bytes.
const BYTES: u32 = 8;
const SAME_SIZE: u64 = 64;

/// In about microseconds: how often a pace is set while nothing else calls for it, and how long it holds.
const REVIEW_INTERVAL: u32 = 500;
const PACE_LASTS: u32 = 3_000_000;

/// The first window: what the pace allows in this time, between TCP's usual one and the largest.
const FIRST_WINDOW: Ticks = 4 * TICKS_PER_MS;
const FIRST_SEGMENTS: [u64; 2] = [10, 46];
/// Room beyond pace × round trip, since receivers acknowledge in pairs and senders send in batches.
const SPARE_SEGMENTS: u64 = 4;
const SPARE_TIME: Ticks = TICKS_PER_MS;
/// Linux probes a window after 200 ms and a round trip, and nobody delays an acknowledgement longer.
const USUAL_PAUSE: Ticks = 210 * TICKS_PER_MS;
const BACKLOG: Ticks = 10 * TICKS_PER_MS;
const MARGIN: Ticks = 35 * TICKS_PER_MS;
/// A nearer stream claims its share as if it were this far, or each short reply would claim all of it.
const SHORTEST_CLAIM: Ticks = 10 * TICKS_PER_MS;
/// The fill up to which a window may double, and that at which it stays as it is.
const GROWS_FREELY: u64 = ONE * 3 / 8;
const STOPS_GROWING: u64 = ONE * 3 / 4;

/// What a data packet has met on its way through the limits.
pub struct Way<'a> {
    /// The last bucket, which it shares with no other stream if the limits are fair.
    pub leaf: &'a Pressure,
    /// The highest price of its payload in any bucket, and the highest fill.
    pub price: Ticks,
    pub payload: u32,
    /// The time that it has used at its share.
    pub spent: Ticks,
    pub fill: u64,
    pub backlog: Ticks,
    pub headroom: Ticks,
}

fn micros(now: Ticks) -> u32 {
    (now >> MICROS) as u32
}

/// In about microseconds. Another CPU may have read its clock later than ours.
fn since(then: u32, now: Ticks) -> u32 {
    const AHEAD: u32 = 1 << 20;
    micros(now).wrapping_sub(then).wrapping_add(AHEAD).saturating_sub(AHEAD)
}

impl Stream {
    pub fn response(&self) -> Response {
        let window = self.window.get();
        let swing = if window.flags & Window::TOO_NEAR == 0 { 0 } else { window.pause() };
        Response { round_trip: window.round_trip(), swing }
    }

    pub fn is_lowered(&self) -> bool {
        self.window.get().flags & Window::LOWERED != 0
    }

    pub fn needs_review(&self, now: Ticks) -> bool {
        let review = self.review.get();
        review.unclaimed != 0 || since(review.at, now) >= REVIEW_INTERVAL
    }

    pub fn is_paced_at(&self, hook: u16) -> bool {
        self.pace.get().cost != 0 && self.review.get().hook == hook
    }

    /// Gives the part of its share that the packet has claimed, in 65,536ths. A stream that begins to
    /// send claims twice what it has used, since its next window will be twice as large.
    ///
    /// Where limits on two interfaces meet the same packet, the slower one sets the pace.
    pub fn set_pace(&self, way: &Way, hook: u16, now: Ticks) -> u64 {
        let (last, review, window, leaf) =
            (self.pace.get(), self.review.get(), self.window.get(), way.leaf);
        let elapsed = Ticks::from(since(review.at, now)) << MICROS;
        let level = Smoothed(last.level).towards(leaf.level, elapsed);
        let price = times(
            way.price,
            Response { round_trip: window.round_trip(), swing: 0 }
                .restraint(level.ticks(), leaf.price[1]),
        );
        let cost =
            ((price << BYTES) / u64::from(way.payload.max(1))).clamp(1, u32::MAX.into()) as u32;
        if review.hook != hook && cost < last.cost && elapsed < 100 * TICKS_PER_MS {
            return 0;
        }
        let excess =
            way.fill.saturating_sub(GROWS_FREELY) * SAME_SIZE / (STOPS_GROWING - GROWS_FREELY);
        let growth = (2 * SAME_SIZE).saturating_sub(excess).max(SAME_SIZE / 2) as u8;
        let has_backlog = way.backlog.max(level.ticks()) > BACKLOG + 2 * leaf.price[1];
        let flags = (Pace::PAUSE * u8::from(window.must_pause(way)))
            | (Pace::BACKLOG * u8::from(has_backlog));
        self.pace.set(Pace { cost, level: level.0, growth, flags });

        let round_trip = window.round_trip().max(SHORTEST_CLAIM);
        let begins =
            way.spent == 0 || (elapsed > 3 * round_trip && window.flags & Window::PAUSED == 0);
        let unclaimed = if begins { u16::MAX } else { review.unclaimed };
        let claimed = (way.spent / ((round_trip >> 16) + 1)).min(unclaimed.into());
        self.review.set(Review { at: micros(now), hook, unclaimed: unclaimed - claimed as u16 });
        claimed
    }

    /// Takes an acknowledgement, and gives the window field that it is to have if that is lower.
    pub fn acknowledge(&self, segment: &Segment, now: Ticks) -> Option<u16> {
        let (handshake, mut window) = (self.handshake.get(), self.window.get());
        let scale = if segment.has(Segment::SYN) { 0 } else { handshake.options & option::SCALE };
        let (acknowledged, offered) = (segment.acknowledged, u64::from(segment.window) << scale);
        let last = self.sequence.get();
        let progress = acknowledged.wrapping_sub(last.acknowledged) as i32;
        if progress > 0 && since(self.review.get().at, now) > PACE_LASTS {
            // Data has come by, and no limit has set its pace.
            self.release();
        }
        let pace = self.pace.get();
        if pace.cost == 0 || !self.is_near(acknowledged) {
            self.sequence
                .set(Sequence { acknowledged, edge: acknowledged.wrapping_add(offered as u32) });
            if window.limit != 0 {
                self.window.set(Window { round_trip: window.round_trip, ..Window::default() });
                self.probe.set(Probe::default());
            }
            return None;
        }

        let granted = (last.edge.wrapping_sub(acknowledged) as i32).max(0) as u64;
        let least = handshake.least_window(pace, scale).max(granted).div_ceil(1 << scale);
        if progress < 0 {
            return (least < segment.window.into()).then_some(least as u16);
        }
        if progress > 0 {
            self.time_round_trip(&mut window, acknowledged, now);
        }
        window.limit = window.next_limit(pace, handshake.mss.into(), progress as u64);
        let limit = match (progress, segment.payload, handshake.options & option::SACK) {
            // A duplicate. Without SACK, it counts as one only if its window is the same.
            (0, 0, 0) if granted != 0 => 0,
            // The sender goes on beyond a hole for the round trip that it takes to fill it.
            (0, 0, _) if segment.has_long_options() => 2 * u64::from(window.limit),
            _ => window.limit.into(),
        };
        let start = match window.horizon() {
            0 => 0,
            horizon => self.granted_until.get().max(now.saturating_sub(horizon)),
        };
        let earned = pace.bytes_in(now.saturating_sub(start));
        let field = least.max((granted + earned).min(limit) >> scale).min(segment.window.into());

        // A unit that is longer than a segment would push the edge on with each acknowledgement.
        let size =
            match 1 << scale > u32::from(handshake.mss) && field == granted.div_ceil(1 << scale) {
                true => granted,
                false => (field << scale).max(granted),
            };
        let until = start + pace.time_for(size - granted);
        // What the least window adds is not owed here. The bucket's level has it.
        self.granted_until.set(if start == 0 {
            now
        } else {
            until.min(now + pace.time_for(1 << scale))
        });
        self.sequence.set(Sequence { acknowledged, edge: acknowledged.wrapping_add(size as u32) });

        let is_lowered = field < segment.window.into();
        let is_too_near = pace.time_for(2 * u64::from(handshake.mss)) > window.round_trip();
        let is_paused = pace.flags & Pace::PAUSE != 0 && size < 2 * u64::from(handshake.mss);
        window.flags = window.flags & !(Window::OUTLIER - 1)
            | (Window::LOWERED * u8::from(is_lowered))
            | (Window::PAUSED * u8::from(is_paused))
            | (Window::TOO_NEAR * u8::from(is_too_near));
        self.window.set(window);
        if is_paused || (size > granted && progress > 0 && self.probe.get().at == 0) {
            let edge = if is_paused { acknowledged } else { last.edge };
            self.probe.set(Probe { edge, at: micros(now) | 1 });
        }
        is_lowered.then_some(field as u16)
    }

    /// For the stream of a SYN.
    pub fn start_timing(&self, now: Ticks) {
        self.probe.set(Probe { edge: 0, at: micros(now) | 1 });
    }

    /// For the same stream, once its handshake has ended.
    pub fn time_handshake(&self, other: &Self, now: Ticks) {
        let elapsed = Ticks::from(since(self.probe.get().at, now)) << MICROS;
        let round_trip = ((elapsed >> ROUND_TRIP) + 1).min(u16::MAX.into()) as u16;
        for stream in [self, other] {
            stream.probe.set(Probe::default());
            stream.window.set(Window { round_trip, ..stream.window.get() });
        }
    }

    /// A sender that does not fill its window takes longer than a round trip, so that rises slowly.
    fn time_round_trip(&self, window: &mut Window, acknowledged: u32, now: Ticks) {
        let probe = self.probe.get();
        if probe.at == 0 || acknowledged.wrapping_sub(probe.edge) as i32 <= 0 {
            return;
        }
        self.probe.set(Probe::default());
        let elapsed = Ticks::from(since(probe.at, now)) << MICROS;
        let (sample, last) = ((elapsed >> ROUND_TRIP) + 1, u64::from(window.round_trip));
        // A window that was meant to stop the sender may not have.
        if window.flags & Window::PAUSED != 0
            && sample > 2 * last + (16 * TICKS_PER_MS >> ROUND_TRIP)
        {
            window.pause = ((elapsed >> PAUSE) + 1).min(u8::MAX.into()) as u8;
            return;
        }
        let is_outlier = sample > 2 * last;
        window.flags = if is_outlier {
            window.flags.checked_add(Window::OUTLIER).unwrap_or(window.flags)
        } else {
            window.flags % Window::OUTLIER
        };
        let pace = self.pace.get();
        // A larger window would be of no use, or would only make a queue longer.
        let may_rise = u64::from(window.limit) >= pace.bytes_in(window.round_trip())
            && pace.flags & Pace::BACKLOG == 0
            && (!is_outlier || window.flags >= 3 * Window::OUTLIER);
        let next = match last {
            0 => sample,
            _ if sample <= last => (sample + 3 * last) / 4,
            _ if may_rise => sample.min(last + last / 4 + 1),
            _ => last,
        };
        window.round_trip = next.min(u16::MAX.into()) as u16;
    }
}

impl Handshake {
    /// Two segments bring an acknowledgement at once. With one, the receiver waits for its timer.
    /// Linux would add a part of another, so it gets less than one and waits for its own timer. On
    /// other systems that takes seconds.
    fn least_window(self, pace: Pace, scale: u8) -> u64 {
        const LONGEST_OPTIONS: u64 = 40;
        let mss = u64::from(self.mss);
        match pace.flags & Pace::PAUSE {
            0 => 2 * mss,
            _ if self.options & option::LINUX == 0 => mss,
            _ => (mss.saturating_sub(LONGEST_OPTIONS + 1) >> scale << scale).max(1),
        }
    }
}

impl Pace {
    fn bytes_in(self, time: Ticks) -> u64 {
        (time.min(1 << 40) << BYTES) / u64::from(self.cost.max(1))
    }

    fn time_for(self, bytes: u64) -> Ticks {
        bytes.wrapping_mul(self.cost.into()) >> BYTES
    }
}

impl Window {
    /// Zero until it is known.
    fn round_trip(self) -> Ticks {
        Ticks::from(self.round_trip) << ROUND_TRIP
    }

    fn pause(self) -> Ticks {
        if self.pause == 0 { USUAL_PAUSE } else { Ticks::from(self.pause) << PAUSE }
    }

    /// A pause costs no rate if the bucket has not drained by its end. It comes sooner where a bucket
    /// would otherwise overflow with the segments that are under way.
    fn must_pause(self, Way { leaf, headroom, .. }: &Way) -> bool {
        let (pause, under_way) = (self.pause(), MARGIN + 3 * leaf.price[1]);
        let is_worthwhile = leaf.limit >= pause - pause / 4 + MARGIN;
        is_worthwhile
            && (leaf.level > pause || (*headroom < under_way && leaf.level > leaf.price[1]))
    }

    /// For how long a stream can save up its pace. Zero while there is no telling.
    fn horizon(self) -> Ticks {
        match self.round_trip() {
            0 => 0,
            round_trip => round_trip + round_trip / 16 + SPARE_TIME,
        }
    }

    fn next_limit(self, pace: Pace, mss: u64, acknowledged: u64) -> u32 {
        const LARGEST: u64 = 1 << 30;
        let limit = match self.limit {
            0 => pace
                .bytes_in(FIRST_WINDOW)
                .max(FIRST_SEGMENTS[0] * mss)
                .min(FIRST_SEGMENTS[1] * mss),
            limit => limit.into(),
        };
        let grown = (limit + acknowledged * u64::from(pace.growth) / SAME_SIZE)
            .saturating_sub(acknowledged);
        let most = match self.horizon() {
            0 => LARGEST,
            horizon => (pace.bytes_in(horizon) + SPARE_SEGMENTS * mss).min(LARGEST),
        };
        grown.min(most).max(2 * mss) as u32
    }
}
