//! Who owns an address, and subscribers that come and go.

use std::net::Ipv4Addr;

use serde_json::Value as Json;

use super::*;
use crate::{
    check::subscriber_spec::SubscriberSpec, model::subscribers::Origin, syntax::ranges::locate,
};

fn add(policy: &Policy, name: &str, keys: Json) -> Result<(Policy, Problems), Problems> {
    let mut spec = SubscriberSpec::default();
    keys.as_object().unwrap().iter().for_each(|(key, json)| spec.set(key, json).unwrap());
    policy.add_subscriber(name, &spec, true)
}

fn owner(policy: &Policy, address: Ipv4Addr) -> Option<&str> {
    let (family, point) = locate(address.into());
    Some(policy.subscriber(policy.roster.owners_within(family, (point, point)).next()?).name)
}

/// It looks at every prefix.
fn expected_owner(policy: &Policy, address: Ipv4Addr) -> Option<&str> {
    let claims = policy.roster.subscribers.iter().flat_map(|it| {
        let nets = it.addresses.iter().filter(|net| net.0.contains(&std::net::IpAddr::V4(address)));
        nets.map(|net| (it.origin != Origin::Unlisted, net.0.prefix_len(), it.name.as_str()))
    });
    claims.max().map(|claim| claim.2)
}

#[test]
fn the_longest_prefix_wins_through_any_changes() {
    // At the top of the range, where the end of a prefix has no successor.
    let address = |host: u8| Ipv4Addr::new(255, 255, 255, host);
    let rows =
        "name,ip\ns0,255.255.255.0/25\ns1,255.255.255.16/28 255.255.255.255\ns2,255.255.255.17";
    let sections =
        format!("{TABLE}\nrate = '1mbit'\nunlisted = ['255.255.255.64/26', '255.255.255.192/26']");
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    let mut policy = policy_with(&sections, &[("rows", rows)]);
    for _ in 0..400 {
        for address in (0..=255).map(address) {
            assert_eq!(owner(&policy, address), expected_owner(&policy, address), "{address}");
        }
        let name = format!("s{}", random.u8(..12));
        let nets = [(); 2].map(|()| format!("{}/{}", address(random.u8(..)), random.u8(24..=32)));
        let edited = match random.u8(..3) {
            0 => policy.remove_subscriber(&name),
            _ => add(&policy, &name, json!({"addresses": nets})),
        };
        let Ok((edited, _)) = edited else { continue };
        let differences = diff::between(&policy, &edited);
        assert!(differences.len() == 1 && differences[0].contains(&format!("`{name}`")));
        assert_reads_back(&edited);
        (policy, accepted) = (edited, accepted + 1);
    }
    assert!(accepted > 200);
}

#[test]
fn an_added_subscriber_joins_the_section_that_it_names() {
    let sections = "pool = [{ name = 'p', rate = '9mbit' }]
        rule = [{ name = 'r', addr = '10.9.0.0/16', action = 'pass' }]
        subscribers = [{ file = 'a', download = '1mbit', upload = '1mbit' }, { file = 'b', rate = '2mbit', pool = 'p' }]";
    let policy =
        policy_with(sections, &[("a", "name,ip\nx,10.0.0.1"), ("b", "name,ip\ny,10.0.0.2")]);
    for (name, keys, expected) in [
        ("z", json!({"addresses": "10.0.0.3", "file": "a", "rate": "5mbit"}), "5 Mbit/s "),
        ("y", json!({"addresses": "10.0.0.3", "circuit_name": "Mill"}), "2 Mbit/s "),
        (
            "z",
            json!({"addresses": "10.9.0.1", "file": "b"}),
            "2 Mbit/s warning: rule `r` overrides 1 subscriber, `z`",
        ),
        ("z", json!({"addresses": "10.0.0.3"}), "error: subscriber `z`: `file` has to name"),
        ("y", json!({"addresses": "10.0.0.1"}), "error: subscriber `y`: `x` has 10.0.0.1 too"),
        ("y", json!({"addresses": []}), "error: subscriber `y`: needs `addresses`"),
        ("y", json!({"addresses": "10.0.0.3", "pool": "q"}), "error: subscriber `y`: no [[pool]]"),
        (
            "y",
            json!({"addresses": "10.0.0.3", "parent_node": "q"}),
            "error: subscriber `y`: parent node `q`",
        ),
        ("r", json!({"addresses": "10.0.0.3", "file": "a"}), "error: subscriber `r`: a rule has"),
    ] {
        let (rate, problems) = match add(&policy, name, keys) {
            Ok((added, problems)) => {
                assert_reads_back(&added);
                (
                    format!("{} ", added.entry(name).unwrap().config.buckets.unwrap()[0].rate),
                    problems,
                )
            }
            Err(problems) => (String::new(), problems),
        };
        let said = rate + &String::from_iter(problems.0.iter().map(ToString::to_string));
        assert!(said.starts_with(expected), "{said}");
    }
}

#[test]
fn faults_in_the_keys_for_unlisted_addresses_are_named() {
    let rows = [("rows", "name,ip,download,upload\na,10.0.0.1,1mbit,1mbit")];
    for (keys, expected) in [
        (
            "unlisted = '10.0.0.0/8'\nunlisted_download = '1mbit'",
            "error: unlisted addresses: needs `unlisted_upload`",
        ),
        ("unlisted_download = '1mbit'", "error: this section needs `unlisted`"),
        ("unlisted_uplaod = '1mbit'", "did you mean `unlisted_upload`"),
        ("unlisted = '::/0'\nrate = '1mbit'", "name only your own networks"),
        (
            "unlisted = '10.0.0.0/8'\nrate = '1mbit'\nquota = '1GB/day'",
            "warning: `quota` has no effect",
        ),
        (
            "unlisted = '10.0.0.0/8'\nrate = '1mbit'\n[[rule]]\nname = 'unlisted'\ndport = 1\nrate = '1pps'",
            "is taken, at /policy:4",
        ),
    ] {
        assert_problems(&format!("{TABLE}\n{keys}"), &rows, &[&[expected]]);
    }
}
