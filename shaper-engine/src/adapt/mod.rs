//! Rates that follow their links. Each lower rate is a [`Cut`] in the kernel, which ends by itself,
//! so with no daemon the configured rate holds.

mod controller;
mod direction;
mod peers;
mod traffic;

use std::{collections::BTreeMap, net::IpAddr};

use foldhash::HashMap;
use serde_json::json;
use shaper_common::{
    abi::{
        counters::Verdict,
        id::Id,
        side::Side,
        state::Cut,
        time::{TICKS_PER_SECOND, Ticks},
        word::Word,
    },
    limiter::fair::ONE,
};
use shaper_policy::{
    model::{adapt::Adaptation, subject::Kind},
    syntax::{quantity::Unit, sides::side_name},
};

pub use self::peers::Sample;
use self::{
    controller::{Controller, Trust},
    direction::Direction,
    traffic::Reading,
};
use crate::{
    clock::seconds,
    quality::{End, RateSummary},
    report::{Count, events::Event, pools::Speed, quality::AdaptiveRate},
    view::View,
};

const CUT_LASTS: Ticks = 2 * TICKS_PER_SECOND;
const FAILURES_TO_REPORT: u32 = 10;

/// The pools and rules that adapt.
#[derive(Default)]
pub struct Links(HashMap<Id, Link>);

struct Link {
    outline: Outline,
    controller: Controller,
    /// By side.
    step: [Option<RateSummary>; 2],
    /// Why each of the last pings of an address has failed, and how many those are.
    failed_pings: BTreeMap<IpAddr, (String, u32)>,
}

/// What the policy says of a link.
#[derive(Clone)]
struct Outline {
    name: String,
    /// Its place among the pools, or among the rules.
    index: usize,
    adaptation: Adaptation,
    has_subscriber_sides: bool,
    sides: Vec<Side>,
    observes: bool,
    trust: [Trust; 2],
}

impl Links {
    /// Takes its links from a new policy. Those that it knows keep their rates.
    pub fn follow(&mut self, view: &View) {
        let mut old = std::mem::take(&mut self.0);
        for (id, outline) in outlines(view) {
            let mut link = old.remove(&id).unwrap_or_else(|| Link::new(&outline));
            for (side, direction) in Side::BOTH.into_iter().zip(&mut link.controller.directions) {
                let rate = if direction.is_cut() && !outline.observes {
                    direction.rate
                } else {
                    f64::INFINITY
                };
                direction.ceiling = outline.adaptation.ceilings[side].per_second();
                direction.floor = outline.adaptation.floor(side);
                direction.set_rate(rate);
            }
            link.failed_pings.retain(|address, _| outline.adaptation.pinged.contains(address));
            link.controller.trust = outline.trust;
            self.0.insert(id, Link { outline, ..link });
        }
        for (id, side) in old.into_keys().flat_map(|id| Side::BOTH.map(|side| (id, side))) {
            let pool = || view.policy.pools.iter().position(|it| it.id() == id);
            let rule = || view.entry(id).map(|it| view.cut(it.1, side));
            pool().map(|it| &view.pool_state(it, side).cut).or_else(rule).inspect(|it| it.set(0));
        }
    }

    /// A round trip of one of the link's members.
    pub fn note(&mut self, id: Id, (member, end): (Id, End), sample: Sample) {
        if let Some(link) = self.0.get_mut(&id) {
            // All of a subscriber's addresses lie behind one line.
            let is_one_host = end == End::Near && member.is_subscriber();
            let peer = if is_one_host { (member.0 >> 32) as u32 } else { sample.peer };
            link.controller.peers[end as usize].note(Sample { peer, ..sample });
        }
    }

    pub fn orient(&mut self, id: Id, side: Side, receiver: End) {
        if let Some(link) = self.0.get_mut(&id) {
            link.controller.directions[side].receiver = receiver;
        }
    }

    /// The addresses that are to be pinged, each with the links that name it.
    pub fn pinged(&self) -> BTreeMap<IpAddr, Vec<Id>> {
        let mut pinged = BTreeMap::<_, Vec<_>>::new();
        for (id, link) in self.0.iter().filter(|it| !it.1.outline.observes) {
            link.outline
                .adaptation
                .pinged
                .iter()
                .for_each(|it| pinged.entry(*it).or_default().push(*id));
        }
        pinged
    }

    /// The address lies beyond the link, at whichever end that is.
    pub fn note_ping(&mut self, id: Id, address: IpAddr, outcome: Result<Sample, String>) {
        let Some(Link { controller, failed_pings, .. }) = self.0.get_mut(&id) else { return };
        match outcome {
            Ok(sample) => {
                failed_pings.remove(&address);
                controller.peers.iter_mut().for_each(|it| it.note(sample));
            }
            Err(why) => {
                let failures = failed_pings.entry(address).or_default();
                *failures = (why, failures.1.saturating_add(1));
            }
        }
    }

    pub fn steer(&mut self, view: &View, now: Ticks) -> Vec<Event> {
        let links = self.0.iter_mut().filter(|it| !it.1.outline.observes);
        links.flat_map(|(id, link)| link.steer(view, *id, now)).collect()
    }

    /// Pools before rules, each in the order of the policy.
    pub fn rates(&self) -> Vec<AdaptiveRate> {
        let mut links = Vec::from_iter(&self.0);
        links.sort_by_key(|(id, link)| (id.is_rule(), link.outline.index));
        let sides = links
            .into_iter()
            .flat_map(|(id, link)| link.outline.sides.iter().map(|side| link.rate(*id, *side)));
        sides.collect()
    }

    pub fn step(&self) -> impl Iterator<Item = (Id, [Option<RateSummary>; 2])> {
        self.0.iter().map(|(id, link)| (*id, link.step))
    }

    pub fn end_step(&mut self) {
        self.0.values_mut().for_each(|link| link.step = [None; 2]);
    }
}

impl Link {
    fn new(outline: &Outline) -> Self {
        let directions = Side::BOTH.map(|side| {
            let Outline { adaptation, .. } = outline;
            let receiver = if side == Side::In { End::Near } else { End::Far };
            Direction::new(adaptation.ceilings[side].per_second(), adaptation.floor(side), receiver)
        });
        Self {
            outline: outline.clone(),
            controller: Controller::new(directions, outline.trust),
            step: [None; 2],
            failed_pings: BTreeMap::new(),
        }
    }

    /// What one side has passed and dropped, and the word that takes its cut.
    fn side<'a>(&self, view: &'a View, id: Id, side: Side) -> ([Count; 2], &'a Word) {
        if id.is_rule() {
            let rule = view.compiled_rule(self.outline.index);
            let counts = view.counts(rule, side);
            ([counts[Verdict::Pass], counts.dropped()], view.cut(rule, side))
        } else {
            let pool = view.pool_state(self.outline.index, side);
            ([view.passed(&pool.bucket), (&pool.bucket.dropped).into()], &pool.cut)
        }
    }

    fn steer(&mut self, view: &View, id: Id, now: Ticks) -> Vec<Event> {
        let (sides, at) = (Side::BOTH.map(|side| self.side(view, id, side)), seconds(now));
        for (direction, ([passed, dropped], _)) in self.controller.directions.iter_mut().zip(sides)
        {
            let [packets, passed, offered] =
                [passed.packets, passed.bytes, passed.bytes + dropped.bytes].map(|it| it as f64);
            direction.add(Reading { at, packets, passed, offered });
        }
        let were_cut = self.controller.directions.each_ref().map(Direction::is_cut);
        self.controller.steer(at);
        let mut events = Vec::new();
        for &side in &self.outline.sides {
            let direction = &self.controller.directions[side];
            let cut =
                Cut::new((ONE as f64 * direction.ceiling / direction.rate) as u64, now + CUT_LASTS);
            // A write takes the cache line from the CPUs that are passing packets.
            if direction.is_cut() || sides[side].1.get() != 0 {
                sides[side].1.set(if direction.is_cut() { cut.0 } else { 0 });
            }
            let (rate, queue) =
                (direction.rate as f32, if direction.is_cut() { direction.queue } else { 0.0 });
            let new = RateSummary {
                readings: 1,
                mean: rate,
                lowest: rate,
                queue_ms: (queue * 1e3) as u16,
            };
            self.step[side] = Some(self.step[side].map_or(new, |it| it.and(new)));
            if direction.is_cut() != were_cut[side] {
                let (kind, rate) = (
                    if direction.is_cut() { "rate_lowered" } else { "rate_restored" },
                    self.rate(id, side),
                );
                events.push(Event::new(kind, rate.to_string(), json!(rate)));
            }
        }
        events
    }

    fn rate(&self, id: Id, side: Side) -> AdaptiveRate {
        let (direction, speed) =
            (&self.controller.directions[side], |rate: f64| Speed::new(rate.round(), Unit::Bits));
        let cause = format!("round trips rose by {:.0} ms under load", direction.queue * 1e3);
        let why = match direction.is_cut() {
            false if self.outline.observes => "it only observes".into(),
            false => "no queue has shown under load".into(),
            true if direction.rate <= direction.floor => format!("{cause}; this is its floor"),
            true if self.controller.is_draining() => {
                format!("{cause}; the link's queue is draining")
            }
            true => {
                format!(
                    "{cause}, when the link carried {}; it is rising",
                    speed(direction.capacity)
                )
            }
        };
        let failures = self.failed_pings.values().filter(|it| it.1 >= FAILURES_TO_REPORT);
        AdaptiveRate {
            name: self.outline.name.clone(),
            kind: Kind::of(id),
            direction: side_name(self.outline.has_subscriber_sides, side).into(),
            rate: speed(direction.rate),
            ceiling: speed(direction.ceiling),
            floor: speed(direction.floor),
            why,
            warnings: failures.map(|it| it.0.clone()).collect(),
        }
    }
}

fn outlines(view: &View) -> Vec<(Id, Outline)> {
    let policy = &view.policy;
    let mut subscribers = vec![0; policy.pools.len()];
    if policy.pools.iter().any(|it| it.adaptation.is_some()) {
        let pools = policy
            .entries()
            .filter(|it| it.id.is_subscriber())
            .filter_map(|it| policy.pool_of(it.config));
        pools.for_each(|pool| view.tree().lineage(pool).for_each(|it| subscribers[it] += 1));
    }
    let pools = policy.pools.iter().enumerate().filter_map(|(index, pool)| {
        // A pool below another is a link towards its members. One at the top may be the uplink.
        let trust = match (subscribers[index], pool.parent()) {
            (0, _) => [Trust::Two, Trust::One],
            (count, parent) => [
                if count == 1 { Trust::One } else { Trust::Two },
                if parent.is_some() { Trust::Never } else { Trust::Two },
            ],
        };
        let outline = Outline {
            name: pool.name.clone(),
            index,
            adaptation: pool.adaptation.clone()?,
            has_subscriber_sides: pool.has_subscriber_sides(),
            sides: view.tree().0[index].sides().collect(),
            observes: false,
            trust,
        };
        Some((pool.id(), outline))
    });
    let rules = policy.rules.iter().enumerate().filter_map(|(index, rule)| {
        let outline = Outline {
            adaptation: *rule.config.adaptation.clone()?,
            name: rule.name.clone(),
            index,
            has_subscriber_sides: false,
            sides: rule.entry().sides().collect(),
            observes: rule.config.observe,
            trust: [Trust::Two, Trust::One],
        };
        Some((rule.id, outline))
    });
    pools.chain(rules).collect()
}
