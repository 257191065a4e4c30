//! Plans, their schedules, and finding those who have them.

use serde_json::{Value as Json, json};
use shaper_common::abi::side::Side;

use super::{assert_problems, assert_reads_back, lines};
use crate::{
    Policy, diff,
    fixtures::{check, policy, policy_with},
    model::subject::Subject,
};

const PLANS: &str = "[daemon]\ntimezone = 'Europe/Berlin'
    [[pool]]\nname = 'mast'\ndownload = '1gbit'\nupload = '1gbit'\n[[pool]]\nname = 'hill'\nrate = '1gbit'
    [[plan]]\nname = 'home'\ndownload = '50mbit'\nupload = '10mbit'\nmin_download = '20mbit'\nquota = '1TB/month'
    [[plan]]\nname = 'pro'\nrate = '200mbit'\npool = 'hill'
    [[subscribers]]\nfile = 'rows'\nupload = '1mbit'\npool = 'mast'\n";
const ROWS: &str = "name,addresses,plan,download,pool,Suspended,Circuit Name,Device Name,MAC
    ann,10.0.0.1,home,,,no,Old Bakery,Roof dish,00-1B-44-11-3A-B7
    bob,10.0.0.2,home,80mbit,mast,,Bakery Müller,,001b.4411.3ab8
    eve,10.0.0.3,pro,,,YES,Library,Roof dish,
    joe,10.0.0.4,,5mbit,,0,,,";

fn with(sections: &str) -> Policy {
    policy_with(&format!("{PLANS}{sections}"), &[("rows", ROWS)])
}

fn set(policy: &Policy, name: &str, fields: Json) -> Result<(Policy, String), String> {
    let patch = serde_json::from_value(fields).unwrap();
    let edited = policy
        .intended_change(name, &patch)
        .and_then(|it| policy.set(&it.0, &it.1, &Default::default()));
    edited.map(|(policy, said)| (policy, lines(&said))).map_err(|it| it.to_string())
}

/// The Mbit/s of download, upload and least download.
fn mbit(policy: &Policy, name: &str) -> [u32; 3] {
    let fields = policy.find_entry(name).unwrap().fields;
    let [download, upload] = fields.rates().by_side();
    [download, upload, fields.minimums().get(Side::In)]
        .map(|it| it.map_or(0, |it| (it.per_second() / 125_000.0) as u32))
}

#[test]
fn a_row_goes_before_its_plan_and_that_before_the_section() {
    let policy = with("[suspension]\nallow = '192.0.2.0/24'");
    let names = ["ann", "bob", "eve", "joe"];
    assert_eq!(
        names.map(|it| mbit(&policy, it)),
        [[50, 10, 20], [80, 10, 20], [200, 200, 0], [5, 1, 0]]
    );
    assert_eq!(
        names.map(|it| policy.find_entry(it).unwrap().config.is_suspended()),
        [false, false, true, false]
    );
    assert_reads_back(&policy);

    let (moved, _) = set(&policy, "bob", json!({"plan": "pro"})).unwrap();
    let fields = moved.find_entry("bob").unwrap().fields;
    assert_eq!(
        (mbit(&moved, "bob"), fields.quota, &*fields.pool.as_ref().unwrap().0),
        ([200, 200, 0], None, "mast")
    );
    assert_reads_back(&moved);
}

#[test]
fn a_change_of_a_plan_is_one_change_that_reaches_all_who_have_it() {
    let (before, _) = set(&with(""), "ann", json!({"upload": "3mbit"})).unwrap();
    let (after, _) = set(&before, "plan:home", json!({"rate": "60mbit"})).unwrap();
    assert_eq!(
        ["ann", "bob", "eve"].map(|it| mbit(&after, it)),
        [[60, 3, 20], [80, 60, 20], [200, 200, 0]]
    );
    let change = "plan `home`: download 50 Mbit/s → 60 Mbit/s, upload 10 Mbit/s → 60 Mbit/s";
    assert_eq!(diff::between(&before, &after), [change]);
    assert_reads_back(&after);
    for (name, fields, words) in [
        ("plan:hom", json!({"rate": "1mbit"}), "did you mean `home`"),
        ("plan:home", json!({"pool": "none"}), "no [[pool]] is named"),
        ("plan:home", json!({"download": null}), "needs `download`"),
        ("plan:home", json!({"dport": 53}), "is for rules"),
        ("plan:home", json!({"burst_download": "1gbit"}), "needs `burst_for` or `burst_amount`"),
        ("ann", json!({"plan": "gold"}), "choose from home, pro"),
    ] {
        let why = set(&before, name, fields).unwrap_err();
        assert!(why.contains(words), "{why}");
    }
}

#[test]
fn a_minimum_follows_its_rate_down() {
    let start = with(
        "[[rule]]\nname = 'r'\nsrc = '192.0.2.1'\nrate = '9mbit'\nmin_rate = '8mbit'\npool = 'hill'",
    );
    let (start, _) = set(&start, "joe", json!({"min_download": "4mbit"})).unwrap();
    for (target, name) in [("ann", "ann"), ("plan:home", "ann"), ("joe", "joe"), ("r", "r")] {
        let (lowered, _) = set(&start, target, json!({"rate": "2mbit"})).unwrap();
        assert_eq!(mbit(&lowered, name), [2; 3], "{target}");
        assert_reads_back(&lowered);
    }
    let (lowered, said) = set(&start, "ann", json!({"download": "2mbit"})).unwrap();
    assert!(
        said.contains("minimum of 20 Mbit/s is above its own rate, so 2 Mbit/s counts"),
        "{said}"
    );
    assert_eq!(
        mbit(&set(&lowered, "ann", json!({"download": "30mbit"})).unwrap().0, "ann"),
        [30, 10, 20]
    );
    assert!(
        set(&start, "joe", json!({"min_download": "6mbit"}))
            .unwrap_err()
            .contains("lower the minimum")
    );

    let pools = policy(
        "[[pool]]\nname = 'a'\nrate = '9mbit'\n[[pool]]\nname = 'b'\nparent = 'a'\nmin_rate = '8mbit'",
    );
    let (lowered, _) = set(&pools, "b", json!({"rate": "2mbit"})).unwrap();
    assert_eq!(lowered.pools[1].minimum(Side::In), "2mbit".parse().ok());
}

#[test]
fn schedules_go_by_the_local_clock_across_daylight_saving() {
    let policy = with(
        "[[schedule]]\nplan = 'home'\ndays = 'Sat-Sun'\nhours = '23:00 - 7:00'\ndownload = '300mbit'
        [[schedule]]\nplan = 'home'\nhours = '0-7'\ndownload = '10mbit'
        [[schedule]]\npool = 'mast'\ndays = 'fri'\nrate = '2gbit'",
    );
    assert_reads_back(&policy);
    let at = |time: &str| policy.on_schedule(&policy.schedules_at(time.parse().unwrap())).unwrap();
    for (time, expected) in [
        ("2027-03-27T05:59Z", [10, 10, 10]),
        ("2027-03-27T06:00Z", [50, 10, 20]),
        ("2027-03-27T22:00Z", [300, 10, 20]),
        // The clocks have gone forward.
        ("2027-03-28T04:59Z", [300, 10, 20]),
        ("2027-03-28T05:00Z", [50, 10, 20]),
        // Sunday's night ends on Monday.
        ("2027-03-29T04:00Z", [300, 10, 20]),
        ("2027-03-29T21:30Z", [50, 10, 20]),
        // Both times that it is half past two.
        ("2027-10-31T00:30Z", [300, 10, 20]),
        ("2027-10-31T01:30Z", [300, 10, 20]),
    ] {
        assert_eq!(
            [mbit(&at(time), "ann"), mbit(&at(time), "bob")],
            [expected, [80, 10, expected[2]]],
            "{time}"
        );
    }
    let rates = |time| at(time).pools[0].rates.map(|it| it.to_string());
    assert_eq!(
        [rates("2027-03-25T22:59Z"), rates("2027-03-25T23:00Z")],
        [["1 Gbit/s"; 2], ["2 Gbit/s"; 2]]
    );
}

#[test]
fn what_cannot_work_is_refused_where_it_is_written() {
    for (sections, words) in [
        ("[[schedule]]\nplan = 'hom'\ndays = 'sat'\nrate = '1mbit'", "did you mean `home`"),
        ("[[schedule]]\ndays = 'sat'\nrate = '1mbit'", "either `plan` or `pool`"),
        ("[[schedule]]\nplan = 'home'\nrate = '1mbit'", "`hours` or `days`"),
        ("[[schedule]]\nplan = 'home'\nhours = '7-7'\nrate = '1mbit'", "ends when it starts"),
        ("[[schedule]]\nplan = 'home'\nhours = '11pm-7am'\nrate = '1mbit'", "like 23:00-07:00"),
        ("[[schedule]]\nplan = 'home'\ndays = 'weekend'\nrate = '1mbit'", "like sat,sun"),
        ("[[schedule]]\npool = 'hill'\ndays = 'sat'\nrate = '5pps'", "another unit"),
        ("[[plan]]\nname = 'pro'\nrate = '1mbit'", "the name is taken"),
        ("[[plan]]\nname = 'new'\npool = 'valley'", "no [[pool]] is named `valley`"),
        ("[[rule]]\nname = 'r'\nplan = 'home'\nrate = '1mbit'", "only subscribers have `plan`"),
    ] {
        let why = check(&format!("{PLANS}{sections}"), &[("rows", ROWS)]).unwrap_err().to_string();
        assert!(why.contains(words) && why.contains("/policy:"), "{why}");
    }
    let rows = "name,ip,plan,suspended\na,10.0.0.1,gold,\nb,10.0.0.2,home,2026-11-01";
    assert_problems(
        PLANS,
        &[("rows", rows)],
        &[&["rows:2", "`gold`"], &["rows:3", "neither yes nor no"]],
    );
}

#[test]
fn a_column_of_plans_is_unused_in_a_policy_that_has_none() {
    let rows = "name,ip,plan,download,upload\na,10.0.0.1,Fibre 100,9mbit,1mbit";
    assert_problems("[[subscribers]]\nfile = 'rows'", &[("rows", rows)], &[&["not used: plan"]]);
}

#[test]
fn a_rule_that_subscribers_can_choose_to_match_is_warned_of() {
    for (fields, is_a_way_out) in [
        ("dscp = 'ef'\naction = 'pass'", true),
        ("proto = 'udp'\ndport = 53\nrate = '1gbit'", true),
        ("ttl = 7\nvlan = 5\naction = 'pass'", true),
        ("dport = 53\ndst = '192.0.2.53'\naction = 'pass'", false),
        ("dscp = 'ef'\naddr = '192.0.2.0/24'\naction = 'pass'", false),
        ("dport = 25\naction = 'drop'", false),
        ("vlan = 5\naction = 'pass'", false),
    ] {
        let (_, said) =
            check(&format!("{PLANS}[[rule]]\nname = 'r'\n{fields}"), &[("rows", ROWS)]).unwrap();
        assert_eq!(
            lines(&said).contains("lets subscribers out of their plans"),
            is_a_way_out,
            "{fields}"
        );
    }
}

#[test]
fn a_part_finds_a_subscriber_and_only_the_whole_changes_one() {
    let policy = with("");
    let name_of = |found| match found {
        Ok(Subject::Entry(entry, _)) => entry.name.to_owned(),
        Ok(Subject::Pool(_)) => unreachable!(),
        Err(why) => format!("{why}"),
    };
    for (text, shown, changed) in [
        ("MÜLL", "bob", "did you mean `bob` (Bakery Müller)?"),
        ("library", "eve", "eve"),
        ("00:1b:44:11:3A:B8", "bob", "bob"),
        ("001B44113AB7", "ann", "ann"),
        ("11-3a-b7", "ann", "did you mean `ann`"),
        ("10.0.0.4", "joe", "joe"),
        ("bakery", "`ann` (Old Bakery), `bob` (Bakery Müller)", "`ann` (Old Bakery), `bob`"),
        ("Roof dish", "fits several", "fits several"),
    ] {
        let found = name_of(Subject::search(&policy, text));
        assert!(found == shown || (shown.len() > 3 && found.contains(shown)), "{text}: {found}");
        match set(&policy, text, json!({"priority": 7})) {
            Ok((after, _)) => assert!(
                diff::between(&policy, &after)[0].starts_with(&format!("subscriber `{changed}`"))
            ),
            Err(why) => assert!(changed.len() > 3 && why.contains(changed), "{text}: {why}"),
        }
    }
}

#[test]
fn the_rules_that_go_before_a_suspension_are_named() {
    let rules = "[[rule]]\nname = 'cdn'\naddr = '192.0.2.0/24'\naction = 'pass'
        [[rule]]\nname = 'mail'\ndport = 25\naction = 'drop'";
    let (policy, said) = check(&format!("{PLANS}{rules}"), &[("rows", ROWS)]).unwrap();
    for said in [lines(&said), set(&policy, "ann", json!({"suspended": true})).unwrap().1] {
        assert!(said.contains("does not stop what these match: `cdn`\n"), "{said}");
    }
}
