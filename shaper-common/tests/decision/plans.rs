//! Bursts, suspensions, and what pools are offered while their members only observe.

use serde_json::json;
use shaper_common::abi::time::TICKS_PER_NS;
use shaper_engine::report::tree::{Baseline, Listing};
use shaper_lab::frame::Frame;
use shaper_policy::fixtures::policy_with;

use super::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel:
    a_burst_lasts_as_stated_and_is_earned_back_only_below_the_rate,
    a_burst_of_an_amount_has_each_way_to_itself,
    a_suspended_subscriber_reaches_only_what_is_allowed,
    a_pool_of_observers_tells_what_it_would_drop,
);
on_both_hooks!(changes:
    a_change_of_plan_leaves_no_debt_and_a_suspension_ends,
    what_a_full_pool_would_refuse_still_counts_as_offered,
);

const ROWS: &str = "name,addresses\nann,192.0.2.2 2001:db8::2\nbob,192.0.2.3";
const BURST: &str = "rate = '8mbit'; burst_download = '24mbit'; burst_for = '5s'";

/// Lines are parted by semicolons.
fn rig(engine: Engine, plan: &str, sections: &str) -> Rig {
    let text = format!(
        "[[plan]]; name = 'p'; {plan}; [[subscribers]]; file = 'rows'; plan = 'p'; {sections}"
    );
    Rig::with(engine, policy_with(&text.replace(';', "\n"), &[("rows", ROWS)]))
}

/// Offers so many Mbit/s in short frames, which no curb on bursts slows. Gives the Mbit/s that pass in each second.
fn send(rig: &mut Rig, frame: &Frame, mbit: u64, seconds: usize) -> Vec<u64> {
    let (frame, count) = (frame.clone().sized(500), mbit * 250);
    Vec::from_iter((0..seconds).map(|_| (rig.offer(&frame, count, SECOND / count) + 125) / 250))
}

fn a_burst_lasts_as_stated_and_is_earned_back_only_below_the_rate(engine: Engine) {
    let (mut rig, download) = (rig(engine, BURST, ""), Frame::default());
    assert_eq!(send(&mut rig, &download, 24, 4), [24; 4]);
    assert_eq!(send(&mut rig, &download, 24, 8)[2..], [8; 6]);
    // At the rate itself it earns nothing.
    assert_eq!(send(&mut rig, &download, 8, 5), [8; 5]);
    assert!(send(&mut rig, &download, 24, 1)[0] <= 10);
    // Ten seconds at half the rate earn half of the burst.
    assert_eq!(send(&mut rig, &download, 4, 10), [4; 10]);
    let again = send(&mut rig, &download, 24, 5);
    assert!(again[..2] == [24; 2] && again[3..] == [8; 2], "{again:?}");
    // An idle day earns no more than one.
    rig.ns += 86_400 * SECOND;
    let mbit: u64 = send(&mut rig, &download, 48, 10).iter().sum();
    assert!((160..=170).contains(&mbit), "{mbit}");
}

fn a_burst_of_an_amount_has_each_way_to_itself(engine: Engine) {
    let plan =
        "rate = '4mbit'; burst_download = '16mbit'; burst_upload = '8mbit'; burst_amount = '4MB'";
    let mut rig = rig(engine, plan, "");
    assert_eq!(send(&mut rig, &Frame::default(), 16, 2), [16; 2]);
    assert_eq!(send(&mut rig, &Frame::default(), 16, 2)[1], 4);
    let upload = send(&mut rig, &Frame::between("192.0.2.2", "198.51.100.1"), 8, 7);
    assert!(upload[..4] == [8; 4] && upload[5..] == [4; 2], "{upload:?}");
    assert_eq!(send(&mut rig, &Frame::between("198.51.100.1", "192.0.2.3"), 16, 1), [16]);
}

fn a_suspended_subscriber_reaches_only_what_is_allowed(engine: Engine) {
    let sections = "[[subscriber]]; name = 'ann'; suspended = true; [suspension]; allow = '203.0.113.0/24 3fff::1'";
    let mut rig = rig(engine, BURST, sections);
    for (own, remote, passes) in [
        ("192.0.2.2", "203.0.113.255", true),
        ("192.0.2.2", "203.0.114.0", false),
        ("192.0.2.2", "0.0.0.1", false),
        ("2001:db8::2", "3fff::1", true),
        ("2001:db8::2", "3fff::2", false),
        ("192.0.2.3", "203.0.114.0", true),
    ] {
        for frame in [Frame::between(own, remote), Frame::between(remote, own)] {
            assert_eq!(rig.passes(&frame.bytes()), passes, "{frame:?}");
        }
    }
    assert_eq!(rig.counters("ann").reasons["denied"], 6);
    let lease = Frame { sport: 68, dport: 67, ..Frame::between("192.0.2.2", "198.51.100.1") };
    assert!((1..100).contains(&rig.offer(&lease, 1000, 0)));
    // The payment page has its plan's rate, and no burst.
    assert_eq!(send(&mut rig, &Frame::between("203.0.113.1", "192.0.2.2"), 24, 2)[1], 8);
}

fn a_change_of_plan_leaves_no_debt_and_a_suspension_ends(engine: Engine) {
    let (mut rig, download) = (rig(engine, BURST, ""), Frame::default());
    assert_eq!(send(&mut rig, &download, 24, 7)[6], 8);
    rig.set("plan:p", json!({"burst_for": "1s"}));
    send(&mut rig, &download, 1, 3);
    assert_eq!(send(&mut rig, &download, 24, 1), [24]);
    for (is_suspended, passed) in [(true, 0), (false, 1)] {
        rig.set("ann", json!({"suspended": is_suspended}));
        rig.ns += SECOND;
        assert_eq!(rig.offer(&download, 1, 0), passed);
    }
}

fn a_pool_of_observers_tells_what_it_would_drop(engine: Engine) {
    assert_eq!(mast_and_uplink(&mut observers(engine)), [[24, 16, 6], [24, 10, 0]]);
}

/// A pool that others fill holds an observer to its share too.
fn what_a_full_pool_would_refuse_still_counts_as_offered(engine: Engine) {
    let mut rig = observers(engine);
    rig.set("plan:p", json!({"rate": "20mbit"}));
    rig.set("bob", json!({"observe": false}));
    offer_to_both(&mut rig, 5);
    assert_eq!(mast_and_uplink(&mut rig)[0], [22, 24, 12]);
}

fn observers(engine: Engine) -> Rig {
    let pools = "observe = true; pool = 'mast'; [[pool]]; name = 'idle'; rate = '1gbit'
        [[pool]]; name = 'uplink'; rate = '100mbit'
        [[pool]]; name = 'mast'; parent = 'uplink'; download = '10mbit'; upload = '10mbit'";
    let mut rig = rig(engine, "rate = '8mbit'; capacity = '5kB'", pools);
    // Here the download leaves by the interface, as on a port that faces the subscribers.
    rig.egress = true;
    rig
}

/// 12 Mbit/s to each.
fn offer_to_both(rig: &mut Rig, seconds: usize) {
    let frames =
        ["192.0.2.2", "192.0.2.3"].map(|own| Frame::between("198.51.100.1", own).sized(500));
    for frame in frames.iter().cycle().take(6000 * seconds) {
        rig.offer(frame, 1, SECOND / 6000);
    }
}

/// The Mbit/s that pass each pool, that it is offered and that it would drop, over one second.
fn mast_and_uplink(rig: &mut Rig) -> [[u64; 3]; 2] {
    let baseline = Baseline::read(&rig.view, Listing::AllPools, rig.ns * TICKS_PER_NS);
    offer_to_both(rig, 1);
    let tree = baseline.compare(&rig.view, 1, rig.ns * TICKS_PER_NS);
    assert_eq!(Vec::from_iter(tree.pools.iter().map(|it| &*it.name)), ["uplink", "mast", "idle"]);
    [1, 0].map(|pool| {
        let side =
            tree.pools[pool].directions.iter().find(|it| it.stats.way() == "download").unwrap();
        [side.traffic.passing, side.offered, side.would_drop]
            .map(|it| (it.bytes * 8 + 500_000) / 1_000_000)
    })
}
