//! Follows one side of one defended pool, from look to look.

use std::collections::VecDeque;

use shaper_common::abi::{
    defence::{Class, Defender, FloodState},
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_policy::{model::calendar::Moment, syntax::quantity::Unit};

use super::{
    flood::Flood,
    normal::Normal,
    sample::{Sampled, ranked, weight_of},
    signatures::{FEWEST_SAMPLES, heavy_aggregates, reports},
};
use crate::{report::Count, view::View};

/// A signature, and an attack, end this long after the last look that found the flood.
pub const OVER_AFTER: Ticks = 2 * TICKS_PER_SECOND;
/// The intervals that signatures are made of, and those that tell whether it is an attack.
const SIGNED_INTERVALS: usize = 4;
const KEPT_INTERVALS: usize = 8;
const KEPT_CLIENTS: usize = 1024;
/// Fewer drops than this are no attack, and more than the second are one even in a single burst.
const FEWEST_DROPS: f64 = 20.0;
const MANY_DROPS: f64 = 200.0;
/// It takes so many looks to see whether the sources of answered packets come back.
const LOOKS_TO_LEARN: u32 = 6;
/// So few sources may be clients that send too much.
const FEW_SOURCES: usize = 4;

/// What the pool has met between two looks.
pub struct Interval {
    start: Moment,
    pub end: Moment,
    counts: [Count; Class::TALLIES],
    /// Only the unproven ones.
    samples: Vec<Sampled>,
}

impl Interval {
    pub fn seconds(&self) -> f64 {
        (self.end.ticks - self.start.ticks).max(1) as f64 / TICKS_PER_SECOND as f64
    }

    pub fn refused(&self, class: Class) -> Count {
        self.counts[class.tally(true)]
    }

    pub fn offered(&self, class: Class) -> Count {
        let mut count = self.counts[class.tally(false)];
        count += self.refused(class);
        count
    }

    fn of_flood(&self) -> impl Iterator<Item = &Sampled> + Clone {
        self.samples.iter().filter(|it| it.class() == Class::Flood)
    }

    /// What flooded limits have dropped, and is not known to be from clients.
    fn hostile(&self) -> impl Iterator<Item = &Sampled> + Clone {
        self.of_flood().filter(|it| it.is_refused() && !it.is_client)
    }
}

pub struct Watch {
    pub slot: u32,
    pub unit: Unit,
    at: Moment,
    counts: [Count; Class::TALLIES],
    /// The latest first. The packets of the first have had no time to be answered.
    intervals: VecDeque<Interval>,
    /// The latest packets of clients.
    pub clients: VecDeque<Sampled>,
    /// It may not have been listed yet.
    pub flood: Option<Flood>,
    /// Its limit may yet leap to what its clients need.
    is_learning: bool,
}

impl Watch {
    pub fn new(slot: u32, unit: Unit, defender: &Defender, at: Moment) -> Self {
        let counts = defender.tallies.each_ref().map(Count::from);
        Self {
            slot,
            unit,
            at,
            counts,
            intervals: [].into(),
            clients: [].into(),
            flood: None,
            is_learning: false,
        }
    }

    /// How many of its tallies are moving, and so need samples.
    pub fn busy_tallies(&self) -> usize {
        self.intervals.front().map_or(0, |it| it.counts.iter().filter(|it| it.packets > 0).count())
    }

    /// Ends an interval, and asks for about `wanted` samples of each tally in the next.
    pub fn read(&mut self, view: &View, mut samples: Vec<Sampled>, wanted: u64, now: Moment) {
        let defender = &view.memory.defenders[self.slot];
        let totals = defender.tallies.each_ref().map(Count::from);
        let counts: [Count; _] = std::array::from_fn(|it| totals[it].since(self.counts[it]));
        let mut taken = [0.0; Class::TALLIES];
        samples.iter().for_each(|it| taken[it.tally] += 1.0);
        for sample in &mut samples {
            sample.packets = (counts[sample.tally].packets as f64 / taken[sample.tally]).max(1.0);
        }
        for (one_in, count) in defender.sample_one_in.iter().zip(counts) {
            one_in.set(count.packets.div_ceil(wanted));
        }
        self.clients.extend(samples.extract_if(.., |it| it.class() == Class::Proven));
        self.intervals.push_front(Interval { start: self.at, end: now, counts, samples });
        self.intervals.truncate(KEPT_INTERVALS);
        (self.at, self.counts) = (now, totals);

        let sees_answers = self.intervals.iter().any(|it| it.offered(Class::Proven).packets > 0);
        let latest = self.intervals.iter_mut().take(2).flat_map(|it| &mut it.samples);
        latest.for_each(|it| it.review(view, sees_answers, now.ticks));
        let settled = self.intervals.get(1).into_iter().flat_map(|it| &it.samples);
        self.clients.extend(settled.filter(|it| it.is_client).cloned());
        self.clients.drain(..self.clients.len().saturating_sub(KEPT_CLIENTS));
    }

    pub fn teach(&mut self, normal: &mut Normal) {
        self.is_learning = true;
        let Some(settled) = self.intervals.get(1) else { return };
        let passed = Vec::from_iter(settled.samples.iter().filter(|it| !it.is_refused()));
        let is_peacetime = self.intervals.iter().all(|it| it.offered(Class::Flood).packets == 0);
        if normal.learn(&passed, is_peacetime, settled.seconds()) {
            // What the old limit has dropped says nothing.
            self.intervals.iter_mut().for_each(|it| it.samples.clear());
            self.flood.take_if(|it| it.attack.id == 0);
        }
    }

    /// Measures a flood, if there is one, and gives the kernel its signatures.
    pub fn follow_flood(&mut self, state: &FloodState, [pool, direction]: [&str; 2]) {
        let Some(latest) = self.intervals.front() else { return };
        if let Some((flood, settled)) = self.flood.as_mut().zip(self.intervals.get(1)) {
            flood.keep(settled.hostile());
            flood.attack.present = Count::default();
        }
        if latest.hostile().next().is_none() {
            return;
        }
        let flood = self.flood.get_or_insert_with(|| Flood::new(pool, direction, latest.start));
        flood.measure(latest);
        let recent = self.intervals.iter().take(SIGNED_INTERVALS).flat_map(Interval::of_flood);
        let recent = recent.filter(|it| !it.is_client);
        let aggregates = heavy_aggregates(recent.clone(), self.unit);
        for (index, signature) in state.signatures.iter().enumerate() {
            match aggregates.get(index) {
                Some(aggregate) => aggregate.write_to(signature, latest.end.ticks + OVER_AFTER),
                None => signature.until.set(0),
            }
        }
        let all = weight_of(recent, self.unit);
        flood.attack.present_signatures = reports(&aggregates, all, &self.clients);
    }

    /// Whether the flood is an attack, and not a burst, a crowd or a greedy client.
    pub fn is_attack(&self) -> bool {
        let packets = Unit::Packets;
        let settled = self.intervals.iter().skip(1);
        let (hostile, all) =
            (settled.clone().flat_map(Interval::hostile), settled.flat_map(Interval::of_flood));
        let dropped = weight_of(hostile.clone(), packets);
        let refused = weight_of(all.clone().filter(|it| it.is_refused()), packets);
        let passed = weight_of(all, packets) - refused;
        let looks = self.flood.as_ref().map_or(0, |it| it.looks);
        let let_in = self.intervals.iter().flat_map(|it| &it.samples).filter(|it| !it.is_refused());
        let answered = weight_of(let_in.clone().filter(|it| it.is_answered), packets);
        let is_mostly_answered = answered > weight_of(let_in, packets) / 2.0;
        if dropped < FEWEST_DROPS.max(refused / 2.0)
            || hostile.clone().count() < 2 * FEWEST_SAMPLES
            || (looks < 2 && dropped < MANY_DROPS.max(passed))
            || (self.is_learning && is_mostly_answered && looks < LOOKS_TO_LEARN)
        {
            return false;
        }
        // A newcomer may be one as well, if it slows down when it loses packets, as TCP does.
        let may_be_client = |it: &&Sampled| it.group >= 2 || dropped < passed / 2.0;
        let sources = ranked(hostile.filter(may_be_client), packets, |it| it.key.src);
        sources.iter().take(FEW_SOURCES).map(|it| it.1).sum::<f64>() < 0.8 * dropped
    }
}
