//! Follows each defended pool through its floods.

use std::collections::{BTreeMap, VecDeque};

use serde_json::json;
use shaper_common::abi::{
    defence::{FloodState, SIGNATURES},
    side::Side,
    time::{TICKS_PER_MS, TICKS_PER_SECOND, Ticks},
};
use shaper_policy::{
    model::calendar::Moment,
    syntax::quantity::{Rate, Unit},
};

use super::aggregate::{Aggregate, Sampled, weight_of};
use crate::{
    report::{
        Count,
        attacks::{Attack, Attacks},
        events::Event,
    },
    view::View,
};

pub const PERIOD: Ticks = 250 * TICKS_PER_MS;
/// A flood counts as an attack only after this long, so that a burst of TCP does not.
const ATTACK_FROM: Ticks = 2 * PERIOD + PERIOD / 2;
/// A signature, and an attack, end this long after the last look that found the flood.
const OVER_AFTER: Ticks = 2 * TICKS_PER_SECOND;
const SAMPLES: std::ops::RangeInclusive<usize> = 16..=512;
const SAMPLES_A_PERIOD: u64 = 256;
const MOST_RECENT: usize = 100;

#[derive(Default)]
pub struct Tracker {
    /// By the pool's name and side.
    watches: BTreeMap<(String, Side), Watch>,
    ended: VecDeque<Attack>,
    /// By the pool's name and direction.
    pub totals: BTreeMap<(String, String), u64>,
}

struct Watch {
    last: Reading,
    samples: Vec<Sampled>,
    flood: Option<Flood>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Moment,
    offered: Count,
    dropped: Count,
}

struct Flood {
    start: Reading,
    seen_at: Ticks,
    attack: Attack,
    is_announced: bool,
}

impl Tracker {
    pub fn is_idle(&self) -> bool {
        self.watches.is_empty()
    }

    /// The present ones first, and then the latest.
    pub fn attacks(&self) -> Attacks {
        let floods = self.watches.values().filter_map(|it| it.flood.as_ref());
        let present = floods.filter(|it| it.is_announced).map(|it| &it.attack);
        Attacks { attacks: present.chain(&self.ended).cloned().collect() }
    }

    /// Call this once in each [`PERIOD`]. It gives the starts and ends of attacks.
    pub fn look(&mut self, view: &View, now: Moment) -> Vec<Event> {
        let (mut before, mut events, mut over) =
            (std::mem::take(&mut self.watches), Vec::new(), Vec::new());
        for (index, pool) in view.policy.pools.iter().enumerate().filter(|it| it.1.is_defended()) {
            for side in Side::BOTH {
                let (state, name) = (view.pool_state(index, side), (pool.name.clone(), side));
                let reading = Reading {
                    at: now,
                    offered: (&state.flood.offered).into(),
                    dropped: (&state.bucket.dropped).into(),
                };
                let mut watch = before.remove(&name).unwrap_or(Watch {
                    last: reading,
                    samples: Vec::new(),
                    flood: None,
                });
                let offered = reading.offered.since(watch.last.offered).packets;
                state.flood.sample_one_in.set(offered.div_ceil(SAMPLES_A_PERIOD));
                if state.flood.is_flooded(now.ticks) {
                    watch.take_samples(
                        view,
                        view.pool_slots()[index] + side as u32,
                        pool.rates[side].unit,
                        now.ticks,
                    );
                    let blank =
                        || Attack::new(&pool.name, pool.side_name(side), watch.last.at.wall);
                    watch.analyse(&state.flood, reading, pool.rates[side], blank());
                }
                if let Some(flood) = watch.flood.as_mut().filter(|it| !it.is_announced)
                    && flood.seen_at - flood.start.at.ticks >= ATTACK_FROM
                {
                    flood.is_announced = true;
                    let attack @ Attack { pool, direction, .. } = &flood.attack;
                    *self.totals.entry((pool.clone(), direction.clone())).or_default() += 1;
                    let message =
                        format!("pool `{pool}` ({direction}) is flooded: {}", attack.signature);
                    events.push(Event::new("attack_started", message, json!(attack)));
                }
                over.extend(watch.flood.take_if(|it| now.ticks >= it.seen_at + OVER_AFTER));
                watch.last = reading;
                self.watches.insert(name, watch);
            }
        }
        // The pools that are left in `before` are no longer defended.
        over.extend(before.into_values().filter_map(|it| it.flood));
        for Flood { attack, .. } in over.into_iter().filter(|it| it.is_announced) {
            let attack = Attack { active: false, ..attack };
            let Attack { pool, direction, seconds, .. } = &attack;
            let message =
                format!("the flood of pool `{pool}` ({direction}) has ended after {seconds:.1} s");
            events.push(Event::new("attack_ended", message, json!(attack)));
            self.ended.push_front(attack);
        }
        self.ended.truncate(MOST_RECENT);
        events
    }
}

impl Watch {
    fn take_samples(&mut self, view: &View, slot: u32, unit: Unit, now: Ticks) {
        let all = view.memory.host[0].samples.iter().map(Sampled::read);
        let new =
            all.filter(|(of, it)| *of == slot && (self.last.at.ticks..now).contains(&it.taken_at));
        let weighed = |it: Sampled| Sampled {
            weight: if unit == Unit::Bits { it.size.into() } else { 1 },
            ..it
        };
        self.samples.extend(new.map(|(_, it)| weighed(it)));
        self.samples.retain(|it| it.taken_at + OVER_AFTER > now);
        self.samples.sort_by_key(|it| std::cmp::Reverse(it.taken_at));
        self.samples.truncate(*SAMPLES.end());
    }

    fn analyse(&mut self, state: &FloodState, reading: Reading, rate: Rate, blank: Attack) {
        let seconds_since = |earlier: &Reading| {
            (reading.at.ticks - earlier.at.ticks) as f64 / TICKS_PER_SECOND as f64
        };
        let (offered, seconds) =
            (reading.offered.since(self.last.offered), seconds_since(&self.last));
        // In multiples of the pool's rate.
        let load = offered.counted_in(rate.unit) / seconds / rate.per_second();
        // A flood that the pool no longer has to refuse is over, though the kernel waits a moment longer.
        let is_refused = reading.dropped != self.last.dropped || load > 1.0;
        if load.is_nan() || load < 0.25 || !is_refused || self.samples.len() < *SAMPLES.start() {
            return;
        }
        let aggregates = heavy_aggregates(&self.samples, load);
        for (index, signature) in state.signatures.iter().enumerate() {
            match aggregates.get(index) {
                Some(aggregate) => aggregate.write_to(signature, reading.at.ticks + OVER_AFTER),
                None => signature.until.set(0),
            }
        }
        let Flood { start, seen_at, attack, .. } = self.flood.get_or_insert(Flood {
            start: self.last,
            seen_at: 0,
            attack: blank,
            is_announced: false,
        });
        *seen_at = reading.at.ticks;
        attack.measure(
            reading.offered.since(start.offered),
            reading.dropped.since(start.dropped),
            seconds_since(start),
        );
        attack.peak_packets_per_second =
            attack.peak_packets_per_second.max((offered.packets as f64 / seconds).round());
        // The last look at a flood sees little of it.
        if !aggregates.is_empty() {
            attack.describe(
                aggregates.iter().map(|it| it.report(weight_of(&self.samples))).collect(),
            );
        }
    }
}

/// The heaviest first. `load` is that of all samples, in multiples of the pool's rate.
fn heavy_aggregates(samples: &[Sampled], load: f64) -> Vec<Aggregate> {
    let load_of = |weight: u64| load * weight as f64 / weight_of(samples) as f64;
    // Strangers and returning sources are looked at apart, or real clients would share a forged flood's signature.
    let mut groups: [Vec<_>; 2] = samples.iter().copied().partition(|it| !it.is_returning).into();
    let is_forged = weight_of(&groups[0]) > weight_of(&groups[1]);
    let least_loads = [0.125, if is_forged { 1.0 } else { 0.125 }];
    let mut aggregates = Vec::new();
    while aggregates.len() < SIGNATURES {
        // A light rest that the flood's signature does not cover is more likely to be new clients.
        let least_rest = if aggregates.is_empty() { 0.0 } else { 0.5 };
        let is_heavy = |group: &usize| {
            groups[*group].len() >= *SAMPLES.start() / 2
                && load_of(weight_of(&groups[*group])) >= f64::max(least_loads[*group], least_rest)
        };
        let Some(group) = (0..2).filter(is_heavy).max_by_key(|it| weight_of(&groups[*it])) else {
            break;
        };
        // The last signature has to take in nearly all that is left.
        let percent = if aggregates.len() + 1 == SIGNATURES { 90 } else { 30 };
        let Some(aggregate) =
            Aggregate::narrowest(&groups[group], weight_of(&groups[group]) * percent / 100)
        else {
            break;
        };
        groups[group].retain(|it| !aggregate.covers(it));
        aggregates.push(aggregate);
    }
    aggregates.sort_by_key(|it| std::cmp::Reverse(it.weight));
    aggregates
}
