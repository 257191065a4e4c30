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

fn filed(rows: &[&str]) -> Policy {
    let sections = "[[plan]]\nname = 'home'\nrate = '10mbit'\n[[subscribers]]\nfile = 'rows'";
    policy_with(
        sections,
        &[("rows", &format!("name,ip,plan,download,upload,suspended\n{}", rows.join("\n")))],
    )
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
    let is_refused = |(old, new)| of(old).refuse_to_shrink_to(&of(new)).is_err();
    assert_eq!(
        [(100, 80), (100, 79), (10, 0), (11, 0), (30, 20), (0, 9)].map(is_refused),
        [false, true, false, true, false, false]
    );
}
