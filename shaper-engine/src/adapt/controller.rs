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

use super::{
    lane::Lane,
    witnesses::{Delay, Witnesses},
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
/// With no sample for so long, the traffic that made the queue has ended.
const SILENCE: f64 = 2.0;

#[derive(Clone, Copy)]
enum Phase {
    Calm,
    /// There has been a delay since `first`.
    Watching {
        end: End,
        first: Delay,
    },
    Draining {
        end: End,
        /// The delay at the last cut, or when it was last seen to fall.
        last: Delay,
        /// By side: the rate before, of those that are cut.
        before: [Option<f64>; 2],
        has_helped: bool,
    },
}

pub struct Controller {
    /// By side.
    pub lanes: [Lane; 2],
    /// These two are by end.
    pub witnesses: [Witnesses; 2],
    pub trust: [Trust; 2],
    phase: Phase,
    /// By side: a cut has not shortened the present delay.
    is_cleared: [bool; 2],
    looked_at: f64,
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
    pub fn new(lanes: [Lane; 2], trust: [Trust; 2]) -> Self {
        let (witnesses, phase) = (Default::default(), Phase::Calm);
        Self { lanes, witnesses, trust, phase, is_cleared: [false; 2], looked_at: 0.0 }
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining { .. })
    }

    pub fn steer(&mut self, now: f64) {
        let elapsed = (now - std::mem::replace(&mut self.looked_at, now)).min(MEASURED_OVER);
        let is_calm = matches!(self.phase, Phase::Calm);
        let delays = End::BOTH.map(|end| self.delay(end, is_calm, now));
        self.phase = match self.phase {
            Phase::Calm => self.look_for_delay(delays, elapsed, now),
            Phase::Watching { end, first } => match delays[end as usize] {
                Some(delay) if delay.queue > GONE => self.watch(end, first, delay, now),
                _ => Phase::Calm,
            },
            phase @ Phase::Draining { end, last, before, has_helped } => match delays[end as usize]
            {
                None if now - last.at < SILENCE + 2.0 * last.round_trip => phase,
                Some(delay) if delay.queue > GONE => {
                    self.drain(end, [last, delay], before, has_helped, now).unwrap_or(phase)
                }
                _ => {
                    self.cut_lanes(before).for_each(|(lane, _)| lane.end_cut());
                    Phase::Calm
                }
            },
        };
    }

    fn delay(&mut self, end: End, is_calm: bool, now: f64) -> Option<Delay> {
        let has_had_all = self.lanes.iter().any(|it| it.was_full(now) || it.is_cut());
        let delay = self.witnesses[end as usize].delay(is_calm, now)?;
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
        match worst {
            Some((end, first))
                if first.queue > THRESHOLD && self.lanes.iter().any(|it| it.is_loaded(now)) =>
            {
                Phase::Watching { end, first }
            }
            _ => {
                let round_trip = worst.map(|it| it.1.round_trip);
                self.lanes.iter_mut().for_each(|lane| lane.raise(round_trip, elapsed, now));
                Phase::Calm
            }
        }
    }

    fn watch(&mut self, end: End, first: Delay, delay: Delay, now: f64) -> Phase {
        let (watched, watching) = (delay.at - first.at, Phase::Watching { end, first });
        let again = Phase::Watching { end, first: delay };
        if watched < MEASURED_OVER {
            return watching;
        }
        let carried = self.lanes.each_ref().map(|lane| lane.carried(end, first, delay));
        let suspects = self.suspects(carried, now);
        if has_grown(delay, first) || suspects == [false; 2] {
            return again;
        }
        let mut lanes = self.lanes.iter().zip(suspects).filter(|it| it.1).map(|it| it.0);
        if !has_grown(first, delay) && !lanes.clone().any(Lane::is_cut) {
            if watched < PATIENCE + 4.0 * delay.round_trip {
                return watching;
            }
            let middle = first.at + watched / 2.0;
            let loads =
                |it: &Lane| [it.load_between(first.at, middle), it.load_between(middle, now)];
            if lanes.clone().all(|it| loads(it)[1] > 0.95) {
                return self.accept(end, now);
            }
            if lanes.all(|it| loads(it)[1] > 1.03 * loads(it)[0]) {
                return again;
            }
        }
        let before = [0, 1].map(|side| suspects[side].then_some(self.lanes[side].rate));
        for side in (0..2).filter(|side| suspects[*side]) {
            self.lanes[side].cut(carried[side], delay.queue);
        }
        Phase::Draining { end, last: Delay { at: now, ..delay }, before, has_helped: false }
    }

    /// The sides whose traffic may have made the queue.
    fn suspects(&self, carried: [f64; 2], now: f64) -> [bool; 2] {
        // A link that carries more than the rate has only had a burst.
        let is_open = |side: usize| {
            let lane = &self.lanes[side];
            !self.is_cleared[side] && lane.is_loaded(now) && carried[side] < 1.03 * lane.rate
        };
        let likely = [0, 1].map(|side| {
            let lane = &self.lanes[side];
            is_open(side)
                && lane.was_full(now)
                && (lane.is_cut() || carried[side] < 0.9 * lane.rate)
        });
        let load = |side: &usize| self.lanes[*side].load(now);
        let busiest =
            (0..2).filter(|it| !self.is_cleared[*it]).max_by(|a, b| load(a).total_cmp(&load(b)));
        if likely == [false; 2] {
            [0, 1].map(|it| busiest == Some(it) && is_open(it))
        } else {
            likely
        }
    }

    /// Gives `None` while it is too early to tell.
    fn drain(
        &mut self,
        end: End,
        [last, delay]: [Delay; 2],
        before: [Option<f64>; 2],
        has_helped: bool,
        now: f64,
    ) -> Option<Phase> {
        let (waited, due) = (delay.at - last.at, TAKES_EFFECT + 2.0 * delay.round_trip);
        if has_grown(delay, last) {
            return Some(Phase::Draining { end, last: delay, before, has_helped: true });
        }
        let is_binding = self.cut_lanes(before).all(|(lane, _)| lane.load(now) > 0.85);
        let is_in_vain = is_binding && !has_grown(last, delay);
        if waited < if is_in_vain { 1.5 * due } else { due } {
            return None;
        }
        if !is_in_vain {
            // The link has become slower still.
            for (lane, _) in self.cut_lanes(before) {
                lane.cut(lane.carried(end, last, delay), delay.queue);
            }
            return Some(Phase::Draining {
                end,
                last: Delay { at: now, ..delay },
                before,
                has_helped,
            });
        }
        for (lane, rate) in self.cut_lanes(before) {
            if has_helped { lane.end_cut() } else { lane.set_rate(rate) }
        }
        self.is_cleared = [0, 1].map(|side| self.is_cleared[side] || before[side].is_some());
        let has_another = (0..2).any(|it| !self.is_cleared[it] && self.lanes[it].is_loaded(now));
        Some(if has_another {
            Phase::Watching { end, first: delay }
        } else {
            self.accept(end, now)
        })
    }

    /// The delay is none that a rate can shorten.
    fn accept(&mut self, end: End, now: f64) -> Phase {
        self.witnesses[end as usize].start_afresh(now);
        Phase::Calm
    }

    fn cut_lanes(&mut self, before: [Option<f64>; 2]) -> impl Iterator<Item = (&mut Lane, f64)> {
        self.lanes.iter_mut().zip(before).filter_map(|(lane, rate)| Some((lane, rate?)))
    }
}
