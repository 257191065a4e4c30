use serde_json::json;
use shaper_policy::{
    Policy,
    fixtures::{policy, policy_with},
};

use super::*;

fn start() -> DesiredState {
    DesiredState::new("", policy("[[rule]]\nname = 'a'\nrate = '1mbit'"))
}

fn set(
    desired: &DesiredState,
    fields: serde_json::Value,
    lasts: Option<u64>,
    confirm: Option<u64>,
) -> (DesiredState, bool) {
    let time = |seconds: Option<u64>| seconds.map(|seconds| Time(Duration::from_secs(seconds)));
    let patch = serde_json::from_value(fields).unwrap();
    let edit =
        PolicyEdit::Set { name: "a".into(), patch, files: Files::default(), lasts: time(lasts) };
    let edited = edit.applied_to(desired, time(confirm), Duration::ZERO).unwrap();
    (edited.desired, !edited.effects.is_empty())
}

fn fields_at(desired: &DesiredState, seconds: u64) -> serde_json::Value {
    json!(desired.at(Duration::from_secs(seconds)).policy().rules[0].fields)
}

#[test]
fn temporary_changes_end_one_by_one_and_leave_lasting_ones() {
    let (desired, _) = set(&start(), json!({"rate": "2mbit"}), Some(60), None);
    let (desired, _) = set(&desired, json!({"rate": "3mbit"}), Some(10), None);
    let (desired, _) = set(&desired, json!({"overhead": 24}), None, None);
    for (seconds, rate) in [(9, "3 Mbit/s"), (10, "2 Mbit/s"), (60, "1 Mbit/s")] {
        assert_eq!(fields_at(&desired, seconds), json!({"rate": rate, "overhead": 24}));
    }
}

#[test]
fn setting_a_temporary_value_for_good_is_a_change_and_a_repeat_is_none() {
    let (desired, _) = set(&start(), json!({"rate": "2mbit"}), Some(60), None);
    let (desired, changed) = set(&desired, json!({"rate": "2mbit"}), None, None);
    assert!(changed && desired.next_deadline().is_none());
    for (lasts, confirm) in [(None, None), (Some(5), None), (None, Some(5))] {
        let (repeated, changed) = set(&desired, json!({"rate": "2000kbit"}), lasts, confirm);
        assert!(!changed && repeated.next_deadline().is_none());
    }
}

#[test]
fn a_temporary_change_brings_back_no_old_list() {
    let with = |desired: &DesiredState, fields, list: &str, lasts: Option<u64>| {
        let [patch, files] = [fields, json!({"ban": list})];
        let edit = PolicyEdit::Set {
            name: "a".into(),
            patch: serde_json::from_value(patch).unwrap(),
            files: serde_json::from_value(files).unwrap(),
            lasts: lasts.map(|seconds| Time(Duration::from_secs(seconds))),
        };
        edit.applied_to(desired, None, Duration::ZERO).unwrap().desired
    };
    let desired = with(&start(), json!({"src_file": "ban", "rate": "2mbit"}), "10.0.0.1", Some(9));
    let desired = with(&desired, json!({"src_file": "ban"}), "10.0.0.2", None);
    assert_eq!(json!(desired.policy().files), json!({"ban": "10.0.0.2"}));
}

#[test]
fn unconfirmed_changes_go_back_to_before_the_first() {
    let (desired, _) = set(&start(), json!({"rate": "2mbit"}), None, Some(10));
    let (desired, _) = set(&desired, json!({"rate": "3mbit"}), None, Some(20));
    assert_eq!(fields_at(&desired, 19), json!({"rate": "3 Mbit/s"}));
    assert_eq!(fields_at(&desired, 20), json!({"rate": "1 Mbit/s"}));
    let confirmed = PolicyEdit::Confirm.applied_to(&desired, None, Duration::ZERO).unwrap().desired;
    assert_eq!(fields_at(&confirmed, 20), json!({"rate": "3 Mbit/s"}));
}

fn add(desired: &DesiredState, lasts: Option<u64>) -> Edited {
    let edit = PolicyEdit::Add {
        name: "ban".into(),
        fields: serde_json::from_value(json!({"src": "10.0.0.1", "action": "drop"})).unwrap(),
        files: Files::default(),
        before: None,
        lasts: lasts.map(|seconds| Time(Duration::from_secs(seconds))),
    };
    edit.applied_to(desired, None, Duration::ZERO).unwrap()
}

fn has_ban_at(desired: &DesiredState, seconds: u64) -> bool {
    desired.at(Duration::from_secs(seconds)).policy().rule_index("ban").is_some()
}

#[test]
fn a_rule_for_a_time_ends_when_the_last_add_says() {
    let banned = add(&start(), Some(10)).desired;
    assert!(has_ban_at(&banned, 9) && !has_ban_at(&banned, 10));
    let longer = add(&banned, Some(20));
    assert_eq!(longer.effects, [Effect::Lasts(Time(Duration::from_secs(20)))]);
    assert!(has_ban_at(&longer.desired, 19) && !has_ban_at(&longer.desired, 20));
    let for_good = add(&banned, None);
    assert_eq!(for_good.effects, [Effect::RuleStays("ban".into())]);
    let again = add(&for_good.desired, Some(5));
    assert!(again.effects.is_empty() && again.desired.next_deadline().is_none());
}

#[test]
fn set_keeps_a_rule_s_end_and_remove_forgets_it() {
    let after = |desired: &DesiredState, edit: PolicyEdit| {
        edit.applied_to(desired, None, Duration::ZERO).unwrap().desired
    };
    let banned = add(&start(), Some(10)).desired;
    for lasts in [None, Some(Time(Duration::from_secs(60)))] {
        let patch = serde_json::from_value(json!({"src": "10.0.0.2"})).unwrap();
        let set = PolicyEdit::Set { name: "ban".into(), patch, files: Files::default(), lasts };
        let ended = after(&banned, set).at(Duration::from_secs(10));
        assert!(!has_ban_at(&ended, 0) && ended.next_deadline().is_none());
    }
    let removed = after(&banned, PolicyEdit::Remove { name: "ban".into() });
    assert!(removed.next_deadline().is_none() && has_ban_at(&add(&removed, None).desired, 99));
}

#[test]
fn a_change_of_one_way_leaves_a_temporary_change_of_the_other() {
    let link = policy("[[rule]]\nname = 'a'\ndirection = 'both'\nrate = '1mbit'");
    let (desired, _) =
        set(&DesiredState::new("", link), json!({"upload": "2mbit"}), Some(60), None);
    let (desired, _) = set(&desired, json!({"download": "3mbit"}), Some(10), None);
    assert_eq!(fields_at(&desired, 0)["egress_rate"], "2 Mbit/s");
    let (desired, _) = set(&desired, json!({"download": "4mbit"}), None, None);
    for (seconds, upload) in [(0, "2 Mbit/s"), (60, "1 Mbit/s")] {
        let expected = json!({"direction": "both", "rate": "4 Mbit/s", "egress_rate": upload});
        assert_eq!(fields_at(&desired, seconds), expected);
    }
}

/// What `set` changes, and its warnings or its refusal.
fn said(policy: &Policy, name: &str, fields: serde_json::Value) -> String {
    let before = DesiredState::new("", policy.clone());
    let [lasting, temporary] = [None, Some(Time(Duration::from_secs(9)))].map(|lasts| {
        let patch = serde_json::from_value(fields.clone()).unwrap();
        let edit = PolicyEdit::Set { name: name.into(), patch, files: Files::default(), lasts };
        match edit.applied_to(&before, None, Duration::ZERO) {
            Ok(Edited { effects, warnings, .. }) => {
                let warnings = String::from_iter(warnings.0.iter().map(|it| format!("; {it}")));
                format!("{}{warnings}", effects[0])
            }
            Err(problems) => problems.to_string(),
        }
    });
    assert_eq!(lasting, temporary);
    lasting
}

#[test]
fn set_takes_an_address_or_a_circuits_name() {
    let rows = "Circuit ID,Circuit Name,IPv4,Download Max,Upload Max\n100,Mill,100.64.0.4/30,5,1\n\
                64,Twin,100.64.1.1,5,1\n65,Twin,100.64.1.2,5,1";
    let sections = "[[subscribers]]\nfile = 'rows'\nunlisted = '100.64.0.0/16'\nrate = '1mbit'
        [[rule]]\nname = 'one'\nsrc = '192.0.2.1'\nrate = '1mbit'
        [[rule]]\nname = 'many'\nsrc = '192.0.2.0/24'\nrate = '1mbit'";
    let policy = policy_with(sections, &[("rows", rows)]);
    let changed = "subscriber `100`: download 5 Mbit/s → 9 Mbit/s";
    for (name, expected) in [
        ("100.64.0.5", changed),
        ("100.64.0.4/30", changed),
        ("Mill", changed),
        ("192.0.2.1", "rule `one`: rate 1 Mbit/s → 9 Mbit/s"),
        ("Twin", "of `64` (Twin), `65` (Twin)"),
        ("100.64.9.9", "only one of the addresses under `unlisted`"),
        ("192.0.2.9", "only one of the addresses under `many`"),
        ("203.0.113.1", "no subscriber has 203.0.113.1"),
    ] {
        let said = said(&policy, name, json!({"download": "9mbit"}));
        assert!(said.contains(expected), "{name}: {said}");
    }
    assert_eq!(policy.entry("Mill").unwrap().name, "100");
    let refusal = policy.remove_subscriber("100.64.0.5").unwrap_err();
    assert!(refusal.to_string().ends_with("it belongs to `100`"), "{refusal}");
}

#[test]
fn the_rate_of_a_defended_default_rule_is_its_total() {
    let policy = policy(
        "[[pool]]\nname = 'total'\nrate = '20kpps'\ndefend = true
        [[rule]]\nname = 'default'\nper = 'src'\npool = 'total'",
    );
    let said = |fields| said(&policy, "default", fields);
    assert_eq!(said(json!({"rate": "50kpps"})), "pool `total`: rate 20 kpps → 50 kpps");
    assert_eq!(said(json!({"per": "src", "rate": "9pps"})), "rule `default`: rate unset → 9 pps");
    assert_eq!(said(json!({"overhead": 24})), "rule `default`: overhead unset → 24");
    assert!(said(json!({"rate": "50kpps", "overhead": 24})).contains("set it on its own"));
    assert!(said(json!({"per": "src", "rate": "50kpps"})).contains("pool `total` has less"));
}

#[test]
fn a_new_plan_warns_of_a_boost_that_goes_before_it() {
    let sections = "[[plan]]\nname = 'pro'\nrate = '25mbit'\n[[subscribers]]\nfile = 'rows'";
    let rows = "name,addresses,download,upload\na,10.0.0.1,10mbit,5mbit";
    let start = DesiredState::new("", policy_with(sections, &[("rows", rows)]));
    let warnings = |desired: &DesiredState| {
        let patch = serde_json::from_value(json!({"plan": "pro"})).unwrap();
        let edit =
            PolicyEdit::Set { name: "a".into(), patch, files: Files::default(), lasts: None };
        let warnings = edit.applied_to(desired, None, Duration::ZERO).unwrap().warnings;
        String::from_iter(warnings.0.iter().map(ToString::to_string))
    };
    assert_eq!(warnings(&start), "");
    for lasts in [None, Some(60)] {
        let said = warnings(&set(&start, json!({"download": "20mbit"}), lasts, None).0);
        assert!(said.contains("keeps its download of 20 Mbit/s"), "{said}");
    }
}
