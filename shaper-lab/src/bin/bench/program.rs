//! What the program costs by itself.

use std::{process::Stdio, sync::Barrier, thread};

use shaper_lab::{
    frame::{Frame, Tunnel},
    net::{Pair, Process},
    traffic::pin_to_cpu,
};

use crate::{
    Bench,
    harness::{Harness, PER_SOURCE, SOURCES, shaper_program, source, with_programs},
    in_turns, table,
};

const ALL_PASSING: &str = "per = 'src'\nrate = '1Gpps'";

fn beside_released(cost: f64, released: f64) -> String {
    format!("{released}|{:.2}", cost / released)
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
            let cases = SOURCES.into_iter().flat_map(|sources| {
                [("IPv4", Frame::default(), sources), ("IPv6", Frame::v6(), sources)]
            });
            let rows = cases.map(|(family, frame, (sources, mask))| {
                let subjects = Vec::from_iter([&floor, &textbook].into_iter().chain(&programs));
                let costs = harness.compare(&subjects, &frame, mask);
                let [floor, textbook, shaper, released, passing, released_passing] = costs[..]
                else {
                    unreachable!()
                };
                format!(
                    "{sources}|{family}|{floor}|{textbook}|{shaper}|{:.2}|{:.2}|{}|{passing}|{}",
                    shaper / floor,
                    shaper / textbook,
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
    let cases = [
        ("one bucket for all", "per = 'all'\nrate = '100pps'"),
        ("one flow", PER_SOURCE),
        ("one flow, all passing", "rate = '1Gpps'"),
    ];
    with_programs(
        &cases.map(|case| (bench, rule(case.1))),
        |_| {},
        |programs| {
            let mut harnesses = [Harness::new(bench), Harness::new(bench)];
            let rows = cases.iter().zip(&programs).map(|((name, _), program)| {
                let rates = in_turns(7, 2, |more| {
                    let start = &Barrier::new(1 + more);
                    thread::scope(|scope| {
                        let threads =
                            harnesses[..=more].iter_mut().enumerate().map(|(cpu, harness)| {
                                scope.spawn(move || {
                                    pin_to_cpu(cpu);
                                    start.wait();
                                    1000.0 / harness.run(program, &Frame::default(), 0, 1 << 23)
                                })
                            });
                        Vec::from_iter(threads)
                            .into_iter()
                            .map(|thread| thread.join().unwrap())
                            .sum()
                    })
                });
                format!("{name}|{:.1}|{:.1}|{:.2}", rates[0], rates[1], rates[1] / rates[0])
            });
            table(
                "Millions of packets a second, harness included",
                "flood on|one CPU|two CPUs|ratio",
                rows,
            );
        },
    );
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
        &[(&released, plain.clone()), (bench, plain), (bench, opening)],
        |_| {},
        |programs| {
            let rows = frames.map(|(name, tunnel)| {
                let frame =
                    Frame { inner: tunnel.map(|it| (it, Box::default())), ..Frame::default() };
                let costs = Harness::new(bench).compare(&Vec::from_iter(&programs), &frame, 0);
                let [released, off, on] = costs[..] else { unreachable!() };
                format!("{name}|{off}|{}|{on}|{:.2}", beside_released(off, released), on / off)
            });
            let headings = "frame|tunnels off|released|/ released|tunnels on|/ off";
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
    let tree = |rate: &str| {
        let pools = [("top", ""), ("middle", "parent = 'top'"), ("low", "parent = 'middle'")].map(
            |(name, parent)| format!("[[pool]]\nname = '{name}'\nrate = '{rate}'\n{parent}\n"),
        );
        pools.concat() + &rule("per = 'src'\nrate = '100gbit'\npool = 'low'")
    };
    let subscribers = || "[[subscribers]]\nfile = 'plans.csv'".to_owned();
    // Each with the nearest policy that the release can run.
    let cases = [
        ("plain rule", rule(ALL_PASSING), Some(rule(ALL_PASSING))),
        ("quota, and pool with fair = false", pooled("fair = false"), Some(pooled(""))),
        ("quota and fair pool", pooled(""), Some(pooled(""))),
        ("subscriber", subscribers(), Some(subscribers())),
        ("fair tree of three levels", tree("100gbit"), None),
        ("the same, overloaded", tree("1gbit"), None),
    ];
    let released = bench.released();
    let new = cases.iter().map(|case| (bench, case.1.clone()));
    let old = cases.iter().filter_map(|case| Some((&released, case.2.clone()?)));
    let plans = (0..=SOURCES[1].1).map(|n| format!("s{n},{},100gbit,100gbit\n", source(n)));
    let plans = format!("name,addresses,download,upload\n{}", String::from_iter(plans));
    with_programs(
        &Vec::from_iter(new.chain(old)),
        |shaper| shaper.write("plans.csv", &plans),
        |programs| {
            let subjects = Vec::from_iter(&programs);
            let costs = Harness::new(bench).compare(&subjects, &Frame::default(), SOURCES[1].1);
            let mut old = costs[cases.len()..].iter();
            let rows = cases.iter().zip(&costs).map(|((name, _, policy), &cost)| {
                let old = policy.as_ref().and_then(|_| old.next());
                let old = old.map_or("|".into(), |&old| beside_released(cost, old));
                format!("{name}|{cost}|{:.2}|{old}", cost / costs[0])
            });
            table(
                "Nanoseconds a packet among 1k sources, all passing but in the last row",
                "policy|shaper|/ plain rule|released|/ released",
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
    let row = format!("{}|{}|{:.2}", costs[0], costs[1], costs[1] / costs[0]);
    table(
        "Nanoseconds a packet, harness included",
        "unwatched|with events, stats and flows|ratio",
        [row],
    );
}
