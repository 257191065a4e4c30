//! Large files, read under a cap on memory.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
    process::{Command, Output},
};

use shaper_lab::{net::stdout_of, shaper::expect_failure};

const RULE: &str = "[[rule]]\nname = 'a'\naction = 'drop'\n";

/// Checks a policy for `eth0`, which may name the file `rows`.
fn check(megabytes: u64, sections: &str, rows: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let policy = folder.path().join("policy.toml");
    fs::write(&policy, format!("[[interface]]\nname = 'eth0'\n{sections}")).unwrap();
    fs::write(folder.path().join("rows"), rows).unwrap();
    let cap = format!("--as={}", megabytes * 1_000_000);
    Command::new("prlimit")
        .args([&cap, crate::this_version(), "check"])
        .arg(policy)
        .output()
        .unwrap()
}

fn host(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits((10 << 24) + 2 * number)
}

/// For files of up to a fifth of the largest size, under a fifth of a gigabyte.
#[track_caller]
fn assert_refused(sections: &str, rows: &str, words: &[&str]) {
    let output = check(200, sections, rows);
    expect_failure(&output, 2, words);
    assert!(output.stderr.len() < 100_000);
}

#[test]
fn a_list_of_bad_lines_is_refused() {
    let rows = "no-address-here\n".repeat(750_000);
    assert_refused(&format!("{RULE}src_file = 'rows'"), &rows, &["rows:1:", "749900 more errors"]);
}

#[test]
fn long_arrays_are_refused() {
    let unquoted = String::from_iter((0..40_000).map(|number| format!("{}, ", host(number))));
    assert_refused(&format!("{RULE}src = [{unquoted}]"), "", &[":6:", "quotes"]);
    let ports = "65535,".repeat(2_000_000);
    assert_refused(&format!("{RULE}port = [{ports}65536]"), "", &["`65536`"]);
    assert_refused(&format!("{RULE}port = {}", "[".repeat(12_000_000)), "", &["too long"]);
}

#[test]
fn too_many_pools_are_refused() {
    let pools = (0..200_000).map(|number| format!("[[pool]]\nname = '{number}'\nrate = '1mbit'\n"));
    assert_refused(&String::from_iter(pools), "", &["over the limit of 16384"]);
}

#[test]
fn bad_subscriber_files_are_refused() {
    let section = "[[subscribers]]\nfile = 'rows'";
    let rows = format!("name,addresses\n{}", "a,b\n".repeat(300_000));
    assert_refused(section, &rows, &["rows:2:", "199900 more errors", "too many errors"]);
    assert_refused(section, &",".repeat(12_000_000), &["no header"]);
}

#[test]
fn rules_that_share_a_list_cost_as_much_as_one() {
    let rule =
        |n| format!("[[rule]]\nname = '{n}'\ndport = {n}\nsrc_file = 'rows'\nrate = '9pps'\n");
    let list = String::from_iter((0..100_000).map(|number| format!("{}\n", host(number))));
    let said = stdout_of(check(200, &String::from_iter((1..=300).map(rule)), &list));
    assert!(said.contains("300 rules"), "{said}");
}

#[test]
fn a_policy_that_compiles_to_too_much_is_refused() {
    // Each address is in two rules, and in no other two, so it needs a row of its own. A row has a
    // cell for every 512 terms, and each rule has eight terms.
    let rule = |n: u32| {
        let pairs = (1..=10).flat_map(|k| [n, (n + k) % 16_384].map(|first| host(first * 16 + k)));
        let hosts = String::from_iter(pairs.map(|host| format!("{host} ")));
        let either = "port = 1\nsrc = '0.0.0.0/1'\nsrc_file = 'rows'";
        format!("[[rule]]\nname = '{n}'\naction = 'drop'\naddr = '{hosts}'\n{either}\n")
    };
    let output = check(1000, &String::from_iter((0..16_384).map(rule)), "10.0.0.0/8");
    expect_failure(&output, 2, &["compiles to more than the limit of 256 MiB"]);
}

#[test]
fn paths_through_too_many_pools_are_refused() {
    let pool = |n| format!("[[pool]]\nname = 'p{n}'\nrate = '1gbit'\ndefend = true\n");
    let row = |n: u32| format!("s{n},{},10mbit,10mbit,p{},{}\n", host(n), n % 16_000, n / 16_000);
    let sections = String::from_iter((0..16_000).map(pool)) + "[[subscribers]]\nfile = 'rows'";
    let rows = String::from_iter((0..200_000).map(row));
    let output = check(1000, &sections, &format!("name,ip,download,upload,pool,priority\n{rows}"));
    expect_failure(&output, 2, &["more than the limit of 256 MiB", "fewer priorities"]);
}

#[test]
fn ranges_of_ipv6_are_read_for_a_rule_and_are_too_many_for_bans() {
    let range = |n: u128| {
        let first = 0x2001_0db8 << 96 | n << 64;
        format!(
            "{}-{}\n",
            Ipv6Addr::from_bits(first + 1),
            Ipv6Addr::from_bits(first + (1 << 63) - 2)
        )
    };
    let rows = String::from_iter((0..260_000).map(range));
    let said = stdout_of(check(200, &format!("{RULE}src_file = 'rows'"), &rows));
    assert!(said.contains("1 rule"), "{said}");

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rows"), rows).unwrap();
    let mut ban = Command::new("prlimit");
    ban.args([
        "--as=200000000",
        crate::this_version(),
        "--run-dir",
        "run",
        "ban",
        "--file",
        "rows",
    ]);
    expect_failure(
        &ban.current_dir(&folder).output().unwrap(),
        2,
        &["too many for bans", "src_file"],
    );
}
