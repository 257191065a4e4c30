//! What the daemon costs.

use std::{fs, process::Command, thread::sleep, time::Duration};

use serde_json::Value as Json;
use shaper_lab::{
    frame::Frame,
    net::{Pair, stdout_of},
};

use crate::{
    Bench,
    harness::{Harness, shaper_program},
    median, seconds, table,
};

/// The size of each BPF map, by its id.
pub fn map_sizes() -> Vec<(u64, u64)> {
    let maps = stdout_of(Command::new("bpftool").args(["--json", "map", "show"]).output().unwrap());
    let maps: Vec<Json> = serde_json::from_str(&maps).unwrap();
    maps.iter()
        .map(|map| (map["id"].as_u64().unwrap(), map["bytes_memlock"].as_u64().unwrap()))
        .collect()
}

pub fn bytes_in_maps_since(earlier: &[(u64, u64)]) -> f64 {
    map_sizes()
        .iter()
        .filter(|map| earlier.iter().all(|old| old.0 != map.0))
        .map(|map| map.1 as f64)
        .sum()
}

pub fn footprint(bench: &Bench) {
    const SLOTS: f64 = 262_144.0;
    const IDLE: Duration = Duration::from_secs(5);
    let (pair, maps) = (Pair::create(), map_sizes());
    let mut shaper = bench.shaper(&pair.receiver);
    shaper.start("eth0 --rate 1mbit");
    let cpu_ns = || {
        let threads = fs::read_dir(format!("/proc/{}/task", shaper.pid())).unwrap().flatten();
        let stats =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
    };
    let before = cpu_ns();
    sleep(IDLE);
    let busy = (cpu_ns() - before) / IDLE.as_nanos() as f64;

    let (mut resident, mut is_table) = (0.0, false);
    for line in fs::read_to_string(format!("/proc/{}/smaps", shaper.pid())).unwrap().lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["Rss:", kib, _] if !is_table => resident += kib.parse::<f64>().unwrap() * 1024.0,
            [first, ..] if !first.ends_with(':') => is_table = line.contains("bpf-map"),
            _ => {}
        }
    }
    let row = format!(
        "{:.0}|{:.1}|{:.3}",
        bytes_in_maps_since(&maps) / SLOTS,
        resident / 1e6,
        busy * 100.0
    );
    table(
        "An idle daemon with the default table",
        "kernel bytes a slot, all maps|resident MB, maps aside|% of a core",
        [row],
    );
}

pub fn heaviest_flows(bench: &Bench) {
    let pair = Pair::create();
    let mut shaper = bench.shaper(&pair.receiver);
    let program = shaper_program(
        &mut shaper,
        "[daemon]\nmax_flows = 2097152\n[[rule]]\nname = 'a'\nrate = '1/hour'",
    );
    Harness::new(bench).run(&program, &Frame::default(), u32::MAX, 1_100_000);
    let flows = 1_100_000
        - shaper.rule("a")["untracked"]["packets"].as_u64().unwrap()
        - shaper.json("stats")["evictions"].as_u64().unwrap();
    let time = median((0..9).map(|_| seconds(|| shaper.ok("flows --top 20"))));
    table("`shaper flows --top 20`", "live flows|ms", [format!("{flows}|{:.0}", time * 1000.0)]);
}
