//! The commands that need neither root nor a daemon, and the examples.

mod captures;
mod cost;

use std::{fs, path::Path, process::Output};

use serde_json::{Value as Json, json};
use shaper_lab::{capture, net::stdout_of, shaper::expect_failure};
use tempfile::NamedTempFile;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");

fn run(line: &str) -> Output {
    std::process::Command::new(crate::this_version())
        .current_dir(EXAMPLES)
        .args(line.split_whitespace())
        .output()
        .unwrap()
}

#[track_caller]
fn json(line: &str) -> Json {
    serde_json::from_str(&stdout_of(run(&format!("--json {line}")))).unwrap()
}

fn file(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

#[test]
fn each_example_is_valid_and_does_what_it_says() {
    let cases = [
        ("laptop", "--src 203.0.113.1 --dst 192.168.1.5 --sport 443", "internet"),
        ("laptop", "--src 192.168.1.9 --dst 192.168.1.5", "lan"),
        ("laptop", "--src 192.168.1.5 --dst 203.0.113.1 --dport 22 --direction egress", "ssh"),
        ("game-server", "--src 198.51.100.1 --dst 192.0.2.2 --proto udp --dport 27020", "players"),
        ("game-server", "--src 2001:db8:bad::1 --dst 2001:db8::2 --dport 22", "banned"),
        ("dns-server", "--src 198.51.100.1 --dst 192.0.2.2 --proto udp --dport 53", "queries"),
        (
            "dns-server",
            "--src 192.0.2.2 --dst 198.51.100.1 --proto udp --sport 53 --direction egress",
            "answers",
        ),
        ("isp", "--src 2001:db8:ffff::1 --dst 2001:db8:11:5::1", "library"),
        ("home", "--src 192.168.1.5 --dst 203.0.113.1 --direction egress", "default"),
        ("vm-host", "--src 192.0.2.1 --dst 198.51.100.1 --interface tap7", "guests"),
        (
            "calls-and-backup",
            "--src 192.0.2.1 --dst 198.51.100.1 --dscp ef --direction egress",
            "calls",
        ),
        ("isp", "--src 100.64.0.32 --dst 192.0.2.1", "management"),
    ];
    for (example, packet, rule) in cases {
        assert_eq!(json(&format!("explain --config {example}.toml {packet}"))["rule"], rule);
    }
    for name in fs::read_dir(EXAMPLES)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
    {
        if let Some(example) = name.strip_suffix(".toml") {
            let problems = json(&format!("check {name}"))["problems"].take();
            assert!(
                problems
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|it| it["message"].as_str().unwrap().contains("sch_fq")),
                "{problems}"
            );
            assert!(cases.iter().any(|case| case.0 == example), "{name} has no case");
        }
    }
}

#[test]
fn explain_names_the_rule_that_a_length_chose() {
    let policy = file(
        b"[[interface]]\nname = 'eth0'
          [[rule]]\nname = 'short'\nlength = '40-70'\naction = 'drop'
          [[rule]]\nname = 'rest'\nper = 'src'\nrate = '1pps'",
    );
    let path = policy.path().display();
    for (length, rule) in [(70, "short"), (71, "rest")] {
        let line = format!("explain --config {path} --src 192.0.2.1 --dst 192.0.2.2");
        assert_eq!(json(&format!("{line} --length {length}"))["rule"], rule);
    }
}

#[test]
fn check_refuses_with_status_two() {
    let policy = file(b"\xef\xbb\xbf[[interface]]\r\nname = 'eth0'\r\n[[rule]]\r\nname = 'a'\r\nrate = '10'\r\nprt = 1");
    expect_failure(
        &run(&format!("check {}", policy.path().display())),
        2,
        &[":5: error", ":6: error", "`port`"],
    );
    expect_failure(&run("check dns.pcap"), 2, &["not UTF-8"]);
    expect_failure(&run("check nothing.toml"), 2, &["cannot read nothing.toml"]);
}

#[test]
fn a_byte_that_is_not_utf8_does_harm_only_outside_comments() {
    let check = |rule: &[u8], list: &[u8], rows: &[u8]| {
        let (list, rows) = (file(list), file(&[b"name,addresses,town\n", rows].concat()));
        let (list_path, rows_path) = (list.path().display(), rows.path().display());
        let sections = format!(
            "[[interface]]\nname = 'eth0'\n[[subscribers]]\nfile = '{rows_path}'\nrate = '1mbit'\n\
             [[rule]]\nsrc_file = '{list_path}'\naction = 'drop'\n"
        );
        let policy = file(&[sections.as_bytes(), rule].concat());
        run(&format!("check {}", policy.path().display()))
    };
    let (rule, list, rows) = (b"name = 'a' # \xe9", b"10.0.0.1 # \xe9", b"b,10.0.0.2,Li\xe8ge");
    assert!(stdout_of(check(rule, list, rows)).contains("1 rule, 1 subscriber"));
    expect_failure(&check(b"name = '\xe9'", list, rows), 2, &[":9:", "not UTF-8"]);
    expect_failure(&check(rule, b"10.0.0.1\xe9", rows), 2, &[":1:", "no address"]);
    expect_failure(&check(rule, list, b"Zo\xeb,10.0.0.2"), 2, &[":2:", "not UTF-8"]);
}

#[test]
fn completions_know_the_rule_flags() {
    assert!(stdout_of(run("completions bash")).contains("--egress-rate"));
}

#[test]
fn the_sample_capture_is_what_the_project_generates() {
    let path = Path::new(EXAMPLES).join("dns.pcap");
    if std::env::var_os("UPDATE").is_some() {
        fs::write(&path, capture::sample()).unwrap();
    }
    assert!(fs::read(path).unwrap() == capture::sample(), "run this test with UPDATE=1");
    let report = json("simulate dns.pcap --config dns-server.toml");
    assert_eq!(
        (&report["flows"][0]["key"]["src"], &report["rules"][2]["passed"]["packets"]),
        (&json!("203.0.113.0/24"), &json!(20))
    );
    assert_eq!(report["flows"][1]["dropped"]["packets"], 0);
}

#[test]
fn the_smallest_capacity_drops_nothing_and_one_less_does() {
    for (rate, unit) in [("700pps", ""), ("333kbit", "B")] {
        let report = |capacity: &str| {
            json(&format!("simulate dns.pcap --per src --rate {rate} --capacity {capacity}"))["rules"][0].take()
        };
        let smallest = report("1s")["smallest_capacity"].as_str().unwrap().to_owned();
        let (number, spelling) = smallest.split_once(' ').unwrap();
        let count =
            (number.parse::<f64>().unwrap() * if spelling == "kB" { 1000.0 } else { 1.0 }).round();
        assert_eq!(report(&format!("{count}{unit}"))["dropped"]["packets"], 0);
        assert_ne!(report(&format!("{}{unit}", count - 1.0))["dropped"]["packets"], 0);
    }
}
