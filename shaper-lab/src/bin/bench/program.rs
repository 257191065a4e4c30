//! What the program costs by itself.

use std::{process::Stdio, sync::Barrier, thread};

use shaper_lab::{
    frame::Frame,
    net::{Pair, Process},
    traffic::pin_to_cpu,
};

use crate::{
    Bench,
    harness::{Harness, PER_SOURCE, SOURCES, shaper_program, with_programs},
    in_turns, table,
};

fn rule(fields: &str) -> String {
    format!("[[rule]]\nname = 'a'\n{fields}")
}

pub fn beside_baselines(bench: &Bench) {
    let policies = [rule(PER_SOURCE), rule("per = 'src'\nrate = '1Gpps'")];
    with_programs(
        bench,
        &policies,
        |_| {},
        |programs| {
            let mut harness = Harness::new(bench);
            let [floor, textbook] = ["floor", "textbook"].map(|name| harness.baseline(name));
            let cases = SOURCES.into_iter().flat_map(|sources| {
                [("IPv4", Frame::default(), sources), ("IPv6", Frame::v6(), sources)]
            });
            let rows = cases.map(|(family, frame, (sources, mask))| {
                let costs =
                    harness.compare(&[&floor, &textbook, &programs[0], &programs[1]], &frame, mask);
                let [floor, textbook, shaper, passing] = costs[..] else { unreachable!() };
                format!(
                    "{sources}|{family}|{floor}|{textbook}|{shaper}|{:.2}|{:.2}|{passing}",
                    shaper / floor,
                    shaper / textbook
                )
            });
            table(
                "Nanoseconds a packet, net of an empty program",
                "sources|family|floor|textbook|shaper|/ floor|/ textbook|shaper, all passing",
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
        bench,
        &cases.map(|case| rule(case.1)),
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

pub fn stages_and_watching(bench: &Bench) {
    let staged = format!(
        "[[pool]]\nname = 'p'\nrate = '1Gpps'\n{}\npool = 'p'\nquota = '100TB/month'",
        rule("per = 'src'\nrate = '1Gpps'")
    );
    let policies = [rule("per = 'src'\nrate = '1Gpps'"), staged];
    with_programs(
        bench,
        &policies,
        |_| {},
        |programs| {
            let costs = Harness::new(bench).compare(
                &[&programs[0], &programs[1]],
                &Frame::default(),
                SOURCES[1].1,
            );
            let row = format!("{}|{}|{:.2}", costs[0], costs[1], costs[1] / costs[0]);
            table(
                "Nanoseconds a packet among 1k sources, all passing",
                "plain rule|with pool and quota|ratio",
                [row],
            );
        },
    );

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
