//! What the program costs by itself.
//!
//! A miss of the CPU's cache costs about as much as all else, so most rows are a count of misses.
//!
//! - **A few sources.** The time goes to parsing the frame, and to finding the policy, the bucket
//!   and the counters. On a veth each round starts with a cold cache, and with 1k sources more than
//!   half of the time is the miss on the bucket.
//! - **64k and random sources.** A slot of the flow table takes 112 bytes: 64 for the bucket and
//!   its counters, and 48 for the key that `shaper flows` shows. The table outgrows the cache
//!   sooner than the textbook limiter's, which keeps neither. A slot with no key would save only
//!   7%.
//! - **TC.** A program that does nothing costs 45 to 92 ns there. That is about the whole gap
//!   between TC and XDP for a packet that passes.
//! - **Long lists.** A filter with one bit for each range of addresses turns most others away. A
//!   listed address costs a miss in a hash table, as it does in nftables' set. Bans have a filter
//!   too, and behind it the kernel's hash map. A filter that rules nothing out is skipped.
//! - **Many rules.** A flow that is known costs a second hash and three loads. A flood that varies
//!   a field that rules test pays for a search with each packet. While the cache of known flows
//!   mostly fails, few packets ask it. A last rule with no condition takes no part in the search.
//! - **Quotas and pools.** A packet asks all its limits before it is charged to any, so that a
//!   refused packet costs none of them anything. For pools that takes two calls, and each record
//!   that lies in a page takes two lookups.
//! - **Overloaded pools, and subscribers whose flows contend.** These work out fair shares and curb
//!   bursts, in slow steps of their own. Once a pool has refused a key, the packets of the same
//!   instant that are further ahead are refused at once. So a heavy overload costs less than a
//!   slight one.
//! - **`defend`.** Each packet looks its flow up in the table of connections. An unproven one also
//!   looks its source up in the table of sources, and a stranger's compares sixteen records to find
//!   a free one.
//! - **A forged SYN.** Sending any frame back takes a fifth of the time. In the program, about a
//!   third goes to misses in the tables of sources and connections, a seventh to the budget of
//!   challenges, and a ninth to rewriting the frame.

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
    samples::in_turns,
    table,
};

const ALL_PASSING: &str = "per = 'src'\nrate = '1Gpps'";

fn rule(fields: &str) -> String {
    format!("[[rule]]\nname = 'a'\n{fields}")
}

pub fn beside_baselines(bench: &Bench) {
    with_programs(
        bench,
        &[PER_SOURCE, ALL_PASSING].map(rule),
        |_| {},
        |programs| {
            let mut harness = Harness::new(bench);
            let [floor, textbook] = ["floor", "textbook"].map(|name| harness.baseline(name));
            let cases = SOURCES.into_iter().filter(|it| bench.wants("row", it.0));
            let cases = cases.flat_map(|it| bench.families().map(move |family| (it, family)));
            let rows = cases.map(|((sources, mask), family)| {
                let subjects = Vec::from_iter([&floor, &textbook].into_iter().chain(&programs));
                let costs = harness.compare(&subjects, &family.frame(), mask);
                let [floor, textbook, shaper, passing] = &costs[..] else { unreachable!() };
                let ratios = [shaper.over(floor), shaper.over(textbook)].join("|");
                format!("{sources}|{family}|{floor}|{textbook}|{shaper}|{ratios}|{passing}")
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
    let pooled =
        format!("[[pool]]\nname = 'p'\nrate = '1Gpps'\n{}", rule("rate = '1Gpps'\npool = 'p'"));
    // Each CPU has a port of its own, which only a bucket for each flow tells apart.
    let cases = [
        ("one bucket, dropping", rule("per = 'all'\nrate = '100pps'")),
        ("one bucket, passing", rule("per = 'all'\nrate = '1Gpps'")),
        ("one root pool, passing", pooled),
    ];
    let (mut harnesses, mut rows) = ([Harness::new(bench), Harness::new(bench)], Vec::new());
    for (name, policy) in cases {
        with_programs(
            bench,
            &[policy],
            |_| {},
            |programs| {
                for family in bench.families() {
                    let rates =
                        in_turns(5, 2, |turn| flood(&mut harnesses[..=turn], &programs[0], family));
                    let [one, two] = &rates[..] else { unreachable!() };
                    rows.push(format!("{name}|{family}|{one:.1}|{two:.1}|{}", two.over(one)));
                }
            },
        );
    }
    table(
        "Millions of packets a second, harness included",
        "flood on|family|one CPU|two CPUs|ratio",
        rows,
    );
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
    let plain = rule(ALL_PASSING);
    // Test runs come in on the loopback.
    let loopback =
        "[[interface]]\nname = 'lo'\ntunnels = ['vxlan', 'geneve', 'gre', 'ipip', 'gtp']";
    let opening = format!("{loopback}\n{plain}");
    let frames =
        [("plain UDP", None), ("VXLAN", Some(Tunnel::Vxlan)), ("GTP", Some(Tunnel::Gtp(1)))];
    with_programs(
        bench,
        &[plain, opening],
        |_| {},
        |programs| {
            let rows = frames.map(|(name, tunnel)| {
                let frame =
                    Frame { inner: tunnel.map(|it| (it, Box::default())), ..Frame::default() };
                let (floor, costs) = Harness::new(bench).over_the_floor(&programs, &frame, 0);
                let [off, on] = &costs[..] else { unreachable!() };
                format!("{name}|{off}|{on}|{}|{}", on.over(off), on.over(&floor))
            });
            table(
                "Nanoseconds a packet of one flow, all passing",
                "frame|tunnels off|tunnels on|/ off|/ floor",
                rows,
            );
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
        ("swamped", "the same, at a tenth of that rate", tree_of_three("100mbit")),
    ];
    let cases =
        Vec::from_iter(cases.iter().filter(|it| it.0 == "plain" || bench.wants("row", it.0)));
    let policies = cases.iter().map(|it| it.2.clone());
    let plans = (0..=SOURCES[1].1).map(|n| {
        format!("s{n},{} {},100gbit,100gbit\n", Family::V4.source(n), Family::V6.source(n))
    });
    let plans = format!("name,addresses,download,upload\n{}", String::from_iter(plans));
    with_programs(
        bench,
        &Vec::from_iter(policies),
        |shaper| shaper.write("plans.csv", &plans),
        |programs| {
            let rows = bench.families().flat_map(|family| {
                let (floor, costs) =
                    Harness::new(bench).over_the_floor(&programs, &family.frame(), SOURCES[1].1);
                Vec::from_iter(cases.iter().zip(&costs).map(|(case, cost)| {
                    format!(
                        "{}|{family}|{cost}|{}|{}",
                        case.1,
                        cost.over(&costs[0]),
                        cost.over(&floor)
                    )
                }))
            });
            table(
                "Nanoseconds a packet among 1k sources, all passing unless overloaded",
                "policy|family|shaper|/ plain rule|/ floor",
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
