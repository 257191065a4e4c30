//! One limit holds through shifts of demand and through faults.

use std::ops::Range;

use serde_json::json;

use super::{
    allocator::Saved,
    message::Message,
    simulation::{Fleet, RATE},
};

const BAND: Range<f64> = 0.9..1.05;
/// Steps.
const SECOND: usize = 10;

fn windows(steps: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    (steps.start..=steps.end - len).map(move |start| start..start + len)
}

/// Each second of the next ten is within the band, apart from the first three.
#[track_caller]
fn assert_settles(fleet: &mut Fleet) -> Range<usize> {
    fleet.run(3.0);
    let steps = fleet.run(7.0);
    for total in windows(steps.clone(), SECOND).map(|second| fleet.total(second)) {
        assert!(BAND.contains(&total), "{total}");
    }
    steps
}

/// All nodes want everything from now on.
#[track_caller]
fn assert_safe_and_unstarved(fleet: &mut Fleet, least: f64) {
    fleet.demand(|_| 2.0);
    let steps = fleet.run(30.0);
    for len in [SECOND, 5 * SECOND, 20 * SECOND] {
        let most = windows(steps.clone(), len).map(|it| fleet.total(it)).fold(0.0, f64::max);
        // The buckets' capacity, and what had been lent and not yet spent.
        assert!(most < 1.04 + 0.7 * SECOND as f64 / len as f64, "{most} over {len} steps");
    }
    for second in windows(steps.start + 2 * SECOND..steps.end, SECOND) {
        assert!(BAND.contains(&fleet.total(second.clone())), "{}", fleet.total(second));
    }
    for node in 0..fleet.nodes.len() {
        let passed = fleet.passed(node..node + 1, steps.clone());
        assert!(passed >= least * 0.98, "node {node} has got {passed}");
    }
}

/// With all the demand at the first node.
fn lopsided(nodes: usize) -> Fleet {
    let mut fleet = Fleet::settled(nodes, 0.0);
    fleet.demand(|node| if node == 0 { 2.0 } else { 0.0 });
    assert_settles(&mut fleet);
    fleet
}

#[test]
fn the_rate_follows_the_demand_and_light_nodes_lose_nothing() {
    for nodes in [2, 3, 20] {
        let (mut fleet, equal) = (lopsided(nodes), 1.0 / nodes as f64);
        for light in [0.0, 0.5, 0.95] {
            fleet.demand(|node| if node == nodes - 1 { 2.0 } else { light * equal });
            let start = assert_settles(&mut fleet).start - 2 * SECOND;
            let passed = fleet.passed(0..1, start..start + 9 * SECOND);
            assert!((passed - light * equal).abs() < 1e-9, "{nodes}: {passed}");
        }
    }
}

#[test]
fn busy_nodes_get_equal_parts_of_what_the_others_leave() {
    let mut fleet = Fleet::settled(20, 0.0);
    fleet.demand(|node| [5.0, 1.0, 0.4, 0.1].get(node).copied().unwrap_or(0.0));
    let steps = assert_settles(&mut fleet);
    for (node, due) in [0.3, 0.3, 0.3, 0.1].into_iter().enumerate() {
        let passed = fleet.passed(node..node + 1, steps.clone());
        assert!((passed / due - 1.0).abs() < 0.05, "node {node} has got {passed}");
    }
}

#[test]
fn each_node_has_its_equal_part_through_any_fault() {
    let faults: [fn(&mut Fleet); 6] = [
        |fleet| fleet.nodes.iter_mut().for_each(|node| node.is_cut_off = true),
        |fleet| fleet.nodes[0].is_cut_off = true,
        |fleet| fleet.nodes[1].is_cut_off = true,
        |fleet| fleet.nodes[0].is_dead = true,
        |fleet| fleet.restart(0, fleet.nodes[0].allocator.to_save()),
        |fleet| {
            fleet.nodes.iter_mut().for_each(|node| node.is_cut_off = true);
            fleet.restart(1, fleet.nodes[1].allocator.to_save());
        },
    ];
    for (fault, nodes) in faults.into_iter().flat_map(|fault| [(fault, 3), (fault, 20)]) {
        let mut fleet = lopsided(nodes);
        fault(&mut fleet);
        assert_safe_and_unstarved(&mut fleet, 1.0 / nodes as f64);
        fleet.nodes.iter_mut().for_each(|node| node.is_cut_off = false);
        assert_safe_and_unstarved(&mut fleet, 1.0 / nodes as f64);
    }
}

#[test]
fn a_node_that_joins_takes_nothing_from_one_that_is_cut_off() {
    for cut_off in [0..0, 0..1, 0..2] {
        let mut fleet = Fleet::settled(3, 0.0);
        fleet.nodes[cut_off.clone()].iter_mut().for_each(|node| node.is_cut_off = true);
        fleet.join();
        assert_safe_and_unstarved(&mut fleet, 0.13);
        assert!(cut_off.clone().all(|node| !fleet.is_online(node)) && fleet.is_online(3));

        fleet.nodes.iter_mut().for_each(|node| node.is_cut_off = false);
        assert_safe_and_unstarved(&mut fleet, 0.23);
    }
}

#[test]
fn many_that_join_during_a_partition_share_what_is_left() {
    let mut fleet = Fleet::settled(10, 0.0);
    fleet.nodes[1..].iter_mut().for_each(|node| node.is_cut_off = true);
    (0..10).for_each(|_| _ = fleet.join());
    fleet.run(3.0);
    assert_safe_and_unstarved(&mut fleet, 0.003);
}

#[test]
fn the_others_keep_for_a_silent_node_what_it_has_on_its_disk() {
    let mut fleet = Fleet::settled(1, 0.0);
    let saved = fleet.nodes[0].allocator.to_save();
    fleet.nodes[0].has_full_disk = true;
    fleet.join();
    assert_safe_and_unstarved(&mut fleet, 0.45);
    fleet.nodes[0].is_cut_off = true;
    fleet.restart(0, saved);
    fleet.run(3.0);
    assert_safe_and_unstarved(&mut fleet, 1.0 / 32.0);
}

#[test]
fn a_loan_counts_once() {
    let mut fleet = lopsided(3);
    fleet.demand(|node| if node == 1 { 0.0 } else { 2.0 });
    let first = fleet.run(2.0).end;
    for _ in 0..50 {
        fleet.log = Some(Vec::new());
        fleet.run(0.1);
        let log = fleet.log.take().unwrap();
        log.iter().flat_map(|it| [it; 9]).for_each(|message| fleet.hear(0, message));
    }
    // One copy has gone to the wrong node, which cannot know that another has it too.
    assert!(fleet.passed(0..1, first..first + 50) < 0.7);
}

#[test]
fn a_node_that_has_never_reached_the_broker_gets_a_small_part() {
    let mut fleet = Fleet::settled(3, 0.0);
    fleet.join().is_cut_off = true;
    assert_safe_and_unstarved(&mut fleet, 1.0 / 32.0);
}

#[test]
fn a_node_that_has_lost_its_state_is_heard_again_whatever_its_clock_says() {
    let mut fleet = Fleet::settled(3, 0.0);
    fleet.restart(2, Saved::default());
    fleet.demand(|node| if node == 0 { 2.0 } else { 0.0 });
    fleet.run(5.0);
    assert_settles(&mut fleet);
    assert_safe_and_unstarved(&mut fleet, 1.0 / 3.0);
}

#[test]
fn the_part_of_a_node_is_freed_when_it_leaves_or_is_forgotten() {
    let mut fleet = lopsided(4);
    let forget = |node: &str| Message::Forget { node: node.into() }.into();
    (fleet.nodes[1].rate, fleet.nodes[2].is_dead, fleet.nodes[3].is_cut_off) = (0.0, true, true);
    fleet.run(3.0);
    let steps = fleet.run(5.0);
    assert!((fleet.total(steps) - 0.5).abs() < 0.2);
    fleet.publish(forget("n2"));
    fleet.run(1.0);
    fleet.restart(0, fleet.nodes[0].allocator.to_save());
    // It has missed both, and must not bring them back.
    fleet.nodes[3].is_cut_off = false;
    fleet.run(6.0);
    fleet.publish(forget("n3"));
    assert_settles(&mut fleet);
    assert!(
        [0, 3]
            .iter()
            .flat_map(|it| fleet.nodes[*it].allocator.holdings.values())
            .all(|it| it.census.nodes == 1)
    );
}

#[test]
fn the_lowest_rate_holds() {
    let mut fleet = lopsided(3);
    (fleet.nodes[0].rate, fleet.nodes[1].rate) = (3.0 * RATE, 2.0 * RATE);
    assert_settles(&mut fleet);
    assert_safe_and_unstarved(&mut fleet, 1.0 / 3.0);
    fleet.nodes[2].rate = 4.0 * RATE;
    fleet.run(3.0);
    let steps = fleet.run(3.0);
    assert!((fleet.total(steps) - 2.0).abs() < 0.01);
}

#[test]
fn a_change_of_rate_with_no_broker_leaves_each_node_its_share() {
    for (nodes, restarts) in [(2, false), (2, true), (5, false)] {
        let mut fleet = Fleet::settled(nodes, 0.0);
        fleet.demand(|_| 2.0);
        fleet.nodes.iter_mut().for_each(|node| node.is_cut_off = true);
        fleet.join().is_cut_off = true;
        fleet.demand(|_| 2.0);
        fleet.run(5.0);
        if restarts {
            fleet.restart(0, fleet.nodes[0].allocator.to_save());
        }
        let mut assert_shares = |rate: f64, newcomers_rate: f64| {
            fleet.nodes.iter_mut().for_each(|node| node.rate = rate * RATE);
            fleet.run(1.0);
            let steps = fleet.run(3.0);
            for node in 0..=nodes {
                let due = if node < nodes { rate / nodes as f64 } else { newcomers_rate / 32.0 };
                let passed = fleet.passed(node..node + 1, steps.clone());
                assert!((passed - due).abs() < 1e-6, "node {node} of {nodes} has got {passed}");
            }
        };
        assert_shares(0.5, 0.5);
        assert_shares(0.1, 0.1);
        // A node rises only to what the others are known to keep for it, and a restart forgets that.
        if !restarts {
            assert_shares(1.0, 0.1);
        }
    }
}

#[test]
fn an_old_message_changes_nothing() {
    let mut fleet = lopsided(3);
    fleet.log = Some(Vec::new());
    fleet.run(3.0);
    let log = fleet.log.take().unwrap();
    fleet.restart(1, fleet.nodes[1].allocator.to_save());
    assert_safe_and_unstarved(&mut fleet, 1.0 / 3.0);
    for message in &log {
        (0..3).for_each(|node| fleet.hear(node, message));
        let step = fleet.run(0.1);
        assert!(
            (0..3)
                .all(|node| (fleet.passed(node..node + 1, step.clone()) - 1.0 / 3.0).abs() < 1e-6)
        );
    }
}

#[test]
fn a_malformed_message_is_refused() {
    let mut fleet = lopsided(2);
    fleet.log = Some(Vec::new());
    fleet.run(1.0);
    let mut refused = 0;
    for message in fleet.log.unwrap() {
        let json: serde_json::Value = serde_json::from_slice(&message.to_json().unwrap()).unwrap();
        assert!(Message::read(json.to_string().as_bytes()).is_ok());
        for (pointer, value) in [
            ("/version", json!(2)),
            ("/kind", json!("other")),
            ("/amount", json!(-1)),
            ("/stamp/ms", json!(u64::MAX)),
            ("/report/period_ms", json!(u32::MAX)),
            ("/report/stakes/0/rate", json!(0)),
            ("/report/stakes/0/claim", json!(1e300)),
            ("/report/stakes/0/limit/side", json!(2)),
        ] {
            let mut broken = json.clone();
            let Some(field) = broken.pointer_mut(pointer) else { continue };
            *field = value;
            assert!(Message::read(broken.to_string().as_bytes()).is_err(), "{pointer}");
            refused += 1;
        }
    }
    assert!(refused > 50);
}

/// Prints a row for each shift of demand, and gives the messages a second for each node.
fn measure(nodes: usize, loss: f64) -> f64 {
    let (mut fleet, equal) = (Fleet::settled(nodes, loss), 1.0 / nodes as f64);
    let mut random = fastrand::Rng::with_seed(1);
    let uneven = Vec::from_iter((0..nodes).map(|_| -random.f64().ln() * 1.5 * equal));
    let shifts: [(&str, &dyn Fn(usize) -> f64); 5] = [
        ("one node", &|node| if node == 0 { 2.0 } else { 0.0 }),
        ("another node", &|node| if node == 1 { 2.0 } else { 0.0 }),
        ("half of them", &|node| if node % 2 == 0 { 4.0 * equal } else { 0.0 }),
        ("the other half", &|node| if node % 2 == 1 { 4.0 * equal } else { 0.0 }),
        ("all, unevenly", &|node| uneven[node]),
    ];
    let mut most = 0.0;
    for (name, demand) in shifts {
        fleet.demand(demand);
        let (before, steps) = (fleet.messages, fleet.run(12.0));
        let load = (fleet.messages - before) as f64 / 12.0;
        let outside =
            windows(steps.clone(), SECOND).filter(|it| !BAND.contains(&fleet.total(it.clone())));
        let settled = outside.last().map_or(0, |second| second.start + 1 - steps.start);
        let total = fleet.total(steps.start + 3 * SECOND..steps.end);
        println!(
            "| {nodes} | {:.0}% | {name} | {:.1}% | {:.1} s | {load:.0} |",
            loss * 100.0,
            total * 100.0,
            settled as f64 / 10.0
        );
        assert!(settled <= 3 * SECOND && BAND.contains(&total));
        most = load.max(most);
    }
    most / nodes as f64
}

#[test]
fn the_load_on_the_broker_grows_as_the_nodes_do() {
    let [few, many] = [20, 100].map(|nodes| measure(nodes, 0.02));
    assert!(many < few * 1.2, "{few} and {many} messages a second for each node");
}

#[test]
#[ignore = "takes a minute"]
fn native_a_thousand_nodes_hold_one_limit() {
    let [few, many] = [20, 1000].map(|nodes| measure(nodes, 0.02));
    assert!(many < few * 1.2, "{few} and {many} messages a second for each node");
}
