//! How far an acknowledgement may move the right edge of its window.

use crate::{
    abi::{
        connection::{Handshake, Pace, Probe, Sequence, Stream, Window, option},
        time::{TICKS_PER_MS, TICKS_PER_SECOND, Ticks},
        word::unbounded,
    },
    limiter::stamp::since,
    parse::Segment,
};

/// For how long after the last data packet its pace holds, and its call for a stop.
const PACE_LASTS: Ticks = 3 * TICKS_PER_SECOND;
const STOP_LASTS: Ticks = 100 * TICKS_PER_MS;
/// The first window: what the pace allows in this time, between TCP's usual one and the largest.
const FIRST_WINDOW: Ticks = 4 * TICKS_PER_MS;
const FIRST_SEGMENTS: [u64; 2] = [10, 46];
/// Room beyond pace × round trip, since receivers acknowledge in pairs and senders send in batches.
const SPARE_SEGMENTS: u64 = 4;
const SPARE_TIME: Ticks = TICKS_PER_MS;
/// A sender may send all that it has saved up at once, and the default capacity has to hold that.
const LONGEST_BURST: Ticks = 200 * TICKS_PER_MS;
const LARGEST_WINDOW: u64 = 1 << 30;

/// What becomes of an acknowledgement: the window field that it is to have, or one of the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clamp(pub u32);

impl Clamp {
    pub const UNCHANGED: Self = Self(0);
    pub const WITHHELD: Self = Self(1 << 16);

    fn at_most(field: u64, segment: &Segment) -> Self {
        if field < segment.window.into() { Self(field as u32) } else { Self::UNCHANGED }
    }
}

impl Stream {
    pub fn acknowledge(&self, segment: &Segment, now: Ticks) -> Clamp {
        let (handshake, window, last) =
            (self.handshake.get(), self.window.get(), self.sequence.get());
        let scale = if segment.has(Segment::SYN) { 0 } else { handshake.options & option::SCALE };
        let (acknowledged, mss) = (segment.acknowledged, u64::from(handshake.mss));
        let progress = acknowledged.wrapping_sub(last.acknowledged) as i32;
        let pace = self.pace_for(progress, now);
        if pace.cost == 0 || !self.is_near(acknowledged) {
            self.leave_alone(acknowledged, u32::from(segment.window) << scale);
            return Clamp::UNCHANGED;
        }

        let granted = unbounded((last.edge.wrapping_sub(acknowledged) as i32).max(0) as u64);
        let least =
            unbounded(handshake.least_window(pace, scale).max(granted)).div_ceil(1 << scale);
        if progress < 0 {
            return Clamp::at_most(least, segment);
        }
        // Linux soon asks again if it has two segments out and no room for more. The answer passes.
        let stops =
            progress > if window.has(Window::WITHHELD) { 0 } else { mss as i32 } && granted < mss;
        if pace.has(Pace::WITHHOLD)
            && window.has(Window::TOO_NEAR)
            && stops
            && segment.is_bare_ack()
        {
            self.sequence.set(Sequence { acknowledged, ..last });
            self.window.set(Window { flags: window.flags | Window::WITHHELD, ..window });
            self.probe.set(Probe::default());
            return Clamp::WITHHELD;
        }
        if progress > 0 {
            self.end_probe(acknowledged, now);
        }
        let mut window = self.window.get();
        window.limit = window.next_limit(pace, handshake, progress as u64);
        let limit = match (progress, segment.payload) {
            // A duplicate. Without SACK, it counts as one only if its window is the same.
            (0, 0) if handshake.options & option::SACK == 0 && granted != 0 => 0,
            // The sender goes on beyond a hole for the round trip that it takes to fill it.
            (0, 0) if segment.has_long_options() => 2 * u64::from(window.limit),
            _ => window.limit.into(),
        };
        let longest = if pace.has(Pace::SHALLOW) { LONGEST_BURST } else { Ticks::MAX };
        let start = self.granted_until.get().max(now.saturating_sub(window.horizon().min(longest)));
        let earned = pace.bytes_in(now.saturating_sub(start));
        // A stream has its first window for nothing.
        let allowed =
            if self.granted_until.get() == 0 { limit } else { limit.min(granted + earned) };
        let field = least.max(allowed >> scale).min(segment.window.into());

        let is_rounded_up = handshake.slack() != 0 && field == granted.div_ceil(1 << scale);
        let size = if is_rounded_up { granted } else { granted.max(field << scale) };
        // What the least window adds is not owed here. The bucket's level has it.
        self.granted_until
            .set((start + pace.time_for(size - granted)).min(now + pace.time_for(1 << scale)));
        self.sequence.set(Sequence { acknowledged, edge: acknowledged.wrapping_add(size as u32) });

        // At a second hook, the acknowledgement has been lowered already.
        let is_lowered =
            field < segment.window.into() || progress == 0 && window.has(Window::LOWERED);
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        window.flags = window.flags & !(Window::OUTLIER - 1)
            | flag(is_lowered, Window::LOWERED)
            | flag(pace.has(Pace::PAUSE) && size < 2 * mss, Window::PAUSED)
            | flag(pace.time_for(2 * mss) > window.round_trip(), Window::TOO_NEAR);
        self.window.set(window);
        if window.has(Window::PAUSED) {
            self.start_probe(acknowledged, now);
        } else if size > granted && progress > 0 && self.probe.get().at == 0 {
            self.start_probe(last.edge.wrapping_add(handshake.slack()), now);
        }
        Clamp::at_most(field, segment)
    }

    /// Whether the sender of this data takes no notice of its window.
    pub fn is_overrun_by(&self, data: &Segment) -> bool {
        let edge = self.sequence.get().edge.wrapping_add(self.handshake.get().slack());
        data.sequence.wrapping_sub(edge) as i32 > 0
    }

    pub fn is_lowered(&self) -> bool {
        self.window.get().has(Window::LOWERED)
    }

    /// What still holds of the pace, for an acknowledgement of `progress` more bytes.
    fn pace_for(&self, progress: i32, now: Ticks) -> Pace {
        let age = since(self.review.get().at, now);
        if progress > 0 && age > PACE_LASTS {
            // Data has come by, and no limit has looked at it.
            self.release();
        }
        let pace = self.pace.get();
        let is_over = age > STOP_LASTS + self.window.get().round_trip();
        Pace {
            flags: if is_over { pace.flags & !(Pace::PAUSE | Pace::WITHHOLD) } else { pace.flags },
            ..pace
        }
    }

    /// Keeps up with the edge, for a limit that may come later.
    fn leave_alone(&self, acknowledged: u32, offered: u32) {
        self.sequence.set(Sequence { acknowledged, edge: acknowledged.wrapping_add(offered) });
        let window = self.window.get();
        if window.limit != 0 {
            self.window.set(Window { round_trip: window.round_trip, ..Window::default() });
            self.probe.set(Probe::default());
        }
    }
}

impl Handshake {
    /// How far the sender's edge may be beyond ours. A unit of the window that is longer than a segment
    /// would push ours on with each acknowledgement, so there it is not rounded.
    fn slack(self) -> u32 {
        Some(1 << (self.options & option::SCALE))
            .filter(|unit| *unit > self.mss.into())
            .unwrap_or(0)
    }

    /// Two segments bring an acknowledgement at once. With one, the receiver waits for its timer.
    /// Linux would add a part of another, so it gets less than one and waits for its own timer. On
    /// other systems that takes seconds.
    fn least_window(self, pace: Pace, scale: u8) -> u64 {
        const LONGEST_OPTIONS: u64 = 40;
        let mss = u64::from(self.mss);
        match pace.has(Pace::PAUSE) {
            false => 2 * mss,
            true if self.options & option::LINUX == 0 => mss,
            true => (mss.saturating_sub(LONGEST_OPTIONS + 1) >> scale << scale).max(1),
        }
    }
}

impl Window {
    /// For how long a stream can save up its pace.
    fn horizon(self) -> Ticks {
        self.round_trip() + self.round_trip() / 16 + SPARE_TIME
    }

    fn next_limit(self, pace: Pace, handshake: Handshake, acknowledged: u64) -> u32 {
        let mss = u64::from(handshake.mss);
        let spare = SPARE_SEGMENTS * mss + u64::from(handshake.slack());
        let limit = match self.limit {
            0 => pace
                .bytes_in(FIRST_WINDOW)
                .max(FIRST_SEGMENTS[0] * mss)
                .min(FIRST_SEGMENTS[1] * mss),
            limit => limit.into(),
        };
        let limit = unbounded(limit);
        let grown = limit + acknowledged * u64::from(pace.growth) / u64::from(Pace::EVEN_GROWTH);
        let most = match self.round_trip {
            0 => LARGEST_WINDOW,
            _ => LARGEST_WINDOW.min(pace.bytes_in(self.horizon()) + spare),
        };
        unbounded(grown.saturating_sub(acknowledged).min(most).max(2 * mss)) as u32
    }
}
