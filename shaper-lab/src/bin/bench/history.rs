//! What the history costs. No traffic could keep so many subscribers busy, so their counters are written.

use std::{fs, os::unix::fs::MetadataExt};

use aya::maps::{Array, Map, MapData};
use shaper_lab::{clock::WallClock, net::Pair, shaper::Shaper};

use crate::{Bench, harness::source, median, seconds, table};

/// Of each kind of period.
const SAVES: u64 = 4;
const STEPS_KEPT: f64 = 300.0;
const DAYS_KEPT: f64 = 398.0;
const STEPS_A_DAY: u64 = 288;

pub fn size_and_cost(bench: &Bench) {
    let counts = bench.number("subscribers").map_or(vec![20_000, 200_000], |count| vec![count]);
    table(
        "The history, with every subscriber busy both ways. The full size is 300 steps and 398 days of the sizes measured.",
        "subscribers|CPU for a save, ms|% of a core|MB a step|MB a day|full size, MB|`usage NAME`, ms|`usage`, ms|`usage --month`, ms",
        counts.into_iter().map(|count| measure(bench, count as u32)),
    );
}

fn measure(bench: &Bench, count: u32) -> String {
    let pair = Pair::create();
    let mut shaper = bench.shaper(&pair.receiver);
    let rows = (0..count).map(|n| format!("customer-{n},{},100mbit,20mbit\n", source(n)));
    shaper
        .write("plans.csv", format!("name,addresses,download,upload\n{}", String::from_iter(rows)));
    shaper.write_policy("[[subscribers]]\nfile = 'plans.csv'");
    let clock = WallClock::new(&shaper, "2027-03-01 12:00:00");
    clock.start(&mut shaper, "--config policy.toml");

    let (mut steps_of_traffic, mut costs) = (0, Vec::new());
    let mut save = |steps: u64, then: String| {
        steps_of_traffic += steps;
        write_counters(&shaper, steps_of_traffic);
        let before = cpu_seconds(&shaper);
        clock.advance(&shaper, &then);
        costs.push(cpu_seconds(&shaper) - before);
        shaper.path("data/history.redb").metadata().unwrap().blocks() as f64 * 512.0 / 1e6
    };
    let mut growth = |steps, time: &dyn Fn(u64) -> String| {
        // A file takes two saves to reach the room that rewriting its pages needs.
        let sizes = Vec::from_iter((1..=3 + SAVES).map(|turn| save(steps, time(turn))));
        (sizes[sizes.len() - 1], (sizes[sizes.len() - 1] - sizes[2]) / SAVES as f64)
    };
    let (base, step) = growth(1, &|turn| format!("2027-03-01 12:{:02}:00", 5 * turn));
    // Each of these saves adds a day, and a step with the same rows.
    let day = growth(STEPS_A_DAY, &|turn| format!("2027-03-{:02} 12:00:00", 1 + turn)).1 / 2.0;

    let cpu = median(costs);
    let [one, all, month] = ["customer-7 --since 30d", "--since 30d", "--month 2027-03"]
        .map(|what| median((0..3).map(|_| seconds(|| shaper.ok(&format!("usage {what} --csv"))))));
    format!(
        "{count}|{:.0}|{:.3}|{step:.2}|{day:.2}|{:.0}|{:.0}|{:.0}|{:.0}",
        cpu * 1e3,
        cpu / 300.0 * 100.0,
        base + STEPS_KEPT * step + DAYS_KEPT * day,
        one * 1e3,
        all * 1e3,
        month * 1e3,
    )
}

/// As if each side had passed 1 to 5 Mbit/s for so many steps, and dropped a hundredth of that.
fn write_counters(shaper: &Shaper, steps: u64) {
    let mut random = fastrand::Rng::with_seed(1);
    let pins = (0..).map(|page| shaper.path(&format!("run/bpf/v2/counters-0-{page}")));
    for pin in pins.take_while(|pin| pin.exists()) {
        let map = Map::Array(MapData::from_pin(pin).unwrap());
        let mut lines = Array::<_, [u64; 8]>::try_from(map).unwrap();
        for slot in 0..lines.len() {
            let bytes = steps * random.u64(37_500_000..187_500_000);
            let line = [bytes / 1000, bytes, bytes / 100_000, bytes / 100, 0, 0, 0, 0];
            lines.set(slot, line, 0).unwrap();
        }
    }
}

/// Those of the thread that saves.
fn cpu_seconds(shaper: &Shaper) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", shaper.pid())).unwrap().flatten();
    let mut threads = threads.map(|thread| thread.path());
    let saver = threads.find(|it| fs::read(it.join("comm")).is_ok_and(|name| name == b"history\n"));
    let stat = fs::read_to_string(saver.unwrap().join("schedstat")).unwrap();
    stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}
