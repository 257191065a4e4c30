//! What the program costs by itself.

use std::{process::Stdio, sync::Barrier, thread};

use aya::programs::ProgramFd;
use shaper_lab::{
    frame::{Frame, Tunnel},
    net::{Pair, Process},
    traffic::pin_to_cpu,
};

use crate::{
    Bench,
    harness::{Family, Harness, PER_SOURCE, SOURCES, shaper_program, tree_of_three, with_programs},
    samples::{Samples, in_turns},
    table,
};

const ALL_PASSING: &str = "per = 'src'\nrate = '1Gpps'";

pub fn beside_released(cost: &Samples, released: &Samples) -> String {
    format!("{released}|{}", cost.over(released))
}

fn rule(fields: &str) -> String {
    format!("[[rule]]\nname = 'a'\n{fields}")
}

pub fn beside_baselines(bench: &Bench) {
    let released = bench.released();
    let policies = [PER_SOURCE, ALL_PASSING].map(|it| [(bench, rule(it)), (&released, rule(it))]);
    with_programs(
        policies.as_flattened(),
        |_| {},
        |programs| {
            let mut harness = Harness::new(bench);
            let [floor, textbook] = ["floor", "textbook"].map(|name| harness.baseline(name));
            let cases = SOURCES
                .into_iter()
                .filter(|it| bench.wants("row", it.0))
                .flat_map(|it| Family::BOTH.map(|family| (it, family)));
            let rows = cases.map(|((sources, mask), family)| {
                let subjects = Vec::from_iter([&floor, &textbook].into_iter().chain(&programs));
                let costs = harness.compare(&subjects, &family.frame(), mask);
                let [floor, textbook, shaper, released, passing, released_passing] = &costs[..]
                else {
                    unreachable!()
                };
                format!(
                    "{sources}|{family}|{floor}|{textbook}|{shaper}|{}|{}|{}|{passing}|{}",
                    shaper.over(floor),
                    shaper.over(textbook),
                    beside_released(shaper, released),
                    beside_released(passing, released_passing),
                )
            });
            table(
                "Nanoseconds a packet, net of an empty program",
                "sources|family|floor|textbook|shaper|/ floor|/ textbook|released|/ released|shaper, all passing|released|/ released",
                rows,
            );
        },
    );
}

pub fn on_two_cpus(bench: &Bench) {
    let pooled =
        format!("[[pool]]\nname = 'p'\nrate = '1Gpps'\n{}", rule("rate = '1Gpps'\npool = 'p'"));
    // Each CPU has a port of its own, which only a bucket for each flow tells apart.
    let cases = [
        ("one bucket, dropping", rule("per = 'all'\nrate = '100pps'")),
        ("one bucket, passing", rule("per = 'all'\nrate = '1Gpps'")),
        ("one root pool, passing", pooled),
    ];
    let (released, mut harnesses) = (bench.released(), [Harness::new(bench), Harness::new(bench)]);
    let mut rows = Vec::new();
    for (name, policy) in cases {
        let policies = [(bench, policy.clone()), (&released, policy)];
        with_programs(
            &policies,
            |_| {},
            |programs| {
                for family in Family::BOTH {
                    let rates = in_turns(5, 4, |turn| {
                        flood(&mut harnesses[..=turn % 2], &programs[turn / 2], family)
                    });
                    let [one, two, released_one, released_two] = &rates[..] else { unreachable!() };
                    let ratios = [two.over(one), released_two.over(released_one)].join("|");
                    rows.push(format!("{name}|{family}|{one:.1}|{two:.1}|{ratios}"));
                }
            },
        );
    }
    let headings = "flood on|family|one CPU|two CPUs|ratio|the release's ratio";
    table("Millions of packets a second, harness included", headings, rows);
}

/// Millions of packets a second, with a CPU for each harness. The kernel starts test runs one after
/// another, so they have to be long if they are to overlap.
fn flood(harnesses: &mut [Harness], program: &ProgramFd, family: Family) -> f64 {
    let start = &Barrier::new(harnesses.len());
    thread::scope(|scope| {
        let threads = harnesses.iter_mut().enumerate().map(|(cpu, harness)| {
            scope.spawn(move || {
                pin_to_cpu(cpu);
                start.wait();
                1000.0
                    / harness.run(program, &family.frame().to_port(5000 + cpu as u16), 0, 1 << 23)
            })
        });
        Vec::from_iter(threads).into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

pub fn tunnels(bench: &Bench) {
    let (plain, released) = (rule(ALL_PASSING), bench.released());
    // Test runs come in on the loopback.
    let loopback =
        "[[interface]]\nname = 'lo'\ntunnels = ['vxlan', 'geneve', 'gre', 'ipip', 'gtp']";
    let opening = format!("{loopback}\n{plain}");
    let frames =
        [("plain UDP", None), ("VXLAN", Some(Tunnel::Vxlan)), ("GTP", Some(Tunnel::Gtp(1)))];
    with_programs(
        &[
            (&released, plain.clone()),
            (bench, plain),
            (&released, opening.clone()),
            (bench, opening),
        ],
        |_| {},
        |programs| {
            let rows = frames.map(|(name, tunnel)| {
                let frame =
                    Frame { inner: tunnel.map(|it| (it, Box::default())), ..Frame::default() };
                let costs = Harness::new(bench).compare(&Vec::from_iter(&programs), &frame, 0);
                let [released_off, off, released_on, on] = &costs[..] else { unreachable!() };
                let released =
                    [beside_released(off, released_off), beside_released(on, released_on)];
                format!("{name}|{off}|{}|{on}|{}|{}", released[0], released[1], on.over(off))
            });
            let headings =
                "frame|tunnels off|released|/ released|tunnels on|released|/ released|/ off";
            table("Nanoseconds a packet of one flow, all passing", headings, rows);
        },
    );
}

pub fn stages_and_watching(bench: &Bench) {
    stages(bench);
    watching(bench);
}

fn stages(bench: &Bench) {
    let pooled = |options: &str| {
        let rule = rule(ALL_PASSING);
        format!(
            "[[pool]]\nname = 'p'\nrate = '1Gpps'\n{options}\n{rule}\npool = 'p'\nquota = '100TB/month'"
        )
    };
    let cases = [
        ("plain", "plain rule", rule(ALL_PASSING)),
        ("unfair", "quota, and pool with fair = false", pooled("fair = false")),
        ("quota", "quota and fair pool", pooled("")),
        ("subscriber", "subscriber", "[[subscribers]]\nfile = 'plans.csv'".into()),
        ("tree", "fair tree of three levels", tree_of_three("100gbit")),
        ("overloaded", "the same, overloaded", tree_of_three("1gbit")),
    ];
    let cases =
        Vec::from_iter(cases.iter().filter(|it| it.0 == "plain" || bench.wants("row", it.0)));
    let released = bench.released();
    let policies = cases.iter().flat_map(|it| [(bench, it.2.clone()), (&released, it.2.clone())]);
    let plans = (0..=SOURCES[1].1).map(|n| {
        format!("s{n},{} {},100gbit,100gbit\n", Family::V4.source(n), Family::V6.source(n))
    });
    let plans = format!("name,addresses,download,upload\n{}", String::from_iter(plans));
    with_programs(
        &Vec::from_iter(policies),
        |shaper| shaper.write("plans.csv", &plans),
        |programs| {
            let subjects = Vec::from_iter(&programs);
            let rows = Family::BOTH.into_iter().flat_map(|family| {
                let costs = Harness::new(bench).compare(&subjects, &family.frame(), SOURCES[1].1);
                Vec::from_iter(cases.iter().zip(costs.as_chunks().0).map(|(case, [cost, old])| {
                    let (name, old) = (case.1, beside_released(cost, old));
                    format!("{name}|{family}|{cost}|{}|{old}", cost.over(&costs[0]))
                }))
            });
            table(
                "Nanoseconds a packet among 1k sources, all passing unless overloaded",
                "policy|family|shaper|/ plain rule|released|/ released",
                rows,
            );
        },
    );
}

fn watching(bench: &Bench) {
    let pair = Pair::create();
    let mut shaper = bench.shaper(&pair.receiver);
    let (program, mut harness) =
        (shaper_program(&mut shaper, &rule(PER_SOURCE)), Harness::new(bench));
    let costs = in_turns(21, 2, |watched| {
        let commands = ["events", "stats --watch", "flows"].iter().filter(|_| watched == 1);
        let _watchers = Vec::from_iter(
            commands.map(|line| Process::spawn(shaper.command(line).stdout(Stdio::null()))),
        );
        harness.run(&program, &Frame::default(), SOURCES[1].1, 1 << 21)
    });
    let row = format!("{}|{}|{}", costs[0], costs[1], costs[1].over(&costs[0]));
    table(
        "Nanoseconds a packet, harness included",
        "unwatched|with events, stats and flows|ratio",
        [row],
    );
}
