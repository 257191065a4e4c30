//! What a reload keeps of live changes.

use serde_json::{Value as Json, json};

use super::{assert_reads_back, lines};
use crate::{
    Policy,
    check::{live::LiveChanges, subscriber_spec::SubscriberSpec},
    fixtures::policy_with,
    syntax::{fields::Patch, problems::Problems},
};

const ANN: &str = "ann,10.0.0.1,home,,,";
const BOB: &str = "bob,10.0.0.2,home,,,";

struct Desk {
    policy: Policy,
    live: LiveChanges,
}

const PLANS: &str = "[[plan]]\nname = 'home'\nrate = '10mbit'
    [[plan]]\nname = 'cutoff'\nrate = '10mbit'\nsuspended = true
    [[plan]]\nname = 'gold'\nrate = '90mbit'";

fn filed(rows: &[&str]) -> Policy {
    filed_with(PLANS, rows)
}

fn filed_with(plans: &str, rows: &[&str]) -> Policy {
    let rows = format!("name,ip,plan,download,upload,suspended\n{}", rows.join("\n"));
    policy_with(&format!("{plans}\n[[subscribers]]\nfile = 'rows'"), &[("rows", &rows)])
}

fn patch(fields: Json) -> Patch {
    serde_json::from_value(fields).unwrap()
}

impl Desk {
    fn new() -> Self {
        Self { policy: filed(&[ANN, BOB]), live: LiveChanges::default() }
    }

    fn edit(
        &mut self,
        name: &str,
        edit: impl FnOnce(&Policy) -> Result<(Policy, Problems), Problems>,
    ) {
        let (after, _) = edit(&self.policy).unwrap();
        self.live.note(name, &self.policy, &after);
        self.policy = after;
    }

    fn set(&mut self, name: &str, fields: Json) {
        self.edit(name, |it| it.set(name, &patch(fields), &Default::default()));
    }

    fn add(&mut self, name: &str, keys: Json) {
        let mut spec = SubscriberSpec::default();
        patch(keys).0.iter().for_each(|(key, json)| spec.set(key, json).unwrap());
        self.edit(name, |it| it.add_subscriber(name, &spec, true));
    }

    /// Gives the warnings.
    fn reload(&mut self, rows: &[&str]) -> String {
        let mut said = Problems::default();
        (self.policy, self.live) = self.live.carry(&self.policy, &filed(rows), &mut said);
        assert_reads_back(&self.policy);
        lines(&said)
    }

    /// Its first address, its Mbit/s each way, and a `!` if it is suspended.
    fn of(&self, name: &str) -> String {
        let Some(index) = self.policy.roster.index_of(name) else { return "gone".into() };
        let (entry, address) =
            (self.policy.subscriber(index), self.policy.roster.subscribers[index].addresses[0]);
        let [down, up] = entry.config.buckets.unwrap().map(|it| it.rate.per_second() / 125_000.0);
        format!("{address} {down}/{up}{}", if entry.config.is_suspended() { "!" } else { "" })
    }
}

#[test]
fn a_field_stays_until_the_file_changes_that_same_one() {
    let mut desk = Desk::new();
    desk.set("ann", json!({"download": "50mbit", "suspended": true}));
    for (row, expected, is_overruled) in [
        (ANN, "10.0.0.1 50/10!", false),
        ("ann,10.0.0.9,home,,3mbit,no", "10.0.0.9 50/3!", false),
        ("ann,10.0.0.9,home,20mbit,3mbit,no", "10.0.0.9 20/3!", true),
        ("ann,10.0.0.9,home,20mbit,3mbit,yes", "10.0.0.9 20/3!", false),
        (ANN, "10.0.0.1 10/10", false),
    ] {
        let said = desk.reload(&[row, BOB]);
        assert_eq!((&*desk.of("ann"), said.contains("`ann`")), (expected, is_overruled), "{row}");
    }
    assert!(desk.live.is_empty());
}

#[test]
fn one_who_has_paid_stays_connected_while_the_export_lags() {
    let suspended = ["ann,10.0.0.1,home,,,yes"];
    let mut desk = Desk { policy: filed(&suspended), ..Desk::new() };
    desk.set("ann", json!({"suspended": false}));
    for (rows, expected) in [(suspended, "10/10"), ([ANN], "10/10"), (suspended, "10/10!")] {
        desk.reload(&rows);
        assert_eq!(desk.of("ann"), format!("10.0.0.1 {expected}"));
    }
}

#[test]
fn who_is_added_stays_until_a_row_takes_over() {
    let mut desk = Desk::new();
    desk.add("eve", json!({"addresses": "10.0.0.3", "rate": "5mbit", "devices": "Roof dish"}));
    desk.add("joe", json!({"addresses": "10.0.0.4", "plan": "home"}));
    desk.set("eve", json!({"suspended": true}));
    assert_eq!(desk.reload(&[ANN, BOB]), "");
    assert_eq!(["eve", "joe"].map(|it| desk.of(it)), ["10.0.0.3 5/5!", "10.0.0.4 10/10"]);
    assert_eq!(desk.policy.roster.search("dish").len(), 1);
    let said = desk.reload(&["ann,10.0.0.4,home,,,", "eve,10.0.0.7,home,,,no"]);
    assert!(said.contains("`joe` no longer fits") && said.contains("`ann` has 10.0.0.4"), "{said}");
    assert_eq!(["eve", "joe"].map(|it| desk.of(it)), ["10.0.0.7 10/10!", "gone"]);
}

#[test]
fn who_is_removed_or_replaced_stays_so_until_the_row_changes() {
    let mut desk = Desk::new();
    desk.edit("bob", |it| it.remove_subscriber("bob"));
    desk.add("ann", json!({"addresses": "10.0.0.2", "rate": "5mbit"}));
    desk.reload(&["ann,10.0.0.1,home,,2mbit,", BOB]);
    assert_eq!(["ann", "bob"].map(|it| desk.of(it)), ["10.0.0.2 5/2", "gone"]);
    assert_eq!(
        json!(desk.live.count(&desk.policy)),
        json!({"changed": 1, "added": 0, "removed": 1, "plans": 0})
    );
    desk.reload(&["bob,10.0.0.8,home,,,"]);
    assert_eq!(["ann", "bob"].map(|it| desk.of(it)), ["gone", "10.0.0.8 10/10"]);
    assert!(desk.live.is_empty());
}

#[test]
fn a_changed_plan_stays_too() {
    let mut desk = Desk::new();
    desk.set("plan:home", json!({"download": "30mbit"}));
    desk.reload(&[ANN, "eve,10.0.0.3,home,,,"]);
    assert_eq!((&*desk.of("eve"), desk.live.count(&desk.policy).plans), ("10.0.0.3 30/10", 1));
}

#[test]
fn a_boost_ends_only_where_the_file_has_something_new() {
    let mut desk = Desk::new();
    desk.add("eve", json!({"addresses": "10.0.0.3", "rate": "5mbit"}));
    let boost = patch(json!({"rate": "99mbit"}));
    for (name, row, expected) in [
        ("ann", ANN, "download upload"),
        ("ann", "ann,10.0.0.1,home,,1mbit,", "download"),
        ("eve", ANN, "download upload"),
        ("eve", "eve,10.0.0.3,,5mbit,6mbit,", "download"),
    ] {
        let Patch(kept) =
            desk.live.carry_patch((name, &boost), &desk.policy, &filed(&[row])).unwrap();
        assert_eq!(Vec::from_iter(kept.keys().map(String::as_str)).join(" "), expected, "{row}");
    }
}

#[test]
fn a_policy_may_lose_a_fifth_or_ten() {
    let of = |count: u32| {
        let rows = Vec::from_iter((0..count).map(|n| format!("s{n},10.0.0.{n},home,,,")));
        filed(&Vec::from_iter(rows.iter().map(String::as_str)))
    };
    let is_refused =
        |(old, new)| LiveChanges::default().refuse_to_shrink(&of(old), &of(new)).is_err();
    assert_eq!(
        [(100, 80), (100, 79), (10, 0), (11, 0), (30, 20), (0, 9)].map(is_refused),
        [false, true, false, true, false, false]
    );
}

#[test]
fn only_those_from_files_count_as_lost() {
    let mut desk = Desk::new();
    for n in 10..30 {
        desk.add(&format!("s{n}"), json!({"addresses": format!("10.0.0.{n}"), "plan": "home"}));
    }
    let is_refused =
        |live: &LiveChanges| live.refuse_to_shrink(&desk.policy, &filed(&[ANN])).is_err();
    // With no notes they are as `[[subscriber]]` sections.
    assert_eq!([&desk.live, &LiveChanges::default()].map(is_refused), [false, true]);
}

#[test]
fn a_plans_suspension_ends_with_that_plan() {
    let mut desk = Desk::new();
    desk.add("eve", json!({"addresses": "10.0.0.3", "plan": "home"}));
    for name in ["ann", "eve"] {
        for (fields, is_suspended) in [
            (json!({"plan": "cutoff"}), true),
            (json!({"plan": "gold"}), false),
            (json!({"plan": "cutoff"}), true),
            (json!({"suspended": false}), false),
        ] {
            desk.set(name, fields.clone());
            let before = desk.of(name);
            desk.reload(&[ANN, BOB]);
            assert_eq!((before.ends_with('!'), desk.of(name)), (is_suspended, before), "{fields}");
        }
    }
}

#[test]
fn a_live_value_goes_before_a_live_plan_though_the_row_has_it_too() {
    let row = ["ann,10.0.0.1,home,50mbit,,"];
    let mut desk = Desk { policy: filed(&row), ..Desk::new() };
    desk.set("ann", json!({"plan": "gold"}));
    let before = desk.policy.clone();
    desk.set("ann", json!({"download": "50mbit"}));
    assert_eq!(crate::diff::between(&before, &desk.policy).len(), 1);
    desk.reload(&row);
    assert_eq!(desk.of("ann"), "10.0.0.1 50/90");
}

#[test]
fn a_plan_that_has_gone_takes_no_other_change_with_it() {
    let (mut desk, mut said) = (Desk::new(), Problems::default());
    desk.set("ann", json!({"plan": "gold", "upload": "2mbit", "suspended": true}));
    let filed = filed_with("[[plan]]\nname = 'home'\nrate = '10mbit'", &[ANN]);
    desk.policy = desk.live.carry(&desk.policy, &filed, &mut said).0;
    assert_eq!(desk.of("ann"), "10.0.0.1 10/2!");
    assert!(lines(&said).contains("no [[plan]] is named `gold`"));
}
