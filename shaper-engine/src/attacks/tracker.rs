//! Looks at all defended pools in turn, and keeps the list of their attacks.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use serde_json::json;
use shaper_common::abi::{
    defence::{Reach, SAMPLES},
    side::Side,
    time::{TICKS_PER_MS, TICKS_PER_SECOND, Ticks},
};
use shaper_policy::model::{calendar::Moment, pool::Pool};

use super::{
    flood::{Flood, Record},
    normal::Normal,
    sample::Sampled,
    watch::{OVER_AFTER, Watch},
};
use crate::{
    report::{
        attacks::{Attack, Attacks, Learned},
        events::Event,
    },
    view::View,
};

pub const PERIOD: Ticks = 250 * TICKS_PER_MS;
const DESCRIBED_EVERY: Ticks = 2 * TICKS_PER_SECOND;
/// An attack that is shorter than the first, and comes again within the second, is one in pulses.
const PULSE: [Ticks; 2] = [3 * TICKS_PER_SECOND / 2, 60 * TICKS_PER_SECOND];
/// Of one tally, in one period.
const SAMPLES_WANTED: std::ops::RangeInclusive<usize> = 8..=128;
const MOST_RECENT: usize = 100;

/// A pool's name, and that of one of its sides.
type Place = (String, String);

fn place_of(pool: &Pool, side: Side) -> Place {
    (pool.name.clone(), pool.side_name(side).to_owned())
}

#[derive(Default)]
pub struct Tracker {
    watches: BTreeMap<Place, Watch>,
    /// The last attack in each place, if that was a pulse.
    pulses: BTreeMap<Place, Flood>,
    samples_read: u64,
    /// The latest first.
    ended: VecDeque<Record>,
    /// The id of the latest attack.
    pub last_id: u64,
    pub totals: BTreeMap<Place, u64>,
    /// Of the pools with no rate.
    pub normals: BTreeMap<Place, Normal>,
}

impl Tracker {
    pub fn is_idle(&self) -> bool {
        self.watches.is_empty()
    }

    fn present(&self) -> impl Iterator<Item = &Flood> {
        self.watches.values().filter_map(|it| it.flood.as_ref()).filter(|it| it.attack.id != 0)
    }

    /// The present ones first, and then the latest.
    pub fn attacks(&self) -> Attacks {
        let attacks =
            self.present().map(|it| &it.attack).chain(self.ended.iter().map(|it| &it.attack));
        Attacks { attacks: attacks.cloned().collect(), more: 0 }
    }

    pub fn active(&self) -> Vec<Attack> {
        self.present().map(|it| it.attack.clone()).collect()
    }

    pub fn record(&self, id: u64) -> Option<Record> {
        let present = self.present().find(|it| it.attack.id == id).map(Flood::record);
        present.or_else(|| self.ended.iter().find(|it| it.attack.id == id).cloned())
    }

    /// For each side in use of each pool that has no rate.
    pub fn learned(&self, view: &View) -> Vec<Learned> {
        let pools = view.policy.pools.iter().zip(&view.tree().0).filter(|it| it.0.learns());
        let sides = pools.flat_map(|(pool, branch)| branch.sides().map(move |side| (pool, side)));
        let learned = sides.map(|(pool, side)| {
            let place = place_of(pool, side);
            let normal = self.normals.get(&place).copied().unwrap_or_default();
            Learned {
                normal_packets_per_second: normal.packets_per_second[Reach::Total as usize].round(),
                limit_packets_per_second: normal.limit(Reach::Total),
                limit_for_each_prefix: normal.limit(Reach::Prefix),
                limit_for_each_address: normal.limit(Reach::Address),
                pool: place.0,
                direction: place.1,
            }
        });
        learned.collect()
    }

    /// Call this once in each [`PERIOD`]. It gives the starts and ends of attacks.
    pub fn look(&mut self, view: &View, now: Moment) -> Vec<Event> {
        let (mut samples, mut events) = (self.new_samples(view, now), Vec::new());
        let mut before = std::mem::take(&mut self.watches);
        let busy: usize = before.values().map(Watch::busy_tallies).sum();
        let wanted =
            (SAMPLES / 2 / busy.max(1)).clamp(*SAMPLES_WANTED.start(), *SAMPLES_WANTED.end());
        let pools = view.policy.pools.iter().enumerate().filter(|it| it.1.is_defended());
        for ((index, pool), side) in pools.flat_map(|it| Side::BOTH.map(|side| (it, side))) {
            let place = place_of(pool, side);
            let slot = view.pool_slots()[index] + side as u32;
            let defender = &view.memory.defenders[slot];
            let mut watch = match before.remove(&place) {
                Some(mut watch) => {
                    (watch.slot, watch.unit) = (slot, pool.unit());
                    watch.read(view, samples.remove(&slot).unwrap_or_default(), wanted as u64, now);
                    watch
                }
                None => Watch::new(slot, pool.unit(), defender, now),
            };
            if pool.learns() {
                let normal = self.normals.entry(place.clone()).or_default();
                watch.teach(normal);
                normal.write_to(defender);
            } else {
                // So taking its rate away again has it learn afresh.
                self.normals.remove(&place);
            }
            watch.follow_flood(&view.pool_state(index, side).flood, [&place.0, &place.1]);
            events.extend(self.list(&place, &mut watch, now.ticks));
            if watch.flood.as_ref().is_some_and(|it| now.ticks >= it.seen_at + OVER_AFTER) {
                events.extend(self.end(&place, &mut watch, now.ticks));
            }
            self.watches.insert(place, watch);
        }
        // These pools are no longer defended.
        for (place, mut watch) in before {
            events.extend(self.end(&place, &mut watch, now.ticks));
        }
        events
    }

    /// By the slots of their pools.
    fn new_samples(&mut self, view: &View, now: Moment) -> HashMap<u32, Vec<Sampled>> {
        let mut by_slot = HashMap::<_, Vec<_>>::default();
        let Some(tables) = view.memory.floods.get(0) else { return by_slot };
        let taken = tables.samples_taken.get();
        for number in self.samples_read.max(taken.saturating_sub(SAMPLES as u64))..taken {
            let (slot, sample) = Sampled::read(&tables.samples[number as usize % SAMPLES], now);
            // One that a CPU has yet to write is still that of the ring's last turn.
            if sample.taken_at + OVER_AFTER > now.ticks {
                by_slot.entry(slot).or_default().push(sample);
            }
        }
        self.samples_read = taken;
        by_slot
    }

    /// Gives a flood its id once it is an attack, and keeps its description up.
    fn list(&mut self, place: &Place, watch: &mut Watch, now: Ticks) -> Option<Event> {
        let is_new = watch.flood.as_ref()?.attack.id == 0 && watch.is_attack();
        let flood = watch.flood.as_mut()?;
        if is_new || (flood.attack.id != 0 && now >= flood.described_at + DESCRIBED_EVERY) {
            flood.describe(&watch.clients, watch.unit, now);
        }
        if !is_new {
            return None;
        }
        let is_earlier_pulse = |earlier: &Flood| {
            let both = earlier.aggregate.as_ref().zip(flood.aggregate.as_ref());
            now < earlier.seen_at + PULSE[1] && both.is_some_and(|(a, b)| a.resembles(b))
        };
        if let Some(earlier) = self.pulses.remove(place).filter(is_earlier_pulse) {
            self.ended.retain(|it| it.attack.id != earlier.attack.id);
            let pulse = std::mem::replace(flood, earlier);
            flood.resume_with(pulse);
            flood.describe(&watch.clients, watch.unit, now);
        } else {
            self.last_id += 1;
            flood.attack.id = self.last_id;
            *self.totals.entry(place.clone()).or_default() += 1;
        }
        let attack @ Attack { pool, direction, signature, .. } = &flood.attack;
        let message = format!("pool `{pool}` ({direction}) is flooded: {signature}");
        Some(Event::new("attack_started", message, json!(attack)))
    }

    fn end(&mut self, place: &Place, watch: &mut Watch, now: Ticks) -> Option<Event> {
        let mut flood = watch.flood.take().filter(|it| it.attack.id != 0)?;
        flood.describe(&watch.clients, watch.unit, now);
        flood.attack.end();
        let attack @ Attack { pool, direction, seconds, .. } = &flood.attack;
        let message =
            format!("the flood of pool `{pool}` ({direction}) has ended after {seconds:.1} s");
        let event = Event::new("attack_ended", message, json!(attack));
        self.ended.push_front(flood.record());
        self.ended.truncate(MOST_RECENT);
        if flood.seen_at - flood.resumed < PULSE[0] {
            self.pulses.insert(place.clone(), flood);
        }
        Some(event)
    }
}
