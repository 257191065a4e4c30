//! What is sent in each case.

use std::{iter::repeat_n, time::Duration};

use crate::rig::{
    load::{Fetches, Kind, Transport},
    scenario::Scenario,
    tree::Tree,
};

/// A link is this much faster than the limit that should keep its queue empty.
const HEADROOM: f64 = 1.1;

pub struct Setting {
    pub mbit: f64,
    pub flows: usize,
    pub round_trip_ms: u64,
    pub congestion: &'static str,
    pub seconds: f64,
}

impl Setting {
    fn downloads(&self, subscriber: usize) -> impl Iterator<Item = (usize, Kind)> {
        repeat_n((subscriber, Kind::Tcp(self.congestion)), self.flows)
    }

    fn fetches(&self, over: Transport, bytes: u64, period: f64) -> Kind {
        Kind::Fetches(Fetches { over, congestion: self.congestion, bytes, period })
    }
}

pub fn bulk(setting: &Setting) -> Scenario {
    Scenario::new(Tree::plan(setting.mbit), setting.downloads(0), setting.seconds)
}

/// The plan is idle again before each page.
pub fn page(setting: &Setting) -> Scenario {
    let pages = repeat_n((0, setting.fetches(Transport::FreshTcp, 500_000, 2.0)), setting.flows);
    let scenario = Scenario::new(Tree::plan(setting.mbit), pages, setting.seconds);
    // HTB's default, which holds a whole page. A loss would make it an easy rival.
    Scenario { queue_packets: 1000, ..scenario }
}

/// The game has the first subscriber. The videos take two thirds of the pool, in chunks of about
/// two seconds. Their periods differ, so that the chunks meet in ever new ways.
pub fn videos(setting: &Setting, over: Transport) -> Scenario {
    let count = setting.flows as f64;
    let bytes_a_second = setting.mbit * 125_000.0 * 2.0 / 3.0 / count;
    let videos = (0..setting.flows).map(|index| {
        let period = 1.7 + 0.8 * index as f64 / count;
        (1 + index, setting.fetches(over, (bytes_a_second * period) as u64, period))
    });
    let tree = Tree::flat(setting.mbit, 1 + setting.flows);
    let mut scenario = Scenario::light_beside(tree, Kind::LIGHT, videos, setting.seconds);
    for (index, video) in scenario.flows[1..].iter_mut().enumerate() {
        video.during.start += 2.0 * index as f64 / count;
    }
    scenario.layout.link_mbit = Some(HEADROOM * setting.mbit);
    scenario
}

pub fn call(setting: &Setting) -> Scenario {
    let call = Kind::udp(setting.mbit / 8.0);
    Scenario::light_beside(Tree::plan(setting.mbit), call, setting.downloads(0), setting.seconds)
}

/// The blast is the first flow.
pub fn blast(setting: &Setting) -> Scenario {
    let flows = [(0, Kind::udp(2.0 * setting.mbit))].into_iter().chain(setting.downloads(0));
    Scenario::new(Tree::plan(setting.mbit), flows, setting.seconds)
}

/// The setting is that of the fourth subscriber.
pub fn unlike(setting: &Setting) -> Scenario {
    let [cubic, bbr] = ["cubic", "bbr"].map(Kind::Tcp);
    let flows = [(0, cubic), (2, bbr), (4, Kind::udp(setting.mbit))].into_iter();
    let flows = flows.chain([(1, cubic); 8]).chain(setting.downloads(3));
    let round_trips = [2, 20, 80].map(Duration::from_millis).into();
    Scenario { round_trips, ..Scenario::new(Tree::flat(setting.mbit, 5), flows, setting.seconds) }
}

/// The light flow stands for a ping. Its way back would be idle.
pub fn home(setting: &Setting) -> Scenario {
    let tree = Tree::plan(setting.mbit);
    let mut scenario =
        Scenario::light_beside(tree, Kind::LIGHT, setting.downloads(0), setting.seconds);
    // The guide asks for a limit of 95% of the link.
    scenario.layout.link_mbit = Some(setting.mbit / 0.95);
    Scenario { is_at_home: true, ..scenario }
}

/// The plan has a fifth of the rate for the first half of the time.
pub fn raise(setting: &Setting) -> Scenario {
    let change = Some((setting.seconds / 2.0, Tree::plan(setting.mbit)));
    Scenario { tree: Tree::plan(setting.mbit / 5.0), change, ..bulk(setting) }
}

/// The neighbour has four times the weight, and is there for the first half of the time.
pub fn stop(setting: &Setting) -> Scenario {
    let mut tree = Tree::flat(setting.mbit, 2);
    tree.subscribers[1].weight = 4;
    let flows = setting.downloads(0).chain(setting.downloads(1));
    let mut scenario = Scenario::new(tree, flows, setting.seconds);
    scenario.flows[setting.flows..].iter_mut().for_each(|flow| flow.during.end /= 2.0);
    scenario
}
