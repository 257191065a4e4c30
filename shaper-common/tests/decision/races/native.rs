//! These need CPUs that really run at once, which those of the x86-64 guests do not.

use std::thread;

use serde_json::json;
use shaper_common::{
    abi::{
        ban::{Origin, Prefix},
        side::Side,
        time::TICKS_PER_NS,
    },
    limiter::batch::CREDIT,
};
use shaper_engine::view::usage::slots_of;
use shaper_lab::{frame::Frame, traffic::pin_to_cpu};
use shaper_policy::fixtures::policy_with;

use super::race;
use crate::rig::{Engine, Rig, SECOND};

pub const ROUNDS: u32 = 20_000;
const PACKETS: u64 = 2 * ROUNDS as u64;

/// Its flow table is so large that no set overflows. Lines are parted by semicolons.
pub fn rig(sections: &str) -> Rig {
    let sections = format!("[daemon]\nmax_flows = 262144\n{}", sections.replace(';', "\n"));
    let plans = "name,addresses,download,upload\na,192.0.2.2,1000pps,1000pps";
    Rig::with(Engine::Xdp, policy_with(&sections, &[("plans", plans)]))
}

pub fn rule(fields: &str) -> Rig {
    rig(&format!("[[rule]]; name = 'a'; {fields}"))
}

fn same_frame(_: u32, _: usize) -> Vec<u8> {
    Frame::default().bytes()
}

/// What has passed in each run of so many rounds.
pub fn sums(passed: &[u64], rounds: usize) -> impl Iterator<Item = u64> {
    passed.chunks(rounds).map(|run| run.iter().sum())
}

#[track_caller]
pub fn assert_each(counts: impl IntoIterator<Item = u64>, is_right: impl Fn(u64) -> bool) {
    let wrong = Vec::from_iter(counts.into_iter().enumerate().filter(|(_, it)| !is_right(*it)));
    assert!(wrong.is_empty(), "{} are wrong, such as {:?}", wrong.len(), wrong[0]);
}

#[track_caller]
fn assert_counted(rig: &Rig, passed: &[u64]) {
    let (counters, sum) = (rig.counters("a"), passed.iter().sum::<u64>());
    let counted = [counters.passed.packets, counters.dropped.packets];
    assert_eq!(counted, [sum, 2 * passed.len() as u64 - sum]);
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_new_key_gets_one_slot_for_its_quota() {
    let mut rig = rule("per = 'src'; quota = '10 packets/1h'");
    race(&mut rig, ROUNDS, |_| SECOND, |round, _| Frame::from_source(round).bytes());
    let (memory, now) = (&rig.view.memory, rig.ns * TICKS_PER_NS);
    let held = slots_of(memory.quotas.as_ref().unwrap()).filter(|(tag, ..)| tag.get() != 0);
    let counts = [held.count(), rig.view.usages(now).count()].map(|it| it as u64);
    assert_eq!((counts, memory.host[0].quota_keys.get()), ([ROUNDS.into(); 2], ROUNDS.into()));
    assert_each(rig.view.usages(now).map(|(.., usage)| usage.used()), |used| used == 2);
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_quota_renews_once_and_is_never_overdrawn() {
    for per in ["all", "src"] {
        let mut rig = rule(&format!("per = '{per}'; quota = '1 packets/1s'"));
        let passed = race(&mut rig, ROUNDS, |round| (1 + round) * SECOND, same_frame);
        assert_counted(&rig, &passed);
        assert_each(passed, |passed| passed == 1);
    }
}

/// Each is empty in one round, so that both CPUs restart it, and must be full in the next.
#[test]
#[ignore = "needs root and a quiet machine"]
fn a_bucket_a_pool_and_a_subscriber_lose_no_charge() {
    for sections in [
        "[[rule]]; name = 'a'; per = 'all'; rate = '1000pps'; capacity = CAPACITY",
        "[[rule]]; name = 'a'; per = 'src'; rate = '1000pps'; capacity = CAPACITY",
        "[[subscribers]]; file = 'plans'; capacity = CAPACITY",
        "[[pool]]; name = 'p'; rate = '1000pps'; capacity = CAPACITY
         [[rule]]; name = 'a'; pool = 'p'; priority = 0",
    ] {
        let mut exact = rig(&sections.replace("CAPACITY", "2"));
        // The first packets may race for a slot, which has a test of its own.
        let passed = race(&mut exact, ROUNDS, |round| (1 + round / 2) * SECOND, same_frame);
        assert_counted(&exact, &passed);
        assert_each(sums(&passed, 2).skip(1), |passed| passed == 2);
        drop(exact);

        // Both CPUs may see the last room, but what that overdraws is paid back.
        let mut flooded = rig(&sections.replace("CAPACITY", "10"));
        let passed = race(&mut flooded, ROUNDS, |round| SECOND + round * 100_000, same_frame);
        assert_counted(&flooded, &passed);
        assert_each(sums(&passed, passed.len()), |passed| (2009..=2012).contains(&passed));
    }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_new_flow_gains_no_more_than_a_packet_for_each_cpu() {
    let mut rig = rule("per = 'src'; rate = '1pps'; capacity = 2");
    // Earlier flows have drained, so that those fill no set.
    let ns = |round| (1 + round / 4) * 10 * SECOND;
    let passed = race(&mut rig, ROUNDS, ns, |round, _| Frame::from_source(round / 4).bytes());
    assert_counted(&rig, &passed);
    assert_each(sums(&passed, 4), |passed| (2..=4).contains(&passed));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_change_of_rate_grants_no_burst_and_is_made_once() {
    const KEYS: u32 = 2000;
    let mut rig = rule("per = 'src'; rate = '10pps'; capacity = 10");
    let flood = |rig: &mut Rig, later_by: u64| {
        let ns = rig.ns + later_by;
        race(rig, KEYS * 8, |_| ns, |round, _| Frame::from_source(round / 8).bytes())
    };
    // One CPU brings the keys in, so that each has one slot.
    rig.ns = SECOND;
    (0..KEYS).for_each(|key| assert_eq!(rig.offer(&Frame::from_source(key), 11, 0), 10));
    for pps in [1, 100, 2] {
        rig.set("a", json!({"rate": format!("{pps}pps")}));
        assert_each(sums(&flood(&mut rig, 0), 8), |passed| passed == 0);
        // Five packets' time later there is room for five, less what was overdrawn.
        assert_each(sums(&flood(&mut rig, 5 * SECOND / pps), 8), |it| (4..=6).contains(&it));
    }
}

/// Nothing leaks in all this time, so the bound is the capacity and one packet for each CPU.
#[test]
#[ignore = "needs root and a quiet machine"]
fn changes_of_rate_forgive_nothing() {
    for (target, sections) in [
        ("a", "[[rule]]; name = 'a'; per = 'all'; rate = '60/hour'; capacity = 9"),
        (
            "p",
            "[[pool]]; name = 'p'; rate = '60/hour'; capacity = 9
             [[rule]]; name = 'a'; pool = 'p'; priority = 0",
        ),
    ] {
        let (mut rig, mut passed) = (rig(sections), 0);
        for rate in ["10/hour", "60/hour"].repeat(150) {
            rig.set(target, json!({"rate": rate}));
            passed += race(&mut rig, 8, |_| SECOND, same_frame).iter().sum::<u64>();
        }
        assert!((9..=11).contains(&passed), "{passed} have passed {target}");
    }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn members_of_a_fair_pool_get_equal_shares() {
    let mut rig = rig("[[pool]]; name = 'p'; rate = '1000pps'; capacity = 100
        [[rule]]; name = 'a'; per = 'src'; pool = 'p'; priority = 0");
    // One offers the pool's rate, and the other three times that.
    let frame = |round, _| Frame::from_source(u32::from(round % 4 == 0)).bytes();
    let passed = race(&mut rig, ROUNDS, |round| SECOND + round * SECOND / 2000, frame);
    assert_counted(&rig, &passed);
    let (all, quieter): (u64, u64) = (passed.iter().sum(), passed.iter().step_by(4).sum());
    assert!((9900..=10_101).contains(&all), "{all}");
    assert!((4500..=5500).contains(&quieter), "{quieter} of {all}");
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn the_budget_for_link_control_is_spent_once() {
    let mut rig = rule("per = 'all'; rate = '1/hour'; capacity = 1");
    assert_eq!(rig.offer(&Frame::default(), 2, SECOND), 2);
    let dhcp = Frame { sport: 68, dport: 67, ..Frame::between("0.0.0.0", "255.255.255.255") };
    let passed = race(&mut rig, ROUNDS, |round| (1 + round / 20) * 3 * SECOND, |_, _| dhcp.bytes());
    assert_each(sums(&passed, 20), |passed| passed == 20);
}

/// Two first fragments of one datagram write its slot at once, with different ports and fates.
#[test]
#[ignore = "needs root and a quiet machine"]
fn a_fragment_never_gets_the_ports_of_one_and_the_fate_of_another() {
    const MORE_FRAGMENTS: u8 = 0x20;
    let mut rig = rig("[[rule]]; name = 'denied'; dport = 1; action = 'drop'
        [[rule]]; name = 'open'; dport = 2; per = 'all'; rate = '100gbit'");
    let fragment = |round: u32, cpu: usize| {
        let frame = Frame { later_fragment: round % 2 == 1, ..Frame::default() };
        let (header, mut bytes) = (frame.ip_offset(), frame.to_port(1 + cpu as u16).bytes());
        bytes[header + 4..][..2].copy_from_slice(&((round / 2) as u16).to_be_bytes());
        bytes[header + 6] |= MORE_FRAGMENTS;
        bytes
    };
    race(&mut rig, ROUNDS, |round| (1 + round) * SECOND / 1000, fragment);
    let [denied, open] = ["denied", "open"].map(|name| rig.counters(name));
    assert_eq!([denied.passed.packets, open.dropped.packets], [0, 0]);
    // A torn slot is not believed, which leaves a later fragment with no ports.
    let (matched, torn) = (denied.dropped.packets + open.passed.packets, rig.stats().unmatched);
    assert_eq!(matched + torn.packets, PACKETS);
    assert!(torn.packets < PACKETS / 4, "{torn:?}");
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn no_drop_towards_a_ban_is_lost() {
    let mut rig = rule("action = 'drop'; ban_after = '10/s'");
    race(&mut rig, ROUNDS, |_| SECOND, |round, _| Frame::from_source(round / 6).bytes());
    // Each source is banned in its fifth round, and so its sixth meets the ban.
    let bans = rig.datapath.as_ref().unwrap().maps.bans.all(Origin::Automatic).unwrap();
    assert_eq!(bans.len() as u32, ROUNDS / 6);
    assert_each(bans.iter().map(|(_, ban)| ban.dropped[0]), |dropped| dropped == 2);
    assert_eq!(rig.stats().banned.packets, 2 * bans.len() as u64);
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn a_new_flow_gets_one_slot() {
    let mut rig = rule("per = 'src'; rate = '1/hour'; capacity = 10");
    race(&mut rig, 5000, |_| SECOND, |round, _| Frame::from_source(round).bytes());
    let buckets = rig.view.memory.flows.iter().flat_map(|set| &set.buckets);
    assert_eq!(buckets.filter(|it| it.tag.get() != 0).count(), 5000);
}

/// The clock stands still, so both CPUs are busy and hold charges back.
#[test]
#[ignore = "needs root and a quiet machine"]
fn batches_lose_no_count_and_overdraw_no_more_than_their_credit() {
    const CAPACITY: u64 = 30_000;
    for sections in [
        "[[rule]]; name = 'a'; per = 'src'; rate = '1000pps'; capacity = 30000",
        "[[pool]]; name = 'p'; rate = '1000pps'; capacity = 30000
         [[rule]]; name = 'a'; per = 'src'; pool = 'p'; priority = 0",
    ] {
        let mut rig = rig(sections);
        rig.ns = SECOND;
        rig.offer(&Frame::default(), 1, 0);
        let passed = 1 + race(&mut rig, ROUNDS, |_| SECOND, same_frame).iter().sum::<u64>();
        assert!((CAPACITY..=CAPACITY + 2 * (1 + CAPACITY / CREDIT)).contains(&passed), "{passed}");
        let bucket = match rig.view.policy.pools.is_empty() {
            true => rig
                .view
                .memory
                .flows
                .iter()
                .flat_map(|it| &it.buckets)
                .find(|it| it.tag.get() != 0)
                .unwrap(),
            false => &rig.view.pool_state(0, Side::In).bucket,
        };
        assert_eq!(
            [rig.view.passed(bucket).packets, rig.counters("a").passed.packets],
            [passed; 2]
        );
        assert!(
            rig.view
                .memory
                .cpus
                .iter()
                .take(2)
                .all(|cpu| cpu.own.at.get() | cpu.pools[0].at.get() != 0)
        );
    }
}

/// The daemon adds and removes so many bans that it rebuilds the filter, while the kernel makes others.
#[test]
#[ignore = "needs root and a quiet machine"]
fn no_ban_is_lost_while_the_filter_is_rebuilt() {
    let mut rig = rule("dport = 1; action = 'drop'; ban_after = '1/s'");
    let tables = rig.datapath.as_ref().unwrap().maps.bans.clone();
    let churn = || {
        let copy = || tables.index().filters[Origin::Automatic as usize].get();
        pin_to_cpu(1);
        let mut turns = 0;
        for number in 0..u64::from(Origin::Automatic.capacity()) {
            let (prefix, before) = (Prefix::new(2, [number, 0], 64), copy());
            tables.insert(Origin::Automatic, prefix, Default::default()).unwrap();
            tables.remove(Origin::Automatic, prefix);
            turns += u32::from(copy() != before);
        }
        turns
    };
    pin_to_cpu(0);
    rig.ns = SECOND;
    let (offenders, turns) = thread::scope(|scope| {
        let daemon = scope.spawn(churn);
        let numbers = (0..100_000).take_while(|number| *number == 0 || !daemon.is_finished());
        let offenders =
            numbers.map(|it| rig.offer(&Frame::from_source(it).to_port(1), 1, 0)).count();
        (offenders as u32, daemon.join().unwrap())
    });
    assert_eq!(turns, 4);
    let bans = tables.all(Origin::Automatic).unwrap();
    let passed = (0..offenders).map(|it| rig.offer(&Frame::from_source(it), 1, 0)).sum::<u64>();
    assert_eq!((passed, bans.len() as u32), (0, offenders));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn two_cpus_spend_one_burst() {
    let mut rig = rig(
        "[[subscribers]]; file = 'plans'; burst_download = '4000pps'; burst_for = '1s'; capacity = 9",
    );
    // Each two seconds of 4,000 pps follow a rest that earns the whole burst back.
    let start = rig.ns;
    let ns = |round: u64| start + round / 4000 * 9 * SECOND + round % 4000 * SECOND / 2000;
    let passed = race(&mut rig, ROUNDS, ns, same_frame);
    assert_each(sums(&passed, 4000), |sum| (5000..5020).contains(&sum));
    assert_counted(&rig, &passed);
}
