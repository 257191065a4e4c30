//! Pools in a tree, as users set them up, change them and look at them.

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use nix::sys::signal::SIGKILL;
use serde_json::{Value as Json, json};
use shaper_lab::{
    capture,
    frame::Frame,
    net::{Pair, stdout_of},
    shaper::Shaper,
    traffic::{Wire, pace},
    wait_until,
};

use crate::{started, started_with};

/// `town` gets 300 of the 400 pps, and divides them between `a` and `b`. `c` gets the rest.
const TREE: &str = "
    [[pool]]\nname = 'town'\nparent = 'uplink'\nweight = 3
    [[pool]]\nname = 'uplink'\nrate = '400pps'
    [[rule]]\nname = 'a'\ndport = 1\nper = 'all'\npool = 'town'\nweight = 2
    [[rule]]\nname = 'b'\ndport = 2\nper = 'all'\npool = 'town'
    [[rule]]\nname = 'c'\ndport = 3\nper = 'all'\npool = 'uplink'";

fn frames() -> [Vec<u8>; 3] {
    [1, 2, 3].map(|port| Frame::default().to_port(port).bytes())
}

#[test]
fn a_simulation_reports_the_shares_that_it_gave() {
    let folder = tempfile::tempdir().unwrap();
    let (frames, seconds) = (frames(), 20);
    let packets =
        (0..seconds * 2000).map(|number| (number * 500_000, frames[number as usize % 3].clone()));
    fs::write(folder.path().join("capture"), capture::pcap(1, 128, packets)).unwrap();
    fs::write(folder.path().join("policy"), format!("[[interface]]\nname = 'eth0'{TREE}")).unwrap();
    let arguments = ["--json", "simulate", "capture", "--config", "policy"];
    let output = Command::new(crate::this_version()).current_dir(&folder).args(arguments).output();
    let report: Json = serde_json::from_str(&stdout_of(output.unwrap())).unwrap();

    let is_near =
        |value: &Json, due: u64| (value.as_f64().unwrap() / due as f64 - 1.0).abs() < 0.15;
    for (rule, due) in [200, 100, 100].into_iter().enumerate() {
        assert!(is_near(&report["rules"][rule]["passed"]["packets"], due * seconds), "{report}");
    }
    for (depth, name) in ["uplink", "town"].into_iter().enumerate() {
        let pool = &report["pools"][depth];
        assert_eq!([&pool["name"], &pool["depth"]], [&json!(name), &json!(depth)]);
        assert!(is_near(&pool["share"]["packets_per_second"], 100), "{pool}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_busy_tree_shows_its_shares_and_busiest_members() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, TREE);
    assert_eq!(
        shaper.json("tree --interval 1ms")["pools"][0]["directions"][0]["share"],
        json!(null)
    );
    shaper.fails("tree --interval 1h", 2, &["at most"]);
    let (wire, is_done) = (Wire::open(&pair.sender, "eth0"), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let frames = frames();
            for _ in (0..300).take_while(|_| !is_done.load(Relaxed)) {
                pace(1000.0, Duration::from_millis(100), |_| {
                    frames.iter().for_each(|it| wire.send(it))
                });
            }
        });
        wait_until("the tree shows shares", || {
            let town = shaper.json("tree --interval 500ms")["pools"][1].take();
            let [first, second] = [0, 1].map(|rank| &town["busiest"][rank]["name"]);
            town["directions"][0]["share"].is_object()
                && town["directions"][0]["passing"]["packets"].as_u64() > Some(0)
                && (first, second) == (&json!("a"), &json!("b"))
        });
        let text = shaper.ok("tree");
        assert!(text.contains("\n  town ") && text.contains("\n    · a "), "{text}");
        let mut curl = shaper.tool("curl");
        curl.args(["--silent", "http://shaper/metrics", "--unix-socket"]).arg(shaper.socket());
        let metrics = stdout_of(curl.output().unwrap());
        for series in [
            r#"shaper_pool_share_packets_per_second{direction="ingress",pool="town"} "#,
            r#"shaper_pool_limit_packets_per_second{direction="ingress",pool="town"} 400"#,
            r#"shaper_pool_info{parent="uplink",pool="town"} 1"#,
        ] {
            assert!(metrics.contains(series), "{metrics}");
        }

        is_done.store(true, Relaxed);
    });
}

#[test]
#[ignore = "needs root"]
fn explain_and_inject_name_the_level_that_sheds() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, TREE);
    let explain = "explain --src 192.0.2.1 --dst 192.0.2.2 --dport 1";
    assert_eq!(shaper.json(explain)["parents"][0]["name"], "uplink");
    for pool in ["town", "uplink"] {
        shaper.request("POST", &format!("/v1/pools/{pool}/inject?overload=100&for=1h"), "");
        let text = shaper.ok(explain);
        assert!(text.contains(&format!("drop (shed), by pool `{pool}`")), "{text}");
    }
    let losses = shaper.json("inject uplink --overload 0 --for 1ms")["rules"].take();
    assert_eq!(losses.as_array().unwrap().len(), 3);
}

#[test]
#[ignore = "needs root"]
fn a_pool_changes_live_and_the_change_outlasts_the_daemon() {
    let pair = Pair::create();
    let mut shaper = started_with(&pair.receiver, TREE);
    let rate = |shaper: &Shaper| shaper.request("GET", "/v1/stats", "")["pools"][1]["rate"].take();
    assert!(shaper.ok("set uplink --rate 9pps --dry-run").contains("rate 400 pps → 9 pps"));
    shaper.fails("set uplink --parent town", 2, &["cycle"]);
    shaper.fails("set town --unset parent", 2, &["needs `rate`"]);
    for flag in ["--for", "--confirm-within"] {
        assert_eq!(shaper.json(&format!("set uplink --rate 9pps {flag} 200ms"))["changed"], true);
        wait_until("the change ends", || rate(&shaper) == "400 pps");
    }

    shaper.ok("set uplink --rate 50pps --shed-on-cpu 98,99 --for 1h");
    shaper.ok("add uplink --dport 9 --rate 1pps");
    shaper.stop(SIGKILL);
    shaper.start_with(TREE);
    assert_eq!(rate(&shaper), "50 pps");
    assert!(shaper.ok("set uplink --rate 2pps").starts_with("rule `uplink`"));
    assert!(shaper.ok("set pool:uplink --rate 60pps").starts_with("pool `uplink`"));
    assert_eq!(rate(&shaper), "60 pps");
}

mod kernel {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_link_is_shaped_with_one_line() {
        let pair = Pair::create();
        let mut tc = pair.sender.command("tc");
        let has_fq =
            tc.args("qdisc add dev eth0 root fq".split(' ')).output().unwrap().status.success();
        let shaper = started(&pair.receiver, "eth0 --download 95mbit --upload 19mbit");
        assert_eq!(shaper.log().contains("policed and not delayed"), !has_fq);
        shaper.ok("set default --download 50mbit");
        let expected = json!({
            "name": "default", "direction": "both", "per": "all", "fair": true,
            "action": if has_fq { "delay" } else { "police" },
            "rate": "50 Mbit/s", "egress_rate": "19 Mbit/s",
        });
        assert_eq!(shaper.json("config")["rule"], json!([expected]));
        shaper.fails("run eth0 --download 1mbit --rate 1mbit", 2, &["take the place of"]);
    }
}
