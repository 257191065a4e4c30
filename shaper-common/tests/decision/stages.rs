//! Queues, marks, pools and quotas.

use std::collections::HashMap;

use serde_json::json;
use shaper_common::abi::{
    state::{Cause, Signal},
    time::TICKS_PER_NS,
};
use shaper_lab::frame::{Frame, checksum};
use shaper_policy::{fixtures::policy, model::shedding::from_percent};

use super::rig::{Engine, Rig, SECOND};

const MS: u64 = SECOND / 1000;

on_every_engine!(kernel:
    marks_are_right_and_gain_a_sender_nothing,
    quiet_sources_share_a_pool_and_a_loud_one_does_not_drain_it,
    a_signal_sheds_by_score_and_expires,
    a_refused_packet_consumes_no_quota,
    a_spent_quota_steps_down,
    pools_and_quotas_agree_with_a_model,
);

fn marks_are_right_and_gain_a_sender_nothing(engine: Engine) {
    for frame in
        [Frame { ecn: 2, ..Frame::default() }, Frame { ecn: 1, tags: vec![7], ..Frame::v6() }]
    {
        let mut rig = Rig::rule(engine, "rate = '1pps'; capacity = 10; ecn = true");
        assert_eq!(rig.offer(&frame, 30, 0), 10);
        assert_eq!(rig.counters("a").marked.packets, 4);
        rig.ns += SECOND;
        assert!(rig.passes(&frame.bytes()));
        assert_eq!(rig.sent, Frame { ecn: 3, ..frame.clone() }.bytes());
        assert!(frame.src.is_ipv6() || checksum(&rig.sent[14..34]) == 0);
    }
}

fn quiet_sources_share_a_pool_and_a_loud_one_does_not_drain_it(engine: Engine) {
    let sections = "[[pool]]\nname = 'p'\nrate = '1000pps'\ncapacity = 20\n[[rule]]\nname = 'a'\nper = 'src'\nrate = '50pps'\npool = 'p'";
    let mut rig = Rig::new(engine, sections);
    let passed: u64 =
        (0..5000).map(|number| rig.offer(&Frame::from_source(number), 1, SECOND / 5000)).sum();
    assert!((1000..=1020).contains(&passed), "{passed}");
    rig.ns += SECOND;
    let quiet: u64 = (0..500)
        .map(|number| {
            (rig.offer(&Frame::default(), 4, MS / 2), rig.offer(&Frame::from_source(number), 1, 0))
                .1
        })
        .sum();
    assert_eq!(quiet, 500);
}

fn a_signal_sheds_by_score_and_expires(engine: Engine) {
    let rule = |score| {
        format!("[[rule]]\nname = 's{score}'\ndport = {score}\npool = 'p'\npriority = {score}\n")
    };
    let scores = [0, 49, 51, 96];
    let mut rig = Rig::new(
        engine,
        &format!("[[pool]]\nname = 'p'\nrate = '1gbit'\n{}", scores.map(rule).concat()),
    );
    for (overload, ns, spared) in
        [(35.0, 0, 3), (80.0, 0, 2), (100.0, 0, 1), (100.0, 2 * SECOND, 4)]
    {
        rig.view.signal(0, Cause::Cpu, Signal::new(from_percent(overload), SECOND * TICKS_PER_NS));
        rig.ns = ns;
        assert_eq!(
            scores.map(|port| rig.passes(&Frame::default().to_port(port).bytes())),
            [0, 1, 2, 3].map(|it| it < spared)
        );
    }
    assert_eq!(rig.counters("s96").reasons["shed"], 3);
}

fn a_refused_packet_consumes_no_quota(engine: Engine) {
    for per in ["all", "src"] {
        let mut rig =
            Rig::rule(engine, &format!("per = '{per}'; direction = 'both'; quota = '6000B/60s'"));
        assert_eq!(rig.offer(&Frame::default().sized(60), 99, 0), 99);
        rig.egress = true;
        assert_eq!(
            [180, 60, 60].map(|len| rig.offer(&Frame::default().sized(len), 1, 0)),
            [0, 1, 0]
        );
        rig.ns += 600 * SECOND;
        assert_eq!(rig.offer(&Frame::default().sized(60), 150, 0), 100);
        assert_eq!(rig.counters("a").reasons["quota_spent"], 52);
    }
    let mut rig = Rig::rule(engine, "quota = '100B/day'");
    assert_eq!(rig.offer(&Frame::default().sized(101), 1, 0), 0);
    assert_eq!(rig.counters("a").reasons["quota_too_small"], 1);
}

fn a_spent_quota_steps_down(engine: Engine) {
    let mut rig = Rig::rule(engine, "per = 'src'; quota = '100 packets/1h'; quota_then = '10pps'");
    assert_eq!(rig.offer(&Frame::default(), 200, 0), 110);
    rig.ns += SECOND / 2;
    assert_eq!(rig.offer(&Frame::default(), 200, 0), 5);
}

/// Levels are in nanoseconds of leaking, which these rates make whole numbers.
fn pools_and_quotas_agree_with_a_model(engine: Engine) {
    let rule = |score| {
        format!(
            "[[rule]]\nname = 's{score}'\ndport = {score}\nper = 'src'\nrate = '200pps'\ncapacity = 3\nquota = '5kB/100ms'\npool = 'p'\npriority = {score}\n"
        )
    };
    let mut rig = Rig::new(
        engine,
        &format!(
            "[[pool]]\nname = 'p'\nrate = '500pps'\ncapacity = 8\nfair = false\n{}{}",
            rule(0),
            rule(100)
        ),
    );
    let (mut random, mut pool, mut keys) =
        (fastrand::Rng::with_seed(3), 0u64, HashMap::<_, (u64, u64, usize)>::new());
    for number in 0..3000 {
        let (source, score, len) =
            (random.u32(..3), [0, 100][random.usize(..2)], random.usize(60..1000));
        rig.ns += random.u64(1..2 * MS);
        let (now, (bucket, period_end, used)) = (rig.ns, keys.entry((source, score)).or_default());
        if now >= *period_end {
            (*period_end, *used) = (now + 100 * MS, 0);
        }
        let passes = *used + len <= 5000
            && *bucket < now + 15 * MS
            && pool < now + if score == 0 { 16 * MS } else { 8 * MS + 1 };
        if passes {
            (*bucket, pool, *used) =
                (now.max(*bucket) + 5 * MS, pool.max(now) + 2 * MS, *used + len);
        }
        assert_eq!(
            rig.passes(&Frame::from_source(source).to_port(score).sized(len).bytes()),
            passes,
            "packet {number}"
        );
    }
    assert_eq!(
        Vec::from_iter(rig.counters("s0").reasons.into_keys()),
        ["overflow", "pool", "quota_spent"]
    );
}

#[test]
fn a_flood_of_keys_fills_the_table_and_evicts_none() {
    for (choice, unlimited) in [("pass", 5), ("drop", 0)] {
        let sections = format!(
            "[daemon]\nmax_quota_keys = 64\non_quota_table_full = '{choice}'\n[[rule]]\nname = 'a'\nquota = '2 packets/day'"
        );
        let mut rig = Rig::with(Engine::Core, policy(&sections));
        assert_eq!(rig.offer(&Frame::default(), 5, 0), 2);
        for number in 0..5000 {
            rig.offer(&Frame::from_source(number), 1, 0);
        }
        assert_eq!(
            [rig.offer(&Frame::default(), 5, 0), rig.offer(&Frame::v6(), 5, 0)],
            [0, unlimited]
        );
        assert_eq!(rig.stats().without_quota_slot.packets, 5005 - 63);
    }
}

#[test]
fn observed_keys_give_way_to_enforced_ones() {
    let sections = "[daemon]\nmax_quota_keys = 64
        [[rule]]\nname = 'watch'\ndport = 1\nquota = '2 packets/day'\nobserve = true
        [[rule]]\nname = 'a'\nquota = '2 packets/day'";
    let mut rig = Rig::with(Engine::Core, policy(sections));
    let mut offer = |sources, port, times| -> u64 {
        (0..sources)
            .map(|number| rig.offer(&Frame::from_source(number).to_port(port), times, 0))
            .sum()
    };
    assert_eq!(
        [offer(5000, 1, 3), offer(64, 2, 3), offer(5000, 1, 3), offer(64, 2, 3)],
        [15_000, 128, 15_000, 0]
    );
}

#[test]
#[ignore = "needs root"]
fn use_follows_every_edit_but_that_of_the_unit() {
    let mut rig = Rig::rule(Engine::Xdp, "quota = '1000B/1h'; observe = true");
    let frame = Frame::default().sized(100);
    assert_eq!(rig.offer(&frame, 4, 0), 4);
    rig.set("a", json!({"observe": false, "quota": "1000B/2h"}));
    assert_eq!(rig.offer(&frame, 20, 0), 6);
    rig.set("a", json!({"quota": "15 packets/2h"}));
    assert_eq!(rig.offer(&frame, 20, 0), 15);
}

#[test]
fn a_calendar_that_moves_grants_no_second_allowance() {
    let allowance = shaper_common::abi::quota::Allowance {
        length: 1000,
        ends: std::array::from_fn(|n| 5010 + 1000 * n as u64),
        ..Default::default()
    };
    assert_eq!(
        [
            allowance.next_end(5001, 5000),
            allowance.next_end(5001, 0),
            allowance.next_end(99_000, 5000)
        ],
        [6010, 5010, 99_010]
    );
}

#[test]
#[ignore = "needs root"]
fn departures_are_even_and_keep_their_order_across_a_change() {
    let mut rig = Rig::rule(
        Engine::Tc,
        "direction = 'egress'; action = 'delay'; rate = '8mbit'; capacity = '20ms'",
    );
    (rig.egress, rig.ns) = (true, SECOND);
    let frame = Frame::default().sized(1000).bytes();
    let burst = |rig: &mut Rig| {
        Vec::from_iter(
            (0..30)
                .filter_map(|_| rig.passes(&frame).then_some(rig.departure_ns))
                .map(|ns| (ns - SECOND) / MS),
        )
    };
    assert_eq!(burst(&mut rig), Vec::from_iter(0..20));
    rig.set("a", json!({"rate": "4mbit", "capacity": "26ms"}));
    assert_eq!(burst(&mut rig), [20, 22, 24]);
}

#[test]
#[ignore = "needs root"]
fn a_standing_queue_gets_sparse_drops_and_what_is_critical_never_waits() {
    let sections = "[[pool]]\nname = 'p'\nrate = '1000pps'\ncapacity = '1s'
        [[rule]]\nname = 'call'\ndport = 1\ndirection = 'egress'\naction = 'delay'\npool = 'p'\npriority = 0
        [[rule]]\nname = 'bulk'\ndirection = 'egress'\naction = 'delay'\npool = 'p'";
    let mut rig = Rig::new(Engine::Tc, sections);
    (rig.egress, rig.ns) = (true, SECOND);
    rig.offer(&Frame::default(), 100, 0);
    rig.offer(&Frame::default(), 1000, MS);
    assert!(rig.departure_ns > rig.ns + 50 * MS);
    assert!(
        (20..40).contains(&rig.counters("bulk").reasons["early"]),
        "{:?}",
        rig.counters("bulk")
    );
    assert!(rig.passes(&Frame::default().to_port(1).bytes()) && rig.departure_ns == 0);
}

#[test]
#[ignore = "needs root"]
fn a_slow_queue_of_a_few_frames_marks_and_does_not_drop() {
    for ecn in [0, 2] {
        let mut rig =
            Rig::rule(Engine::Tc, "direction = 'egress'; action = 'delay'; rate = '1mbit'");
        (rig.egress, rig.ns) = (true, SECOND);
        let frame = Frame { ecn, ..Frame::default() }.sized(1500);
        assert_eq!(rig.offer(&frame, 4, 0) + rig.offer(&frame, 200, 12 * MS), 204);
        assert_eq!(rig.counters("a").marked.packets > 0, ecn != 0);
    }
}
