//! `stats` and `top` get only what they show, however many subscribers there are.

use std::net::Ipv4Addr;

use serde_json::Value as Json;
use shaper_lab::{
    flood::flood_during,
    frame::Frame,
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use crate::shaper;

const SUBSCRIBERS: u32 = 5000;

/// `s1` has 10.0.0.1, and so on.
fn started(namespace: &Namespace) -> Shaper<'_> {
    let mut shaper = shaper(namespace);
    let row = |n| format!("s{n},{},1gbit,1gbit\n", Ipv4Addr::from_bits((10 << 24) + n));
    let rows = String::from_iter((1..=SUBSCRIBERS).map(row));
    shaper.write("plans.csv", format!("name,addresses,download,upload\n{rows}"));
    shaper.start_with(
        "[[rule]]\nname = 'idle'\ndport = 7\naction = 'drop'\n[[subscribers]]\nfile = 'plans.csv'",
    );
    shaper
}

fn names(rules: &Json, pointer: &str) -> Vec<String> {
    let name = |rule: &Json| rule.pointer(pointer).unwrap().as_str().unwrap().to_owned();
    rules.as_array().unwrap().iter().map(name).collect()
}

#[test]
#[ignore = "needs root"]
fn stats_gets_the_heaviest_and_the_sum_of_the_others() {
    let pair = Pair::create();
    let (shaper, wire) = (started(&pair.receiver), Wire::open(&pair.sender, "eth0"));
    for (number, packets) in [(7, 2), (4000, 9), (30, 5), (4999, 1)] {
        wire.repeat(&Frame::from_source(number), packets);
    }
    shaper.settled("s4999", 1);
    let stats = shaper.request("GET", "/v1/stats?top=2", "");
    assert_eq!(names(&stats["rules"], "/name"), ["idle", "s30", "s4000"]);
    let others = &stats["other_subscribers"];
    assert_eq!([&others["count"], &others["passed"]["packets"]], [4998, 3]);
    let text = shaper.ok("stats");
    assert!(text.contains("s4999") && text.contains("4,980 lighter subscribers"), "{text}");
    assert_eq!(shaper.json("stats")["rules"].as_array().unwrap().len(), 5001);
}

#[test]
#[ignore = "needs root"]
fn top_sorts_filters_and_scrolls_through_all_and_gets_one_screen() {
    let pair = Pair::create();
    let (shaper, wire) = (started(&pair.receiver), Wire::open(&pair.sender, "eth0"));
    let screen = |query: &str| shaper.request("GET", &format!("/v1/top?interval=50ms&{query}"), "");
    let shown = |query: &str| names(&screen(query)["rules"], "/stats/name");
    // The one that has passed most is not the one that is passing most.
    wire.repeat(&Frame::from_source(9).sized(1000), 1000);
    let send = || wire.repeat(&Frame::from_source(4321), 1);
    flood_during(300.0, send, || {
        wait_until("the busy one is first, and counts with any filter", || {
            shown("order=passing")[0] == "s4321" && screen("filter=idle")["bit_rates"][0] != 0.0
        });
    });
    let [first, middle] = ["", "selected=3000"].map(shown);
    assert_eq!([first.len(), middle.len()], [200; 2]);
    assert_eq!([&first[0], &middle[100]], ["idle", "s3000"]);
    assert_eq!(shown("filter=s500"), ["s500", "s5000"]);
}
