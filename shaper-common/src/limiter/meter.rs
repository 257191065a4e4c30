//! Measures TCP's round trips and resends from the middle of its path, with no packet of its own.
//!
//! **Round trips.** A stream times one segment at a time, until its receiver acknowledges that or a
//! later one. This gives the round trip to the receiver. The end that only acknowledges has no
//! segments to time, so its timestamp is timed until the other end echoes it.
//!
//! **Resends.** A segment that reaches no further than an earlier one makes up for a drop of
//! shaper's, or fills a hole, or has passed here before. A hole that is filled within less than a
//! round trip was no loss, since no sender can answer so soon.
//!
//! **Limits.** With no timestamps, the round trip to an end that only sends data is known only from
//! the handshake and from requests. Holes are counted and not listed, so where losses of several
//! kinds overlap, each kind gets the right number of resends but not the very ones.

use super::stamp::{MICROS, ROUND_TRIP, since, stamp};
use crate::{
    abi::{
        connection::{Stream, Window},
        measurement::{Fate, Holes, Meter, Newest, RoundTrip, Segments, Timer, Watch},
        time::{TICKS_PER_MS, TICKS_PER_SECOND, Ticks},
    },
    parse::Segment,
};

/// Between a stream's samples, and the most that the daemon may add to it.
pub const PAUSE: Ticks = 40 * TICKS_PER_MS;
pub const MOST_EXTRA_PAUSE: Ticks = 900 * TICKS_PER_MS;
/// A hook that has seen no data for so long leaves the stream to another.
const ABANDONED_AFTER: Ticks = 2 * TICKS_PER_SECOND;
/// A segment that is further than this from the newest shows that nobody has been looking.
const PLAUSIBLE: u32 = 1 << 27;
/// A shorter silence of a sender makes no difference.
const SILENCE: Ticks = 2 * TICKS_PER_MS;
/// The units of a run of [`Holes`], as shifts of bytes and of ticks.
const HOLE_BYTES: u32 = 8;
const HOLE_TICKS: u32 = 21;

impl Timer {
    fn new(kind: u32, number: u32, at: Ticks) -> Self {
        Self { number, at: stamp(at) & !Self::KIND | kind }
    }

    pub fn kind(self) -> u32 {
        self.at & Self::KIND
    }

    fn is_due(self, now: Ticks) -> bool {
        self.kind() == Self::IDLE && since(self.at, now) != 0
    }

    fn is_answered_by(self, number: u32) -> bool {
        number.wrapping_sub(self.number) as i32 >= 0
    }
}

impl Newest {
    fn is_last(self) -> bool {
        self.at & Self::LAST != 0
    }
}

impl Watch {
    pub fn least(self) -> Ticks {
        Ticks::from(self.least) << ROUND_TRIP
    }

    /// The same, with a round trip among those of which it keeps the shortest.
    pub fn with(self, round_trip: Ticks) -> Self {
        let time = (round_trip >> ROUND_TRIP).clamp(1, u16::MAX.into()) as u16;
        Self { least: self.least.wrapping_sub(1).min(time - 1) + 1, ..self }
    }
}

impl RoundTrip {
    pub fn new(time: Ticks, is_at_most: bool) -> Self {
        let flags = Self::MARK | (Self::AT_MOST * u16::from(is_at_most));
        Self { time: (time >> MICROS) as u32, least: 0, flags }
    }

    pub fn time(self) -> Ticks {
        Ticks::from(self.time) << MICROS
    }
}

/// A data segment as it leaves the hook.
pub struct Data<'a> {
    pub segment: &'a Segment,
    /// How many frames it stands for.
    pub segments: u32,
    pub is_dropped: bool,
    /// When it goes on, which is after its wait in a queue of shaper's.
    pub leaves_at: Ticks,
}

impl Data<'_> {
    /// A sender pushes the end of what it has, and that seldom fills a segment.
    fn is_last(&self, mss: u16) -> bool {
        const LONGEST_OPTIONS: u32 = 40;
        let Self { segment, segments, .. } = *self;
        segment.has(Segment::PSH)
            && match segments {
                0 | 1 => segment.payload + LONGEST_OPTIONS < mss.into(),
                _ => segment.payload % segments != 0,
            }
    }
}

impl Meter {
    /// Starts afresh, with `next` as the number of the next byte.
    pub fn reset(&self, next: u32, now: Ticks) {
        self.newest.set(Newest { end: next, at: stamp(now) | Newest::LAST });
        self.timer.set(Timer::new(Timer::IDLE, 0, now - now.min(TICKS_PER_MS)));
        self.holes.set(Holes::default());
        self.segments.set(0);
    }

    pub fn time_handshake(&self, next: u32, leaves_at: Ticks) {
        self.timer.set(Timer::new(Timer::HANDSHAKE, next, leaves_at));
    }

    pub fn is_abandoned(&self, now: Ticks) -> bool {
        since(self.newest.get().at, now) > ABANDONED_AFTER
    }

    /// Counts a segment, and perhaps times it. Tells whether the counts are due to be reported.
    pub fn note_data(&self, [stream, back]: [&Stream; 2], data: &Data, now: Ticks) -> bool {
        let (segment, segments) = (data.segment, data.segments.min(Segments::MOST_AT_ONCE));
        let (end, timer) = (segment.sequence.wrapping_add(segment.payload), self.timer.get());
        let (before, mut counted) = (self.newest.get(), Segments(self.segments.get()));
        let ahead = segment.sequence.wrapping_sub(before.end);
        if before.is_last() && since(before.at, now) > 2 * SILENCE {
            counted.0 |= Segments::IDLED;
        }
        let mut fate = Fate::New;
        if ahead != 0 || data.is_dropped {
            fate = self.note_disorder([stream, back], data, ahead, now);
        }
        let mut is_due = false;
        if fate == Fate::New {
            let is_last = data.is_last(stream.handshake.get().mss);
            let at = stamp(data.leaves_at) & !Newest::LAST | (Newest::LAST * u32::from(is_last));
            self.newest.set(Newest { end, at });
            // A timestamp may never be echoed.
            is_due = !data.is_dropped && (timer.is_due(now) || timer.kind() == Timer::TIMESTAMP);
            if is_due {
                self.timer.set(Timer::new(Timer::DATA, end, data.leaves_at));
            }
        } else if timer.kind() == Timer::DATA
            && (!stream.has_sack()
                || timer.number.wrapping_sub(segment.sequence) <= segment.payload)
        {
            // The answer may be one to the second copy, or may have had to wait for it.
            self.timer.replace(timer, Timer::new(Timer::IDLE, 0, now));
        } else if timer.is_due(now) {
            // Making up for a loss can take many seconds.
            is_due = self.stop(timer, now + PAUSE);
        }
        let counted = counted.plus(fate, segments);
        self.segments.set(counted.0);
        is_due || counted.is_half_full()
    }

    /// For a segment that is dropped, or that starts so many bytes `ahead` of the newest one's end.
    fn note_disorder(
        &self,
        [stream, back]: [&Stream; 2],
        data: &Data,
        ahead: u32,
        now: Ticks,
    ) -> Fate {
        let (mut holes, window) = (self.holes.get(), stream.window.get());
        let segments = data.segments.min(Segments::MOST_AT_ONCE) as u16;
        let (place, time) = (data.segment.sequence >> HOLE_BYTES, (now >> HOLE_TICKS) as u16);
        let age = Ticks::from(time.wrapping_sub(holes.at)) << HOLE_TICKS;
        let round_trip = stream.watch.get().least() + back.watch.get().least();
        let mut fate = Fate::New;
        if ahead.wrapping_add(PLAUSIBLE) >= 2 * PLAUSIBLE {
            holes = Holes::default();
        } else if ahead as i32 > 0 {
            if holes.missing == 0 || age > round_trip / 2 {
                holes.start = (data.segment.sequence.wrapping_sub(ahead) >> HOLE_BYTES) as u16;
                holes.at = time;
            }
            let missing = ahead.div_ceil(u32::from(stream.handshake.get().mss).max(1));
            holes.missing = (u32::from(holes.missing) + missing).min(u16::MAX.into()) as u16;
        } else if ahead != 0 {
            let is_in_run = (place as u16).wrapping_sub(holes.start) as i16 >= 0;
            let is_overtaken = holes.missing != 0 && is_in_run && age < round_trip - round_trip / 4;
            if holes.dropped != 0 && !is_overtaken {
                (fate, holes.dropped) = (Fate::Dropped, holes.dropped.saturating_sub(segments));
            } else if holes.missing != 0 {
                fate = if is_overtaken { Fate::Reordered } else { Fate::LostBefore };
                holes.missing = holes.missing.saturating_sub(segments);
            } else {
                // A sender asks for an acknowledgement that shaper has held back by sending again.
                fate = if window.has(Window::WITHHELD) { Fate::Dropped } else { Fate::LostBeyond };
            }
        }
        holes.dropped = holes.dropped.saturating_add(segments * u16::from(data.is_dropped));
        self.holes.set(holes);
        fate
    }

    /// For an acknowledgement with no data.
    pub fn time_timestamp(&self, timestamp: u32, leaves_at: Ticks, now: Ticks) {
        if self.timer.get().is_due(now) {
            self.timer.set(Timer::new(Timer::TIMESTAMP, timestamp, leaves_at));
        }
    }

    /// Whether a segment of its receiver ends the `timer`.
    pub fn is_answer(timer: Timer, segment: &Segment) -> bool {
        match timer.kind() {
            Timer::IDLE => false,
            Timer::TIMESTAMP => segment.payload != 0 && timer.is_answered_by(segment.timestamps[1]),
            _ => segment.has(Segment::ACK) && timer.is_answered_by(segment.received),
        }
    }

    /// The round trip that an echo shows, if any. `self` is the meter of the echo's own stream.
    pub fn round_trip_of_echo(
        &self,
        stream: &Stream,
        timer: Timer,
        echo: &Segment,
        now: Ticks,
    ) -> Option<RoundTrip> {
        // It may echo a later timestamp than ours. Nearly all systems count those in milliseconds.
        let later = u64::from(echo.timestamps[1].wrapping_sub(timer.number)) * TICKS_PER_MS;
        let elapsed = since(timer.at, now).checked_sub(later).filter(|it| *it >= later)?;
        // Its sender may have waited for as long as it has been silent: for more to send, or for a timer.
        let before = self.newest.get();
        let silence = since(before.at, now).saturating_sub(SILENCE);
        let has_waited = before.is_last() || echo.sequence != before.end;
        let may_have_waited = silence > elapsed - elapsed / 8 && !stream.is_lowered();
        (!has_waited || silence < elapsed / 8).then(|| RoundTrip::new(elapsed, may_have_waited))
    }

    /// The round trip that an acknowledgement of its stream shows.
    pub fn round_trip(&self, timer: Timer, answer: &Segment, now: Ticks) -> RoundTrip {
        let elapsed = since(timer.at, now);
        // The answer is one to a later segment, which has passed between this one and the newest.
        let newest = self.newest.get();
        let [answered, sent] =
            [answer.received, newest.end].map(|it| it.wrapping_sub(timer.number));
        let span = elapsed.saturating_sub(since(newest.at, now)) >> MICROS;
        let later = (span * u64::from(answered.min(sent)) / u64::from(sent.max(1))) << MICROS;
        let may_have_waited = timer.kind() == Timer::DATA && answered >= sent && newest.is_last();
        RoundTrip::new(elapsed.saturating_sub(later), may_have_waited)
    }

    /// Tells whether this call was the one that stopped it.
    pub fn stop(&self, timer: Timer, next_at: Ticks) -> bool {
        self.timer.replace(timer, Timer::new(Timer::IDLE, 0, next_at))
    }
}
