//! Floods and bans.

use std::time::{Duration, Instant};

use nix::sys::signal::SIGTERM;
use serde_json::Value as Json;
use shaper_lab::{
    attack::{Attack, Kind},
    frame::Frame,
    net::Pair,
};

use crate::{
    Bench,
    harness::{Family, Harness, shaper_program, source, with_programs},
    median,
    program::beside_released,
    seconds, table,
};

const POOL: f64 = 2000.0;
const BURST: f64 = POOL / 4.0;
const LIMITERS: [&str; 3] = ["defend", "plain", "nftables"];

/// All give each source 100 packets a second, and the total [`POOL`].
fn policy(defend: bool) -> String {
    format!(
        "[[pool]]\nname = 'p'\nrate = '{POOL}pps'\ndefend = {defend}
         [[rule]]\nname = 'a'\nper = 'src'\nrate = '100pps'\npool = 'p'"
    )
}

fn nftables(limits: bool) -> String {
    let set = |name, kind| {
        format!("set {name} {{ type {kind}; size 262144; flags dynamic, timeout; timeout 2s; }}")
    };
    let rules = format!(
        "update @v4 {{ ip saddr limit rate over 100/second burst 25 packets }} drop
         update @v6 {{ ip6 saddr limit rate over 100/second burst 25 packets }} drop
         limit rate over {POOL}/second burst {BURST} packets drop"
    );
    format!(
        "table inet t {{\n{}\n{}\ncounter passed {{}}\nchain c {{ type filter hook prerouting priority -400;\n{}\ncounter name passed\n}}\n}}",
        set("v4", "ipv4_addr"),
        set("v6", "ipv6_addr"),
        if limits { &rules } else { "" }
    )
}

pub fn floods(bench: &Bench) {
    let mut rows = Vec::new();
    for (kind, is_v6) in Kind::ALL.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let name = format!("{kind:?}-v{}", if is_v6 { 6 } else { 4 }).to_lowercase();
        for limiter in LIMITERS
            .into_iter()
            .filter(|it| bench.wants("limiter", it) && bench.wants("row", &name))
        {
            let pair = Pair::create();
            let mut shaper = bench.shaper(&pair.receiver);
            shaper.write("rules.nft", nftables(limiter == "nftables"));
            pair.receiver.run(&format!("nft -f {}", shaper.path("rules.nft").display()));
            if limiter != "nftables" {
                shaper.start_with(&policy(limiter == "defend"));
            }
            let passed = || {
                let counter: Json =
                    serde_json::from_str(&pair.receiver.run("nft -j list counter inet t passed"))
                        .unwrap();
                counter["nftables"][1]["counter"]["packets"].as_f64().unwrap()
            };
            let attack = Attack {
                kind,
                is_v6,
                packets_per_second: 50.0 * POOL,
                calm: Duration::from_secs(5),
            };
            let (outcome, used) = std::thread::scope(|scope| {
                let used = scope.spawn(|| {
                    std::thread::sleep(attack.calm - Duration::from_millis(200));
                    let (start, before) = (Instant::now(), passed());
                    std::thread::sleep(Attack::LASTS);
                    (passed() - before) / (BURST + POOL * start.elapsed().as_secs_f64())
                });
                (attack.run(&pair), used.join().unwrap())
            });
            let [clients, joiners, connected, used] =
                [outcome.clients_lost, outcome.joiners_lost, outcome.connected, used]
                    .map(|it| format!("{:.1}%", 100.0 * it));
            rows.push(format!(
                "{name}|{:.0}x|{limiter}|{clients}|{joiners}|{connected}|{used}",
                outcome.packets_per_second / POOL
            ));
        }
    }
    table(
        "Clients under a flood",
        "Flood|Over the pool|Limiter|Clients lose|Joiners lose|Connect in 3 s|Of the pool's bound",
        rows,
    );
}

/// What a packet of a forged flood costs.
pub fn cost_of_a_flood(bench: &Bench) {
    let pool_only = |defend| policy(defend).replace("per = 'src'\nrate = '100pps'\n", "");
    let (released, mut rows) = (bench.released(), Vec::new());
    for (name, [plain, defended]) in [
        ("a pool", [false, true].map(pool_only)),
        ("and a limit for each source", [false, true].map(policy)),
    ] {
        with_programs(
            &[(bench, plain), (bench, defended.clone()), (&released, defended)],
            |_| {},
            |programs| {
                for family in Family::BOTH {
                    let costs = Harness::new(bench).compare(
                        &Vec::from_iter(&programs),
                        &family.frame(),
                        u32::MAX,
                    );
                    let [plain, defended, old] = &costs[..] else { unreachable!() };
                    let (ratio, old) = (defended.over(plain), beside_released(defended, old));
                    rows.push(format!("{name}|{family}|{plain}|{defended}|{ratio}|{old}"));
                }
            },
        );
    }
    table(
        "Nanoseconds a packet of a forged flood",
        "policy|family|plain|`defend`|ratio|released|/ released",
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
