//! Decides when a link's rates go down and up. Times are in seconds.
//!
//! **Problem.** A slower link and a longer route look alike at first: the round trip is up, and less
//! gets through.
//!
//! **Approach.** As the senders then raise their windows, a slower link's round trip grows, and on a
//! longer route the traffic does. If neither does, a cut is tried, and undone unless the round trip
//! falls. While a queue stands, the link sends at its capacity, so that is known at each cut. The rate
//! goes below it until the queue is gone, and then creeps up past it.
//!
//! **Limits.** A round trip does not tell in which direction its queue is. Of two loaded directions,
//! the one that has lost speed or was being raised is cut first.

use shaper_common::limiter::bucket::FULL_FRAME;

use super::{
    direction::Direction,
    peers::{Delay, Peers},
};
use crate::quality::End;

/// A longer queue than this counts, and one that is shorter than the second is gone.
pub const THRESHOLD: f64 = 0.015;
const GONE: f64 = 0.01;
/// The least time over which a capacity is measured.
const MEASURED_OVER: f64 = 0.2;
/// For how long a delay that does not grow is watched, beyond four round trips.
const PATIENCE: f64 = 1.0;
/// For how long a cut may show no effect, beyond two round trips.
const TAKES_EFFECT: f64 = 0.4;
/// A queue that no burst makes.
const LONG: f64 = 0.06;
/// How many round trips senders take to settle after a cut.
const SETTLING: f64 = 25.0;
/// For how long a host that has had the whole rate is believed by itself.
const TRUSTED_FOR: f64 = 30.0;
/// With no sample for so long, the traffic that made the queue has ended.
const SILENCE: f64 = 2.0;

#[derive(Clone, Copy)]
enum Phase {
    /// No queue is seen.
    Steady,
    Watching(Watch),
    Draining(Drain),
}

#[derive(Clone, Copy)]
struct Watch {
    end: End,
    since: f64,
    /// The delay when it last changed, and the time before.
    changes: [Delay; 2],
    /// How often in a row it has grown.
    growths: u32,
    /// The link has carried the whole rate in spite of it.
    is_harmless: bool,
}

#[derive(Clone, Copy)]
struct Drain {
    end: End,
    /// The queue at the first cut.
    queue: f64,
    /// The delay at the last cut, or when it was last seen to fall.
    last: Delay,
    /// By side: the rate before, of those that are cut.
    before: [Option<f64>; 2],
}

impl Watch {
    fn new(end: End, delay: Delay) -> Self {
        Self { end, since: delay.at, changes: [delay; 2], growths: 0, is_harmless: false }
    }

    fn note(&mut self, delay: Delay) {
        let last = self.changes[0];
        let has_grown = has_grown(last, delay);
        if delay.at - last.at >= MEASURED_OVER / 2.0 && (has_grown || self::has_grown(delay, last))
        {
            self.changes = [delay, last];
            self.growths = if has_grown { self.growths + 1 } else { 0 };
        }
    }
}

pub struct Controller {
    /// By side.
    pub directions: [Direction; 2],
    /// These two are by end.
    pub peers: [Peers; 2],
    pub trust: [Trust; 2],
    phase: Phase,
    /// By side: a cut has not shortened the present delay.
    is_cleared: [bool; 2],
    looked_at: f64,
    settled_at: f64,
}

/// How many hosts at one end it takes to show that the link has a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    One,
    /// One will do if it has had the whole rate. Otherwise its delay is more likely its own.
    Two,
    /// The link is not at this end.
    Never,
}

/// Whether `later` is clearly the longer.
fn has_grown(earlier: Delay, later: Delay) -> bool {
    later.queue - earlier.queue > 0.004 + earlier.queue / 20.0
}

impl Controller {
    pub fn new(directions: [Direction; 2], trust: [Trust; 2]) -> Self {
        let (peers, phase) = (Default::default(), Phase::Steady);
        Self {
            directions,
            peers,
            trust,
            phase,
            is_cleared: [false; 2],
            looked_at: 0.0,
            settled_at: 0.0,
        }
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining(_))
    }

    pub fn steer(&mut self, now: f64) {
        let elapsed = (now - std::mem::replace(&mut self.looked_at, now)).min(MEASURED_OVER);
        let is_steady = matches!(self.phase, Phase::Steady);
        let delays = End::BOTH.map(|end| self.delay(end, is_steady, now));
        self.phase = match self.phase {
            Phase::Steady => self.look_for_delay(delays, elapsed, now),
            Phase::Watching(watch) => match delays[watch.end as usize] {
                Some(delay) if delay.queue > GONE => self.watch(watch, delay, now),
                _ => Phase::Steady,
            },
            Phase::Draining(drain) => match delays[drain.end as usize] {
                None if now - drain.last.at < SILENCE + 2.0 * drain.last.round_trip => self.phase,
                Some(delay) if delay.queue > GONE => self.drain(drain, delay, now),
                _ => {
                    self.cut_directions(drain.before)
                        .for_each(|(direction, _)| direction.end_cut());
                    self.settled_at = now + SETTLING * (drain.last.round_trip - drain.last.queue);
                    Phase::Steady
                }
            },
        };
    }

    fn delay(&mut self, end: End, is_steady: bool, now: f64) -> Option<Delay> {
        let has_had_all =
            self.directions.iter().any(|it| it.was_full(now - TRUSTED_FOR) || it.is_cut());
        let mut delay = self.peers[end as usize].delay(is_steady, now)?;
        // On a slow link, a pair of frames takes long by itself.
        let loaded = self.directions.iter().filter(|it| it.was_loaded(now));
        delay.queue -= loaded.map(|it| 2.0 * FULL_FRAME as f64 / it.rate).fold(0.0, f64::max);
        match self.trust[end as usize] {
            Trust::One => Some(delay),
            Trust::Two => (delay.is_confirmed || has_had_all).then_some(delay),
            Trust::Never => None,
        }
    }

    fn look_for_delay(&mut self, delays: [Option<Delay>; 2], elapsed: f64, now: f64) -> Phase {
        self.is_cleared = [false; 2];
        let heard = End::BOTH.into_iter().zip(delays).filter_map(|(end, it)| Some((end, it?)));
        let worst = heard.max_by(|a, b| a.1.queue.total_cmp(&b.1.queue));
        let are_probing = self.directions.each_ref().map(|it| it.is_probing(now));
        match worst {
            // That was to be expected, and needs no watching.
            Some((end, delay))
                if delay.queue > GONE && are_probing != [false; 2] && now > self.settled_at =>
            {
                let capacities =
                    self.directions.each_ref().map(|it| it.rate * it.load(now).min(0.98));
                self.cut(are_probing, capacities, (end, delay), now)
            }
            Some((end, first))
                if first.queue > THRESHOLD
                    && self.directions.iter().any(|it| it.was_loaded(now)) =>
            {
                Phase::Watching(Watch::new(end, first))
            }
            _ => {
                let round_trip = worst.map(|it| it.1.round_trip);
                self.directions
                    .iter_mut()
                    .for_each(|direction| direction.raise(round_trip, elapsed, now));
                Phase::Steady
            }
        }
    }

    fn watch(&mut self, mut watch: Watch, delay: Delay, now: f64) -> Phase {
        watch.note(delay);
        let (end, watched, first) = (watch.end, delay.at - watch.since, watch.changes[1]);
        if delay.at - first.at < MEASURED_OVER {
            return Phase::Watching(watch);
        }
        let carried =
            self.directions.each_ref().map(|direction| direction.carried(end, first, delay));
        let suspects = self.suspects(carried, watch.since, now);
        let directions = self.directions.iter().zip(suspects).filter(|it| it.1).map(|it| it.0);
        let is_lowered = directions.clone().any(Direction::is_cut);
        let (patience, changed_at) = (PATIENCE + 2.0 * delay.round_trip, watch.changes[0].at);
        // A short delay may have been there by chance when a step came on top of it.
        let is_growing = watch.growths >= if is_lowered || first.queue > LONG { 1 } else { 2 };
        let (is_flat, is_lasting) = (delay.at - changed_at > patience, watched > patience);
        let is_even = directions.clone().any(|it| it.is_even(now - patience, now));
        let is_held_back = (0..2).filter(|side| suspects[*side]).any(|side| {
            let direction = &self.directions[side];
            !direction.is_rising(first.at, now)
                && (direction.is_cut() || carried[side] < 0.85 * direction.rate)
        });
        watch.is_harmless |= suspects == [false; 2] && now > self.settled_at;
        if (is_growing && is_held_back)
            || (is_lasting && is_even && (!watch.is_harmless || is_growing))
        {
            self.cut(suspects, carried, (end, delay), now)
        } else if is_flat {
            self.accept(end, now)
        } else {
            Phase::Watching(watch)
        }
    }

    fn cut(
        &mut self,
        sides: [bool; 2],
        capacities: [f64; 2],
        (end, delay): (End, Delay),
        now: f64,
    ) -> Phase {
        let before = [0, 1].map(|side| sides[side].then_some(self.directions[side].rate));
        for side in (0..2).filter(|side| sides[*side]) {
            self.directions[side].cut(capacities[side], delay.queue);
        }
        Phase::Draining(Drain { end, queue: delay.queue, last: Delay { at: now, ..delay }, before })
    }

    /// The sides whose traffic may have made the queue.
    fn suspects(&self, carried: [f64; 2], since: f64, now: f64) -> [bool; 2] {
        // A link that carries the whole rate has only had a burst.
        let is_open = |side: usize| {
            let direction = &self.directions[side];
            let has_all = carried[side] > 0.96 * direction.ceiling;
            // Senders swing for a while after a cut, and another would keep them swinging.
            let is_settling = now < self.settled_at && carried[side] > 0.9 * direction.capacity;
            !self.is_cleared[side] && direction.was_loaded(since) && !has_all && !is_settling
        };
        let likely = [0, 1].map(|side| {
            let direction = &self.directions[side];
            is_open(side)
                && direction.was_full(since)
                && (direction.is_cut() || carried[side] < 0.9 * direction.rate)
        });
        let load = |side: &usize| self.directions[*side].load(now);
        let busiest =
            (0..2).filter(|it| !self.is_cleared[*it]).max_by(|a, b| load(a).total_cmp(&load(b)));
        if likely == [false; 2] {
            [0, 1].map(|it| busiest == Some(it) && is_open(it))
        } else {
            likely
        }
    }

    fn drain(&mut self, drain: Drain, delay: Delay, now: f64) -> Phase {
        let Drain { end, last, before, .. } = drain;
        let (waited, due) = (delay.at - last.at, TAKES_EFFECT + 2.0 * delay.round_trip);
        if has_grown(delay, last) && waited > 0.0 {
            return Phase::Draining(Drain { last: delay, ..drain });
        }
        if waited < due {
            return Phase::Draining(drain);
        }
        if has_grown(last, delay) {
            // The link has become slower still, or the senders are slow to give way.
            self.cut_directions(before)
                .for_each(|(it, _)| it.cut(it.carried(end, last, delay), delay.queue));
            return Phase::Draining(Drain { last: Delay { at: now, ..delay }, ..drain });
        }
        let has_bitten = |direction: &Direction| {
            direction.load_between(last.at, now) * direction.rate < 0.9 * direction.capacity
        };
        let is_below_floor =
            |direction: &Direction| direction.rate <= direction.floor && direction.load(now) < 0.85;
        if self
            .cut_directions(before)
            .any(|(it, _)| is_below_floor(it) || (!has_bitten(it) && waited < 4.0 * due))
        {
            return Phase::Draining(drain);
        }
        for (direction, rate) in self.cut_directions(before) {
            if delay.queue < drain.queue / 2.0 {
                direction.end_cut()
            } else {
                direction.set_rate(rate)
            }
        }
        self.is_cleared = [0, 1].map(|side| self.is_cleared[side] || before[side].is_some());
        let has_another =
            (0..2).any(|it| !self.is_cleared[it] && self.directions[it].was_loaded(now));
        if has_another { Phase::Watching(Watch::new(end, delay)) } else { self.accept(end, now) }
    }

    /// The delay is none that a rate can shorten.
    fn accept(&mut self, end: End, now: f64) -> Phase {
        self.peers[end as usize].start_afresh(now);
        Phase::Steady
    }

    fn cut_directions(
        &mut self,
        before: [Option<f64>; 2],
    ) -> impl Iterator<Item = (&mut Direction, f64)> {
        self.directions
            .iter_mut()
            .zip(before)
            .filter_map(|(direction, rate)| Some((direction, rate?)))
    }
}
