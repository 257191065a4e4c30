//! Where `add` puts a rule, and what it says of it.

use serde_json::{Value as Json, json};

use super::*;

/// The rules in order, and the warnings or errors.
fn add(policy: &Policy, fields: Json, before: Option<&str>) -> (String, String) {
    let fields = serde_json::from_value(fields).unwrap();
    let (policy, problems) = policy
        .add("new", fields, before, &Files::default())
        .unwrap_or_else(|problems| (policy.clone(), problems));
    let names = Vec::from_iter(policy.rules.iter().map(|rule| rule.name.as_str()));
    (names.join(" "), lines(&problems))
}

fn rules(rules: &[(&str, &str)]) -> Policy {
    let rules = rules.iter().map(|(name, fields)| format!("{{ name = '{name}', {fields} }}"));
    policy_with(&format!("rule = [{}]", Vec::from_iter(rules).join(",")), &[("empty", "")])
}

const SSH: (&str, &str) = ("ssh", "proto = 'tcp', port = 22, action = 'pass'");
const GAME: (&str, &str) = ("game", "proto = 'udp', dport = 27015, rate = '1mbit'");
const SYNS: (&str, &str) = ("syns", "tcp_syn = true, rate = '9pps'");
const OUT: (&str, &str) = ("out", "direction = 'egress', rate = '1mbit'");
const REST: (&str, &str) = ("rest", "rate = '9mbit'");

#[test]
fn a_drop_goes_ahead_of_every_limit_that_overlaps_it_and_behind_what_passes() {
    let listed = ("listed", "src_file = 'empty', rate = '1mbit'");
    let friend = ("friend", "src = '192.0.2.0/24', action = 'pass'");
    let other = ("other", "src = '10.0.0.0/8', rate = '1mbit'");
    for (before, order, said) in [
        (&[SSH, GAME, SYNS, REST][..], "ssh new game syns rest", "take first: `ssh` (pass)"),
        (&[OUT, other, GAME, SSH, REST], "out other ssh new game rest", "first: `ssh` (pass)"),
        (&[SYNS, SSH], "new syns ssh", "would pass after it: `ssh`"),
        (&[friend, REST], "friend new rest", "rule `new` is hidden: rule `friend`"),
        (&[listed, REST], "new listed rest", ""),
    ] {
        let (names, warnings) =
            add(&rules(before), json!({"src": "192.0.2.9", "action": "drop"}), None);
        assert_eq!(names, order);
        assert!(warnings.contains(said) && said.is_empty() == warnings.is_empty(), "{warnings}");
    }
}

#[test]
fn a_drop_that_only_observes_lets_nothing_off_a_narrower_limit() {
    let fields = json!({"src": "192.0.2.9", "action": "drop", "observe": true});
    assert_eq!(add(&rules(&[GAME]), fields, None).0, "game new");
}

#[test]
fn a_chosen_place_is_kept_and_its_effects_are_told() {
    let policy = rules(&[GAME, SYNS]);
    let (names, said) = add(&policy, json!({"src": "192.0.2.9", "action": "drop"}), Some("syns"));
    assert!(names == "game new syns" && said.contains("`game` (police)"), "{said}");
    let (_, said) = add(&policy, json!({"proto": "udp", "rate": "1mbit"}), Some("game"));
    assert!(said.contains("rule `game` is hidden: rule `new`"), "{said}");
}

#[test]
fn a_rule_that_overrides_subscribers_counts_them() {
    let rows =
        "name,addresses\nann,100.64.0.1 100.64.0.9 2001:db8::1\nbob,100.64.1.0/24\ncy,10.0.0.1";
    let policy = policy_with(&format!("{TABLE}\nrate = '1mbit'"), &[("rows", rows)]);
    for (fields, whom) in [
        (json!({"dst": "100.64.0.0/16", "per": "dst", "rate": "1mbit"}), "2 subscribers"),
        (json!({"src": "100.64.1.7", "proto": "tcp", "action": "pass"}), "1 subscriber, `bob`"),
        (json!({"rate": "1mbit"}), "3 subscribers, such as `ann`"),
        (json!({"dst": "192.0.2.0/24", "rate": "1mbit"}), ""),
        (json!({"dport": 53, "rate": "1mbit"}), "out of their plans by `dport`"),
    ] {
        let (_, said) = add(&policy, fields, None);
        assert!(said.contains(whom) && whom.is_empty() == said.is_empty(), "{said}");
    }
}

#[test]
fn an_edit_cannot_delay_under_xdp() {
    let policy = source("interface = [{ name = 'eth*', hook = 'xdp' }]", &[]).restore().unwrap();
    let fields = json!({"interface": "eth0", "action": "delay", "rate": "1mbit"});
    assert!(add(&policy, fields, None).1.contains("error: rule `new`: XDP cannot delay"));
}
