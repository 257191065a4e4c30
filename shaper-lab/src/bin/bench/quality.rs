//! How exactly round trips and resends are measured, what that costs, and how often `show` is right.

use std::{thread, time::Duration};

use aya::programs::ProgramFd;
use shaper_lab::{
    frame::{Frame, Segment},
    isp::{self, Isp},
    net::Pair,
    traffic::Wire,
    trouble::{self, Trouble},
};

use crate::{
    Bench,
    harness::{Family, Harness, with_programs},
    median,
    samples::in_turns,
    seconds, table,
};

const SETTLING: Duration = Duration::from_secs(5);

pub fn all(bench: &Bench) {
    type Row = (&'static str, fn(&Bench));
    let rows: [Row; 5] = [
        ("rtt", round_trips),
        ("loss", resends),
        ("causes", causes),
        ("cost", cost),
        ("worst", worst),
    ];
    rows.into_iter().filter(|it| bench.wants("row", it.0)).for_each(|it| it.1(bench));
}

/// Runs a few at a time, since each mostly waits.
fn side_by_side<T: Sync>(cases: &[T], run: impl Fn(&T) -> String + Sync) -> Vec<String> {
    let of_chunk = |cases: &[T]| {
        thread::scope(|scope| {
            let threads = Vec::from_iter(cases.iter().map(|it| scope.spawn(|| run(it))));
            Vec::from_iter(threads.into_iter().map(|it| it.join().unwrap()))
        })
    };
    cases.chunks(4).flat_map(of_chunk).collect()
}

fn round_trips(bench: &Bench) {
    let ways = [("", true), ("", false), ("observe = true", true)];
    let delays = [[2, 300], [20, 20], [80, 2], [300, 80]];
    let cases = Vec::from_iter(delays.into_iter().flat_map(|it| ways.map(|way| (it, way))));
    let rows = side_by_side(&cases, |&([near, far], (keys, has_timestamps))| {
        let path = trouble::path_with([near, far]);
        path.clients.sysctl("net.ipv4.tcp_timestamps", &u8::from(has_timestamps).to_string());
        let shaper = trouble::start(&bench.shaper, &path, keys);
        let _download = trouble::connect(&path, 0).download();
        thread::sleep(SETTLING);
        let rtt = &shaper.json("show ann")["rtt"];
        let medians = ["near", "far"].map(|it| rtt[it]["p50_ms"].to_string());
        format!("{has_timestamps}|{}|{near}|{}|{far}|{}", !keys.is_empty(), medians[0], medians[1])
    });
    let headings = "timestamps|observe|near|measured|far|measured";
    table("The median round trips of a download, beside the path's delays, in ms", headings, rows);
}

fn resends(bench: &Bench) {
    let cases = ["none", "near", "far", "shaper"];
    let rows = side_by_side(&cases, |case| {
        let path = trouble::path();
        let shaper = trouble::start(&bench.shaper, &path, "");
        match *case {
            "near" => trouble::lose(&path.access, 2),
            "far" => trouble::lose(&path.router, 2),
            "shaper" => drop(shaper.ok("set ann --no-clamp-window --download 5mbit")),
            _ => {}
        }
        let download = trouble::connect(&path, 0).download();
        thread::sleep(2 * SETTLING);
        let (usage, own) = (shaper.json("usage ann"), download.share_resent());
        let shares = &usage["accounts"][0]["retransmits"]["download"];
        let shares = ["share", "by_shaper", "lost_near", "lost_far", "reordered"]
            .map(|it| shares[it].as_f64().unwrap());
        let percent =
            Vec::from_iter([own].into_iter().chain(shares).map(|it| format!("{:.2}", 100.0 * it)));
        format!("{case}|{}", percent.join("|"))
    });
    let headings =
        "who loses packets|by the sender's count|measured|by shaper|lost near|lost far|reordered";
    table("The segments of a download that were resent, in percent", headings, rows);
}

fn causes(bench: &Bench) {
    const LOOKS: usize = 20;
    let senders = ["cubic", "bbr"].into_iter().filter(|it| bench.wants("cc", it));
    let cases = Vec::from_iter(senders.flat_map(|sender| Trouble::ALL.map(|it| (it, sender))));
    let rows = side_by_side(&cases, |(trouble, congestion)| {
        let path = trouble.path(congestion);
        let shaper = trouble::start(&bench.shaper, &path, "");
        let _downloads = trouble.stage(&path, &shaper);
        thread::sleep(SETTLING);
        let looks = Vec::from_iter((0..LOOKS).map(|_| shaper.json("show ann")));
        let right = looks.iter().filter(|it| it["held_by"] == trouble.cause()).count();
        let shown = looks.iter().find(|it| it["held_by"] != trouble.cause()).unwrap_or(&looks[0]);
        format!("{trouble:?}|{congestion}|{right}|{}", shown["answer"].as_str().unwrap())
    });
    let headings = "cause|sender|right|a wrong answer, or else the first";
    table(&format!("What `show` says in {LOOKS} looks"), headings, rows);
}

/// The three segments, of which the first and the last come from `client`.
fn handshake(client: &Frame) -> [Vec<u8>; 3] {
    let offer = Segment { window: u16::MAX, options: Segment::offer(7), ..Segment::default() };
    let answer = Segment { flags: Segment::SYN | Segment::ACK, acknowledged: 1, ..offer.clone() };
    [
        client.carrying(&Segment { flags: Segment::SYN, ..offer }),
        client.reversed().carrying(&answer),
        client.carrying(&segment(0)),
    ]
}

fn segment(payload: usize) -> Segment {
    let options = Segment::timestamps(1, 1);
    Segment {
        flags: Segment::ACK,
        sequence: 1,
        acknowledged: 1,
        window: u16::MAX,
        options,
        payload,
    }
}

fn cost(bench: &Bench) {
    const PAYLOAD: u32 = 100;
    let kinds = [("clamped", ""), ("not clamped", "clamp_window = false")];
    let policy = |keys: &str, measure: bool| {
        let rule = "[[rule]]\nname = 'a'\nper = 'all'\nrate = '400gbit'";
        format!("{rule}\n{keys}\nmeasure = {measure}")
    };
    let policies = kinds.map(|it| [policy(it.1, false), policy(it.1, true)]);
    with_programs(
        bench,
        policies.as_flattened(),
        |_| {},
        |programs| {
            let (mut harness, mut rows) = (Harness::new(bench), Vec::new());
            let empty = harness.baseline("empty");
            let subjects: Vec<&ProgramFd> = programs.iter().chain([&empty]).collect();
            for client in Family::BOTH.map(|it| (it, it.frame())) {
                let (family, client) = client;
                for frame in handshake(&client) {
                    subjects.iter().for_each(|it| _ = harness.count_up(it, &frame, (0, 0), 1));
                }
                // Where the sequence number and the acknowledgement are.
                let at = client.transport_offset() as u32;
                let packets = [
                    ("data", client.reversed().carrying(&segment(PAYLOAD as usize)), at + 4),
                    ("acknowledgement", client.carrying(&segment(0)), at + 8),
                ];
                for (packet, frame, offset) in packets {
                    let mut costs = in_turns(21, subjects.len(), |it| {
                        harness.count_up(subjects[it], &frame, (offset, PAYLOAD), 1 << 17)
                    });
                    let idle = costs.pop().unwrap();
                    for ((kind, _), [off, on]) in kinds.iter().zip(costs.as_chunks().0) {
                        let [off, on] = [off, on].map(|it| it - &idle);
                        rows.push(format!("{kind}|{packet}|{family}|{off}|{on}|{}", on.over(&off)));
                    }
                }
            }
            let headings = "rule|packet|family|measure = false|measured|ratio";
            table(
                "Nanoseconds a packet of one connection, net of an empty program",
                headings,
                rows,
            );
        },
    );
}

/// Gives each subscriber of an [`Isp`] a connection that has been measured.
pub fn connect_each(wire: &Wire, subscribers: u32) {
    for subscriber in 0..subscribers {
        let client = Frame { src: Isp::address(subscriber).into(), ..Frame::default() };
        wire.send_all(&handshake(&client));
        wire.send(&client.reversed().carrying(&segment(1000)));
    }
    thread::sleep(Duration::from_secs(1));
}

fn worst(bench: &Bench) {
    let subscribers = bench.number("subscribers").unwrap_or(100_000) as u32;
    let pair = Pair::create();
    let mut shaper = bench.shaper(&pair.receiver);
    Isp { subscribers, nodes: 500, bottlenecks: Vec::new() }.write(&shaper, 0);
    shaper.start_with(isp::SECTION);
    let (wire, before) = (Wire::open(&pair.sender, "eth0"), shaper.memory("VmRSS"));
    connect_each(&wire, subscribers);
    let grown = shaper.memory("VmRSS").saturating_sub(before) / 1_000_000;
    let rows = ["", "--by drops", "--pools", "--since 1h"].map(|flags| {
        let time = median((0..5).map(|_| seconds(|| shaper.ok(&format!("worst {flags}")))));
        let listed = shaper.json(&format!("worst --top 0 {flags}"))["more"].clone();
        format!("worst {flags}|{listed}|{:.0}", time * 1e3)
    });
    let title = format!(
        "{subscribers} subscribers with a connection each, for which the daemon has grown by {grown} MB"
    );
    table(&title, "command|ranked|ms", rows);
}
