//! A rate that follows a real link.

use std::{path::Path as FilePath, time::Duration};

use nix::sys::signal::SIGKILL;
use serde_json::Value as Json;
use shaper_lab::{
    path::{Layout, Path, SERVER},
    shaper::Shaper,
    traffic::{Udp, pace},
    trouble, wait_until,
};

use crate::{started, this_version};

fn download_rate(shaper: &Shaper) -> Json {
    shaper.request("GET", "/v1/status", "")["adaptive"][0].take()
}

#[track_caller]
fn expect_mbit(shaper: &Shaper, range: std::ops::RangeInclusive<f64>) {
    wait_until(&format!("the rate is within {range:?} Mbit/s"), || {
        range
            .contains(&(download_rate(shaper)["rate"]["bytes_per_second"].as_f64().unwrap() * 8e-6))
    });
}

#[test]
#[ignore = "needs root"]
fn a_pool_follows_its_link_and_says_so_and_is_whole_with_no_daemon() {
    let path = trouble::path();
    path.set_link(11.0);
    let mut shaper = trouble::start(FilePath::new(this_version()), &path, "");
    shaper.fails("set mast --adapt-floor 2mbit", 2, &["`adapt_floor` needs `adapt`"]);
    shaper.fails("set ann --adapt", 2, &["`adapt` is for rules"]);
    shaper.ok("set mast --download 10mbit --upload 10mbit --adapt --adapt-floor 30%");
    assert!(shaper.ok("status").contains("pool `mast` (download) is at its full 10"));
    let downloads = [0, 1].map(|client| trouble::connect(&path, client).download());
    wait_until("data flows", || downloads[0].received() > 500_000);

    path.set_link(1.5);
    expect_mbit(&shaper, 3.0..=3.0);
    for report in ["status", "tree --interval 1ms"] {
        let text = shaper.ok(report);
        assert!(text.contains(" Mbit/s of 10.0 Mbit/s: round trips rose by"), "{text}");
    }
    assert!(shaper.log().contains("pool `mast` (download) is at "));
    path.set_link(11.0);
    expect_mbit(&shaper, 10.0..=10.0);
    let past = &shaper.json("usage mast")["accounts"][0]["directions"][0]["adaptive"];
    assert!(
        past["lowest"]["bytes_per_second"] == 375_000.0 && past["queue_ms"].as_u64() > Some(15),
        "{past}"
    );

    path.set_link(5.0);
    expect_mbit(&shaper, 3.0..=5.0);
    shaper.stop(SIGKILL);
    path.set_link(11.0);
    wait_until("the configured rate holds", || {
        let received = || downloads.iter().map(|it| it.received()).sum::<u64>();
        let (before, start) = (received(), std::time::Instant::now());
        std::thread::sleep(Duration::from_secs(1));
        (received() - before) as f64 * 8e-6 / start.elapsed().as_secs_f64() > 8.0
    });
}

#[test]
#[ignore = "needs root"]
fn it_pings_whom_it_is_told_and_nobody_else() {
    let layout = Layout { round_trip: Duration::from_millis(10), ..Layout::default() };
    let path = Path::create(layout);
    path.clients.slow_down("eth0", 11.0);
    let pings = || {
        let counters = path.clients.run("nstat --ignore --noupdate --zeros IcmpOutEchos");
        counters.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()
    };
    let shaper = started(&path.clients, "eth0 --upload 10mbit --action police --adapt");
    // No TCP tells of this upload.
    let udp = Udp::new(&path.clients, &path.server, &format!("{SERVER}:5000"));
    let send = |seconds| pace(900.0, Duration::from_secs(seconds), |number| udp.send(number, 1250));
    send(1);
    assert_eq!(pings(), 0);

    // The first is the other end of the link.
    shaper.ok("set default --adapt-ping 192.0.2.9,10.99.0.1");
    wait_until("status says that one does not answer", || {
        shaper.ok("status").contains("warning: rule `default`: its ping of 10.99.0.1 fails")
    });
    assert_eq!(download_rate(&shaper)["warnings"].as_array().unwrap().len(), 1);
    path.clients.slow_down("eth0", 5.0);
    wait_until("the rate is lowered", || {
        send(1);
        download_rate(&shaper)["rate"]["bytes_per_second"].as_f64() < Some(700_000.0)
    });

    shaper.ok("set default --no-adapt");
    assert_eq!(
        shaper.json("show default --interval 1ms")["directions"][0]["lowered_to"],
        Json::Null
    );
    wait_until("the pings end", || {
        let before = pings();
        send(1);
        pings() == before
    });
}
