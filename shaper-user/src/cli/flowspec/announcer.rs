//! Decides which routes the provider is to have.
//!
//! A route that works hides its attack from us. So it is withdrawn after a while to find out, and is
//! held twice as long if the attack is still there.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use shaper_engine::report::attacks::{Attack, SignatureReport};
use shaper_policy::syntax::quantity::Rate;

use super::route::Route;

const LONGEST_HOLD: Duration = Duration::from_hours(1);
/// An attack that comes again within this time has not ended.
const BACK_WITHIN: Duration = Duration::from_secs(30);
/// A provider takes only a few from each customer.
const MOST_ROUTES: usize = 20;
/// Of the attack, and of the proven traffic.
const LEAST_SHARE: f64 = 0.1;
const MOST_CLIENTS: f64 = 0.5;

#[derive(Debug, PartialEq)]
pub enum Step {
    Announce(Route),
    Withdraw(Route),
    /// Says why a signature is not announced.
    Refuse(String),
}

struct Held {
    route: Route,
    /// The most of the proven traffic that it may stop.
    clients_share: f64,
    hold: Duration,
    until: Instant,
    is_announced: bool,
}

pub struct Announcer {
    above: Rate,
    hold: Duration,
    /// No two overlap.
    routes: Vec<Held>,
    /// The id of each attack, with what has been said of it.
    told: BTreeSet<(u64, &'static str)>,
}

impl Announcer {
    pub fn new(above: Rate, hold: Duration) -> Self {
        Self { above, hold, routes: Vec::new(), told: BTreeSet::new() }
    }

    /// `attacks` are those that go on.
    pub fn follow(&mut self, attacks: &[Attack], now: Instant) -> Vec<Step> {
        let mut steps = Vec::new();
        self.told.retain(|(id, _)| attacks.iter().any(|it| it.id == *id));
        for attack in attacks {
            let is_large = attack.present.counted_in(self.above.unit) > self.above.per_second();
            let heavy = attack.present_signatures.iter().filter(|it| it.share >= LEAST_SHARE);
            for signature in heavy.filter(|_| is_large) {
                match self.route_for(attack, signature, now) {
                    Ok(route) => self.hold(route, signature.clients_share, now, &mut steps),
                    Err(why) if self.told.insert((attack.id, why)) => {
                        steps.push(Step::Refuse(format!(
                            "attack {}: `{signature}` is not announced, since {why}",
                            attack.id
                        )))
                    }
                    Err(_) => {}
                }
            }
        }
        for held in self.routes.iter_mut().filter(|it| it.is_announced && now >= it.until) {
            held.is_announced = false;
            steps.push(Step::Withdraw(held.route.clone()));
        }
        self.routes.retain(|held| now < held.until + BACK_WITHIN);
        steps
    }

    pub fn withdraw_all(self) -> Vec<Step> {
        let announced = self.routes.into_iter().filter(|it| it.is_announced);
        announced.map(|it| Step::Withdraw(it.route)).collect()
    }

    fn route_for(
        &mut self,
        attack: &Attack,
        signature: &SignatureReport,
        now: Instant,
    ) -> Result<Route, &'static str> {
        let route = Route::of(signature).ok_or("its destinations have no prefix in common")?;
        let announced = || self.routes.iter().filter(|it| it.is_announced);
        let (count, is_new) =
            (announced().count(), !announced().any(|it| it.route.includes(&route)));
        let all_shares =
            announced().map(|it| it.clients_share).sum::<f64>() + signature.clients_share;
        let held = self.routes.iter_mut().find(|it| it.is_announced && it.route.overlaps(&route));
        if signature.clients_share >= MOST_CLIENTS {
            held.into_iter().for_each(|held| held.until = now);
            Err("it covers most of the proven traffic")
        } else if is_new && all_shares >= MOST_CLIENTS {
            Err("with the routes in force it would cover most of the proven traffic")
        } else if attack.observe {
            Err("its rule only observes")
        } else if held.is_none() && count >= MOST_ROUTES {
            Err("there are too many routes already")
        } else {
            Ok(route)
        }
    }

    /// The lengths vary from sample to sample, so a route only ever grows.
    fn hold(&mut self, route: Route, clients_share: f64, now: Instant, steps: &mut Vec<Step>) {
        let earlier = Vec::from_iter(self.routes.extract_if(.., |it| it.route.overlaps(&route)));
        let next_hold =
            |it: &Held| if it.is_announced { it.hold } else { (2 * it.hold).min(LONGEST_HOLD) };
        let hold = earlier.iter().map(next_hold).fold(self.hold, Duration::max);
        let clients_share =
            earlier.iter().filter(|it| it.is_announced).fold(clients_share, |share, it| {
                if it.route.includes(&route) {
                    share.max(it.clients_share)
                } else {
                    share + it.clients_share
                }
            });
        let announced =
            Vec::from_iter(earlier.into_iter().filter(|it| it.is_announced).map(|it| it.route));
        let route = announced.iter().fold(route, |route, other| route.widened(other));
        if !announced.contains(&route) {
            steps.push(Step::Announce(route.clone()));
        }
        steps.extend(announced.into_iter().filter(|it| *it != route).map(Step::Withdraw));
        self.routes.push(Held {
            route,
            clients_share,
            hold,
            until: now + hold,
            is_announced: true,
        });
    }
}

#[cfg(test)]
mod tests {
    use shaper_engine::report::Count;

    use super::*;

    fn attack(packets: u64, clients_share: f64) -> Attack {
        let signature = SignatureReport {
            dst: "192.0.2.2".parse().ok(),
            sport: Some(123),
            ip_size: [468; 2],
            share: 1.0,
            clients_share,
            ..SignatureReport::default()
        };
        let present = Count { packets, bytes: 482 * packets };
        Attack { present, present_signatures: vec![signature], ..Attack::default() }
    }

    /// Gives the second and the first letter of each step.
    fn steps(attack_at: impl Fn(u64) -> Option<Attack>) -> String {
        let mut announcer = Announcer::new("1kpps".parse().unwrap(), Duration::from_secs(10));
        let start = Instant::now();
        let all = (0..100).flat_map(|second| {
            let steps =
                announcer.follow(attack_at(second).as_slice(), start + Duration::from_secs(second));
            steps
                .into_iter()
                .map(move |step| format!("{second}{step:.1} ", step = format!("{step:?}")))
        });
        all.collect()
    }

    #[test]
    fn a_route_is_held_longer_each_time_that_its_attack_is_back() {
        assert_eq!(
            steps(|it| [0, 11, 32].contains(&it).then(|| attack(2000, 0.0))),
            "0A 10W 11A 31W 32A 72W "
        );
        assert_eq!(steps(|it| [0, 50].contains(&it).then(|| attack(2000, 0.0))), "0A 10W 50A 60W ");
        assert_eq!(steps(|it| (it < 30).then(|| attack(2000, 0.0))), "0A 39W ");
    }

    #[test]
    fn lengths_that_vary_do_not_make_a_route_flap() {
        let with_lengths = |all: &[[u32; 2]]| {
            let mut attack = attack(2000, 0.0);
            let signature = attack.present_signatures.remove(0);
            attack.present_signatures.extend(
                all.iter().map(|&ip_size| SignatureReport { ip_size, ..signature.clone() }),
            );
            Some(attack)
        };
        assert_eq!(steps(|_| with_lengths(&[[468; 2], [1400; 2]])), "0A 0A ");
        assert_eq!(steps(|it| with_lengths(&[[100 - it as u32 % 2, 200]])), "0A 1A 1W ");
    }

    #[test]
    fn routes_together_never_cover_most_clients() {
        for later in [[400, 500], [600, 700]] {
            let moving = |second| {
                let mut attack = attack(2000, 0.3);
                attack.present_signatures[0].ip_size = if second == 0 { [468; 2] } else { later };
                (second < 5).then_some(attack)
            };
            assert_eq!(steps(moving), "0A 1R 10W ");
        }
    }

    #[test]
    fn none_is_announced_that_is_small_or_would_harm() {
        assert_eq!(steps(|_| Some(attack(1000, 0.0))), "");
        assert_eq!(steps(|_| Some(attack(2000, 0.5))), "0R ");
        assert_eq!(steps(|_| Some(Attack { observe: true, ..attack(2000, 0.0) })), "0R ");
        assert_eq!(steps(|it| Some(attack(2000, if it < 3 { 0.0 } else { 0.9 }))), "0A 3R 3W ");
    }
}
