//! The CNI plugin, behind the reference plugin `bridge`.

mod crowd;
mod protocol;

use std::{fs, process::Stdio, time::Duration};

use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use serde_json::{Value as Json, json};
use shaper_lab::{
    containers::{Pod, Runtime},
    net::{Namespace, Process, stdout_of},
    shaper::{Shaper, expect_failure},
    traffic::{Udp, pace},
    transfer::Connection,
    wait_until,
};

const NO_INTERFACE: &str = "[daemon]\n";
const POOL: &str = "[[pool]]\nname = 'pods'\nrate = '4mbit'\negress_rate = '8mbit'\n";
const FRAME_BYTES: usize = 1000;

fn start<'a>(host: &'a Namespace, policy: &str) -> (Shaper<'a>, Runtime<'a>) {
    let mut shaper = crate::shaper(host);
    shaper.write("policy.toml", policy);
    shaper.start("--config policy.toml");
    let runtime = Runtime::new(&shaper);
    (shaper, runtime)
}

/// It may receive ten frames and send five, and hardly any more with time.
fn pod(name: &str) -> Pod {
    let bandwidth =
        json!({"ingressRate": 48, "ingressBurst": 76_000, "egressRate": 24, "egressBurst": 36_000});
    Pod::new(name, bandwidth)
}

fn containers(shaper: &Shaper) -> Vec<Json> {
    serde_json::from_value(shaper.request("GET", "/v1/containers", "")).unwrap()
}

fn names(shaper: &Shaper) -> Vec<String> {
    containers(shaper).iter().map(|it| it["rule"].as_str().unwrap().into()).collect()
}

fn address(result: &Json) -> &str {
    result["ips"][0]["address"].as_str().unwrap().split_once('/').unwrap().0
}

fn towards(host: &Namespace, pod: &Pod, result: &Json) -> Udp {
    Udp::new(host, &pod.namespace, &format!("{}:5000", address(result)))
}

fn from(pod: &Pod, host: &Namespace) -> Udp {
    Udp::new(&pod.namespace, host, "192.0.2.1:5000")
}

/// Sends twenty frames, and tells how many of them the rule has passed.
#[track_caller]
fn passed_of_20(shaper: &Shaper, rule: &str, udp: &Udp) -> u64 {
    let [passed, dropped] = shaper.verdicts(rule);
    (0..20).for_each(|number| udp.send(number, FRAME_BYTES));
    shaper.settled(rule, passed + dropped + 20)[0] - passed
}

#[track_caller]
fn assert_unlimited(udp: &Udp) {
    udp.received();
    (0..20).for_each(|number| udp.send(number, FRAME_BYTES));
    udp.expect(20);
}

fn assert_top_shows(shaper: &Shaper, text: &str) {
    let top = format!("stty cols 100 rows 30; exec {} top", crate::this_version());
    let mut terminal = shaper.tool("script");
    terminal.args(["--flush", "--command", &top, "screen"]);
    let _top = Process::spawn(terminal.stdin(Stdio::piped()).stdout(Stdio::null()));
    let screen = || fs::read(shaper.path("screen")).unwrap_or_default();
    wait_until("top shows it", || String::from_utf8_lossy(&screen()).contains(text));
}

#[test]
#[ignore = "needs root"]
fn each_way_gets_its_own_rate_and_burst_under_the_pods_name() {
    for version in ["0.4.0", "1.0.0"] {
        let (host, pod) = (Namespace::create(), pod("web"));
        let (shaper, mut runtime) = start(&host, NO_INTERFACE);
        runtime.configure(version, json!({"type": "shaper"}));
        let result = runtime.add(&pod);
        assert_eq!(result["cniVersion"], version);
        let (inward, outward) = (towards(&host, &pod, &result), from(&pod, &host));
        assert_eq!([&inward, &outward].map(|udp| passed_of_20(&shaper, "shop/web", udp)), [10, 5]);
        stdout_of(runtime.call("check", &pod));

        let [container] = &containers(&shaper)[..] else { panic!("there is one container") };
        assert_eq!(container["container"]["device"], result["interfaces"][1]["name"]);
        assert_eq!(container["receives"]["rate"], "48 bit/s");
        let can_delay = shaper.ok("doctor").contains("rules can delay");
        assert_eq!(container["action"], if can_delay { "delay" } else { "police" });
        assert_eq!(shaper.ok("status").contains("policed and not delayed"), !can_delay);
        if !can_delay {
            inward.expect(10);
            outward.expect(5);
        }
        for report in ["status", "stats", "show shop/web"] {
            assert!(shaper.ok(report).contains("shop/web"), "{report}");
        }
        assert_top_shows(&shaper, "shop/web");
        let socket = shaper.socket();
        let metrics =
            host.run(&format!("curl -s --unix-socket {} shaper/metrics", socket.display()));
        let series = r#"shaper_packets_total{direction="egress",reason="",rule="shop/web",verdict="passed"} 10"#;
        assert!(metrics.contains(series), "{metrics}");
        assert!(!shaper.ok("config").contains("veth"));
        shaper.fails("set shop/web --rate 1mbit", 2, &["is a container"]);
        shaper.fails("add all --rate 1mbit", 2, &["names no interface"]);

        (0..2).for_each(|_| runtime.del(&pod));
        assert_eq!(shaper.json("status")["interfaces"], json!([]));
        assert_eq!(names(&shaper), [""; 0]);
    }
}

#[test]
#[ignore = "needs root"]
fn limits_outlast_apply_a_rollback_and_each_kind_of_restart() {
    let (host, [first, second]) = (Namespace::create(), ["first", "second"].map(pod));
    let (mut shaper, runtime) = start(&host, NO_INTERFACE);
    let udp = towards(&host, &first, &runtime.add(&first));
    assert_eq!(passed_of_20(&shaper, "shop/first", &udp), 10);
    shaper.write("other.toml", POOL);
    assert_eq!(shaper.json("apply other.toml")["changes"], json!(["added pool `pods`"]));

    shaper.ok("apply policy.toml --confirm-within 1s");
    runtime.add(&second);
    wait_until("the change is undone", || shaper.ok("config").contains("pods"));
    assert_eq!(names(&shaper), ["shop/first", "shop/second"]);
    runtime.del(&second);
    shaper.fails("confirm", 1, &["too late"]);

    for (signal, file) in [(SIGKILL, "policy.toml"), (SIGUSR2, "other.toml")] {
        shaper.stop(signal);
        shaper.start(&format!("--config {file}"));
        assert_eq!(passed_of_20(&shaper, "shop/first", &udp), 0, "its bucket is still full");
    }
    runtime.add(&second);
    shaper.stop(SIGTERM);
    assert_unlimited(&udp);
    runtime.del(&second);
    shaper.start("--config policy.toml");
    assert_eq!(names(&shaper), ["shop/first"]);
    assert_eq!(passed_of_20(&shaper, "shop/first", &udp), 10);

    let saved = shaper.path("run/state/containers.json");
    fs::remove_file(&saved).unwrap();
    wait_until("the file is back", || saved.exists());
    shaper.stop(SIGTERM);
    shaper.write(
        "run/state/containers.json",
        fs::read_to_string(&saved).unwrap().replace("48", "49"),
    );
    shaper.start("--config policy.toml");
    crate::expect_missing(&shaper, &["containers"]);
    assert!(names(&shaper).is_empty() && shaper.path("run/unread-1/containers.json").exists());
}

#[test]
#[ignore = "needs root"]
fn limits_go_with_the_device_and_no_heir_of_its_name_or_index_gets_them() {
    let (host, pods) = (Namespace::create(), ["a", "b", "c"].map(pod));
    let (mut shaper, runtime) = start(&host, NO_INTERFACE);
    pods.iter().for_each(|pod| drop(runtime.add(pod)));
    let all = containers(&shaper);
    let device = |pod: usize| all[pod]["container"]["device"].as_str().unwrap();
    host.ip(&format!("link delete {}", device(0)));
    wait_until("it has gone", || names(&shaper) == ["shop/b", "shop/c"]);
    wait_until("the log says so", || shaper.log().contains("`shop/a` (its device has gone)"));

    shaper.stop(SIGKILL);
    host.ip(&format!("link delete {}; link delete {}", device(1), device(2)));
    let index = &all[2]["container"]["index"];
    host.ip(&format!(
        "link add other index {index} type bridge; link add {} type bridge",
        device(1)
    ));
    shaper.start("--config policy.toml");
    assert_eq!(shaper.json("status")["interfaces"], json!([]));
    assert!(!shaper.path("run/state/containers.json").exists());
}

#[test]
#[ignore = "needs root"]
fn namesakes_are_told_apart() {
    let (host, pods) = (Namespace::create(), ["web", "web", "db"].map(pod));
    let policy = "[[interface]]\nname = 'lo'\n[[rule]]\nname = 'shop/db'\nrate = '1mbit'";
    let (shaper, runtime) = start(&host, policy);
    let results = pods.each_ref().map(|pod| runtime.add(pod));
    let device = |pod: usize| results[pod]["interfaces"][1]["name"].as_str().unwrap();
    let later = [format!("shop/web@{}", device(1)), format!("shop/db@{}", device(2))];
    assert_eq!(names(&shaper), ["shop/web", &later[0], &later[1]]);
    runtime.del(&pods[0]);
    assert_eq!(names(&shaper), later);
}

#[test]
#[ignore = "needs root"]
fn the_policys_rules_apply_only_where_it_names_the_device() {
    let host = Namespace::create();
    let pod = Pod::new("web", json!({"ingressRate": 48, "ingressBurst": 76_000}));
    let rules = "[[rule]]\nname = 'closed'\ndirection = 'both'\ndport = 5000\naction = 'drop'
                 [[rule]]\nname = 'rest'\ndirection = 'both'\nrate = '1gbit'";
    let (shaper, runtime) = start(&host, &format!("[[interface]]\nname = 'lo'\n{rules}"));
    let (inward, outward) = (towards(&host, &pod, &runtime.add(&pod)), from(&pod, &host));
    assert_eq!(passed_of_20(&shaper, "shop/web", &inward), 10);
    assert_unlimited(&outward);

    shaper.write("veths.toml", format!("[[interface]]\nname = 'veth*'\n{rules}"));
    let warning = "take the place of these rules: `rest`";
    assert!(shaper.json("apply veths.toml")["warnings"].to_string().contains(warning));
    assert!(shaper.ok("status").contains(warning));
    assert_eq!([&inward, &outward].map(|udp| passed_of_20(&shaper, "closed", udp)), [0, 0]);
    let open = Udp::new(&host, &pod.namespace, "192.0.2.2:5001");
    assert_eq!(passed_of_20(&shaper, "shop/web", &open), 0);
}

#[test]
#[ignore = "needs root"]
fn a_pool_is_shared_fairly_and_may_go_and_come_back() {
    let (host, pods) =
        (Namespace::create(), ["greedy", "modest"].map(|it| Pod::new(it, json!({}))));
    let (shaper, mut runtime) = start(&host, POOL);
    runtime.configure("1.0.0", json!({"type": "shaper", "pool": "pod"}));
    expect_failure(&runtime.call("add", &pods[0]), 1, &["did you mean `pods`"]);
    runtime.del(&pods[0]);
    runtime.configure("1.0.0", json!({"type": "shaper", "pool": "pods"}));
    let [greedy, modest] = pods.each_ref().map(|pod| towards(&host, pod, &runtime.add(pod)));

    // The pool passes 1,000 frames a second, and they offer 3,000 and 750.
    let offer = |seconds| {
        let sent = pace(3750.0, Duration::from_secs(seconds), |number| {
            (if number % 5 == 0 { &modest } else { &greedy }).send(number, FRAME_BYTES);
        });
        (sent, ["shop/greedy", "shop/modest"].map(|name| shaper.verdicts(name)[0] as f64))
    };
    let ((_, before), (sent, after)) = (offer(2), offer(4));
    let [greedy_got, modest_got] = [0, 1].map(|pod| after[pod] - before[pod]);
    assert!((0.8..1.25).contains(&(greedy_got / modest_got)), "{greedy_got} and {modest_got}");
    assert!(greedy_got + modest_got < 1000.0 * sent.at_most.as_secs_f64() + 500.0);

    for (policy, why) in [
        (NO_INTERFACE, "no [[pool]] is named `pods`"),
        ("[[pool]]\nname = 'pods'\ndownload = '1mbit'\nupload = '1mbit'", "as its download"),
    ] {
        shaper.write("other.toml", policy);
        assert!(shaper.json("apply other.toml")["warnings"].to_string().contains(why));
        assert!(shaper.ok("status").contains(why));
        expect_failure(&runtime.call("check", &pods[0]), 1, &[why]);
    }
    shaper.ok("apply policy.toml");
    assert_eq!(shaper.rule("shop/greedy")["pool"], "pods");
    stdout_of(runtime.call("check", &pods[0]));
}

#[test]
#[ignore = "needs root"]
fn the_near_side_of_a_container_is_the_container() {
    let host = Namespace::create();
    let (shaper, runtime) = start(&host, NO_INTERFACE);
    let pod = Pod::new("web", json!({"ingressRate": 8_000_000, "ingressBurst": 2_000_000}));
    let own = address(&runtime.add(&pod)).parse().unwrap();
    // What it receives waits on the way from the host's stack to its device.
    host.slow_down("cni0", 2.0);
    let _download =
        Connection::open((&pod.namespace, own), (&host, [192, 0, 2, 1].into())).download();
    wait_until("the far side is slow", || {
        shaper.json(&format!("show {} --interval 200ms", names(&shaper)[0]))["held_by"]["level"]
            == "far_side"
    });
}
