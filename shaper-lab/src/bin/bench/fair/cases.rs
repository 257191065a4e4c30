//! What is sent in each case, and the figures that are taken from it.

use crate::rig::{
    Outcome,
    load::Kind,
    scenario::Scenario,
    tree::{Node, Tree},
};

const CUBIC: Kind = Kind::Tcp("cubic");
const SHARES: &str = "Mbit/s each|due|error, %|worst, %|pool used, %";
const LIGHT: &str = "light flow's loss, %|its added wait at p95, ms|plan used, %";
const SETTLING: &str = "after the start, s|after the stop, s|pool used, %";

pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    /// From the Mbit/s of the whole, and the seconds.
    pub scenario: fn(f64, f64) -> Scenario,
    pub headings: &'static str,
    pub cells: fn(&Scenario, &Outcome) -> String,
}

pub const CASES: [Case; 8] = [
    Case {
        name: "tree",
        title: "UDP through three levels, with minimums and weights (HTB adds a share to a minimum, and so aims elsewhere)",
        scenario: three_levels,
        headings: SHARES,
        cells: shares,
    },
    Case {
        name: "mix",
        title: "1 CUBIC stream, 8 of them, BBR and a UDP blast as four subscribers of one pool",
        scenario: mix,
        headings: SHARES,
        cells: shares,
    },
    Case {
        name: "light-tcp",
        title: "a light flow beside four downloads in one subscriber",
        scenario: |mbit, seconds| light_beside(&[CUBIC; 4], mbit, seconds),
        headings: LIGHT,
        cells: light_flow,
    },
    Case {
        name: "light-udp",
        title: "a light flow beside a UDP blast in one subscriber",
        scenario: |mbit, seconds| light_beside(&[Kind::udp(2.0 * mbit)], mbit, seconds),
        headings: LIGHT,
        cells: light_flow,
    },
    Case {
        name: "change-udp",
        title: "time until three senders of UDP stay within 10% of their shares, as a fourth starts and stops",
        scenario: |mbit, seconds| one_comes_and_goes(&[Kind::udp(mbit / 2.0)], mbit, seconds),
        headings: SETTLING,
        cells: settling,
    },
    Case {
        name: "change-tcp",
        title: "the same with four CUBIC streams for each",
        scenario: |mbit, seconds| one_comes_and_goes(&[CUBIC; 4], mbit, seconds),
        headings: SETTLING,
        cells: settling,
    },
    Case {
        name: "crowd",
        title: "1,000 subscribers that are sent 1.2 to 3 times their share",
        scenario: crowd,
        headings: "Jain's index|least, % of due|most, % of due|pool used, %",
        cells: evenness,
    },
    Case {
        name: "spray",
        title: "a subscriber with a minimum, one with none, and a flood to 32,768 unlisted addresses",
        scenario: spray,
        headings: SHARES,
        cells: shares,
    },
];

/// Of 60, the subscribers are due 5 and 15 (by weight), 10 (a minimum), 4, 2 (all that is sent),
/// 4 (a ceiling), and 10 each in a pool that has its minimum.
fn three_levels(mbit: f64, seconds: f64) -> Scenario {
    let unit = mbit / 60.0;
    let node = |parent, rate: f64, min: f64, weight| Node {
        parent: Some(parent),
        rate: rate * unit,
        min: min * unit,
        weight,
        is_unlisted: false,
    };
    let pools = vec![
        Node::root(mbit),
        node(0, 60.0, 0.0, 3),
        node(0, 60.0, 20.0, 1),
        node(1, 60.0, 0.0, 1),
        node(1, 60.0, 0.0, 1),
    ];
    let (subscribers, offered): (_, Vec<_>) = [
        (node(3, 60.0, 0.0, 1), 25.0),
        (node(3, 60.0, 0.0, 3), 25.0),
        (node(4, 60.0, 10.0, 1), 20.0),
        (node(4, 60.0, 0.0, 1), 15.0),
        (node(4, 60.0, 0.0, 4), 2.0),
        (node(4, 4.0, 0.0, 4), 10.0),
        (node(2, 60.0, 0.0, 1), 15.0),
        (node(2, 60.0, 0.0, 1), 30.0),
    ]
    .into_iter()
    .unzip();
    let flows = offered.into_iter().map(|rate| Kind::udp(rate * unit)).enumerate();
    Scenario::new(Tree { pools, subscribers }, flows, seconds)
}

fn mix(mbit: f64, seconds: f64) -> Scenario {
    let flows = [(0, CUBIC), (2, Kind::Tcp("bbr")), (3, Kind::udp(mbit))];
    Scenario::new(Tree::flat(mbit, 4), flows.into_iter().chain([(1, CUBIC); 8]), seconds)
}

fn light_beside(heavy: &[Kind], mbit: f64, seconds: f64) -> Scenario {
    let heavy = heavy.iter().map(|kind| (0, *kind));
    Scenario::light_beside(Tree::plan(mbit), Kind::LIGHT, heavy, seconds)
}

/// The last subscriber is there for the middle third.
fn one_comes_and_goes(each: &[Kind], mbit: f64, seconds: f64) -> Scenario {
    let flows = (0..4).flat_map(|subscriber| each.iter().map(move |kind| (subscriber, *kind)));
    let mut scenario = Scenario::new(Tree::flat(mbit, 4), flows, seconds);
    for flow in &mut scenario.flows[3 * each.len()..] {
        flow.during = seconds / 3.0..seconds * 2.0 / 3.0;
    }
    scenario
}

fn crowd(mbit: f64, seconds: f64) -> Scenario {
    const COUNT: usize = 1000;
    let offered = |index| mbit / COUNT as f64 * (1.2 + 1.8 * index as f64 / COUNT as f64);
    let flows = (0..COUNT).map(|index| (index, Kind::Udp { mbit: offered(index), len: 1000 }));
    Scenario::new(Tree::flat(mbit, COUNT), flows, seconds)
}

fn spray(mbit: f64, seconds: f64) -> Scenario {
    let mut tree = Tree::flat(mbit, 3);
    tree.subscribers[0].min = mbit / 4.0;
    tree.subscribers[2].is_unlisted = true;
    Scenario::new(
        tree,
        [0.2, 0.2, 1.25].map(|it| Kind::udp(it * mbit)).into_iter().enumerate(),
        seconds,
    )
}

/// In percent.
fn errors(received: &[f64], dues: &[f64]) -> Vec<f64> {
    received.iter().zip(dues).map(|(got, due)| 100.0 * (got / due - 1.0)).collect()
}

fn worst(errors: &[f64]) -> f64 {
    errors.iter().fold(0.0, |worst, error| error.abs().max(worst))
}

fn shares(scenario: &Scenario, outcome: &Outcome) -> String {
    let (received, dues) = (scenario.received(outcome, &scenario.steady()), scenario.dues(0.0));
    let errors = errors(&received, &dues);
    let list = |values: &[f64], digits: usize| {
        Vec::from_iter(values.iter().map(|it| format!("{it:.digits$}"))).join(" ")
    };
    let lists = [list(&received, 1), list(&dues, 1), list(&errors, 0)].join("|");
    format!("{lists}|{:.1}|{:.1}", worst(&errors), scenario.used(outcome))
}

fn light_flow(scenario: &Scenario, outcome: &Outcome) -> String {
    let (loss, wait) = (scenario.light_loss(outcome), scenario.light_wait_ms(outcome));
    format!("{loss:.2}|{wait:.1}|{:.1}", scenario.used(outcome))
}

/// A figure is the time from which every window of a second is right, until the next change.
fn settling(scenario: &Scenario, outcome: &Outcome) -> String {
    const STEP: f64 = 0.1;
    let visit = &scenario.flows.last().unwrap().during;
    let [start, stop] = [visit.clone(), visit.end..scenario.seconds].map(|phase| {
        let dues = scenario.dues(phase.start);
        let is_right = |step: &usize| {
            let from = phase.start + *step as f64 * STEP;
            worst(&errors(&scenario.received(outcome, &(from..from + 1.0)), &dues[..3])) <= 10.0
        };
        let steps = ((phase.end - phase.start - 1.0) / STEP) as usize;
        let first = (0..steps).rev().take_while(is_right).last();
        first.map_or("never".into(), |step| format!("{:.1}", step as f64 * STEP))
    });
    format!("{start}|{stop}|{:.1}", scenario.used(outcome))
}

fn evenness(scenario: &Scenario, outcome: &Outcome) -> String {
    let received = scenario.received(outcome, &scenario.steady());
    let (sum, squares) =
        (received.iter().sum::<f64>(), received.iter().map(|it| it * it).sum::<f64>());
    let jain = sum * sum / squares / received.len() as f64;
    let percents = errors(&received, &scenario.dues(0.0)).into_iter().map(|error| 100.0 + error);
    let (least, most) = (percents.clone().fold(f64::MAX, f64::min), percents.fold(0.0, f64::max));
    format!("{jain:.3}|{least:.0}|{most:.0}|{:.1}", scenario.used(outcome))
}
