//! The bucket is exact.

use serde_json::json;
use shaper_engine::report::{Count, flows::Flows};
use shaper_lab::frame::Frame;

use super::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel:
    follows_the_reference_trace,
    an_earlier_time_earns_no_credit,
    any_idle_gap_gives_one_capacity,
    one_packet_an_hour,
    overhead_and_packet_ceiling,
    observing_drops_nothing, observing_changes_no_packet,
    each_direction_has_its_bucket,
);

mod under_load {
    use super::*;

    on_every_engine!(native: high_rates_hold_after_years, a_fast_flood_does_not_starve_a_slow_rate);

    fn high_rates_hold_after_years(engine: Engine) {
        for (gbit, len) in [(4.3, 1500), (41.0, 1500), (400.0, 1500), (400.0, 64), (399.0, 67)] {
            let mut rig = Rig::rule(engine, &format!("rate = '{gbit}gbit'; capacity = '3kB'"));
            rig.ns = 5 * 365 * 86_400 * SECOND;
            let (frame, gap) =
                (Frame::default().sized(len), (len as f64 * 8.0 / gbit / 2.0) as u64);
            let passed: u64 = (0..50_000)
                .map(|_| rig.offer(&frame, 1, 0) + rig.offer(&frame, 1, gap.max(1)))
                .sum();
            let expected = (3000.0 + gbit / 8.0 * 50_000.0 * gap.max(1) as f64) / len as f64;
            assert!(
                (passed as f64 / expected - 1.0).abs() < 0.001,
                "{gbit} Gbit/s: {passed}, not {expected}"
            );
        }
    }

    fn a_fast_flood_does_not_starve_a_slow_rate(engine: Engine) {
        let mut rig = Rig::rule(engine, "rate = '8kbit'; capacity = '1kB'");
        assert_eq!(rig.offer(&Frame::default(), 1_000_000, 10_000), 110);
    }
}

fn follows_the_reference_trace(engine: Engine) {
    let mut rig = Rig::rule(engine, "rate = '2pps'; capacity = 10");
    let rows = Vec::from_iter(include_str!("reference-trace.csv").lines().skip(1));
    assert_eq!(rows.len(), 30);
    for row in rows {
        let cells = Vec::from_iter(row.split(','));
        rig.ns = cells[0].parse().unwrap();
        let flows = Flows::read(&rig.view, 1, None, rig.ns * 16).unwrap().flows;
        let level = flows.first().map_or(0.0, |flow| flow.level * 10.0);
        assert!(
            (level - cells[1].parse::<f64>().unwrap().min(10.0)).abs() < 0.001,
            "{row}: {level}"
        );
        assert_eq!(rig.passes(&Frame::default().bytes()), cells[2] == "pass", "{row}");
    }
}

fn an_earlier_time_earns_no_credit(engine: Engine) {
    let mut rig = Rig::rule(engine, "rate = '1pps'; capacity = 3");
    rig.ns = SECOND;
    assert_eq!(rig.offer(&Frame::default(), 5, 0), 3);
    rig.ns -= 1;
    assert_eq!(rig.offer(&Frame::default(), 5, 0), 0);
}

fn any_idle_gap_gives_one_capacity(engine: Engine) {
    for rate in ["1mbit", "4.3gbit", "41gbit", "400gbit"] {
        let mut rig = Rig::rule(engine, &format!("rate = '{rate}'; capacity = '10kB'"));
        for gap in [0, 2, 3600, 30 * 86_400, 5 * 365 * 86_400] {
            rig.ns += gap * SECOND;
            assert_eq!(rig.offer(&Frame::default().sized(1000), 20, 0), 10, "{rate} after {gap} s");
        }
    }
}

fn one_packet_an_hour(engine: Engine) {
    let mut rig = Rig::rule(engine, "rate = '1/hour'; capacity = 1");
    assert_eq!(rig.offer(&Frame::default(), 600, 60 * SECOND), 11);
}

fn overhead_and_packet_ceiling(engine: Engine) {
    let mut rig = Rig::rule(engine, "rate = '8kbit'; capacity = '1240B'; overhead = 24");
    assert_eq!(rig.offer(&Frame::default(), 20, 0), 10);
    assert_eq!(rig.counters("a").passed, Count { packets: 10, bytes: 1000 });

    let mut rig = Rig::rule(engine, "rate = '80kbit'; capacity = '1s'; packet_rate = '20pps'");
    assert_eq!(rig.offer(&Frame::default(), 50, 0), 20);
    assert_eq!(rig.offer(&Frame::default().to_port(1).sized(1000), 50, 0), 10);
}

fn observing_drops_nothing(engine: Engine) {
    let mut rig = Rig::rule(engine, "rate = '1pps'; capacity = 3; observe = true");
    assert_eq!(rig.offer(&Frame::default(), 10, 0), 10);
    let counters = rig.counters("a");
    assert_eq!(
        [counters.passed, counters.dropped, counters.would_drop].map(|it| it.packets),
        [10, 0, 7]
    );
}

fn observing_changes_no_packet(engine: Engine) {
    for (observe, is_changed) in [(false, true), (true, false)] {
        let fields = format!("rate = '100pps'; capacity = 10; ecn = true; observe = {observe}");
        let (mut rig, frame) = (Rig::rule(engine, &fields), Frame { ecn: 2, ..Frame::default() });
        assert_eq!(rig.offer(&frame, 9, 0), 9);
        assert_eq!(rig.sent != frame.bytes(), is_changed);
        assert_eq!(rig.counters("a").marked.packets != 0, is_changed);
    }
}

fn each_direction_has_its_bucket(engine: Engine) {
    for per in ["all", "dport"] {
        let fields = format!(
            "direction = 'both'; per = '{per}'; rate = '3pps'; egress_rate = '5pps'; capacity = '1s'"
        );
        let mut rig = Rig::rule(engine, &fields);
        for (egress, passed) in [(false, 3), (true, 5), (false, 0), (true, 0)] {
            rig.egress = egress;
            assert_eq!(rig.offer(&Frame::default(), 10, 0), passed);
        }
    }
}

fn a_packet_larger_than_the_bucket_is_never_stuck(engine: Engine) {
    let mut rig = Rig::rule(engine, "rate = '1mbit'; capacity = '3kB'");
    let passed = rig.offer(&Frame::default().sized(64_000), 6000, SECOND / 100);
    assert_eq!(passed * 64_000, 7_552_000);
}

#[test]
fn a_large_packet_in_the_core() {
    a_packet_larger_than_the_bucket_is_never_stuck(Engine::Core);
}

/// A test run of TC takes one page at most.
#[test]
#[ignore = "needs root"]
fn a_large_packet_in_xdp_buffers() {
    a_packet_larger_than_the_bucket_is_never_stuck(Engine::Xdp);
}

#[test]
#[ignore = "needs root"]
fn a_changed_rule_stays_as_full_as_it_was_and_leaks_at_its_new_rate() {
    let (mut rig, frame) =
        (Rig::rule(Engine::Tc, "rate = '1/hour'; capacity = 5"), Frame::default());
    assert_eq!(rig.offer(&frame, 20, 0), 5);
    rig.set("a", json!({"dport": 5000}));
    assert_eq!(rig.offer(&frame, 20, 0), 0);
    rig.set("a", json!({"rate": "100pps"}));
    assert_eq!(rig.offer(&frame, 20, 0), 0);
    rig.ns += SECOND / 100 - 1000;
    assert_eq!(rig.offer(&frame, 20, 0), 1);
    // It leaks from the change on, and not only from its next packet.
    rig.set("a", json!({"rate": "1/hour", "capacity": 50}));
    assert_eq!(rig.offer(&frame, 20, 0), 0);
    rig.set("a", json!({"rate": "10pps"}));
    rig.ns += 2 * SECOND + SECOND / 20;
    assert_eq!(rig.offer(&frame, 50, 0), 21);
    assert_eq!(rig.counters("a").passed.packets, 27);
}

#[test]
#[ignore = "needs root"]
fn a_slow_rate_holds_for_a_bucket_that_meets_no_packet_under_it() {
    for (per, last_rate) in [("all", "100pps"), ("flow", "100pps"), ("src", "50pps")] {
        let mut rig =
            Rig::rule(Engine::Tc, &format!("per = '{per}'; rate = '100pps'; capacity = 10"));
        assert_eq!(rig.offer(&Frame::default(), 20, 0), 10);
        // Two packets leak at the first of these, and one and a half at the second.
        for rate in ["2pps", "90/min", last_rate] {
            rig.set("a", json!({"rate": rate}));
            rig.ns += if rate == last_rate { 0 } else { SECOND };
        }
        assert_eq!(rig.offer(&Frame::default(), 20, 0), 4, "{per}");
    }
}

#[test]
#[ignore = "needs root"]
fn retuning_twenty_times_a_second_grants_no_burst() {
    let rates = [json!({"rate": "990kbit"}), json!({"rate": "1010kbit"})];
    let capacities = [json!({"capacity": "15kB"}), json!({"capacity": "1MB"})];
    let both = [
        json!({"rate": "500kbit", "capacity": "20kB"}),
        json!({"rate": "1500kbit", "capacity": "1s"}),
    ];
    for (per, changes) in [("all", &rates), ("flow", &capacities), ("src", &both)] {
        let mut rig = Rig::rule(Engine::Tc, &format!("per = '{per}'; rate = '1mbit'"));
        let frame = Frame::default().sized(1250);
        rig.offer(&frame, 100, 0);
        let passed = changes.iter().cycle().take(40).map(|change| {
            rig.set("a", change.clone());
            rig.offer(&frame, 50, SECOND / 1000)
        });
        let passed: u64 = passed.sum();
        assert!((185..=202).contains(&passed), "{per}: {passed} of 200");
    }
}
