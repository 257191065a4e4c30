//! What must be true of a host, given the answers that its daemon gave.

use std::collections::BTreeMap;

use super::{
    bound::Rates,
    changes::{Change, Settings, quota},
    figures::Figures,
    streams::{CAPACITY, FIRST_RATE, Limit, QUOTA, Stream},
    traffic::Traffic,
};
use crate::{shaper::Shaper, wait_until};

pub struct Model<'a> {
    traffic: &'a Traffic<'a>,
    pub acknowledged: Settings,
    /// Those of a change that has no answer, and may or may not be in force.
    in_doubt: Option<Settings>,
    rates: BTreeMap<&'static str, Rates>,
}

impl<'a> Model<'a> {
    pub fn new(traffic: &'a Traffic) -> Self {
        let acknowledged = Settings::at_first(traffic.streams);
        let rates = acknowledged.rates.iter().map(|(name, pps)| (*name, Rates::starting_at(*pps)));
        Self { traffic, rates: rates.collect(), acknowledged, in_doubt: None }
    }

    pub fn ask(&mut self, change: &Change) {
        for (name, rates) in &mut self.rates {
            rates.set(
                self.traffic.now(),
                change.result.rates[name].max(self.acknowledged.rates[name]),
            );
        }
        self.in_doubt = Some(change.result.clone());
    }

    /// The doubt is over, and these settings are in force.
    pub fn settle(&mut self, settings: Settings) {
        for (name, rates) in &mut self.rates {
            rates.set(self.traffic.now(), settings.rates[name]);
        }
        (self.acknowledged, self.in_doubt) = (settings, None);
    }

    /// The daemon reports every acknowledged change and no refused one, and the kernel obeys it.
    pub fn check_settings(&mut self, shaper: &Shaper) {
        let reported = Settings::reported_by(shaper, self.traffic.streams);
        assert!(
            reported == self.acknowledged || Some(&reported) == self.in_doubt.as_ref(),
            "a change is lost, or a refused one is made:\n\
             reported {reported:?}\nacknowledged {:?}\nin doubt {:?}",
            self.acknowledged,
            self.in_doubt
        );
        for port in reported.bans.values() {
            // Two bans can have one port.
            let bans = reported.bans.iter().filter(|(_, other)| *other == port);
            let dropped = || bans.clone().map(|(name, _)| shaper.verdicts(name)[1]).sum::<u64>();
            let before = dropped();
            wait_until("the kernel obeys a ban that the daemon reports", || {
                self.traffic.send_to(*port, false);
                dropped() > before
            });
        }
        self.settle(reported);
    }

    pub fn check_for_gaps(&self) {
        for stream in self.traffic.streams.iter().filter(|it| it.limit == Limit::Denied) {
            let times = Vec::from_iter(self.traffic.arrivals(stream).iter().map(|it| it.sent));
            let now = self.traffic.now();
            assert!(times.is_empty(), "a gap before {now} s: denied packets came at {times:?}");
        }
    }

    /// The traffic must have ended.
    pub fn check_limits(&self, shaper: &Shaper, figures: &mut Figures) {
        self.check_for_gaps();
        for stream in self.traffic.streams {
            self.check_counters(shaper, stream);
            let arrivals = self.traffic.arrivals(stream);
            figures.packets_arrived += arrivals.len() as u64;
            let burst = CAPACITY + self.traffic.cpus.len() as u64;
            let ratio = match stream.limit {
                Limit::Denied => continue,
                Limit::Open => {
                    assert_eq!(shaper.verdicts(stream.name)[1], 0, "an open rule has dropped");
                    continue;
                }
                Limit::Bucket(pps) => Rates::starting_at(pps).worst_ratio(burst, &arrivals),
                Limit::Pool => Rates::starting_at(FIRST_RATE).worst_ratio(burst, &arrivals),
                Limit::Retuned => self.rates[stream.name].worst_ratio(burst, &arrivals),
                Limit::Quota => {
                    assert_eq!(quota(shaper, stream)["used"], arrivals.len(), "{}", stream.name);
                    arrivals.len() as f64 / (QUOTA + self.acknowledged.granted[stream.name]) as f64
                }
            };
            figures.hold_to_bound(stream.name, ratio);
        }
    }

    /// A packet that has arrived uncounted has found a gap, or a count is lost.
    fn check_counters(&self, shaper: &Shaper, stream: &Stream) {
        let name = stream.name;
        wait_until(&format!("all that `{name}` has passed arrives"), || {
            let arrived = self.traffic.arrivals(stream).len() as u64;
            let [passed, _] = shaper.verdicts(name);
            assert!(arrived <= passed, "`{name}` has counted {passed} of {arrived} packets");
            // On the way out, a link that is down loses packets behind the hook.
            arrived == passed || stream.is_egress
        });
    }
}
