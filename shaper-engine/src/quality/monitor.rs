//! Reads the kernel's measurements, and keeps them by account: for the last few seconds, and for
//! the present step of the history.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use shaper_common::{
    abi::{
        id::Id,
        measurement::{self, Fate, Measurement, RING_LEN, Ring, RoundTrip, Watch},
        side::Direction,
        time::{Ticks, ticks_in},
    },
    limiter::{
        meter::{MOST_EXTRA_PAUSE, PAUSE},
        stamp::since,
    },
};

use super::{
    End, Percentiles, Quality, Segments,
    routes::{Route, Routes},
    sketch::{Bin, Sketch},
    window::{RoundTrips, Window},
};
use crate::{
    adapt::{Links, Sample},
    clock::seconds,
    history::{Row, merged},
    report::events::Event,
    view::View,
};

pub const PERIOD: Duration = Duration::from_millis(50);
/// The account of all subscribers together. No name has this id.
pub const ALL_SUBSCRIBERS: Id = Id(0);

/// Beyond so many measurements a second, streams are told to pause longer.
const MOST_A_SECOND: f64 = 50_000.0;
/// Whether a sender has had enough to send goes by about its last so many segments.
const BULK_OVER: f64 = 300.0;
/// A time that may be too long counts only if there has been no exact one for so many seconds.
const EXACT_LASTS: f64 = 3.0;

#[derive(Default)]
pub struct Monitor {
    /// How many measurements it has read or skipped, and when it has last looked.
    position: Option<(u64, Ticks)>,
    view: Weak<View>,
    routes: Routes,
    accounts: HashMap<Id, Box<Account>>,
    pub links: Links,
}

#[derive(Default)]
struct Account {
    /// These three are by end.
    round_trips: [Window<RoundTrips>; 2],
    round_trips_of_step: [Sketch; 2],
    exact_until: [f64; 2],
    /// These two are by side.
    segments: [Window<Segments>; 2],
    segments_of_step: [Segments; 2],
    /// The share of its last segments whose sender has had more to send.
    bulk: f64,
}

/// The last few seconds in which an account has had TCP.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recent {
    pub quality: Quality,
    /// By end: for how long its round trips have stood in a queue.
    pub queues: [Option<Percentiles>; 2],
    /// Its senders have had more to send than they could.
    pub is_bulk: bool,
    /// Those seconds are the present ones.
    pub is_live: bool,
}

impl Monitor {
    /// Call it once in each [`PERIOD`].
    pub fn look(&mut self, view: &Arc<View>, now: Ticks) -> Vec<Event> {
        self.follow(view);
        if let Some(ring) = view.memory.measurements.get(0) {
            self.drain(view, ring, now);
        }
        self.links.steer(view, now)
    }

    pub fn follow(&mut self, view: &Arc<View>) {
        if self.view.as_ptr() != Arc::as_ptr(view) {
            (self.view, self.routes) = (Arc::downgrade(view), Routes::new(view));
            self.links.follow(view);
        }
    }

    fn drain(&mut self, view: &View, ring: &Ring, now: Ticks) {
        let written = ring.written.get();
        let (read, then) = self.position.replace((written, now)).unwrap_or((0, 0));
        let first = read.max(written.saturating_sub(RING_LEN as u64));
        for measurement in (first..written).filter_map(|number| ring.read(number)) {
            let at = now.saturating_sub(since(measurement.at, now));
            // What an earlier daemon has left may be of any age.
            if then != 0 || now - at < ticks_in(20 * PERIOD) {
                self.take(view, &measurement, seconds(at));
            }
        }
        let rate = written.saturating_sub(read) as f64 / seconds(now.saturating_sub(then).max(1));
        let pause =
            (PAUSE + ring.extra_pause.get()) as f64 * (rate / MOST_A_SECOND).clamp(0.95, 1.1);
        ring.extra_pause.set((pause as Ticks).saturating_sub(PAUSE).min(MOST_EXTRA_PAUSE));
    }

    fn take(&mut self, view: &View, measurement: &Measurement, at: f64) {
        let [own, reverse] = measurement.owners.map(|owner| self.routes.of(view, owner));
        let round_trip: RoundTrip = bytemuck::cast(measurement.value);
        if round_trip.flags & RoundTrip::MARK == 0 {
            let (counts, direction) =
                (measurement::Segments(measurement.value), Direction::from_bit(measurement.peer));
            return own
                .into_iter()
                .for_each(|it| self.take_segments(view, (it, direction), counts, at));
        }
        let sample = Sample {
            peer: measurement.peer,
            seconds: seconds(round_trip.time()),
            is_exact: round_trip.flags & RoundTrip::AT_MOST == 0,
            is_ping: false,
            at,
        };
        let least = seconds(Watch { least: round_trip.least, ..Watch::default() }.least());
        let queue = Bin::of(if sample.is_exact { sample.seconds - least } else { 0.0 });
        let bin = Bin::of(sample.seconds);
        let reverse = reverse.filter(|it| own.is_none_or(|own| own.id != it.id));
        let reverse = reverse.map(|it| Route { receiver: it.receiver.other(), ..it });
        for route in own.into_iter().chain(reverse) {
            let end = route.receiver as usize;
            let pools = self.routes.lineage(view, route.pool).map(|it| it.1);
            let exact_until = &mut self.accounts.entry(route.id).or_default().exact_until[end];
            *exact_until = if sample.is_exact { at + EXACT_LASTS } else { *exact_until };
            let counts = sample.is_exact || at > *exact_until;
            let all = route.id.is_subscriber().then_some(ALL_SUBSCRIBERS);
            for id in [route.id].into_iter().chain(pools).chain(all) {
                self.links.note(id, (route.id, route.receiver), sample);
                if counts {
                    let account = self.accounts.entry(id).or_default();
                    let recent = account.round_trips[end].open(at);
                    recent.times.add(bin, 1);
                    recent.queues.add(queue, 1);
                    account.round_trips_of_step[end].add(bin, 1);
                }
            }
        }
    }

    fn take_segments(
        &mut self,
        view: &View,
        (route, direction): (Route, Direction),
        counts: measurement::Segments,
        at: f64,
    ) {
        let [new, dropped, before, beyond, reordered] =
            [Fate::New, Fate::Dropped, Fate::LostBefore, Fate::LostBeyond, Fate::Reordered]
                .map(|fate| counts.get(fate));
        let segments = Segments {
            // The sender has also sent the copy that was lost on its way here.
            all: new + dropped + 2 * before + beyond + reordered,
            dropped,
            lost: if route.receiver == End::Near { [beyond, before] } else { [before, beyond] },
            reordered,
        };
        let pools = self.routes.lineage(view, route.pool);
        let pools =
            pools.map(|(at, id)| (id, view.policy.pools[at].side_for(route.side, direction)));
        let all = route.id.is_subscriber().then_some((ALL_SUBSCRIBERS, route.side));
        for (id, side) in [(route.id, route.side)].into_iter().chain(pools).chain(all) {
            self.links.orient(id, side, route.receiver);
            let account = self.accounts.entry(id).or_default();
            *account.segments[side].open(at) += segments;
            account.segments_of_step[side] += segments;
            let is_bulk = f64::from(counts.0 & measurement::Segments::IDLED == 0);
            account.bulk += (is_bulk - account.bulk) * (segments.all as f64 / BULK_OVER).min(1.0);
        }
    }

    pub fn recent(&self, id: Id, now: Ticks) -> Recent {
        self.accounts.get(&id).map(|it| it.recent(seconds(now))).unwrap_or_default()
    }

    /// Of the accounts that it knows, which may have left the policy.
    pub fn all_recent(&self, now: Ticks) -> impl Iterator<Item = (Id, Recent)> {
        let named = self.accounts.iter().filter(|it| *it.0 != ALL_SUBSCRIBERS);
        named.map(move |(id, account)| (*id, account.recent(seconds(now))))
    }

    /// What the history does not have yet: of all accounts, or of one.
    pub fn step(&self, only: Option<u64>) -> Vec<Row<Quality>> {
        let is_wanted = |id: Id| id != ALL_SUBSCRIBERS && only.is_none_or(|it| it == id.0);
        let measured = self.accounts.iter().filter(|it| is_wanted(*it.0)).map(|(id, account)| {
            let round_trips = account.round_trips_of_step.each_ref().map(Sketch::percentiles);
            (*id, Quality { round_trips, segments: account.segments_of_step, rates: [None; 2] })
        });
        let adapted = self.links.step().filter(|it| is_wanted(it.0));
        let adapted = adapted.map(|(id, rates)| (id, Quality { rates, ..Quality::default() }));
        let all = measured.chain(adapted).filter(|it| it.1 != Quality::default());
        merged(all.map(|(id, totals)| Row { id: id.0, totals }).collect())
    }

    /// Gives all of [`Self::step`], and begins the next.
    pub fn end_step(&mut self, now: Ticks) -> Vec<Row<Quality>> {
        let (rows, now) = (self.step(None), seconds(now));
        self.links.end_step();
        self.accounts.retain(|_, it| {
            (it.round_trips_of_step, it.segments_of_step) = Default::default();
            !(0..2).all(|at| it.round_trips[at].is_empty(now) && it.segments[at].is_empty(now))
        });
        rows
    }
}

impl Account {
    fn recent(&self, now: f64) -> Recent {
        const LIVE_SECONDS: f64 = 5.0;
        let round_trips = self.round_trips.each_ref().map(|it| it.read(now));
        Recent {
            quality: Quality {
                round_trips: round_trips.each_ref().map(|it| it.times.percentiles()),
                segments: self.segments.each_ref().map(|it| it.read(now)),
                rates: [None; 2],
            },
            queues: round_trips.map(|it| it.queues.percentiles()),
            is_bulk: self.bulk > 0.7,
            is_live: (0..2).any(|at| {
                self.round_trips[at].age(now).min(self.segments[at].age(now)) < LIVE_SECONDS
            }),
        }
    }
}
