//! The verbs and errors of the specification. Debian's plugins and `cnitool` end at version 1.0, so
//! these tests call the plugin themselves.

use std::process::Command;

use nix::sys::signal::SIGKILL;
use serde_json::{Value as Json, json};
use shaper_lab::{
    containers::{NETWORK, Pod, Runtime, feed},
    net::{Namespace, stdout_of},
    shaper::Shaper,
};

use super::{NO_INTERFACE, assert_unlimited, containers, names, pod, start, towards};

/// A configuration of the latest version, with `keys` over it.
fn config(shaper: &Shaper, keys: Json) -> String {
    let mut config = json!({
        "cniVersion": "1.1.0", "name": NETWORK, "type": "shaper", "runDir": shaper.path("run"),
    });
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    config.to_string()
}

#[track_caller]
fn assert_error(plugin: Command, config: &str, code: u32, words: &str) {
    let output = feed(plugin, config);
    let error: Json = serde_json::from_slice(&output.stdout).unwrap();
    assert!(!output.status.success() && error["cniVersion"].is_string(), "{error}");
    assert!(error["code"] == code && error["msg"].as_str().unwrap().contains(words), "{error}");
}

/// Gives the result of `bridge`. With no rates, shaper hands it on as it is.
fn connect(runtime: &Runtime, name: &str) -> (Pod, Json) {
    let pod = Pod::new(name, json!({}));
    let mut result = runtime.add(&pod);
    result["cniVersion"] = "1.1.0".into();
    (pod, result)
}

#[test]
fn version_needs_no_privileges() {
    let mut plugin = Command::new(crate::this_version());
    plugin.env("CNI_COMMAND", "VERSION");
    let answer: Json =
        serde_json::from_str(&stdout_of(feed(plugin, r#"{"cniVersion": "0.4.0"}"#))).unwrap();
    let versions = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    assert_eq!(answer, json!({"cniVersion": "0.4.0", "supportedVersions": versions}));
}

#[test]
#[ignore = "needs root"]
fn each_fault_has_its_code_and_changes_nothing() {
    let host = Namespace::create();
    let (shaper, runtime) = start(&host, NO_INTERFACE);
    let ((pod, result), (_other, result_of_other)) =
        (connect(&runtime, "a"), connect(&runtime, "b"));
    let plugin = |verb| runtime.plugin("shaper", verb, &pod);
    let with = |key: &str, value: Json| {
        let mut keys = json!({"prevResult": result, "ingressRate": 1_000_000});
        keys[key] = value;
        config(&shaper, keys)
    };
    for (verb, key, value, code, words) in [
        ("ADD", "cniVersion", json!("0.2.0"), 1, "0.3.0"),
        ("ADD", "cniVersion", json!("2.0.0"), 1, "1.1.0"),
        ("CHECK", "cniVersion", json!("0.3.1"), 1, "0.4.0"),
        ("GC", "cniVersion", json!("1.0.0"), 1, "1.1.0"),
        ("STATUS", "cniVersion", json!("1.0.0"), 1, "1.1.0"),
        ("ADD", "egresRate", json!(77), 2, "`egresRate`, set to 77; did you mean `egressRate`"),
        ("ADD", "runtimeConfig", json!({"bandwidth": {"shapedSubnets": []}}), 2, "shapedSubnets"),
        ("PUT", "args", json!({}), 4, "CNI_COMMAND"),
        ("ADD", "name", json!("a/b"), 7, "`name`"),
        ("ADD", "prevResult", Json::Null, 7, "prevResult"),
        ("ADD", "prevResult", result_of_other, 7, "does not list the host's end"),
        ("ADD", "ingressRate", json!("1mbit"), 7, "ingressRate"),
        ("ADD", "ingressRate", json!(-1), 7, "ingressRate"),
        ("ADD", "ingressRate", json!(u64::MAX), 7, "ingressRate"),
        ("ADD", "egressBurst", json!(8000), 7, "needs `egressRate`"),
        ("ADD", "pool", json!("none"), 7, "no [[pool]] is named `none`"),
        ("GC", "cni.dev/valid-attachments", json!("all"), 7, "valid-attachments"),
        ("CHECK", "args", json!({}), 100, "has no limits"),
    ] {
        assert_error(plugin(verb), &with(key, value), code, words);
    }
    let sound = with("args", json!({}));
    for (variable, value, code, words) in [
        ("CNI_NETNS", "/no/such/namespace", 3, "CNI_NETNS"),
        ("CNI_NETNS", "/dev/null", 4, "CNI_NETNS"),
        ("CNI_CONTAINERID", "", 4, "CNI_CONTAINERID"),
        ("CNI_CONTAINERID", "../a", 4, "CNI_CONTAINERID"),
        ("CNI_IFNAME", "a b", 4, "CNI_IFNAME"),
        ("CNI_IFNAME", "eth1", 4, "CNI_IFNAME"),
        ("CNI_ARGS", "web", 4, "CNI_ARGS"),
        ("CNI_IFNAME", "lo", 7, "is no veth"),
    ] {
        let mut plugin = plugin("ADD");
        plugin.env(variable, value);
        assert_error(plugin, &sound, code, words);
    }
    assert_error(plugin("ADD"), "{", 6, "JSON");
    assert!(containers(&shaper).is_empty());
    assert_eq!(stdout_of(feed(plugin("DEL"), &with("egresRate", json!("fast")))), "");
}

#[test]
#[ignore = "needs root"]
fn check_del_and_gc_find_the_container_that_add_has_limited() {
    let host = Namespace::create();
    let (shaper, runtime) = start(&host, NO_INTERFACE);
    let pods = ["a", "b", "c"].map(|name| connect(&runtime, name));
    let call = |verb, pod: usize, keys| {
        stdout_of(feed(runtime.plugin("shaper", verb, &pods[pod].0), &config(&shaper, keys)))
    };
    let limited = |pod: usize, network: &str, rate: u32| {
        let bandwidth = json!({"IngressRate": rate, "IngressBurst": u32::MAX, "EgressRate": 0});
        json!({"name": network, "prevResult": pods[pod].1, "runtimeConfig": {"bandwidth": bandwidth}})
    };
    for (pod, network) in [(0, NETWORK), (0, NETWORK), (1, NETWORK), (2, "other")] {
        let result = call("ADD", pod, limited(pod, network, 8000));
        assert_eq!(serde_json::from_str::<Json>(&result).unwrap(), pods[pod].1);
    }
    assert_eq!(names(&shaper), ["shop/a", "shop/b", "shop/c"]);
    let first = &containers(&shaper)[0];
    let default = if first["action"] == "delay" { "64 kB" } else { "15 kB" };
    assert_eq!([&first["receives"]["capacity"], &first["sends"]], [&json!(default), &Json::Null]);
    assert_eq!(call("CHECK", 0, limited(0, NETWORK, 8000)) + &call("STATUS", 0, json!({})), "");
    let changed = config(&shaper, limited(0, NETWORK, 9000));
    assert_error(runtime.plugin("shaper", "CHECK", &pods[0].0), &changed, 100, "other limits");

    assert_eq!(call("GC", 0, json!({})), "");
    assert_eq!(names(&shaper), ["shop/a", "shop/b", "shop/c"]);
    let valid = json!([{"containerID": pods[1].0.namespace.name, "ifname": "eth0"}]);
    assert_eq!(call("GC", 0, json!({"cni.dev/valid-attachments": valid})), "");
    assert_eq!(names(&shaper), ["shop/b", "shop/c"]);
    call("GC", 0, json!({"cni.dev/valid-attachments": null}));
    assert_eq!(names(&shaper), ["shop/c"]);
    for _ in 0..2 {
        let mut plugin = runtime.plugin("shaper", "DEL", &pods[2].0);
        plugin.env_remove("CNI_NETNS");
        stdout_of(feed(plugin, &config(&shaper, json!({"name": "other"}))));
    }
    assert!(containers(&shaper).is_empty());
    pods.iter().for_each(|(pod, result)| assert_unlimited(&towards(&host, pod, result)));
}

#[test]
#[ignore = "needs root"]
fn with_no_daemon_only_a_container_with_limits_has_to_wait() {
    let host = Namespace::create();
    let (mut shaper, runtime) = start(&host, NO_INTERFACE);
    shaper.stop(SIGKILL);
    let (free, result) = connect(&runtime, "free");
    let keys = json!({"prevResult": result, "egressRate": 8000, "cni.dev/valid-attachments": []});
    for (verb, code) in [("ADD", 11), ("CHECK", 11), ("STATUS", 50)] {
        let plugin = runtime.plugin("shaper", verb, &free);
        assert_error(plugin, &config(&shaper, keys.clone()), code, "no daemon is running");
    }
    let pods_choose = json!({"capabilities": {"bandwidth": true}});
    for (verb, keys) in [("GC", keys), ("STATUS", pods_choose)] {
        assert_eq!(
            stdout_of(feed(runtime.plugin("shaper", verb, &free), &config(&shaper, keys))),
            ""
        );
    }
    let limited = pod("limited");
    assert!(!runtime.call("add", &limited).status.success());
    runtime.del(&limited);
    shaper.start("--config policy.toml");
    runtime.add(&limited);
    assert_eq!(names(&shaper), ["shop/limited"]);
}
