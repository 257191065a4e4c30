//! An ISP's ordinary work: exports that fail, live changes that have to last, and finding people.

mod month;

use nix::sys::signal::{SIGHUP, SIGKILL, SIGTERM};
use serde_json::json;
use shaper_lab::{
    disk::SmallDisk,
    isp::{self, Isp},
    net::{Pair, stdout_of},
    shaper::Shaper,
    wait_until,
};

use crate::shaper;

const RUN: &str = "--config policy.toml --or-last-good";

fn export(shaper: &Shaper, subscribers: u32) {
    Isp { subscribers, nodes: 30, bottlenecks: Vec::new() }.write(shaper, 0);
}

fn started(pair: &Pair) -> Shaper<'_> {
    let mut shaper = shaper(&pair.receiver);
    export(&shaper, 100);
    shaper.write_policy(isp::SECTION);
    shaper.start(RUN);
    shaper
}

/// How many subscribers there are, and why the last reload was refused. The metric has to agree.
#[track_caller]
fn state(shaper: &Shaper) -> (u64, String) {
    let (status, mut curl) = (shaper.json("status"), shaper.tool("curl"));
    let refusal = status["refused_reload"]["error"].as_str().unwrap_or_default();
    curl.args(["--silent", "http://shaper/metrics", "--unix-socket"]).arg(shaper.socket());
    let gauge = format!("\nshaper_reload_refused {}\n", u8::from(!refusal.is_empty()));
    assert!(stdout_of(curl.output().unwrap()).contains(&gauge));
    assert_eq!(shaper.ok("status").contains("REFUSED"), !refusal.is_empty());
    (status["subscribers"].as_u64().unwrap(), refusal.into())
}

fn download(shaper: &Shaper, name: &str) -> String {
    shaper.json(&format!("subscriber list {name}"))["subscribers"][0]["download"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
#[ignore = "needs root"]
fn a_bad_export_is_refused_and_shows_until_a_good_one() {
    let pair = Pair::create();
    let shaper = started(&pair);
    export(&shaper, 0);
    shaper.fails("apply policy.toml --dry-run", 2, &["100 of the 100", "--force"]);
    assert_eq!(state(&shaper), (100, String::new()));
    shaper.daemon.as_ref().unwrap().signal(SIGHUP);
    wait_until("it is refused", || shaper.log().contains("more than a fifth"));
    assert!(matches!(state(&shaper), (100, why) if why.contains("100 of the 100")));

    // The command refuses this one by itself.
    shaper.write("ShapedDevices.csv", "Circuit ID,IPv4,Download Max,Upload Max\n1,oops,5,1\n");
    shaper.fails("apply policy.toml", 2, &["`oops` is no address"]);
    assert!(matches!(state(&shaper), (100, why) if why.contains("ShapedDevices.csv:2")));
    for (subscribers, line) in
        [(100, "apply policy.toml"), (80, "apply policy.toml"), (5, "apply policy.toml --force")]
    {
        export(&shaper, subscribers);
        shaper.ok(line);
        assert_eq!(state(&shaper), (subscribers.into(), String::new()));
    }
}

#[test]
#[ignore = "needs root"]
fn a_start_with_bad_files_enforces_the_last_good_policy() {
    let pair = Pair::create();
    let mut shaper = started(&pair);
    shaper.ok("set c7 --download 77mbit");
    for signal in [SIGTERM, SIGKILL] {
        for (file, text, words) in [
            ("ShapedDevices.csv", "Circuit ID,IPv4,Download Max,Upload Max\n", "more than a fifth"),
            (
                "ShapedDevices.csv",
                "Circuit ID,IPv4,Download Max,Upload Max\n1,10.0.0.1,5,1\n2,10.0.0.1,5,1",
                "has 10.0.0.1 too",
            ),
            ("policy.toml", "[[interf", "policy.toml:1"),
        ] {
            shaper.stop(signal);
            shaper.write(file, text);
            shaper.start(RUN);
            assert!(matches!(state(&shaper), (100, why) if why.contains(words)), "{words}");
            assert_eq!(download(&shaper, "c7"), "77 Mbit/s");
        }
        shaper.write_policy(isp::SECTION);
    }
    assert!(shaper.log().contains("the last good policy is enforced"));
    shaper.stop(SIGTERM);
    shaper.fails("run --config policy.toml", 2, &["has 10.0.0.1 too"]);
    // Another file has no last good policy.
    shaper.write("other.toml", "[[interf");
    shaper.fails("run --config other.toml --or-last-good", 2, &["other.toml:1"]);
    export(&shaper, 90);
    shaper.start(RUN);
    assert_eq!((state(&shaper), &*download(&shaper, "c7")), ((90, String::new()), "77 Mbit/s"));
}

#[test]
#[ignore = "needs root"]
fn live_changes_and_their_deadlines_outlast_reloads_and_reboots() {
    let pair = Pair::create();
    let mut shaper = started(&pair);
    for line in [
        "set c1 --download 500mbit --for 1h",
        "set c2 --suspended",
        "subscriber remove c3",
        "subscriber add new --addresses 10.9.9.9 --rate 9mbit",
        "set node-1 --download 1mbit",
    ] {
        shaper.ok(line);
    }
    let line = "live changes to subscribers, which a reload keeps: 1 changed, 1 added, 1 removed, 1 for a time\n";
    shaper.ok("apply policy.toml");
    assert_eq!(shaper.ok("apply policy.toml"), "no change\n");
    shaper.ok("set c4 --download 1gbit --confirm-within 1h");
    for signal in [SIGTERM, SIGKILL] {
        shaper.stop(signal);
        shaper.start(RUN);
        assert!(shaper.ok("status").contains(line), "{}", shaper.ok("status"));
        let left = shaper.json("subscriber list c1")["subscribers"][0]["seconds_left"].as_f64();
        assert!((3000.0..3600.0).contains(&left.unwrap()));
        assert_eq!(["c1", "c4"].map(|it| download(&shaper, it)), ["500 Mbit/s", "25 Mbit/s"]);
        assert!(shaper.ok("show c2 --interval 1ms").contains("held back by their suspension"));
    }
    shaper.ok("apply policy.toml --discard-live");
    shaper.stop(SIGTERM);
    shaper.start(RUN);
    assert!(!shaper.ok("status").contains("live changes"));
    assert_eq!(["c1", "c3"].map(|it| download(&shaper, it)), ["25 Mbit/s"; 2]);
}

#[test]
#[ignore = "needs root"]
fn an_export_that_only_catches_up_takes_a_suspension_over() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    shaper.write("rows.csv", "name,ip,suspended\nann,10.0.0.1,no");
    shaper.write_policy("[[subscribers]]\nfile = 'rows.csv'\nrate = '1mbit'");
    shaper.start(RUN);
    shaper.ok("set ann --suspended");
    // From another path, as a fleet's policy comes.
    std::fs::copy(shaper.path("policy.toml"), shaper.path("other.toml")).unwrap();
    for (cell, expected) in [("yes", true), ("no", false)] {
        shaper.write("rows.csv", format!("name,ip,suspended\nann,10.0.0.1,{cell}"));
        shaper.ok("apply other.toml");
        assert_eq!(shaper.json("subscriber list")["subscribers"][0]["suspended"] == true, expected);
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_or_a_damaged_copy_is_reported_and_stops_nothing() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let disk = SmallDisk::mount(shaper.path("data"), 8_000_000);
    export(&shaper, 100);
    shaper.write_policy(isp::SECTION);
    shaper.start(RUN);
    shaper.ok("set c1 --download 1mbit");
    disk.fill();
    shaper.ok("set c1 --download 2mbit");
    assert!(shaper.ok("status").contains("FAILED: a reboot would lose the latest live changes"));
    disk.empty();
    wait_until("it is saved", || shaper.json("status")["policy_save_error"].is_null());
    shaper.stop(SIGTERM);
    shaper.start(RUN);
    assert_eq!(download(&shaper, "c1"), "2 Mbit/s");

    shaper.stop(SIGTERM);
    let folders =
        shaper.path("data").read_dir().unwrap().map(|it| it.unwrap().path().join("policy.json"));
    folders.filter(|it| it.exists()).for_each(|it| std::fs::write(it, "{").unwrap());
    shaper.start(RUN);
    assert_eq!(shaper.json("status")["not_restored"][0]["what"], "last_good");
}

#[test]
#[ignore = "needs root"]
fn the_desk_finds_people_and_idle_pools_are_folded() {
    let pair = Pair::create();
    let shaper = started(&pair);
    let names = |text: &str| {
        let all = shaper.json(&format!("subscriber list {text}"))["subscribers"].take();
        json!(Vec::from_iter(all.as_array().unwrap().iter().map(|it| &it["name"])))
    };
    assert_eq!(
        [names("c1"), names("CPE-99"), names("100.64.0.0/30")],
        [json!(["c1"]), json!(["c99"]), json!(["c0", "c1"])]
    );
    assert_eq!(names("cpe-9").as_array().unwrap().len(), 11);
    assert!(
        shaper.ok("show 42, --interval 1ms").starts_with("subscriber `c42`: Unit 42, Block 12")
    );
    shaper.fails("show unit", 2, &["`c0` (Unit 0, Block 0), `c1`", "and 90 more"]);
    shaper.fails("set 42, --download 1mbit", 2, &["did you mean `c42` (Unit 42, Block 12)?"]);
    assert!(shaper.ok("stats c42").contains("Unit 42, Block 12"));
    let tree = shaper.ok("tree --interval 1ms");
    assert!(
        tree.contains("idle, and shown by --all: node-0, ") && tree.lines().count() < 5,
        "{tree}"
    );
    assert!(shaper.ok("tree --all --interval 1ms").contains("node-29"));
}
