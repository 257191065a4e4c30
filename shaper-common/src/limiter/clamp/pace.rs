//! What a data packet tells its stream of the limits that it has passed.

use bytemuck::Zeroable;

use crate::{
    abi::{
        connection::{Pace, Review, Stream, Window, option},
        time::{TICKS_PER_MS, Ticks},
    },
    limiter::{
        fair::{CLAMPING_ONSET, ONE, Pressure, Response, Smoothed, part, times},
        stamp::{since, stamp},
    },
};

/// A pace is the cost of `1 << BYTES` bytes.
const BYTES: u32 = 8;
/// The payload of a full frame, with timestamps, and the least that counts as one.
const FULL_SEGMENT: u32 = 1448;
const LONG_SEGMENT: u32 = 1000;
/// How often a pace is set while nothing else calls for it.
const REVIEW_INTERVAL: Ticks = TICKS_PER_MS / 2;
/// For how long the slower of two interfaces keeps the other from setting it.
const PRECEDENCE: Ticks = 100 * TICKS_PER_MS;

/// The fill up to which a window may double, and that at which it stays as it is.
const GROWS_FREELY: u64 = ONE * 3 / 8;
const STOPS_GROWING: u64 = ONE * 3 / 4;
/// A level above this may be a queue further on.
const BACKLOG: Ticks = 10 * TICKS_PER_MS;
/// What a bucket keeps free while its senders pause.
const MARGIN: Ticks = 35 * TICKS_PER_MS;
/// About how long Linux waits before it asks for an acknowledgement again, beyond two round trips.
const TAIL_PROBE: Ticks = 12 * TICKS_PER_MS;

/// A nearer stream claims its share as if it were this far, or each short reply would claim all of it.
const SHORTEST_CLAIM: Ticks = 10 * TICKS_PER_MS;
/// At this level of its parent, a stream claims what it uses. At the second it claims the most, which
/// is more than its next window will take.
const EVEN_CLAIM: Ticks = 16 * TICKS_PER_MS;
const HIGHEST_CLAIM: Ticks = 40 * TICKS_PER_MS;

/// The worst that a packet has met on its way through the tree.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Way {
    /// What it and a full frame cost at the slowest rate or share.
    pub price: [Ticks; 2],
    pub fill: u64,
    /// A smoothed level.
    pub backlog: Ticks,
    /// The smallest limit, and the least that is left of any.
    pub capacity: Ticks,
    pub headroom: Ticks,
    /// The level of the lowest parent that others are keeping busy, or zero.
    pub crowding: Ticks,
    /// Flags of [`Pace`].
    pub flags: u64,
}

impl Way {
    pub fn start(&mut self) {
        (self.price, self.fill, self.backlog, self.crowding) = ([0; 2], 0, 0, 0);
        (self.capacity, self.headroom, self.flags) = (Ticks::MAX, Ticks::MAX, 0);
    }

    pub fn add(&mut self, bucket: &Pressure) {
        self.price = [self.price[0].max(bucket.price[0]), self.price[1].max(bucket.price[1])];
        self.fill = self.fill.max(bucket.fill);
        if bucket.limit != 0 {
            self.capacity = self.capacity.min(bucket.limit);
            self.headroom = self.headroom.min(times(bucket.limit, ONE - bucket.fill));
        }
    }

    /// For a member with a guarantee, which does not depend on how full its parents are.
    pub fn forget_fill(&mut self) {
        (self.fill, self.headroom) = (0, Ticks::MAX);
    }

    fn cost(&self, payload: u32, restraint: u64) -> u32 {
        // A short segment costs more for each byte than those that fill a window.
        let (price, payload) = if payload < LONG_SEGMENT {
            (self.price[1], FULL_SEGMENT)
        } else {
            (self.price[0], payload)
        };
        (times(price, restraint) << BYTES).div_ceil(payload.into()).min(u32::MAX.into()) as u32
    }

    /// Many streams that start together would overflow a bucket before their shares are known.
    fn growth(&self) -> u8 {
        let even = u64::from(Pace::EVEN_GROWTH);
        let excess = self.fill.saturating_sub(GROWS_FREELY) * even / (STOPS_GROWING - GROWS_FREELY);
        (2 * even).saturating_sub(excess).max(even / 2) as u8
    }
}

impl Pace {
    pub(super) fn bytes_in(self, time: Ticks) -> u64 {
        (time.min(1 << 40) << BYTES) / u64::from(self.cost.max(1))
    }

    pub(super) fn time_for(self, bytes: u64) -> Ticks {
        bytes.wrapping_mul(self.cost.into()) >> BYTES
    }
}

impl Stream {
    pub fn response(&self) -> Response {
        let window = self.window.get();
        let swing = if window.has(Window::TOO_NEAR) { self.pause() } else { 0 };
        Response { round_trip: window.round_trip(), swing }
    }

    pub fn is_paced_at(&self, hook: u16) -> bool {
        self.pace.get().cost != 0 && self.review.get().hook == hook
    }

    /// A near sender can fill a bucket between two reviews.
    pub fn needs_review(&self, hook: u16, now: Ticks) -> bool {
        !self.is_paced_at(hook)
            || self.window.get().has(Window::TOO_NEAR)
            || since(self.review.get().at, now) >= REVIEW_INTERVAL
    }

    pub fn release(&self) {
        self.pace.set(Pace::default());
    }

    /// `leaf` is the last bucket on the way, which the stream has to itself if the limits are fair.
    /// Gives the part of its share that the packet [claims](Self::claim).
    pub fn set_pace(&self, way: &Way, leaf: &Pressure, payload: u32, hook: u16, now: Ticks) -> u64 {
        let (last, review) = (self.pace.get(), self.review.get());
        let elapsed = since(review.at, now);
        let level = Smoothed(last.level).towards(leaf.level, elapsed);
        let response = Response { swing: 0, ..self.response() };
        let cost = way.cost(payload, response.restraint(level.ticks(), leaf.price[1]));
        if review.hook != hook && cost < last.cost && elapsed < PRECEDENCE {
            return 0;
        }
        // While streams are starting, far more may be waiting than the level shows yet.
        let allowed = if review.unclaimed == 0 { BACKLOG } else { 0 } + 2 * leaf.price[1];
        let has_backlog = way.backlog.max(level.ticks()) > allowed;
        let flags = way.flags as u8
            | self.way_to_stop(way, leaf)
            | if has_backlog { Pace::BACKLOG } else { 0 };
        let round_trip = self.window.get().round_trip();
        let flags = flags | (Pace::SHALLOW * u8::from(way.capacity < round_trip + round_trip / 4));
        self.pace.set(Pace { cost, level: level.0, growth: way.growth(), flags });

        let window = self.window.get();
        let round_trip = window.round_trip().max(SHORTEST_CLAIM);
        let begins = payload == 0 || (elapsed > 3 * round_trip && !window.has(Window::PAUSED));
        let unclaimed = match level.ticks() {
            _ if begins => u16::MAX,
            // It is taking all of its share while nobody else is there.
            CLAMPING_ONSET.. if way.crowding == 0 => {
                review.unclaimed.saturating_sub(part(elapsed, 4 * round_trip) as u16)
            }
            _ => review.unclaimed,
        };
        let claim =
            if payload == 0 { 0 } else { Self::claim(way, round_trip).min(unclaimed.into()) };
        self.review.set(Review { at: stamp(now), hook, unclaimed: unclaimed - claim as u16 });
        claim
    }

    /// A stream that begins to send has the others make room for it, until that adds up to one share.
    /// Claims are in 65,536ths of it. Most streams end soon, so they claim less while there is room.
    fn claim(way: &Way, round_trip: Ticks) -> u64 {
        part(times(way.price[0], part(way.crowding.min(HIGHEST_CLAIM), EVEN_CLAIM)), round_trip)
    }

    /// A flag of [`Pace`], if the stream is so far ahead that a stop would cost it nothing, or if the
    /// segments that are under way could overflow a bucket.
    fn way_to_stop(&self, way: &Way, leaf: &Pressure) -> u8 {
        const PROBES_TAIL: u8 = option::LINUX | option::SACK;
        let (pause, frame) = (self.pause(), leaf.price[1]);
        let (flag, length) = if way.capacity >= pause - pause / 4 + MARGIN {
            (Pace::PAUSE, pause)
        } else if self.handshake.get().options & PROBES_TAIL == PROBES_TAIL {
            (Pace::WITHHOLD, TAIL_PROBE + 2 * (self.window.get().round_trip() + frame))
        } else {
            return 0;
        };
        let is_tight =
            way.headroom < MARGIN.min(way.capacity / 4) + 3 * frame && leaf.level > frame;
        if leaf.level > length || is_tight { flag } else { 0 }
    }
}
