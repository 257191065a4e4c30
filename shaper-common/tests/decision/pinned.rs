//! Random policies under random traffic, held against the verdicts in `pinned.txt`.
//!
//! A change that is meant to alter verdicts rewrites that file: run this test with `UPDATE=1`.

use std::{collections::BTreeMap, fmt::Write, fs, iter};

use fastrand::Rng;
use shaper_lab::frame::Frame;
use shaper_policy::{Policy, fixtures::check};
use xxhash_rust::xxh3::xxh3_64;

use super::rig::{Engine, Rig, SECOND};

const SEEDS: u64 = 240;
const PACKETS: usize = 4000;
const SUBSCRIBERS: u32 = 3;

/// Each of `lines` with its chance in percent, and with one of its values.
fn keys(random: &mut Rng, lines: &[(u32, &str, &str)]) -> String {
    let line = |(percent, key, values): &(u32, &str, &str)| {
        let value = random.choice(Vec::from_iter(values.split(' '))).unwrap();
        (random.u32(..100) < *percent).then(|| format!("{key} = {value}\n"))
    };
    lines.iter().filter_map(line).collect()
}

/// What rules and subscribers have alike.
fn limits(random: &mut Rng, pools: u32) -> String {
    let mut text = keys(
        random,
        &[
            (20, "action", "'delay'"),
            (30, "capacity", "'40ms' '300ms' '2s'"),
            (35, "fair", "true true false"),
            (8, "observe", "true"),
            (8, "ecn", "true"),
            (6, "early_drop", "true"),
            (10, "packet_rate", "'150pps'"),
            (10, "overhead", "24"),
        ],
    );
    if random.u32(..4) == 0 {
        let quota = "'100kB/2s' '150packets/3s' '1TB/7d'";
        text += &keys(random, &[(100, "quota", quota), (50, "quota_then", "'300kbit'")]);
    }
    if pools > 0 && random.u32(..4) != 0 {
        text += &format!("pool = 'p{}'\n", random.u32(..pools));
        let shares =
            [(40, "priority", "0 20 90"), (25, "weight", "3"), (20, "min_rate", "'400kbit'")];
        text += &keys(random, &shares);
    }
    text
}

fn policy(random: &mut Rng) -> Option<Policy> {
    let (mut text, pools) = (String::from("[daemon]\nmax_flows = 16384\n"), random.u32(..4));
    for pool in 0..pools {
        writeln!(text, "[[pool]]\nname = 'p{pool}'").unwrap();
        if pool > 0 && random.u32(..4) != 0 {
            writeln!(text, "parent = 'p{}'", random.u32(..pool)).unwrap();
        }
        let pool = [
            (100, "rate", "'1500kbit' '4mbit' '12mbit' '1gbit'"),
            (20, "fair", "false"),
            (20, "capacity", "'60ms' '1s'"),
            (15, "defend", "true"),
        ];
        text += &keys(random, &pool);
    }
    for rule in 0..random.u32(1..4) {
        writeln!(text, "[[rule]]\nname = 'r{rule}'\ndirection = 'both'").unwrap();
        if rule == 2 && random.bool() {
            text += &keys(random, &[(100, "dport", "3"), (100, "action", "'pass' 'drop'")]);
            continue;
        }
        // A rule with no port also meets fragments and DHCP.
        let rule = [
            (60, "dport", &*(rule + 1).to_string()),
            (100, "src", "['10.0.0.0/8','2001:db8::/32']"),
            (85, "rate", "'500kbit' '2mbit' '20mbit' '200pps'"),
            (100, "per", "'all' 'all' 'src' 'src' 'flow'"),
            (8, "ban_after", "'40/2s'"),
        ];
        text += &(keys(random, &rule) + &limits(random, pools));
    }
    text += &format!("[[subscribers]]\nfile = 'plans'\n{}", limits(random, pools));
    let plans = (0..SUBSCRIBERS).map(|it| format!("s{it},100.64.0.{it},{}mbit,1mbit\n", 1 + it));
    let plans =
        String::from_iter(iter::once("name,addresses,download,upload\n".into()).chain(plans));
    Some(check(&text, &[("plans", &plans)]).ok()?.0)
}

/// A sender of one flow, or of one packet from each of many sources.
fn sender(random: &mut Rng) -> impl FnMut(&mut Rng) -> (Vec<u8>, bool) + use<> {
    let subscriber = format!("100.64.0.{}", random.u32(..SUBSCRIBERS));
    let kind = random.u32(..10);
    let frame = match kind {
        0 | 1 => Frame::between("192.0.2.1", &subscriber),
        2 | 3 => Frame::between(&subscriber, "192.0.2.1"),
        4 => Frame::v6(),
        _ => Frame::from_source(random.u32(..3)),
    };
    let (sport, dport) =
        if random.u32(..20) == 0 { (68, 67) } else { (random.u16(9..12), random.u16(1..4)) };
    let frame =
        Frame { sport, dport, ecn: 2 * random.u8(..2), ..frame.sized(random.usize(80..1500)) };
    let (egress, is_fragmented) = (random.u32(..5) == 0, kind == 8);
    move |random| {
        let src = if kind == 9 { Frame::from_source(random.u32(..5000)).src } else { frame.src };
        let later_fragment = is_fragmented && random.bool();
        let mut bytes = Frame { src, later_fragment, ..frame.clone() }.bytes();
        if is_fragmented {
            const MORE_FRAGMENTS: u8 = 0x20;
            bytes[frame.ip_offset() + 5] = random.u8(..4);
            bytes[frame.ip_offset() + 6] |= MORE_FRAGMENTS;
        }
        (bytes, egress)
    }
}

/// What became of one packet.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Outcome {
    passed: bool,
    marked: bool,
    departure_ns: u64,
}

/// Gives the outcome of each packet, and the drops by reason.
fn trial(engine: Engine, seed: u64) -> (Vec<Outcome>, BTreeMap<String, u64>) {
    let random = &mut Rng::with_seed(seed);
    let policy = iter::repeat_with(|| policy(random)).take(1000).flatten().next().unwrap();
    let mut rig = Rig::with(engine, policy);
    rig.fit(rig.view.features());
    let mut senders = Vec::from_iter((0..8).map(|_| sender(random)));
    let (mut outcomes, mut longest_gap, mut active) = (Vec::new(), 0, 0);
    rig.ns = SECOND;
    for packet in 0..PACKETS {
        if packet % 400 == 0 {
            longest_gap = random.choice([200_000, 1_000_000, 4_000_000, 30_000_000]).unwrap();
            active = random.usize(1..=senders.len());
            senders.rotate_left(random.usize(..2));
        }
        let (frame, egress) = senders[random.usize(..active).min(random.usize(..active))](random);
        (rig.egress, rig.ns) = (egress, rig.ns + random.u64(1..longest_gap));
        let passed = rig.passes(&frame);
        let departure_ns = if passed { rig.departure_ns } else { 0 };
        outcomes.push(Outcome { passed, marked: passed && rig.sent != frame, departure_ns });
    }
    let (stats, mut counts) = (rig.stats(), BTreeMap::new());
    let rules = stats.rules.iter().map(|rule| &rule.total);
    let others =
        rules.clone().flat_map(|it| [("would_drop", it.would_drop), ("marked", it.marked)]);
    let others = others.chain([("exempt", stats.exempt), ("banned", stats.banned)]);
    let reasons = rules.flat_map(|it| &it.reasons).map(|(name, packets)| (&**name, *packets));
    for (name, packets) in reasons.chain(others.map(|(name, count)| (name, count.packets))) {
        *counts.entry(name.into()).or_default() += packets;
    }
    counts.retain(|_, packets| *packets != 0);
    (outcomes, counts)
}

#[test]
fn the_verdicts_are_those_on_record() {
    let lines = (0..SEEDS).map(|seed| {
        let (outcomes, counts) = trial(Engine::Core, seed);
        let words =
            outcomes.iter().flat_map(|it| [it.passed.into(), it.marked.into(), it.departure_ns]);
        let digest = xxh3_64(&Vec::from_iter(words.flat_map(u64::to_le_bytes)));
        let counts = counts.iter().map(|(name, packets)| format!(" {name}={packets}"));
        format!("{seed} {digest:016x}{}\n", String::from_iter(counts))
    });
    let (now, path) = (String::from_iter(lines), "tests/decision/pinned.txt");
    if std::env::var_os("UPDATE").is_some() {
        fs::write(path, &now).unwrap();
    }
    let held = fs::read_to_string(path).unwrap();
    let changed =
        Vec::from_iter(iter::zip(held.lines(), now.lines()).filter(|(old, new)| old != new));
    assert!(now == held, "{} trials have changed: {changed:#?}", changed.len());
    for kind in [
        "overflow",
        "denied",
        "early",
        "pool",
        "shed",
        "quota_spent",
        "marked",
        "would_drop",
        "exempt",
        "banned",
    ] {
        assert!(now.contains(&format!(" {kind}=")), "no trial has any {kind}");
    }
}

/// Each policy gets programs with just its own features.
fn the_bytecode_agrees_with_the_core(engine: Engine) {
    for seed in (0..SEEDS).step_by(6) {
        let [(outcomes, counts), (expected, expected_counts)] =
            [engine, Engine::Core].map(|it| trial(it, seed));
        for (packet, (outcome, expected)) in iter::zip(outcomes, expected).enumerate() {
            let is_on_time = outcome.departure_ns == expected.departure_ns || engine == Engine::Xdp;
            assert!(
                is_on_time
                    && (outcome.passed, outcome.marked) == (expected.passed, expected.marked),
                "packet {packet} of trial {seed}: {outcome:?}, and not {expected:?}"
            );
        }
        assert_eq!(counts, expected_counts, "trial {seed}");
    }
}

/// The bridge's way is TC in both directions.
#[test]
#[ignore = "needs root"]
fn a_bypass_gives_the_verdicts_of_the_bridge() {
    for seed in (1..SEEDS).step_by(12) {
        assert!(trial(Engine::Bypass, seed) == trial(Engine::Tc, seed), "trial {seed}");
    }
}

on_both_hooks!(native: the_bytecode_agrees_with_the_core);
