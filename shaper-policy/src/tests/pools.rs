//! Trees of pools, and the shares of their members.

use serde_json::Value as Json;
use shaper_common::abi::side::Side;

use super::*;

/// One pool on each line, from line 3.
fn pools(pools: &[&str]) -> String {
    format!("pool = [\n{}]\n", String::from_iter(pools.iter().map(|it| format!("{{ {it} }},\n"))))
}

fn rates(policy: &Policy) -> Vec<String> {
    let pools = policy.pools.iter();
    pools.map(|it| format!("{} {}, {}", it.side_name(Side::In), it.rates[0], it.rates[1])).collect()
}

fn set(policy: &Policy, name: &str, patch: Json) -> (Policy, String) {
    let edited = policy.set(name, &serde_json::from_value(patch).unwrap(), &Files::default());
    let (policy, problems) = edited.unwrap_or_else(|problems| (policy.clone(), problems));
    (policy, problems.0.iter().map(|problem| format!("{problem}\n")).collect())
}

const TREE: [&str; 3] = [
    "name = 'street', parent = 'town', upload = '5mbit'",
    "name = 'town', parent = 'all', min_rate = '10mbit'",
    "name = 'all', download = '90mbit', upload = '20mbit'",
];

#[test]
fn a_child_takes_what_it_lacks_from_its_parent() {
    assert_eq!(
        rates(&policy(&pools(&TREE))),
        [
            "download 90 Mbit/s, 5 Mbit/s",
            "download 90 Mbit/s, 20 Mbit/s",
            "download 90 Mbit/s, 20 Mbit/s"
        ]
    );
}

#[test]
fn a_released_pool_prints_as_it_did() {
    let pool =
        "shed_on_flows = [1, 2], shed_on_cpu = [70, 95], capacity = 40, rate = '9pps', name = 'a'";
    assert_eq!(
        json!(policy(&pools(&[pool])).pools).to_string(),
        r#"[{"name":"a","rate":"9 pps","capacity":"40 packets","shed_on_cpu":[70,95],"shed_on_flows":[1,2]}]"#
    );
}

#[test]
fn faults_in_the_tree_are_refused_once_and_by_line() {
    let sections = pools(&[
        "name = 'below', parent = 'a'",
        "name = 'a', parent = 'b'",
        "name = 'b', parent = 'a'",
        "name = 'lost', parent = 'uplnk'",
        "name = 'uplink', rate = '9mbit', egress_rate = '1mbit'",
        "name = 'bare'",
        "name = 'mixed', download = '1mbit', egress_rate = '1mbit'",
        "name = 'thrice', rate = '1mbit', download = '1mbit', upload = '1mbit'",
        "name = 'units', download = '1mbit', upload = '9pps'",
        "name = 'askew', parent = 'uplink', download = '1mbit'",
        "name = 'typo', rate = 'fast'",
    ]) + "[[rule]]\nname = 'r'\npool = 'a'\nmin_rate = '1mbit'";
    let expected: &[&[&str]] = &[
        &[":4: error", "cycle, `a` → `b` → `a`"],
        &[":6: error", "did you mean `uplink`"],
        &[":8: error", "needs `rate`"],
        &[":9: error", "does not go with `download`"],
        &[":10: error", "nothing for `rate`"],
        &[":11: error", "different units"],
        &[":12: error", "needs `upload`"],
        &[":13: error", "rate: "],
    ];
    assert_problems(&sections, &[], expected);
}

#[test]
fn pools_nest_eight_deep() {
    let chain = |depth: usize| {
        let children =
            Vec::from_iter((1..depth).map(|it| format!("name = 'p{it}', parent = 'p{}'", it - 1)));
        let all =
            ["name = 'p0', rate = '1mbit'"].into_iter().chain(children.iter().map(String::as_str));
        pools(&Vec::from_iter(all))
    };
    assert_problems(&chain(8), &[], &[]);
    assert_problems(&chain(11), &[], &[&[":11: error", "`p8`", "limit of 8"]]);
}

#[test]
fn minimums_and_weights_are_checked_against_their_pools() {
    let sections = pools(&[
        "name = 'all', rate = '10mbit', weight = 2",
        "name = 'fifo', parent = 'all', fair = false, min_rate = '8mbit'",
    ]);
    let idle: &[&str] = &[":3: warning", "`weight` has no effect with no `parent`"];
    let with_rule = |fields: &str| format!("{sections}rule = [{{ name = 'r', {fields} }}]");
    for (fields, said) in [
        (
            "pool = 'all', rate = '1mbit', min_rate = '2mbit'",
            "error: rule `r`: min_rate 2 Mbit/s is above",
        ),
        ("pool = 'all', min_rate = '2pps'", "error: rule `r`: min_rate 2 pps is not in the unit"),
        ("pool = 'all', min_download = '1mbit'", "error: rule `r`: only subscribers and pools"),
        ("rate = '1mbit', weight = 2", "warning: rule `r`: `weight` has no effect with no `pool`"),
        (
            "pool = 'fifo', min_rate = '1mbit'",
            "warning: rule `r`: `min_rate` has no effect in pool",
        ),
    ] {
        assert_problems(&with_rule(fields), &[], &[idle, &[":6:", said]]);
    }
    assert_problems(&with_rule("pool = 'all', min_rate = '2mbit'"), &[], &[idle]);
    let over: &[&str] = &[":3: warning", "add up to 125% of its 10 Mbit/s"];
    assert_problems(&with_rule("pool = 'all', min_rate = '4.5mbit'"), &[], &[idle, over]);
}

#[test]
fn subscribers_have_shares_from_columns_and_defaults() {
    let sections =
        format!("{}{TABLE}\npool = 'all'\nrate = '50mbit'\nmin_upload = '1mbit'", pools(&TREE));
    let rows = "name;ip;Min Download (Mbps);min_upload;Weight;fair\nann;10.0.0.1;2,5;2mbit;3;FALSE\nbob;10.0.0.2;;;;";
    let (policy, problems) = check(&sections, &[("rows", rows)]).unwrap();
    assert_eq!(problems.0, []);
    let shares = |policy: &Policy, index| {
        let entry = policy.subscriber(index);
        let member = entry.config.extras.pool.as_ref().unwrap();
        json!([member.weight, member.minimums, entry.fields.fair.map(|it| it.0)])
    };
    assert_eq!(shares(&policy, 0), json!([3, ["2.5 Mbit/s", "2 Mbit/s"], false]));
    assert_eq!(shares(&policy, 1), json!([1, [null, "1 Mbit/s"], null]));
    let (raised, _) = set(&policy, "ann", json!({"min_rate": "4mbit"}));
    assert_eq!(shares(&raised, 0)[1], json!(["4 Mbit/s", "4 Mbit/s"]));
    assert_eq!(shares(&set(&raised, "ann", json!({"min_rate": null})).0, 0), shares(&policy, 0));
    let rows = "name,ip,min_download\nann,10.0.0.1,60mbit";
    assert_problems(&sections, &[("rows", rows)], &[&["/rows:2: error", "above its own rate"]]);
}

#[test]
fn a_file_that_means_something_else_by_weight_still_loads() {
    let rows =
        "name,ip,weight\nann,10.0.0.1,72 kg\nbob,10.0.0.2,80\nbob,10.0.0.3,81\ncy,10.0.0.4,9";
    let expected: &[&[&str]] = &[
        &[":2: warning", "the cell is not used"],
        &[":3: warning", "no effect with no `pool`"],
        &[":4: warning", "other shares"],
    ];
    assert_problems(&format!("{TABLE}\nrate = '1mbit'"), &[("rows", rows)], expected);
}

#[test]
fn an_edit_of_a_pool_is_checked_as_a_file_is() {
    let policy =
        policy(&(pools(&TREE) + "rule = [{ name = 'r', pool = 'street', min_rate = '4mbit' }]"));
    let (changed, said) = set(&policy, "all", json!({"rate": "30mbit"}));
    assert_eq!((rates(&changed)[0].as_str(), said.as_str()), ("download 30 Mbit/s, 5 Mbit/s", ""));
    assert_eq!(diff::between(&policy, &changed).len(), 1);
    for (name, patch, expected) in [
        ("all", json!({"parent": "street"}), "error: pool `street`: its parents make a cycle"),
        ("town", json!({"parent": "al"}), "error: pool `town`: no [[pool]] is named `al`"),
        ("all", json!({"rate": "9mbit"}), "error: pool `town`: min_rate 10 Mbit/s is above"),
        (
            "street",
            json!({"rate": "9pps"}),
            "error: rule `r`: min_rate 4 Mbit/s is not in the unit",
        ),
        ("street", json!({"dport": 9}), "error: pool `street`: unknown key `dport`"),
        ("street", json!({"download": "2mbit"}), "warning: pool `street`: its members' minimums"),
        ("street", json!({"fair": false}), "warning: rule `r`: `min_rate` has no effect"),
        ("r", json!({"min_rate": "91mbit"}), "warning: pool `street`: its members' minimums"),
    ] {
        let (_, said) = set(&policy, name, patch);
        assert!(said.starts_with(expected), "{expected}: {said}");
    }
}

#[test]
fn a_rule_wins_a_name_that_a_pool_has_too() {
    let policy = policy(
        &(pools(&["name = 'a', rate = '1mbit'"]) + "rule = [{ name = 'a', rate = '1mbit' }]"),
    );
    for (name, expected) in [("a", "rule `a`"), ("pool:a", "pool `a`")] {
        let differences = diff::between(&policy, &set(&policy, name, json!({"rate": "2mbit"})).0);
        assert_eq!(differences[0], format!("{expected}: rate 1 Mbit/s → 2 Mbit/s"));
    }
}

#[test]
fn one_way_of_a_link_changes_alone_and_no_fair_is_a_change() {
    let policy = policy("rule = [{ name = 'a', direction = 'both', per = 'all', rate = '1mbit' }]");
    for (patch, expected) in [
        (json!({"download": "2mbit"}), "rate 1 Mbit/s → 2 Mbit/s, egress_rate unset → 1 Mbit/s"),
        (json!({"upload": "2mbit"}), "egress_rate unset → 2 Mbit/s"),
        (json!({"fair": false}), "fair unset → false"),
    ] {
        let differences = diff::between(&policy, &set(&policy, "a", patch).0);
        assert_eq!(differences[0], format!("rule `a`: {expected}"));
    }
}

#[test]
fn the_pools_above_a_minimum_are_checked_too() {
    let policy = |site: &str| {
        format!(
            "pool = [{{ name = 'site', {site} }}, {{ name = 'mast', parent = 'site', rate = '9mbit' }}]
             rule = [{{ name = 'r', pool = 'mast', min_rate = '8mbit' }}]"
        )
    };
    assert_problems(&policy("rate = '8mbit'"), &[], &[]);
    assert_problems(&policy("rate = '4mbit'"), &[], &[&["`site`", "add up to 200%"]]);
    assert_problems(&policy("rate = '8mbit', fair = false"), &[], &[&["`mast`", "do not hold"]]);
}

#[test]
fn only_a_defended_pool_and_those_below_it_need_no_rate() {
    let pools = |keys: &str| {
        let below = "[[pool]]\nname = 'b'\nparent = 'a'\n[[pool]]\nname = 'c'\nparent = 'b'\nrate = '1mbit'";
        crate::fixtures::check(&format!("[[pool]]\nname = 'a'\n{keys}\n{below}"), &[])
            .map(|it| it.0.pools)
    };
    let kinds = pools("defend = true").unwrap().into_iter().map(|it| (it.has_rate, it.learns()));
    assert_eq!(Vec::from_iter(kinds), [(false, true), (false, false), (true, false)]);
    for (keys, said) in [
        ("defend = false", "needs `rate`"),
        ("defend = true\negress_rate = '1mbit'", "needs `rate`"),
        ("defend = true\ncapacity = '1s'", "`capacity` needs a `rate`"),
        ("defend = true\nchallenge_rate = '1mbit'", "counts no packets"),
    ] {
        assert!(pools(keys).unwrap_err().to_string().contains(said), "{keys}");
    }
}

#[test]
fn adapt_needs_one_bucket_and_a_rate_in_bits() {
    let (rule, pool) = ("[[rule]]\nname = 'a'\n", "[[pool]]\nname = 'p'\n");
    for (section, keys, words) in [
        (rule, "rate = '1mbit'; adapt = true", "needs one bucket for all"),
        (rule, "per = 'all'; rate = '9pps'; adapt = true", "needs a rate in bits"),
        (rule, "per = 'all'; rate = '1mbit'; adapt = true; measure = false", "unset `measure`"),
        (rule, "per = 'all'; rate = '1mbit'; adapt_ping = '192.0.2.1'", "needs `adapt`"),
        (pool, "rate = '1mbit'; adapt = true; adapt_floor = '2mbit'", "a part of the rate"),
        (pool, "rate = '1mbit'; adapt = true; adapt_floor = '0%'", "from 1% to 100%"),
        (pool, "rate = '1mbit'; adapt = true; adapt_ping = '224.0.0.1'", "no address of a host"),
        (pool, "defend = true; adapt = true", "needs a rate in bits"),
    ] {
        let problems = check(&format!("{section}{}", keys.replace(';', "\n")), &[]).unwrap_err();
        assert!(problems.to_string().contains(words), "{keys}: {problems}");
    }
    let keys = "rate = '8mbit'\negress_rate = '800kbit'\nadapt = true\nadapt_ping = ['::1']";
    for (floor, expected) in [("", [200e3, 20e3]), ("adapt_floor = '4mbit'", [500e3, 100e3])] {
        let policy = policy(&format!("{pool}{keys}\n{floor}\n{rule}pool = 'p'"));
        let adaptation = policy.pools[0].adaptation.as_ref().unwrap();
        assert_eq!(Side::BOTH.map(|side| adaptation.floor(side)), expected);
        assert_reads_back(&policy);
    }
}
