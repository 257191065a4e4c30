//! Large policies and captures.

use std::{fs, io, process::Stdio};

use nix::sys::signal::SIGTERM;
use shaper_lab::{
    capture,
    frame::Frame,
    net::{Namespace, Pair, Process},
};

use crate::{
    Bench,
    daemon::{bytes_in_maps_since, map_sizes},
    harness::{Family, Harness, PER_SOURCE, SOURCES, source, with_programs},
    median, seconds, table,
};

const SUBSCRIBERS: &str = "[[subscribers]]\nfile = 'plans.csv'";
const DROP_LIST: &str = "[[rule]]\nname = 'listed'\nsrc_file = 'list'\naction = 'drop'";

/// Of five kinds, in random order. The first thousand sources each match one.
fn rules(count: u32) -> String {
    let mut numbers = Vec::from_iter(0..count);
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    let rules = numbers.into_iter().map(|number| {
        let (address, address6, port) =
            (source(number), Family::V6.source(number), 10_000 + number);
        let conditions = match if number < 1024 { number % 2 } else { number % 5 } {
            0 => format!("src = ['{address}/24', '{address6}/56']"),
            1 => format!("src = ['{address}', '{address6}']\nproto = 'udp'\ndport = '4000-{port}'"),
            2 => format!("proto = 'tcp'\nport = {port}"),
            3 => format!("addr = '2001:db9:{number:x}::/48'\ndscp = {}", number % 64),
            _ => format!("dst = '{address}/28'\nvlan = {}", number % 4096),
        };
        format!("[[rule]]\nname = 'r{number}'\n{conditions}\n{PER_SOURCE}\n")
    });
    rules.collect()
}

fn plans(count: u32) -> String {
    let row = |n: u32| {
        let [v4, v6] = Family::BOTH.map(|family| family.source(n));
        let v6 = v6.to_string();
        format!("customer-{n},{v4} {}/64,{}mbit,80kbit\n", v6.trim_end_matches('1'), 10 + n % 20)
    };
    ["name,addresses,download,upload\n".into()].into_iter().chain((0..count).map(row)).collect()
}

/// None of the first thousand sources is in it.
fn list(count: u32) -> String {
    let sources = (1 << 16..).take(count as usize);
    sources.flat_map(|n| Family::BOTH.map(|family| format!("{}\n", family.source(n)))).collect()
}

pub fn cost_of_a_packet(bench: &Bench) {
    let one_rule = format!("[[rule]]\nname = 'a'\n{PER_SOURCE}");
    let cases = [
        ("one", "one rule", one_rule.clone()),
        ("rules", "10,000 rules", rules(10_000)),
        ("last", "the same, and that one rule last", rules(10_000) + &one_rule),
        ("list", "a list of 100,000, and that one rule last", format!("{DROP_LIST}\n{one_rule}")),
        ("subscribers", "100,000 subscribers", format!("{SUBSCRIBERS}\ncapacity = '2500B'")),
    ];
    let cases = Vec::from_iter(cases.iter().filter(|it| it.0 == "one" || bench.wants("row", it.0)));
    let policies = cases.iter().map(|it| it.2.clone());
    with_programs(
        bench,
        &Vec::from_iter(policies),
        |shaper| {
            shaper.write("plans.csv", plans(100_000));
            shaper.write("list", list(100_000));
        },
        |programs| {
            let (mut harness, mut rows) = (Harness::new(bench), Vec::new());
            for (sources, mask) in [SOURCES[1], SOURCES[3]] {
                for family in Family::BOTH {
                    let (floor, costs) = harness.over_the_floor(&programs, &family.frame(), mask);
                    rows.extend(cases.iter().zip(&costs).map(|((_, name, _), cost)| {
                        format!(
                            "{sources}|{family}|{name}|{cost}|{}|{}",
                            cost.over(&costs[0]),
                            cost.over(&floor)
                        )
                    }));
                }
            }
            let headings = "sources|family|policy|shaper|/ one rule|/ floor";
            table("Nanoseconds a packet under large policies", headings, rows);
        },
    );
}

pub fn loading_and_changing(bench: &Bench) {
    let cases = [
        ("10,000 rules", rules(10_000), "r7"),
        ("100,000 subscribers", SUBSCRIBERS.into(), "customer-7"),
    ];
    let rows = cases.map(|(name, policy, changed)| {
        let runs = Vec::from_iter((0..7).map(|_| load_and_change(bench, &policy, changed)));
        let figures = (0..runs[0].len())
            .map(|figure| format!("|{:.0}", median(runs.iter().map(|it| it[figure]))));
        name.to_owned() + &String::from_iter(figures)
    });
    table(
        "Loading and changing",
        "policy|check, ms|start, ms|set, ms|peak resident MB|maps, MB",
        rows,
    );
    if bench.wants("row", "report") {
        reporting(bench);
        stopping(bench);
    }
}

fn load_and_change(bench: &Bench, policy: &str, changed: &str) -> [f64; 5] {
    let (pair, maps) = (Pair::create(), map_sizes());
    let mut shaper = bench.shaper(&pair.receiver);
    shaper.write("plans.csv", plans(100_000));
    shaper.write_policy(policy);
    let check = seconds(|| shaper.ok("check policy.toml"));
    let start = seconds(|| shaper.start("--config policy.toml"));
    let (peak, kernel) = (shaper.memory("VmHWM") as f64, bytes_in_maps_since(&maps));
    let set = |round| seconds(|| shaper.ok(&format!("set {changed} --rate {round}kpps")));
    [check * 1e3, start * 1e3, median((1..8).map(set)) * 1e3, peak / 1e6, kernel / 1e6]
}

fn reporting(bench: &Bench) {
    const COUNT: u32 = 500_000;
    let pair = Pair::create();
    let mut shaper = bench.shaper(&pair.receiver);
    shaper.write("plans.csv", plans(COUNT));
    shaper.start_with(SUBSCRIBERS);
    // Starts the peak afresh, so that it is not that of reading the policy.
    fs::write(format!("/proc/{}/clear_refs", shaper.pid()), "5").unwrap();
    let (idle, mut bytes, mut client) = (shaper.memory("VmRSS"), 0, 0);
    let time = median((0..3).map(|_| {
        seconds(|| {
            // With --watch it is still there to be asked for its peak.
            let mut command = shaper.command("stats --json --watch --interval 1h");
            let mut stats = Process::spawn(command.stdout(Stdio::piped()));
            let mut output = io::BufReader::with_capacity(1 << 16, stats.0.stdout.take().unwrap());
            bytes = io::BufRead::skip_until(&mut output, b'\n').unwrap();
            client = client.max(peak_memory(&stats));
        })
    }));
    let megabytes = [bytes as u64, client, idle, shaper.memory("VmHWM")];
    table(
        "`shaper stats --json`",
        "subscribers|s|JSON, MB|client's peak, MB|daemon before, MB|daemon's peak, MB",
        [format!(
            "{COUNT}|{time:.1}|{}",
            megabytes.map(|it| (it / 1_000_000).to_string()).join("|")
        )],
    );
}

fn peak_memory(process: &Process) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<u64>().unwrap() * 1024
}

fn stopping(bench: &Bench) {
    const COUNT: u32 = 600;
    let namespace = Namespace::create();
    let pairs =
        (0..COUNT / 2).map(|n| format!("link add port{n}a up type veth peer name port{n}b;"));
    namespace.ip(&String::from_iter(pairs));
    let rows = ["xdp", "tc"].map(|hook| {
        let mut shaper = bench.shaper(&namespace);
        let start = seconds(|| shaper.start(&format!("port* --hook {hook} --rate 1mbit")));
        let stop = seconds(|| assert!(shaper.stop(SIGTERM).success()));
        format!("{COUNT}|{hook}|{start:.1}|{stop:.1}")
    });
    table("Starting and stopping", "interfaces|hook|start, s|stop, s", rows);
}

pub fn simulating(bench: &Bench) {
    const PACKETS: u32 = 4_000_000;
    let namespace = Namespace::create();
    let shaper = bench.shaper(&namespace);
    let packets = (0..PACKETS).map(|number| {
        (
            u64::from(number) * 1000,
            Frame { src: source(number % 10_000).into(), ..Frame::default() }.bytes(),
        )
    });
    shaper.write("capture", capture::pcap(capture::ETHERNET, 64, packets));
    let time =
        median((0..5).map(|_| seconds(|| shaper.ok("simulate capture --dport 5000 --rate 50pps"))));
    table(
        "`shaper simulate` on 10,000 flows",
        "packets|millions a second",
        [format!("{PACKETS}|{:.1}", f64::from(PACKETS) / time / 1e6)],
    );
}
