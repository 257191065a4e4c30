use serde_json::json;

use crate::{Policy, fixtures::policy, model::container::Container};

fn container(device: &str, policed_because: Option<&str>) -> Container {
    let container = json!({
        "endpoint": {"network": "n", "id": "1", "ifname": "eth0"},
        "name": "web", "device": device, "index": 7, "policed_because": policed_because,
        "limits": {
            "ingress": {"rate": "8mbit", "burst_bytes": 100_000},
            "egress": {"rate": "16mbit", "burst_bytes": 1000},
        },
    });
    serde_json::from_value(container).unwrap()
}

fn with_container(sections: &str, device: &str, policed_because: Option<&str>) -> Policy {
    policy(sections).with_containers(&[(7, container(device, policed_because))].into())
}

#[test]
fn each_way_has_its_burst_and_a_queue_25_ms_more() {
    for (policed_because, capacities) in
        [(Some("no fq"), [1000, 100_000]), (None, [51_000, 125_000])]
    {
        let policy = with_container("", "veth0", policed_because);
        let config = &policy.rules[0].config;
        assert_eq!(config.buckets.unwrap().map(|size| size.capacity), capacities);
        assert_eq!(
            config.compiled.map(|it| it.limits.rate),
            config.buckets.unwrap().map(|it| it.limit(0))
        );
    }
}

#[test]
fn a_policed_container_is_clamped_or_else_warned_of_its_small_burst() {
    for (policed_because, clamp_window, expected) in [
        (None, None, (false, false)),
        (None, Some(false), (false, false)),
        (Some("no fq"), None, (true, false)),
        (Some("no fq"), Some(false), (false, true)),
    ] {
        let mut container = container("veth0", policed_because);
        container.limits.clamp_window = clamp_window;
        // The policy's own rule clamps, and does not reach the container's device.
        let policy = policy("rule = [{ name = 'all', rate = '1mbit' }]");
        let policy = policy.with_containers(&[(7, container)].into());
        let warns = policy.container_rules["veth0"].warnings.iter().any(|it| it.contains("TCP"));
        assert_eq!((policy.clamps_at("veth0"), warns), expected);
    }
}

#[test]
fn a_container_lets_nothing_through_that_the_policy_drops_on_its_device() {
    let rules = "rule = [
        { name = 'ssh', port = 22, action = 'pass' },
        { name = 'closed', proto = 'tcp', action = 'drop' },
        { name = 'rest', rate = '1mbit' },
        { name = 'elsewhere', interface = 'eth1', action = 'drop' },
    ]";
    let place = |policy: &Policy| policy.rule_index("web").unwrap();
    let (named, apart) =
        (with_container(rules, "eth0", None), with_container(rules, "veth0", None));
    assert_eq!([place(&named), place(&apart)], [2, 0]);
    let [missed, displaced] = &named.container_rules["eth0"].warnings[..] else {
        panic!("two warnings")
    };
    assert!(missed.ends_with("first: `ssh`") && displaced.ends_with("rules: `rest`"));
    assert!(apart.container_rules["veth0"].warnings.is_empty());
}

#[test]
fn only_a_policy_of_settings_or_pools_needs_no_interface() {
    let is_valid = |text| super::source(text, &[]).check(super::Missing::Refuse).is_ok();
    assert!(is_valid("[daemon]") && is_valid("pool = [{ name = 'p', rate = '1mbit' }]"));
    assert!(!is_valid("") && !is_valid("[daemon]\n[[rule]]\nname = 'a'\nrate = '1mbit'"));
}
