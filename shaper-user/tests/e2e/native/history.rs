//! Each packet is in the history once, whatever becomes of the daemon, the policy and the disk.

use std::fs;

use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use serde_json::{Value as Json, json};
use shaper_lab::{
    clock::WallClock,
    disk::SmallDisk,
    frame::Frame,
    net::{Pair, stdout_of},
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use crate::shaper;

const RUN: &str = "--config policy.toml";
const POLICY: &str = "[[pool]]\nname = 'town'\ndownload = '1gbit'\nupload = '1gbit'
    [[rule]]\nname = 'dns'\ndport = 53\nper = 'all'\nrate = '1/hour'\ncapacity = 9
    [[subscribers]]\nfile = 'plans.csv'\npool = 'town'";

/// They have 10.0.0.1 and so on. An empty name leaves its address out.
fn write_plans(shaper: &Shaper, names: &[&str]) {
    let rows = (1..).zip(names).filter(|(_, name)| !name.is_empty());
    let rows = rows.map(|(number, name)| format!("\"{name}\",10.0.0.{number},1gbit,1gbit\n"));
    shaper
        .write("plans.csv", format!("name,addresses,download,upload\n{}", String::from_iter(rows)));
}

fn host<'a>(pair: &'a Pair, names: &[&str]) -> Shaper<'a> {
    let shaper = shaper(&pair.receiver);
    write_plans(&shaper, names);
    shaper.write_policy(&format!("hook = 'tc'\n{POLICY}"));
    shaper
}

fn upload(pair: &Pair, number: u32, packets: u64) {
    Wire::open(&pair.sender, "eth0").repeat(&Frame::from_source(number), packets);
}

#[track_caller]
fn uploaded(shaper: &Shaper, arguments: &str) -> u64 {
    let passed =
        &shaper.json(&format!("usage {arguments}"))["accounts"][0]["directions"][1]["passed"];
    assert_eq!(passed["bytes"], 100 * passed["packets"].as_u64().unwrap());
    passed["packets"].as_u64().unwrap()
}

#[test]
#[ignore = "needs root"]
fn stops_crashes_and_detaching_lose_nothing_and_repeat_nothing() {
    let pair = Pair::create();
    let (mut shaper, mut sent) = (host(&pair, &["ann"]), 0);
    shaper.start(RUN);
    for (signal, detaches) in [
        (SIGKILL, false),
        (SIGTERM, false),
        (SIGUSR2, false),
        (SIGKILL, true),
        (SIGUSR2, true),
        (SIGTERM, false),
    ] {
        upload(&pair, 1, 7);
        shaper.stop(signal);
        upload(&pair, 1, 100);
        sent += if signal == SIGTERM { 7 } else { 107 };
        if detaches {
            shaper.ok("detach");
        }
        shaper.start(RUN);
        assert_eq!(
            [uploaded(&shaper, "ann"), uploaded(&shaper, "town --since 30d")],
            [sent; 2],
            "{signal}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn those_who_leave_are_kept_through_a_crash() {
    let pair = Pair::create();
    let mut shaper = host(&pair, &["ann", "bob", "eve"]);
    shaper.start(RUN);
    let apply = |shaper: &Shaper, names: &[&str]| {
        write_plans(shaper, names);
        shaper.ok("apply policy.toml");
    };
    (1..=3).for_each(|number| upload(&pair, number, 5));
    apply(&shaper, &["", "", "eve"]);
    apply(&shaper, &["", "bob", "eve"]);
    upload(&pair, 2, 20);
    shaper.stop(SIGKILL);
    upload(&pair, 3, 1);
    write_plans(&shaper, &["", "bob"]);
    for _ in 0..2 {
        shaper.start(RUN);
        assert_eq!(["ann", "bob", "eve"].map(|name| uploaded(&shaper, name)), [5, 25, 6]);
        assert!(shaper.stop(SIGTERM).success());
        assert_eq!(fs::read_dir(shaper.path("run")).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "needs root"]
fn traffic_falls_into_its_step_and_its_day() {
    let pair = Pair::create();
    let mut shaper = host(&pair, &["ann"]);
    let clock = WallClock::new(&shaper, "2027-03-01 23:52:00");
    clock.start(&mut shaper, RUN);
    for (packets, then) in
        [(1, "2027-03-01 23:55:00"), (20, "2027-03-02 00:00:00"), (300, "2027-03-02 00:31:00")]
    {
        upload(&pair, 1, packets);
        clock.advance(&shaper, then);
    }
    upload(&pair, 1, 4000);
    let periods = |arguments: &str| {
        let usage = shaper.json(&format!("usage 10.0.0.1 {arguments}"));
        let periods = usage["accounts"][0]["periods"].as_array().unwrap().iter();
        let start = |it: &Json| it["start"].as_str().unwrap()[8..16].to_owned();
        Vec::from_iter(
            periods.map(|it| format!("{} {}", start(it), it["directions"][1]["passed"]["packets"])),
        )
    };
    assert_eq!(
        periods("--since 1h"),
        ["01T23:50 1", "01T23:55 20", "02T00:00 300", "02T00:30 4000"]
    );
    assert_eq!(periods("--since 2027-03-01T23:55Z --until 26min"), ["01T23:55 20", "02T00:00 300"]);
    assert!(shaper.ok("show ann").contains("·▁█  "), "{}", shaper.ok("show ann"));

    clock.advance(&shaper, "2028-03-31 12:00:00");
    assert_eq!(periods("--since 13months"), ["01T00:00 21", "02T00:00 4300"]);
    assert_eq!(uploaded(&shaper, "--since 2027-03-01 --until 2027-03-02"), 21);
    assert!(shaper.ok("usage ann").contains("has counted nothing"));
    assert!(
        shaper.json("usage --since 2020-01-01")["warnings"][0]
            .as_str()
            .unwrap()
            .contains("13 months")
    );
}

#[test]
#[ignore = "needs root"]
fn it_is_printed_for_people_programs_and_spreadsheets() {
    let pair = Pair::create();
    let mut shaper = host(&pair, &["ann", "=SUM(1,2)", "idle"]);
    WallClock::new(&shaper, "2027-03-01 12:01:00").start(&mut shaper, RUN);
    upload(&pair, 1, 3);
    upload(&pair, 2, 12_345);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default().to_port(53), 25);
    let span = "2027-03-01T11:00:00Z,2027-03-01T12:05:00Z";
    let expected = format!(
        "name,kind,direction,since,until,passed_bytes,passed_packets,dropped_bytes,dropped_packets
\"'=SUM(1,2)\",subscriber,download,{span},0,0,0,0
\"'=SUM(1,2)\",subscriber,upload,{span},1234500,12345,0,0
ann,subscriber,download,{span},0,0,0,0
ann,subscriber,upload,{span},300,3,0,0
dns,rule,ingress,{span},1000,10,1500,15
dns,rule,egress,{span},0,0,0,0
town,pool,download,{span},0,0,0,0
town,pool,upload,{span},1234800,12348,0,0
"
    );
    assert_eq!(shaper.ok("usage --since 1h --csv"), expected);
    assert!(
        shaper
            .ok("usage ann --csv")
            .ends_with("upload,2027-03-01T12:00:00Z,2027-03-01T12:05:00Z,300,3,0,0\n")
    );
    assert!(shaper.ok("usage").contains("12,345  1.23 MB"), "{}", shaper.ok("usage"));
    let dns = shaper.request("GET", "/v1/usage?name=dns&since=1h", "");
    assert_eq!(dns, shaper.json("usage dns --since 1h"));
    assert_eq!(
        dns["accounts"][0]["directions"][0]["dropped"],
        json!({"packets": 15, "bytes": 1500})
    );
    assert_eq!(uploaded(&shaper, "idle"), 0);

    shaper.fails("usage anne", 2, &["did you mean `ann`"]);
    shaper.fails("usage --since lately", 2, &["`lately` is no time"]);
    shaper.fails("usage --json --csv", 2, &["choose one"]);
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_reported_and_costs_no_limit_and_no_count() {
    let pair = Pair::create();
    let mut shaper = host(&pair, &["ann", "bob"]);
    let disk = SmallDisk::mount(shaper.path("data"), 8_000_000);
    let clock = WallClock::new(&shaper, "2027-03-01 12:00:00");
    clock.start(&mut shaper, RUN);
    upload(&pair, 1, 1);
    clock.advance(&shaper, "2027-03-01 12:05:00");
    disk.fill();
    upload(&pair, 1, 20);
    upload(&pair, 2, 300);
    clock.set("2027-03-02 12:10:00");
    let is_failing = |shaper: &Shaper| {
        let mut curl = shaper.tool("curl");
        curl.args(["--silent", "http://shaper/metrics", "--unix-socket"]).arg(shaper.socket());
        stdout_of(curl.output().unwrap()).contains("\nshaper_history_save_failing 1\n")
    };
    wait_until("it is reported", || is_failing(&shaper));
    let status = shaper.ok("status");
    assert!(
        status.contains("FAILED: cannot save the history") && status.contains("No space left"),
        "{status}"
    );

    assert_eq!(uploaded(&shaper, "ann --since 30d"), 21);
    write_plans(&shaper, &["ann"]);
    shaper.ok("apply policy.toml");
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default().to_port(53), 25);
    assert_eq!(shaper.settled("dns", 25), [10, 15]);
    assert_eq!(shaper.stop(SIGTERM).code(), Some(1));
    shaper.fails("detach", 1, &["cannot save the history", "the kernel keeps"]);
    shaper.start_command(shaper.command(&format!("run {RUN}")));
    wait_until("it is reported again", || is_failing(&shaper));
    disk.empty();
    wait_until("it is saved", || shaper.log().contains("the history is saved again"));
    assert!(!is_failing(&shaper) && shaper.json("status")["history"]["save_error"].is_null());
    let ever = "--since 2020-01-01 --until 2100-01-01";
    assert_eq!(["ann", "bob"].map(|name| uploaded(&shaper, &format!("{name} {ever}"))), [21, 300]);
    assert!(shaper.stop(SIGTERM).success());
}

#[test]
#[ignore = "needs root"]
fn a_damaged_history_is_kept_and_its_traffic_is_not_billed_again() {
    let pair = Pair::create();
    let mut shaper = host(&pair, &["ann"]);
    shaper.start(RUN);
    upload(&pair, 1, 500);
    shaper.stop(SIGUSR2);
    shaper.write("data/history.redb", "damaged");
    shaper.start(RUN);
    upload(&pair, 1, 3);
    wait_until("it is reported", || shaper.ok("status").contains("history.redb is damaged"));
    shaper.fails("usage", 1, &["is damaged", "move it away"]);
    assert!(shaper.ok("show ann --interval 1ms").contains("its last day is not shown"));
    assert_eq!(fs::read(shaper.path("data/history.redb")).unwrap(), b"damaged");
    fs::remove_file(shaper.path("data/history.redb")).unwrap();
    wait_until("it is saved", || shaper.log().contains("the history is saved again"));
    assert_eq!(uploaded(&shaper, "ann"), 3);
}

#[test]
#[ignore = "needs root"]
fn a_disk_that_is_full_before_the_first_save_loses_and_moves_nothing() {
    let pair = Pair::create();
    let mut shaper = host(&pair, &["ann"]);
    let disk = SmallDisk::mount(shaper.path("data"), 8_000_000);
    disk.fill();
    shaper.start(RUN);
    upload(&pair, 1, 7);
    assert_eq!(shaper.stop(SIGTERM).code(), Some(1));
    shaper.fails("detach", 1, &["cannot save the history", "the kernel keeps"]);
    disk.empty();
    let clock = WallClock::new(&shaper, "2027-02-28 23:57:00");
    clock.start(&mut shaper, RUN);

    disk.fill();
    let newcomers = Vec::from_iter((2..=250).map(|number| format!("s{number}")));
    write_plans(
        &shaper,
        &Vec::from_iter(["ann"].into_iter().chain(newcomers.iter().map(|it| &**it))),
    );
    shaper.ok("apply policy.toml");
    // They make the file grow.
    (1..=250).for_each(|number| upload(&pair, number, 20));
    clock.set("2027-03-01 00:01:00");
    wait_until("it fails", || shaper.json("status")["history"]["save_error"].is_string());
    upload(&pair, 1, 300);
    disk.empty();
    wait_until("it is saved", || shaper.log().contains("the history is saved again"));
    let months = ["--since 2027-02-01 --until 2027-03-01", "--since 2027-03-01"];
    assert_eq!(months.map(|month| uploaded(&shaper, &format!("ann {month}"))), [27, 300]);
}
