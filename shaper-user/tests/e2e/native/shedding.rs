//! An overloaded pool drops what matters least.

use std::time::Duration;

use nix::sys::signal::SIGKILL;
use shaper_lab::{
    frame::Frame,
    net::Pair,
    traffic::{Udp, Wire, pace},
    wait_until,
};

use crate::started_with;

fn classes(pool: &str) -> String {
    let rule = |(name, score)| {
        format!(
            "[[rule]]\nname = '{name}'\ndport = {}\npool = 'p'\npriority = {score}\n",
            5000 + score
        )
    };
    format!(
        "[[pool]]\nname = 'p'\n{pool}\n{}",
        [("critical", 0), ("normal", 50), ("low", 90)].map(rule).concat()
    )
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn at_three_times_the_rate_the_critical_class_loses_nothing() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, &classes("rate = '2500pps'\ncapacity = '1s'"));
    let wire = Wire::open(&pair.sender, "eth0");
    let sent = pace(500.0, Duration::from_secs(3), |_| {
        [(5000, 1), (5050, 7), (5090, 7)]
            .into_iter()
            .for_each(|(port, times)| wire.repeat(&Frame::default().to_port(port), times));
    });
    let [critical, normal, low] = [("critical", 1), ("normal", 7), ("low", 7)]
        .map(|(name, times)| shaper.settled(name, times * sent.packets)[0]);
    assert!(critical == sent.packets && low * 3 < normal, "{critical} {normal} {low}");
    // The level comes to rest where the normal class is shed, at nine tenths of the capacity.
    sent.assert_limited(critical + normal + low, 2250.0, 2500.0);
    assert_eq!(shaper.json("inject p --overload 100% --for 50ms")["rules"][2]["name"], "low");
}

#[test]
#[ignore = "needs root"]
fn shedding_on_a_signal_ends_with_the_daemon() {
    let pair = Pair::create();
    let rules = classes("rate = '1gbit'\nshed_on_flows = [5, 10]")
        + "[[rule]]\nname = 'slow'\nrate = '1/hour'";
    let mut shaper = started_with(&pair.receiver, &rules);
    let (wire, udp) = (
        Wire::open(&pair.sender, "eth0"),
        Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5090"),
    );
    (0..2000).for_each(|number| wire.repeat(&Frame::from_source(number).to_port(9), 1));
    wait_until("the pool is overloaded", || shaper.json("stats")["pools"][0]["cause"] == "flows");
    udp.send(0, 100);
    assert_eq!(shaper.rule("low")["reasons"]["shed"], 1);
    shaper.stop(SIGKILL);
    wait_until("the signal has expired", || (udp.send(1, 100), !udp.received().is_empty()).1);
}
