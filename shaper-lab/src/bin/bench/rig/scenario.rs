//! What is sent, along which path, and under which limits.

use std::{ops::Range, time::Duration};

use shaper_lab::path::Layout;

use super::{
    Outcome,
    load::{Flow, Kind},
    tree::Tree,
};
use crate::{median, percentile};

pub struct Scenario {
    pub tree: Tree,
    pub flows: Vec<Flow>,
    pub seconds: f64,
    pub layout: Layout,
    /// Of the first subscribers, in place of the layout's.
    pub round_trips: Vec<Duration>,
    /// A time, and the tree with the subscribers' rates from then on.
    pub change: Option<(f64, Tree)>,
    /// Times, each with the link's speed from then on.
    pub line: Vec<(f64, f64)>,
    /// A time, and the round trip of all from then on.
    pub reroute: Option<(f64, Duration)>,
    /// shaper runs at the clients, behind the link, as it does for a home.
    pub is_at_home: bool,
    /// For each subscriber under HTB.
    pub queue_packets: u32,
}

impl Scenario {
    /// With flows, by their subscriber, that last all the time.
    pub fn new(tree: Tree, flows: impl IntoIterator<Item = (usize, Kind)>, seconds: f64) -> Self {
        let flows = flows.into_iter().map(|(subscriber, kind)| Flow {
            subscriber,
            is_sprayed: tree.subscribers[subscriber].is_unlisted,
            kind,
            during: 0.0..seconds,
        });
        Self {
            flows: flows.collect(),
            tree,
            seconds,
            layout: Layout::default(),
            round_trips: Vec::new(),
            change: None,
            line: Vec::new(),
            reroute: None,
            is_at_home: false,
            queue_packets: 100,
        }
    }

    /// The first subscriber's `light` flow of UDP is the first flow, and starts alone.
    pub fn light_beside(
        tree: Tree,
        light: Kind,
        heavy: impl IntoIterator<Item = (usize, Kind)>,
        seconds: f64,
    ) -> Self {
        let mut scenario = Self::new(tree, [(0, light)].into_iter().chain(heavy), seconds);
        scenario.flows[1..].iter_mut().for_each(|flow| flow.during.start = seconds / 16.0);
        scenario
    }

    /// The time that counts.
    pub fn steady(&self) -> Range<f64> {
        self.seconds / 4.0..self.seconds
    }

    fn by_subscriber(&self, by_flow: impl IntoIterator<Item = f64>) -> Vec<f64> {
        let mut sums = vec![0.0; self.tree.subscribers.len()];
        self.flows.iter().zip(by_flow).for_each(|(flow, value)| sums[flow.subscriber] += value);
        sums
    }

    pub fn dues(&self, time: f64) -> Vec<f64> {
        self.tree.dues(&self.by_subscriber(self.flows.iter().map(|flow| match flow.kind {
            _ if !flow.during.contains(&time) => 0.0,
            Kind::Tcp(_) => f64::INFINITY,
            Kind::Fetches(fetches) => fetches.mbit(),
            Kind::Udp { mbit, .. } => mbit,
        })))
    }

    pub fn received(&self, outcome: &Outcome, during: &Range<f64>) -> Vec<f64> {
        self.by_subscriber(outcome.records.iter().map(|record| record.mbit(during)))
    }

    /// In percent of the root's rate.
    pub fn used_during(&self, outcome: &Outcome, during: &Range<f64>) -> f64 {
        100.0 * self.received(outcome, during).iter().sum::<f64>() / self.tree.rate()
    }

    pub fn used(&self, outcome: &Outcome) -> f64 {
        self.used_during(outcome, &self.steady())
    }

    /// In percent.
    pub fn light_loss(&self, outcome: &Outcome) -> f64 {
        let (light, steady) = (&outcome.records[0], self.steady());
        let sent = light.sent.iter().filter(|time| steady.contains(time)).count();
        100.0 * (1.0 - light.trips_ms(steady).count() as f64 / sent as f64)
    }

    /// What the light flow waits more than it did alone, at p95.
    pub fn light_wait_ms(&self, outcome: &Outcome) -> f64 {
        let (light, alone) = (&outcome.records[0], 0.0..self.flows[1].during.start);
        percentile(95, light.trips_ms(self.steady())) - median(light.trips_ms(alone))
    }
}
