//! Round trips, resends and the answer of `show`, with the kernel's own TCP.

use std::{net::IpAddr, path::Path as FilePath};

use nix::sys::signal::SIGTERM;
use serde_json::{Value as Json, json};
use shaper_lab::{
    path::Path,
    shaper::Shaper,
    trouble::{self, Trouble},
    wait_until,
};

use crate::this_version;

fn start<'a>(path: &'a Path, keys: &str) -> Shaper<'a> {
    trouble::start(FilePath::new(this_version()), path, keys)
}

/// Gives the first overview of which the condition holds.
#[track_caller]
fn once(shaper: &Shaper, name: &str, condition: impl Fn(&Json) -> bool) -> Json {
    let mut overview = Json::Null;
    wait_until(&format!("`show {name}` has what is expected"), || {
        overview = shaper.json(&format!("show {name} --interval 500ms"));
        println!("{} {} {}", overview["answer"], overview["rtt"], overview["retransmits"]);
        condition(&overview)
    });
    overview
}

pub fn has_round_trips(report: &Json, expected: [f64; 2]) -> bool {
    ["near", "far"].into_iter().zip(expected).all(|(end, ms)| {
        let median = report["rtt"][end]["p50_ms"].as_f64();
        median.is_some_and(|it| (it - ms).abs() <= (ms / 10.0).max(2.0))
    })
}

#[test]
#[ignore = "needs root"]
fn both_round_trips_are_measured_with_and_without_timestamps_and_limits() {
    for (keys, timestamps) in
        [("", "1"), ("", "0"), ("observe = true", "1"), ("clamp_window = false", "0")]
    {
        let path = trouble::path_with([20, 50]);
        path.clients.sysctl("net.ipv4.tcp_timestamps", timestamps);
        let shaper = start(&path, keys);
        let idle = shaper.json("show ann --interval 1ms");
        assert_eq!(
            [&idle["rtt"], &idle["retransmits"]],
            [&json!({"near": null, "far": null}), &Json::Null]
        );
        // With no timestamps, only a handshake tells of the way to a sender. One of these is on time.
        let _idle = [(); 4].map(|()| trouble::connect(&path, 0));
        let _transfers =
            [trouble::connect(&path, 0).download(), trouble::connect(&path, 1).upload()];
        for name in ["ann", "mast", "town"] {
            once(&shaper, name, |it| has_round_trips(it, [20.0, 50.0]));
        }
        let bob = once(&shaper, "bob", |it| it["rtt"]["far"]["samples"].as_u64() > Some(5));
        assert!(
            bob["retransmits"]["download"].is_null() && bob["retransmits"]["upload"].is_object()
        );
        assert_eq!(shaper.json("show hill --interval 1ms")["rtt"]["near"], Json::Null);
    }
}

#[test]
#[ignore = "needs root"]
fn show_names_each_cause() {
    for trouble in Trouble::ALL {
        println!("{trouble:?}");
        let path = trouble.path("cubic");
        let shaper = start(&path, "");
        let _downloads = trouble.stage(&path, &shaper);
        let is_under_way =
            |it: &Json| it["retransmits"]["download"]["segments"].as_u64() > Some(200);
        let ann = once(&shaper, "ann", |it| is_under_way(it) && it["held_by"] == trouble.cause());
        let words = match trouble {
            Trouble::Nothing => "Nothing holds `ann` back.",
            Trouble::Plan => "The download of `ann` is held back by their plan of 20 Mbit/s.",
            Trouble::NearDelay => "their own side (Wi-Fi or the radio link): a round trip takes 2",
            Trouble::FarLoss => "% of the segments are lost.",
            Trouble::Link => "the link of pool `mast`",
            _ => "The download of `ann` is held back by",
        };
        assert!(ann["answer"].as_str().unwrap().contains(words), "{}", ann["answer"]);
    }
}

#[test]
#[ignore = "needs root"]
fn every_report_has_the_figures_and_the_history_keeps_them() {
    let path = trouble::path();
    let mut shaper = start(&path, "");
    assert_eq!(shaper.ok("worst"), "no TCP was measured lately\n");
    shaper.ok("set bob --no-clamp-window --capacity 20kB");
    let downloads = Trouble::NearDelay.stage(&path, &shaper);
    once(&shaper, "ann", |it| has_round_trips(it, [285.0, 10.0]));
    once(&shaper, "bob", |it| it["retransmits"]["download"]["by_shaper"].as_f64() > Some(0.002));
    let first =
        |shaper: &Shaper, flags: &str| shaper.json(&format!("worst {flags}"))["accounts"][0].take();
    for (flags, name) in
        [("", "ann"), ("--by retransmits", "bob"), ("--by drops --since 1h", "bob")]
    {
        assert_eq!(first(&shaper, flags)["name"], name, "{flags}");
    }
    assert_eq!(first(&shaper, "--pools")["kind"], "pool");
    let text = shaper.ok("worst --top 1");
    assert!(text.contains("Ann's bakery") && text.contains("and 2 more"), "{text}");
    shaper.fails("worst --by rtts", 2, &["did you mean `rtt`"]);
    assert!(shaper.ok("show ann --interval 1ms").contains("\nROUND TRIP "));
    let screen = shaper.request("GET", "/v1/top?interval=1ms&order=policy", "");
    assert!(screen["rules"][0]["rtt"]["near"]["p50_ms"].as_f64() > Some(250.0), "{screen}");
    assert!(screen["pools"][0]["retransmits"]["download"].is_object(), "{screen}");
    let metrics = path
        .router
        .run(&format!("curl -sf --unix-socket {} http://-/metrics", shaper.socket().display()));
    for series in [
        "shaper_rtt_seconds{quantile=\"0.5\",rule=\"\",side=\"near\"}",
        "shaper_pool_rtt_seconds{pool=\"mast\",quantile=\"0.95\",side=\"far\"}",
        "shaper_pool_retransmit_ratio{cause=\"shaper\",direction=\"download\",pool=\"mast\"}",
    ] {
        assert!(metrics.contains(series), "{series}");
    }

    drop(downloads);
    assert!(shaper.stop(SIGTERM).success());
    shaper.start("--config policy.toml");
    let is_slow = |it: &Json| it["rtt"]["near"]["p50_ms"].as_f64() > Some(250.0);
    for since in ["1h", "30d"] {
        let ann = &shaper.json(&format!("usage ann --since {since}"))["accounts"][0];
        assert!(is_slow(ann) && ann["periods"].as_array().unwrap().iter().any(is_slow), "{ann}");
        assert!(is_slow(&first(&shaper, &format!("--since {since}"))));
    }
    assert!(shaper.ok("usage").contains(" RESENT\n"));
}

#[test]
#[ignore = "needs root"]
fn a_packet_that_crosses_two_limited_interfaces_is_no_resend() {
    let path = trouble::path();
    let mut shaper = crate::shaper(&path.router);
    let interfaces = "[[interface]]\nname = 'wan'\n[[interface]]\nname = 'lan'\n";
    let rule = "[[rule]]\nname = 'a'\ninterface = 'lan'\ndirection = 'egress'\nper = 'all'\nrate = '5mbit'";
    shaper.write(
        "policy.toml",
        format!("{interfaces}{rule}\n[[rule]]\nname = 'b'\ndport = 9\nrate = '1mbit'"),
    );
    shaper.start("--config policy.toml");
    let server = (&path.server, IpAddr::from(shaper_lab::path::SERVER6));
    let client = (&path.clients, shaper_lab::path::client_address6(0).into());
    let _download = shaper_lab::transfer::Connection::open(client, server).download();
    // A rule's egress goes to the far side.
    once(&shaper, "a", |it| {
        let resends = &it["retransmits"]["egress"];
        has_round_trips(it, [10.0, 4.0])
            && resends["segments"].as_u64() > Some(500)
            && resends["share"] == 0.0
    });
}
