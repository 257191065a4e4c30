//! Large policies.

use std::net::Ipv4Addr;

use super::*;
use crate::{
    compile::classifier::{Classifier, Lengths},
    model::limits::{MAX_POOLS, MAX_RULES, MAX_SUBSCRIBERS},
};

fn hosts(count: u32) -> impl Iterator<Item = Ipv4Addr> {
    (0..count).map(|number| Ipv4Addr::from_bits((10 << 24) + 2 * number))
}

#[test]
fn sizes_past_the_limits_are_refused() {
    assert_problems(&"[[rule]]\n".repeat(MAX_RULES + 1), &[], &[&["over the limit of 16384"]]);
    assert_problems(&"[[pool]]\n".repeat(MAX_POOLS + 1), &[], &[&["over the limit of 16384"]]);
    let rows: String = (0..=MAX_SUBSCRIBERS).map(|number| format!("{number},\n")).collect();
    let files = [("rows", &*format!("name,addresses\n{rows}"))];
    assert_problems(&format!("{TABLE}\nrate = '1mbit'"), &files, &[&["limit of 500000"]]);
}

#[test]
fn a_long_file_is_read_whole_and_keeps_its_line_numbers() {
    let pools = (0..MAX_POOLS).map(|n| format!("[[pool]]\nname = 'p{n}'\nrate = '1mbit'\n"));
    let pools = String::from_iter(pools);
    let list = String::from_iter(hosts(100).map(|host| format!("  \"{host}\", # a host\n")));
    let ports = String::from_iter((1..=40).map(|port| format!("{port},")));
    let sound = format!(
        "{pools}[[rule]]\nname = 'a'\npool = 'p16383'\nport = [{ports} 0x50, {ports}]\nsrc = [\n{list}]\n"
    );
    let policy = policy(&sound);
    assert_eq!(policy.pool_index("p16383"), Some(16_383));
    let fields = json!(policy.rules[0].fields);
    assert_eq!(fields["src"], json!(Vec::from_iter(hosts(100))));
    assert_eq!(fields["port"], json!(Vec::from_iter((1..=40).chain([80]).chain(1..=40))));

    let line = format!(":{}:", sound.lines().count() + 2);
    assert_problems(&format!("{sound}prt = 1"), &[], &[&[&line, "`port`"]]);
    assert_problems(&format!("{sound}dst = [{ports},]"), &[], &[&[&line, "comma"]]);
    assert_problems(&format!("[daemon]\n{sound}[daemon]"), &[], &[&["duplicate key"]]);
}

#[test]
fn the_first_errors_come_with_a_count_of_the_rest() {
    let rules =
        (0..3).map(|n| format!("[[rule]]\nname = '{n}'\nsrc_file = 'list'\naction = 'drop'\n"));
    let problems =
        check(&String::from_iter(rules), &[("list", &"bad\n".repeat(5000))]).unwrap_err();
    assert_eq!(problems.0.len(), 100);
    assert!(problems.0[99].to_string().ends_with("(and 4900 more errors)"));
    let sent: Problems = serde_json::from_value(json!(problems)).unwrap();
    assert!(sent.to_string().starts_with("/list:1:") && sent.to_string().ends_with("4999 more)"));
}

#[test]
fn rules_that_share_a_list_share_its_memory() {
    let list = String::from_iter(hosts(1000).map(|host| format!("{host}\n")));
    let rule = |n| {
        format!(
            "[[rule]]\nname = '{n}'\ndport = {n}\nsrc = '192.0.2.{n}'\nsrc_file = 'list'\nrate = '9pps'\n"
        )
    };
    let policy = policy_with(&String::from_iter((1..200).map(rule)), &[("list", &list)]);
    let conditions = Vec::from_iter(policy.rules.iter().map(|rule| rule.conditions.clone()));
    let sets = conditions.iter().flat_map(|it| &it.terms).flat_map(|term| term.0.iter().flatten());
    let mut long = Vec::from_iter(sets.filter(|ranges| ranges.len() >= 1000).map(Arc::as_ptr));
    long.dedup();
    assert_eq!(long.len(), 1);

    let built = Classifier::build(&conditions, Some(&Default::default()));
    let (counted, bound) = (Lengths::count(&conditions, |_| true), Lengths::at_most(&conditions));
    assert_eq!((counted.rows, counted.chunks), (built.rows.len(), built.chunks.len()));
    assert!(counted.rows <= bound.rows && counted.chunks <= bound.chunks);
}

#[test]
fn many_warnings_of_one_kind_are_one_with_a_count() {
    let sections = |count| {
        let rule = |(n, host)| {
            format!("[[rule]]\nname = '{n}'\nsrc = '{host}'\nrate = '1mbit'\npriority = 1\n")
        };
        String::from_iter((0..).zip(hosts(count)).map(rule))
            + "[[rule]]\nname = 'last'\nmark = 1\nrate = '1mbit'\n"
            + TABLE
            + "\nrate = '1mbit'"
    };
    let rows = |count| String::from_iter((0..count).map(|n| format!("\nidle{n},")));
    let file = format!("name,addresses\nann,10.0.0.0/8{}", rows(5000));
    let expected: &[&[&str]] = &[
        &["rule `0` overrides 1 subscriber", "(and 119 more like it)"],
        &["rule `0`: `priority` has no effect", "(and 119 more like it)"],
        &["rule `last`", "nftables"],
        &["/rows:3:", "no address", "(and 4999 more like it)"],
    ];
    assert_problems(&sections(120), &[("rows", &file)], expected);

    let (_, few) =
        check(&sections(0), &[("rows", &format!("name,addresses{}", rows(10)))]).unwrap();
    assert!(few.0.len() == 11 && few.0.iter().all(|it| it.alike.is_none()));
}
