//! Learns how much unproven traffic is normal for a pool that has no rate.
//!
//! **Problem.** What it learns from may be an attack, even one that grows slowly to teach it.
//!
//! **Approach.** It learns mostly from packets that turn out to be those of clients. At first it takes
//! their rate at once, so a busy server is not held to the lowest limit. Later it learns nothing from
//! a limit that is flooded, and only slowly otherwise. Traffic that nobody answers moves it more slowly still.
//!
//! A *surge* of clients looks just like an attack from real hosts. So it teaches nothing, but lifts
//! the limit for as long as it lasts and the server answers it.

use serde::{Deserialize, Serialize};
use shaper_common::{
    abi::{
        defence::{Class, Defender, Reach},
        time::TICKS_PER_SECOND,
    },
    limiter::flood::LOWEST_LEARNED,
};
use shaper_policy::syntax::quantity::Unit;

use super::sample::{Sampled, ranked, weight_of};

/// The limit is so many times the normal rate.
const HEADROOM: f64 = 4.0;
/// The first seconds count only with so many packets of clients, since a host may start idle.
const IN_USE: f64 = 10.0;
/// In seconds: for how long it learns at once, and then the times in which it may double with
/// clients, double with any traffic, and halve.
const FIRST_SECONDS: f64 = 30.0;
const DOUBLES_WITH_CLIENTS: f64 = 300.0;
const DOUBLES: f64 = 86_400.0;
const HALVES: f64 = 7.0 * 86_400.0;
/// A server keeps up while it answers this part of what known sources send.
const KEEPS_UP: f64 = 0.9;
/// A surge's limit over what is answered: while the server keeps up, and while it does not.
const SURGE_HEADROOM: f64 = 2.0;
const STRAINED_HEADROOM: f64 = 1.25;
const SURGE_HALVES: f64 = 10.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Normal {
    /// By [`Reach`]: the usual peak of the busiest address, of the busiest prefix, and of all.
    pub packets_per_second: [f64; Reach::ALL.len()],
    /// Counted up to the end of the first seconds.
    seconds_learned: f64,
    /// By [`Reach`]: the limit that the present clients need.
    #[serde(skip)]
    surge: [f64; Reach::ALL.len()],
}

impl Normal {
    /// `samples` are the unproven packets that have passed in so many seconds. Tells whether a limit
    /// has leapt, which shows that it was too low for the clients.
    pub(super) fn learn(&mut self, samples: &[&Sampled], is_peacetime: bool, seconds: f64) -> bool {
        let (is_new, before) = (self.is_new(), *self);
        let clients = weight_of(samples.iter().copied().filter(|it| it.is_client), Unit::Packets);
        if clients >= IN_USE * seconds {
            self.seconds_learned = (self.seconds_learned + seconds).min(FIRST_SECONDS);
        }
        // A flood hides how many clients there are.
        let decay = if is_peacetime { (-seconds / HALVES).exp2() } else { 1.0 };
        for reach in Reach::ALL {
            let (normal, surge) =
                (&mut self.packets_per_second[reach as usize], &mut self.surge[reach as usize]);
            let peak = |counts: fn(&Sampled) -> bool| {
                let by_place =
                    ranked(samples.iter().copied().filter(|it| counts(it)), Unit::Packets, |it| {
                        let key = reach.mask().apply(&it.key);
                        (key.dst, key.fields)
                    });
                by_place.first().map_or(0.0, |it| it.1) / seconds
            };
            let base = normal.max(LOWEST_LEARNED as f64 / HEADROOM);
            let grown = |doubling: f64| base * (seconds / doubling).exp2();
            let of_clients = match is_new {
                true => peak(|it| it.is_client),
                false => peak(|it| it.is_client && it.class() == Class::Peacetime)
                    .min(grown(DOUBLES_WITH_CLIENTS)),
            };
            let of_any = peak(|it| it.class() == Class::Peacetime).min(grown(DOUBLES));
            *normal = (*normal * decay).max(of_clients).max(of_any);

            let answered = peak(|it| it.is_client);
            *surge *= (-seconds / SURGE_HALVES).exp2();
            *surge = match answered >= KEEPS_UP * peak(Sampled::may_be_client) {
                true => surge.max(SURGE_HEADROOM * answered),
                false => surge.min(STRAINED_HEADROOM * answered),
            };
        }
        Reach::ALL.into_iter().any(|reach| self.limit(reach) > 1.5 * before.limit(reach))
    }

    fn is_new(&self) -> bool {
        self.seconds_learned < FIRST_SECONDS
    }

    /// In packets a second.
    pub fn limit(&self, reach: Reach) -> f64 {
        self.lasting_limit(reach).max(self.surge[reach as usize].round())
    }

    /// With no surge.
    fn lasting_limit(&self, reach: Reach) -> f64 {
        (HEADROOM * self.packets_per_second[reach as usize]).max(LOWEST_LEARNED as f64).round()
    }

    pub(super) fn write_to(&self, defender: &Defender) {
        for (reach, cost) in Reach::ALL.into_iter().zip(&defender.learned_costs) {
            cost.set(((TICKS_PER_SECOND as f64 / self.limit(reach)) as u64).max(1));
        }
    }

    /// Whether it would be a loss to go back to `saved`.
    pub fn differs_from(&self, saved: &Self) -> bool {
        let has_moved =
            |reach| (self.lasting_limit(reach) / saved.lasting_limit(reach) - 1.0).abs() > 0.02;
        Reach::ALL.into_iter().any(has_moved)
            || (self.seconds_learned / 5.0).floor() != (saved.seconds_learned / 5.0).floor()
    }
}
