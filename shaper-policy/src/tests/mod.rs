//! Policy files, subscriber files and edits, as people write them.

mod containers;
mod edits;
mod libreqos;
mod live;
mod meta;
mod plans;
mod pools;
mod sizes;
mod subscriber_edits;

use std::sync::Arc;

use serde_json::json;
use shaper_common::abi::side::Direction;

use super::{
    check::document::Source,
    diff,
    fixtures::{check, check_on, policy, policy_with, source},
    model::policy::Policy,
    syntax::{
        files::{Files, Missing},
        problems::Problems,
    },
};

/// Asserts that there is exactly one problem for each of `expected`, which holds all of its words.
#[track_caller]
fn assert_problems(sections: &str, files: &[(&str, &str)], expected: &[&[&str]]) {
    let (Ok((_, problems)) | Err(problems)) = check(sections, files);
    let said = Vec::from_iter(problems.0.iter().map(ToString::to_string));
    assert_eq!(said.len(), expected.len(), "{said:#?}");
    for (message, words) in said.iter().zip(expected) {
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
}

/// What the daemon saves of a policy is what it prints.
#[track_caller]
fn assert_reads_back(policy: &Policy) {
    let text = Arc::new(toml::to_string(&json!(policy)).unwrap().into());
    let source = Source { path: "/elsewhere/x".into(), text, files: policy.files.clone() };
    assert_eq!(diff::between(policy, &source.check(Missing::Refuse).unwrap().0), [""; 0]);
}

const TABLE: &str = "[[subscribers]]\nfile = 'rows'";

fn subscribers(rows: &str) -> Vec<String> {
    let policy = policy_with(TABLE, &[("rows", rows)]);
    let described = policy.roster.subscribers.iter().enumerate().map(|(index, it)| {
        let [download, upload] =
            policy.subscriber(index).config.buckets.unwrap().map(|size| size.rate);
        let addresses = Vec::from_iter(it.addresses.iter().map(ToString::to_string)).join(" ");
        format!("{}: {addresses}: {download}, {upload}", it.name)
    });
    described.collect()
}

#[test]
fn every_error_is_reported_with_its_line_and_a_cure() {
    let sections = "[daemon]\nmaxflows = 9
[[rule]]\nname = 'a'\nrat = '1mbit'
[[rule]]\nname = 'b'\nrate = '10mbps'
[[rule]]\nname = 'c'\nrate = '1mbit'\ncapacity = 100
[[rule]]\nname = 'c'\nproto = 'tpc'\naction = 'drop'";
    let expected: &[&[&str]] = &[
        &["/policy:3: error", "`max_flows`"],
        &[":6:", "`rate`?"],
        &[":9:", "10mbit", "10MB/s"],
        &[":13:", "100 packets", "64kB"],
        &[":15:", "taken, at /policy:10"],
        &[":16:", "`tpc`", "tcp"],
    ];
    assert_problems(sections, &[], expected);
    assert_problems("[[rule]]\nname = 'a'\nrate = 10mbit", &[], &[&[":4:", "quotes"]]);
    assert_problems("[[rule]]\nname\u{a0}= 'a'", &[], &[&[":3:", "U+00A0"]]);
    assert_problems("[[rule]]\nname = “a”", &[], &[&[":3:", "U+201C"]]);
    assert_problems("version = 2", &[], &[&["version 1, not 2"]]);
}

#[test]
fn hidden_rules_and_subscribers_are_warned_of() {
    let sections = "[[rule]]\nname = 'wide'\naddr = '10.0.0.0/8'\nrate = '1mbit'
[[rule]]\nname = 'narrow'\nsrc = '10.1.0.0/16'\ndport = 53\naction = 'drop'
[[rule]]\nname = 'half'\nsrc = '10.2.0.0/16'\naction = 'pass'
[[rule]]\nname = 'free'\nsrc = '10.0.0.0/7'\naction = 'drop'
[[subscribers]]\nfile = 'rows'\nrate = '1mbit'";
    let expected: &[&[&str]] = &[
        &[":2: warning: rule `wide` overrides 1 subscriber, `ann`"],
        &[":6: warning: rule `narrow` is hidden", "`wide`"],
        &["the ingress of rule `half` is hidden"],
        &["rule `free` overrides 1 subscriber"],
    ];
    assert_problems(sections, &[("rows", "name,addresses\nann,10.9.9.9\nbob,192.0.2.1")], expected);
}

#[test]
fn subscriber_files_read_the_same_however_they_were_saved() {
    let expected = [
        "Zoë: 192.0.2.1 2001:db8::/56: 2.5 Mbit/s, 1 Mbit/s",
        "007: 192.0.2.8/29: 100 Mbit/s, 20 Mbit/s",
    ];
    for rows in [
        "name,addresses,download,upload\nZoë,192.0.2.1 2001:db8::/56,2.5mbit,1mbit\n007,192.0.2.8/29,100mbit,20mbit\n",
        "Plans, May\r\n\r\nUPLOAD;Name;Town;Download;Addresses\r\n1 Mbit/s;Zoë;X;2,5 Mbit/s;192.0.2.1, 2001:db8::/56\r\n;;;;\r\n20mbit; 007 ;;100 Mbps;192.0.2.8/29",
        "Name\tIP\tDownload (Mbps)\tUpload (Mbps)\rZoë\t\"192.0.2.1,2001:db8::/56\"\t2.5\t1\r007\t192.0.2.8/29\t100\t20\r",
    ] {
        assert_eq!(subscribers(rows), expected);
    }
}

/// The warnings and notes too.
fn lines(problems: &crate::syntax::problems::Problems) -> String {
    problems.0.iter().map(|problem| format!("{problem}\n")).collect()
}

#[test]
fn libreqos_files_are_read_as_they_are() {
    let rows = "# exported\nCircuit ID,Circuit Name,Device ID,MAC,IPv4,IPv6,Download Min Mbps,Upload Min Mbps,Download Max Mbps,Upload Max Mbps,Comment
1,\"1 Main St., Flat 2\",1,,\"100.64.0.1, 100.64.0.14\",fdd7:b724:0:100::/56,1,1,155.5,20,
#2,Gone,2,,100.64.0.2,,1,1,5,5,
1,\"1 Main St., Flat 2\",3,,100.64.0.3,,1,1,155.5,20,";
    assert_eq!(
        subscribers(rows),
        ["1: 100.64.0.1 100.64.0.14 fdd7:b724:0:100::/56 100.64.0.3: 155.5 Mbit/s, 20 Mbit/s"]
    );
    let pooled = format!("{TABLE}\npool = 'p'\n[[pool]]\nname = 'p'\nrate = '1gbit'");
    assert_problems(&pooled, &[("rows", rows)], &[&["note: columns not used: Device ID, Comment"]]);
}

#[test]
fn faults_in_subscriber_files_name_their_rows() {
    let rows = "name,addresses,download,upload\na,10.0.0.0/24,1mbit,1mbit\nb,10.0.0.0/24,1mbit,1mbit
c,10.0.1.300,1mbit,1mbit\nd,10.0.2.1,\"1,500kbit\",1mbit\ne,10.0.3.1,50,1mbit\na,10.0.4.1,2mbit,1mbit\nf,10.0.5.1,1mbit,";
    let expected: &[&[&str]] = &[
        &["/rows:3:", "`a` has 10.0.0.0/24 too", "/rows:2"],
        &[":4:", "10.0.1.300"],
        &[":5:", "ambiguous"],
        &[":6:", "no unit"],
        &[":7:", "other rates"],
        &[":8:", "needs `upload`"],
    ];
    assert_problems(TABLE, &[("rows", rows)], expected);
    assert_problems(TABLE, &[("rows", "name,addresses")], &[&["/rows: warning", "no subscribers"]]);
}

#[test]
fn what_is_printed_reads_back_as_no_change() {
    let files = [("rows", "name,addresses\n\"a\"\"\\\",10.0.0.1"), ("list", "10.1.0.0/16")];
    let sections = "[[rule]]\nname = \"'\\\"\\n1e3\"\nsrc_file = 'list'\nport = [1, '5-9']\ndscp = 46\nrate = '2MiB/s'\ncapacity = '1.5s'
                    [[subscribers]]\nfile = 'rows'\nrate = '30/min'";
    let patch = serde_json::from_value(json!({"download": "5pps"})).unwrap();
    let (before, _) =
        policy_with(sections, &files).set("a\"\\", &patch, &Files::default()).unwrap();
    assert_reads_back(&before);
    assert_eq!(before.subscriber(0).config.buckets.unwrap()[0].rate.to_string(), "5 pps");
}

#[test]
fn a_new_rule_goes_last_but_ahead_of_what_would_hide_it() {
    let mut policy = policy("[[rule]]\nname = 'default'\nrate = '1mbit'");
    for (name, fields) in [
        ("ssh", json!({"port": 22, "action": "pass"})),
        ("out", json!({"direction": "egress", "rate": "1mbit"})),
        ("dns", json!({"dport": 53, "action": "drop"})),
    ] {
        (policy, _) = policy
            .add(name, serde_json::from_value(fields).unwrap(), None, &Files::default())
            .unwrap();
    }
    assert_eq!(
        Vec::from_iter(policy.entries().map(|it| it.name)),
        ["ssh", "dns", "default", "out"]
    );
}

#[test]
fn delay_is_refused_exactly_where_an_interface_could_get_xdp() {
    let xdp = "{ name = 'eth*', hook = 'xdp' }";
    let shadowed = format!("{{ name = 'eth1*' }}, {xdp}");
    for (interfaces, fields, is_refused) in [
        (xdp, "interface = 'eth0'", true),
        (xdp, "interface = '*0'", true),
        (xdp, "direction = 'both'", true),
        (xdp, "interface = 'tap*'", false),
        (xdp, "direction = 'egress'", false),
        (xdp, "observe = true", false),
        (&shadowed, "interface = 'eth10'", false),
        (&shadowed, "interface = 'eth?0'", true),
    ] {
        let rule = format!("{{ name = 'a', action = 'delay', rate = '1mbit', {fields} }}");
        let source = source(&format!("interface = [{interfaces}]\nrule = [{rule}]"), &[]);
        let refusal = source.check(Missing::Refuse).err().unwrap_or_default().to_string();
        assert_eq!(refusal.contains("XDP cannot delay"), is_refused, "{fields}: {refusal}");
        assert!(source.restore().is_ok());
    }
}

#[test]
fn a_file_of_subscribers_delays_only_on_its_own_interfaces() {
    let text = "interface = [{ name = 'a' }, { name = 'b' }]
        subscribers = [{ file = 'a', interface = 'a', rate = '1mbit', action = 'delay' },
                       { file = 'b', interface = 'b', rate = '1mbit' }]";
    let files = [("a", "name,ip\nann,10.0.0.1"), ("b", "name,ip\nbob,10.0.0.2")];
    let (policy, _) = source(text, &files).check(Missing::Refuse).unwrap();
    let delays = |policy: &Policy| ["a", "b"].map(|name| policy.delays_at(name, Direction::Egress));
    assert_eq!(delays(&policy), [true, false]);
    let patch = serde_json::from_value(json!({"action": "delay"})).unwrap();
    assert_eq!(delays(&policy.set("bob", &patch, &Files::default()).unwrap().0), [true, true]);
}
