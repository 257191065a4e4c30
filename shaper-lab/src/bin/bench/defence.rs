//! What a forged flood costs the program, and bans.

use nix::sys::signal::SIGTERM;
use shaper_lab::{frame::Frame, net::Pair};

use crate::{
    Bench,
    harness::{Harness, shaper_program, source, with_programs},
    median, seconds, table,
};

/// It gives each source 100 packets a second, and the total 2,000.
fn policy(defend: bool) -> String {
    format!(
        "[[pool]]\nname = 'p'\nrate = '2000pps'\ndefend = {defend}
         [[rule]]\nname = 'a'\nper = 'src'\nrate = '100pps'\npool = 'p'"
    )
}

/// What a packet of a forged flood costs.
pub fn cost_of_a_flood(bench: &Bench) {
    let pool_only = |defend| policy(defend).replace("per = 'src'\nrate = '100pps'\n", "");
    let mut rows = Vec::new();
    for (name, [plain, defended]) in [
        ("a pool", [false, true].map(pool_only)),
        ("and a limit for each source", [false, true].map(policy)),
    ] {
        with_programs(
            bench,
            &[plain, defended],
            |_| {},
            |programs| {
                for family in bench.families() {
                    let (floor, costs) =
                        Harness::new(bench).over_the_floor(&programs, &family.frame(), u32::MAX);
                    let [plain, defended] = &costs[..] else { unreachable!() };
                    let ratios = [defended.over(plain), defended.over(&floor)].join("|");
                    rows.push(format!("{name}|{family}|{plain}|{defended}|{ratios}"));
                }
            },
        );
    }
    table(
        "Nanoseconds a packet of a forged flood",
        "policy|family|plain|`defend`|ratio|/ floor",
        rows,
    );
}

pub fn bans(bench: &Bench) {
    const BATCH: u32 = 100_000;
    let (pair, mut harness) = (Pair::create(), Harness::new(bench));
    let mut shaper = bench.shaper(&pair.receiver);
    let program = shaper_program(&mut shaper, "[[rule]]\nname = 'a'\nper = 'all'\nrate = '1gpps'");
    let (mut rows, mut from_file) = (Vec::new(), Vec::new());
    for batch in 0..10 {
        if batch == 0 || batch == 1 || batch == 9 {
            let packet = harness.compare(&[&program], &Frame::default(), u32::MAX).remove(0);
            let one = median((0..21).map(|_| {
                let took = seconds(|| {
                    shaper.request("POST", "/v1/bans", r#"{"addresses": ["192.0.2.9"]}"#)
                });
                shaper.ok("unban 192.0.2.9");
                took
            }));
            rows.push(format!("{}|{:.1} ms|{packet:.0} ns", batch * BATCH, one * 1e3));
        }
        shaper.write(
            "list",
            String::from_iter(
                (batch * BATCH..(batch + 1) * BATCH).map(|it| format!("{}\n", source(it))),
            ),
        );
        from_file.push(seconds(|| shaper.ok("ban --file list --for 1h --reason listed")));
    }
    table("Bans", "In force|One more, on the disk|A packet from a random source", rows);
    let memory = shaper.memory("VmRSS") as f64 / 1e6;
    let listing = seconds(|| shaper.ok("--json bans"));
    shaper.stop(SIGTERM);
    let start = seconds(|| shaper.start("--config policy.toml"));
    let rows = [
        format!("the first 100,000 from a file|{:.2} s", from_file[0]),
        format!("the last 100,000|{:.2} s", from_file[9]),
        format!("`bans --json`|{listing:.1} s"),
        format!("a start|{start:.1} s"),
        format!("the daemon's memory|{memory:.0} MB"),
    ];
    table("A million bans", "What|Takes", rows);
}
