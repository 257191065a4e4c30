//! What a frame costs a box that bridges two ports, with and without a bypass.

mod rig;
mod traffic;

use std::{sync::Barrier, thread, time::Instant};

use shaper_lab::traffic::pin_to_cpu;

use self::{
    rig::{Rig, Subject},
    traffic::{Load, Traffic},
};
use crate::{
    Bench,
    rig::usage::{cpus, idle_seconds},
    samples::{Samples, in_turns},
    seconds, table,
};

const ROUNDS: usize = 41;
/// Each turn sets the box up anew, and waits for its link.
const ROUNDS_ON_A_CARD: usize = 7;
/// The preamble, the checksum and the gap of a frame on the wire.
const WIRE_OVERHEAD: f64 = 24.0;

pub fn whole_box(bench: &Bench) {
    let loads = Vec::from_iter(Load::ALL.into_iter().filter(|it| bench.wants("row", it.name())));
    let (mut costs, mut lines) = (Vec::new(), Vec::new());
    for load in loads {
        let [redirect, bridge, htb, at_tc, rule, isp] = &measure(bench, load);
        let ratios = [isp.over(htb), isp.over(bridge), rule.over(redirect)].join("|");
        costs.push(format!(
            "{}|{redirect}|{bridge}|{htb}|{at_tc}|{rule}|{isp}|{ratios}",
            load.name()
        ));
        for (name, cost) in [("bypass, subscribers", isp), ("HTB", htb)] {
            let per_core = 1e9 / cost.median();
            let line_rate = 1e9 / 8.0 / (load.mean_len() + WIRE_OVERHEAD);
            let cores =
                [10.0, 25.0, 100.0].map(|gbit| format!("{:.1}", gbit * line_rate / per_core));
            lines.push(format!("{}|{name}|{:.2}|{}", load.name(), per_core / 1e6, cores.join("|")));
        }
    }
    table(
        "Nanoseconds of CPU for a frame through the whole box, over a bare XDP drop",
        "frames|bare redirect|bare bridge|bridge, HTB|bridge, shaper|bypass, one rule|bypass, subscribers|/ HTB|/ bare bridge|one rule / redirect",
        costs,
    );
    table(
        "Frames a second for each core, and the cores that it takes to fill a line",
        "frames|box|Mpps a core|10 Gbit/s|25 Gbit/s|100 Gbit/s",
        lines,
    );
    if bench.options.contains_key("ports") || !bench.wants("row", "cpus") {
        return;
    }
    table(
        "Millions of 60-byte frames a second, the sending included",
        "box|one CPU|two CPUs|ratio",
        [Subject::Redirect, Subject::OneRule, Subject::Subscribers]
            .map(|it| on_two_cpus(bench, it)),
    );
}

fn measure(bench: &Bench, load: Load) -> [Samples; 6] {
    let costs = match bench.options.get("ports") {
        None => on_veths(bench, load),
        Some(ports) => in_turns(ROUNDS_ON_A_CARD, Subject::ALL.len(), |it| {
            on_a_card(bench, Subject::ALL[it], ports, load)
        }),
    };
    let costs = std::array::from_fn(|subject| &costs[subject + 1] - &costs[0]);
    assert!(
        costs.iter().all(|it: &Samples| it.median() > 0.0),
        "forwarding seemed cheaper than dropping: the machine is too busy for this measurement"
    );
    costs
}

/// A veth has done all its work by the time that a frame is sent.
fn on_veths(bench: &Bench, load: Load) -> Vec<Samples> {
    let hosts = Subject::ALL.map(|_| rig::veths());
    let mut rigs = Vec::from_iter(
        Subject::ALL.iter().zip(&hosts).map(|(it, hosts)| Rig::new(bench, *it, hosts)),
    );
    let mut traffic = Traffic::new(load);
    let mut round = traffic.opening();
    rigs.iter().for_each(|rig| rig.send(0, &round));
    let costs = in_turns(ROUNDS, rigs.len(), |subject| {
        if subject == 0 {
            round = traffic.next_round();
        }
        seconds(|| rigs[subject].send(0, &round)) * 1e9 / traffic::count(&round) as f64
    });
    for rig in &mut rigs {
        assert!(
            rig.delivered() >= (ROUNDS * traffic::count(&round)) as u64,
            "{:?} has lost frames",
            rig.subject
        );
    }
    costs
}

/// A card works on any CPU, and may lose frames. So this counts the time of all CPUs, for the frames
/// that have arrived.
fn on_a_card(bench: &Bench, subject: Subject, ports: &str, load: Load) -> f64 {
    const SECONDS: f64 = 1.0;
    let card = rig::Card::take(ports);
    let (mut rig, mut traffic) = (Rig::new(bench, subject, &card.hosts), Traffic::new(load));
    rig.send(0, &traffic.opening());
    let (start, idle, delivered) = (Instant::now(), idle_seconds(), rig.delivered());
    let (mut sending, mut building) = (0.0, 0.0);
    let mut round = Vec::new();
    while sending < SECONDS {
        building += seconds(|| round = traffic.next_round());
        sending += seconds(|| rig.send(0, &round));
    }
    let busy = start.elapsed().as_secs_f64() * cpus() - (idle_seconds() - idle);
    let frames = rig.delivered() - delivered;
    assert!(frames > 0, "no frame has crossed: are the two ports cabled to each other?");
    (busy - building) * 1e9 / frames as f64
}

fn on_two_cpus(bench: &Bench, subject: Subject) -> String {
    const REPEATS: usize = 8;
    let hosts = rig::veths();
    let rig = &Rig::new(bench, subject, &hosts);
    // A card keeps each flow on one CPU.
    let halves = &[0, 1].map(|half| Traffic::new(Load::Small).half(half).next_round());
    let rates = in_turns(21, 2, |turn| {
        let start = &Barrier::new(turn + 1);
        let flood = move |cpu: usize| {
            pin_to_cpu(cpu);
            start.wait();
            let time = seconds(|| (0..REPEATS).for_each(|_| rig.send(cpu, &halves[cpu])));
            (REPEATS * traffic::count(&halves[cpu])) as f64 / time / 1e6
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..=turn).map(|cpu| scope.spawn(move || flood(cpu))));
            threads.into_iter().map(|it| it.join().unwrap()).sum()
        })
    });
    format!("{}|{:.2}|{:.2}|{}", subject.name(), rates[0], rates[1], rates[1].over(&rates[0]))
}
