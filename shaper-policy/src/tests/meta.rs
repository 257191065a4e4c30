//! Tunnels, cgroups, units and marks.

use super::{assert_reads_back, check_on};
use crate::fixtures::policy_on;

/// Each rule's fields are parted by semicolons.
fn sections(rules: &[&str]) -> String {
    let rule = |(name, fields): (usize, &&str)| {
        format!("[[rule]]\nname = 'r{name}'\nrate = '1mbit'\n{}\n", fields.replace(';', "\n"))
    };
    rules.iter().enumerate().map(rule).collect()
}

fn said(keys: &str, rules: &[&str]) -> String {
    let (Ok((_, problems)) | Err(problems)) = check_on(keys, &sections(rules));
    problems.0.iter().map(ToString::to_string).collect()
}

#[test]
fn all_of_it_is_printed_as_it_is_read() {
    let rules = [
        "vni = [0, '5-9', 4294967295]; per = ['src', 'vni']",
        "unit = ['restic', 'docker-*.scope']; per = 'cgroup'",
        "cgroup = 'user.slice/'; mark = [0x10, '256/0xff00']",
    ];
    assert_reads_back(&policy_on("tunnels = ['VXLAN', 'vxlan:8472', 'gre']", &sections(&rules)));
}

#[test]
fn a_service_has_one_bucket_unless_it_is_told_otherwise() {
    let policy = policy_on(
        "",
        &sections(&["unit = 'a'", "cgroup = '/a'", "unit = 'b'; per = 'flow'", "mark = 1"]),
    );
    let parts = policy.rules.iter().map(|rule| rule.config.scope.parts.len());
    assert_eq!(Vec::from_iter(parts), [0, 0, 5, 5]);
}

#[test]
fn what_cannot_work_is_said() {
    let masks = [
        "mark = ['1/1', '2/2', '4/4']; direction = 'egress'",
        "mark = ['8/8', 16]; direction = 'egress'",
    ];
    for (keys, rules, words) in [
        ("tunnels = 'vxln'", &[][..], "vxlan"),
        ("tunnels = 'gre:47'", &[], "has no port"),
        ("tunnels = ['vxlan:6081', 'geneve']", &[], "both have port 6081"),
        ("", &["vni = 1"], "no packet has a `vni`"),
        ("tunnels = 'ipip'", &["per = 'vni'"], "no packet has a `vni`"),
        ("tunnels = 'gre'", &["per = ['vni', 'interface']"], "`interface` or `vni`, but not both"),
        ("hook = 'xdp'", &["unit = 'a'"], "XDP knows no cgroup"),
        ("hook = 'xdp-generic'", &["per = 'cgroup'"], "XDP knows no cgroup"),
        ("hook = 'xdp'", &["mark = 1; direction = 'both'"], "XDP knows no cgroup and no mark"),
        ("", &["mark = 1"], "set direction `egress`"),
        ("", &masks, "5 different masks"),
    ] {
        assert!(said(keys, rules).contains(words), "{keys} {rules:?}: {}", said(keys, rules));
    }
    assert_eq!(
        said("hook = 'xdp'\ntunnels = 'gtp'", &["vni = 1", "unit = 'a'; direction = 'egress'"]),
        ""
    );
}

#[test]
fn a_rule_is_hidden_only_by_one_that_takes_its_packets() {
    for (first, second, is_hidden) in [
        ("cgroup = '/a'", "cgroup = '/a/b'", true),
        ("cgroup = '/a/b'", "cgroup = '/a'", false),
        ("cgroup = '/a'", "cgroup = '/ab'", false),
        ("cgroup = '/'", "", false),
        ("", "unit = 'a'", true),
        ("unit = ['a', 'b']", "unit = 'b.service'", true),
        ("unit = 'a'", "unit = 'b'", false),
        ("mark = '0x100/0xff00'", "mark = 0x101", true),
        ("mark = 0x100", "mark = '0x100/0xff00'", false),
        ("vni = '1-9'", "vni = 5", true),
        ("vni = '0-4294967295'", "", false),
    ] {
        let [first, second] = [first, second].map(|it| format!("{it}; direction = 'egress'"));
        assert_eq!(
            said("tunnels = 'vxlan'", &[&first, &second]).contains("hidden"),
            is_hidden,
            "{first}, {second}"
        );
    }
}
