//! Under contention the right packets get through.

use std::ops::Range;

use serde_json::json;
use shaper_lab::frame::Frame;
use shaper_policy::fixtures::policy_with;

use super::{
    rig::{Engine, Rig},
    senders::{MS, Sender, run},
};

on_every_engine!(native:
    three_levels_get_their_minimums_and_weights,
    a_light_flow_beside_a_blast_loses_nothing,
    a_thousand_members_get_alike,
    a_spray_of_keys_starves_nobody,
    a_minimum_holds_in_every_pool_above,
);

mod depth {
    use super::*;

    on_every_engine!(kernel: the_deepest_tree_passes_a_share_down);
}

const ACTIONS: [&str; 2] = ["police", "delay"];

/// The `flow`th flow of the rule for `port`.
fn frame(port: u16, flow: u16) -> Frame {
    Frame { sport: 1000 + flow, ..Frame::default() }.to_port(port).sized(1500)
}

fn section(kind: &str, name: &str, fields: &str) -> String {
    format!("[[{kind}]]\nname = '{name}'\n{}\n", fields.replace(';', "\n"))
}

fn rule(port: u16, fields: &str) -> String {
    section("rule", &format!("r{port}"), &format!("dport = {port}; per = 'all'; {fields}"))
}

/// A pool of 50 Mbit/s with rules for the ports from 1 on.
fn pool_with(rules: u16, fields: &str) -> String {
    let rules = (1..=rules).map(|port| rule(port, &format!("pool = 'p'; {fields}")));
    section("pool", "p", "rate = '50mbit'") + &String::from_iter(rules)
}

#[track_caller]
fn assert_shares(got: &[f64], due: &[f64], tolerance: f64) {
    let is_near = |(got, due): &(&f64, &f64)| (*got / *due - 1.0).abs() <= tolerance;
    let wrong = Vec::from_iter(got.iter().zip(due).filter(|pair| !is_near(pair)).take(10));
    assert!(got.len() == due.len() && wrong.is_empty(), "got and due: {wrong:.3?}");
}

fn rates(senders: &[Sender], seconds: Range<u64>) -> Vec<f64> {
    senders.iter().map(|it| it.mbit(seconds.clone())).collect()
}

/// 1 if all are equal.
fn jains_index(rates: &[f64]) -> f64 {
    let squares: f64 = rates.iter().map(|it| it * it).sum();
    rates.iter().sum::<f64>().powi(2) / squares / rates.len() as f64
}

fn three_levels_get_their_minimums_and_weights(engine: Engine) {
    for action in &ACTIONS[..if engine == Engine::Xdp { 1 } else { 2 }] {
        let member = |port, fields: &str| rule(port, &format!("action = '{action}'; {fields}"));
        let sections = [
            section("pool", "root", "rate = '60mbit'"),
            section("pool", "east", "parent = 'root'; rate = '60mbit'; weight = 2"),
            section("pool", "west", "parent = 'root'; rate = '60mbit'"),
            section("pool", "mast", "parent = 'east'; rate = '60mbit'; min_rate = '30mbit'"),
            member(1, "pool = 'mast'; weight = 3"),
            member(2, "pool = 'mast'"),
            member(3, "pool = 'east'"),
            member(4, "pool = 'west'; min_rate = '12mbit'"),
            member(5, "pool = 'west'; rate = '2mbit'"),
            member(6, "pool = 'west'"),
            member(7, "pool = 'west'"),
        ];
        let mut rig = Rig::new(engine, &sections.concat());
        let offered = (1..).zip([40.0, 60.0, 20.0, 25.0, 10.0, 30.0, 1.0]);
        let mut senders =
            Vec::from_iter(offered.map(|(port, mbit)| Sender::steady(frame(port, 0), mbit)));
        run(&mut rig, &mut senders, 8);
        assert_shares(&rates(&senders, 5..8), &[22.5, 7.5, 10.0, 12.0, 2.0, 5.0, 1.0], 0.05);
        let total: f64 = rates(&senders, 0..8).iter().sum();
        assert!(total <= 60.0 * 8.25 / 8.0, "{total}");
    }
}

fn the_deepest_tree_passes_a_share_down(engine: Engine) {
    let pool = |depth: u32| {
        section("pool", &format!("p{depth}"), &format!("parent = 'p{}'; rate = '9mbit'", depth - 1))
    };
    let sections = [
        section("pool", "p1", "rate = '4mbit'"),
        (2..=8).map(pool).collect(),
        rule(1, "pool = 'p1'"),
        rule(2, "pool = 'p8'"),
        rule(3, "pool = 'p8'"),
    ];
    let mut senders =
        [(1, 3.0), (2, 5.0), (3, 2.0)].map(|(port, mbit)| Sender::steady(frame(port, 0), mbit));
    run(&mut Rig::new(engine, &sections.concat()), &mut senders, 8);
    assert_shares(&rates(&senders, 4..8), &[2.0, 1.0, 1.0], 0.05);
}

fn a_light_flow_beside_a_blast_loses_nothing(engine: Engine) {
    for action in &ACTIONS[..if engine == Engine::Xdp { 1 } else { 2 }] {
        let mut rig = Rig::new(
            engine,
            &rule(1, &format!("rate = '20mbit'; fair = true; action = '{action}'")),
        );
        let game = Sender::steady(frame(1, 1).sized(120), 0.06);
        let mut senders = [game, Sender::steady(frame(1, 0), 80.0).during(1..7)];
        run(&mut rig, &mut senders, 7);
        assert_light_flow(&senders, 20.0, 2..7);
    }
}

#[track_caller]
fn assert_light_flow(senders: &[Sender], plan: f64, seconds: Range<u64>) {
    let (used, light) = (rates(senders, seconds).iter().sum::<f64>() / plan, &senders[0]);
    let facts = format!(
        "used {used:.3}, loss {:.4}, wait {} ns; heavy wait {} ms",
        light.loss(),
        light.usual_wait(),
        senders[1].usual_wait() / MS
    );
    println!("{facts}");
    assert!(used >= 0.94 && light.loss() <= 0.005 && light.usual_wait() <= MS, "{facts}");
    assert!(senders.iter().all(Sender::is_in_order));
}

fn a_thousand_members_get_alike(engine: Engine) {
    let sections =
        section("pool", "p", "rate = '20mbit'") + &section("rule", "a", "per = 'src'; pool = 'p'");
    let sender = |number| {
        Sender::steady(Frame::from_source(number).sized(200), 0.03 + f64::from(number % 7) * 0.01)
    };
    let mut senders = Vec::from_iter((0..1000).map(sender));
    run(&mut Rig::new(engine, &sections), &mut senders, 6);
    let rates = rates(&senders, 2..6);
    let (sum, jain) = (rates.iter().sum::<f64>(), jains_index(&rates));
    println!("Jain {jain} of {sum}");
    assert!(jain >= 0.98 && sum >= 19.0, "{jain} of {sum}");
}

/// Where the last two bytes of an IPv4 destination are, and the source port.
const END_OF_DST: usize = 32;
const SPORT: usize = 34;

/// A pool `site` of 20 Mbit/s with `mast` in it. The subscriber 100.65.0.1 has these `pool` and
/// `min_download`, and the unlisted addresses of 100.64.0.0/16 are in `sprayed`.
fn sprayed(engine: Engine, own: &str, sprayed: &str, fields: &str) -> Rig {
    let rows = format!("name,addresses,pool,min_download\nann,100.65.0.1,{own}");
    let subscribers = format!(
        "[daemon]\nmax_flows = 262144\n[[subscribers]]\nfile = 'rows'\npool = '{sprayed}'
         download = '20mbit'\nupload = '20mbit'\nunlisted = '100.64.0.0/16'\n"
    );
    let pools =
        section("pool", "site", "rate = '20mbit'") + &section("pool", "mast", "parent = 'site'");
    Rig::with(engine, policy_with(&(subscribers + fields + "\n" + &pools), &[("rows", &rows)]))
}

fn download(to: &str, len: usize, mbit: f64) -> Sender {
    Sender::steady(Frame::between("192.0.2.1", to).sized(len), mbit)
}

fn a_spray_of_keys_starves_nobody(engine: Engine) {
    for own in ["site,5mbit", "site,"] {
        let spray = download("100.64.0.0", 1400, 25.0).spraying(END_OF_DST, 16).during(1..6);
        let mut senders = [download("100.65.0.1", 1400, 4.0), spray];
        run(&mut sprayed(engine, own, "site", ""), &mut senders, 6);
        assert_shares(&rates(&senders, 3..6), &[4.0, 16.0], 0.03);
    }
}

#[test]
fn a_member_within_its_guarantee_loses_nothing_whatever_else_arrives() {
    let sprays =
        [(16, 1400, 25.0), (16, 200, 60.0), (12, 1400, 250.0), (8, 1400, 60.0), (0, 1400, 99.0)];
    let places = [("site", "site"), ("mast", "site"), ("mast", "mast"), ("site", "mast")];
    for ((own, other), action) in
        places.into_iter().flat_map(|it| ACTIONS.map(|action| (it, action)))
    {
        for (bits, len, mbit) in sprays {
            let spray = download("100.64.0.0", len, mbit).spraying(END_OF_DST, bits).during(1..6);
            let neighbour = download("100.64.255.255", 1400, 30.0).during(3..6);
            let mut senders = [download("100.65.0.1", 1400, 11.0), spray, neighbour];
            let (member, fields) = (format!("{own},12mbit"), format!("action = '{action}'"));
            run(&mut sprayed(Engine::Core, &member, other, &fields), &mut senders, 6);
            let (loss, used) = (senders[0].loss(), rates(&senders, 2..6).iter().sum::<f64>());
            let case = format!("{action} in {own}, beside {mbit} to {bits} bits in {other}");
            assert!(loss == 0.0 && used > 16.0, "{case}: loses {loss}, {used} used");
        }
    }
}

#[test]
fn a_minimum_for_each_of_countless_keys_takes_no_other_away() {
    let keys = section("rule", "keys", "per = 'dst'; pool = 'p'; min_rate = '1mbit'; priority = 0");
    let sections = pool_with(1, "min_rate = '30mbit'; priority = 0") + &keys;
    let spray = Sender::steady(frame(2, 0), 300.0).spraying(END_OF_DST, 10).during(1..5);
    let mut senders = [Sender::steady(frame(1, 0), 28.0), spray];
    run(&mut Rig::new(Engine::Core, &sections), &mut senders, 5);
    assert_eq!(senders[0].loss(), 0.0);
}

/// The busy keys are so many that a packet each at the highest cost still fills the pool.
#[test]
fn a_crowd_does_not_lock_newcomers_out() {
    for (pps, bits, mbit) in [(2000, 12, 16.0), (2000, 16, 16.0), (200, 10, 2.0), (200, 16, 2.0)] {
        let [shared, unshared] = [true, false].map(|fair| {
            let sections = section("pool", "p", &format!("rate = '{pps}pps'; fair = {fair}"))
                + &section("rule", "a", "per = 'dst'; pool = 'p'");
            let mut senders = [
                download("100.65.0.0", 100, 0.24).spraying(END_OF_DST, 16).during(4..12),
                download("100.64.0.0", 100, mbit).spraying(END_OF_DST, bits),
            ];
            run(&mut Rig::new(Engine::Core, &sections), &mut senders, 12);
            1.0 - senders[0].loss()
        });
        assert!(shared > unshared / 2.0, "{bits} bits in {pps} pps: {shared} for {unshared}");
    }
}

#[test]
fn a_spray_of_flows_leaves_a_download_a_third_of_its_bucket() {
    for action in ACTIONS {
        let fields = format!("rate = '20mbit'; fair = true; action = '{action}'");
        let spray = Sender::steady(frame(1, 0), 25.0).spraying(SPORT, 16);
        let mut senders = [Sender::steady(frame(1, 0), 20.0), spray];
        run(&mut Rig::new(Engine::Core, &rule(1, &fields)), &mut senders, 8);
        assert_shares(&rates(&senders, 4..8), &[20.0 / 3.0, 40.0 / 3.0], 0.15);
    }
}

fn a_minimum_holds_in_every_pool_above(engine: Engine) {
    let sections = [
        section("pool", "site", "rate = '12mbit'"),
        section("pool", "mast", "parent = 'site'"),
        rule(1, "pool = 'mast'; min_rate = '8mbit'"),
        (2..=4).map(|port| rule(port, "pool = 'site'; min_rate = '1mbit'")).collect(),
    ];
    let mut senders = [1, 2, 3, 4].map(|port| Sender::steady(frame(port, 0), 12.0));
    run(&mut Rig::new(engine, &sections.concat()), &mut senders, 8);
    assert_shares(&rates(&senders, 5..8), &[8.0, 4.0 / 3.0, 4.0 / 3.0, 4.0 / 3.0], 0.02);
    assert!(senders[0].mbit(1..8) >= 7.95);
}

/// With so many, some five of them always want one set of the table of nodes.
#[test]
fn members_that_collide_keep_their_shares() {
    let sections =
        section("pool", "p", "rate = '24mbit'") + &section("rule", "a", "per = 'src'; pool = 'p'");
    let sender = |number| Sender::steady(Frame::from_source(number).sized(100), 0.02);
    let mut senders = Vec::from_iter((0..2400).map(sender));
    run(&mut Rig::new(Engine::Core, &sections), &mut senders, 8);
    assert_shares(&rates(&senders, 4..8), &[0.01; 2400], 0.2);
}

/// A share is a frame every 133 ms, so a change of it takes long to act.
#[test]
fn members_with_few_packets_do_not_swing() {
    let sections =
        section("pool", "p", "rate = '60mbit'") + &section("rule", "a", "per = 'src'; pool = 'p'");
    let offered = |number| 0.06 * (1.2 + 0.0018 * f64::from(number));
    let sender = |number| Sender::steady(Frame::from_source(number).sized(1000), offered(number));
    let mut senders = Vec::from_iter((0..1000).map(sender));
    run(&mut Rig::new(Engine::Core, &sections), &mut senders, 12);
    assert_shares(&rates(&senders, 4..12), &[0.06; 1000], 0.1);
}

/// A share is a frame or two a second, and a member's queue is far shorter than that.
#[test]
fn a_crowd_with_tiny_shares_fills_its_pool() {
    let rows = (0..1000).map(|it| format!("s{it},{}\n", Frame::from_source(it).src));
    let rows = format!("name,addresses\n{}", String::from_iter(rows));
    for (action, mbit) in [("police", 8.0), ("delay", 8.0), ("delay", 16.0)] {
        let (rate, action) = (format!("rate = '{mbit}mbit'"), format!("action = '{action}'"));
        let sections = section("pool", "p", &rate)
            + &format!("[[subscribers]]\nfile = 'plans'\npool = 'p'\n{rate}\n{action}");
        let offered = |number| mbit / 1000.0 * (1.2 + 0.0018 * f64::from(number));
        let sender = |it| Sender::steady(Frame::from_source(it).sized(1000), offered(it));
        let mut senders = Vec::from_iter((0..1000).map(sender));
        let mut rig = Rig::with(Engine::Core, policy_with(&sections, &[("plans", &rows)]));
        run(&mut rig, &mut senders, 30);
        let rates = rates(&senders, 4..30);
        let (used, jain) = (rates.iter().sum::<f64>() / mbit, jains_index(&rates));
        assert!(used > 0.95 && jain > 0.95, "{action}, {rate}: {used} is used, Jain {jain}");
    }
}

#[test]
fn a_light_flow_beside_downloads_loses_nothing() {
    for (action, round_trip, streams) in
        ACTIONS.into_iter().flat_map(|it| [(it, 2, 4), (it, 20, 1), (it, 20, 4), (it, 80, 4)])
    {
        let mut rig = Rig::new(
            Engine::Core,
            &rule(1, &format!("rate = '20mbit'; fair = true; action = '{action}'")),
        );
        let downloads = (0..streams).map(|flow| Sender::cubic(frame(1, flow), round_trip * MS));
        let mut senders = Vec::from_iter(
            [Sender::steady(frame(1, 9).sized(120), 0.06)].into_iter().chain(downloads),
        );
        run(&mut rig, &mut senders, 15);
        print!("{action} {round_trip} {streams}: ");
        assert_light_flow(&senders, 20.0, 3..15);
    }
}

#[test]
fn more_streams_and_more_force_get_no_more() {
    for (action, tolerance) in ACTIONS.into_iter().zip([0.15, 0.1]) {
        // At 80 ms a policer is too hard on this sender, which has no pacing. The benchmark has real ones.
        for round_trip in [2, 20, 80].into_iter().take(if action == "delay" { 3 } else { 2 }) {
            let mut rig = Rig::new(
                Engine::Core,
                &pool_with(4, &format!("action = '{action}'; fair = true; rate = '100mbit'")),
            );
            let cubic = |port, flow| Sender::cubic(frame(port, flow), round_trip * MS);
            let others = [
                cubic(1, 0),
                Sender::steady(frame(2, 0), 60.0),
                Sender::cubic(frame(3, 0), 10 * MS),
            ];
            let mut senders =
                Vec::from_iter(others.into_iter().chain((0..8).map(|flow| cubic(4, flow))));
            run(&mut rig, &mut senders, 16);
            let mut got = rates(&senders, 4..16);
            let eight = got.drain(3..).sum();
            got.push(eight);
            print!("{action} {round_trip}: ");
            assert_shares(&got, &[12.5; 4], tolerance);
            assert!(senders.iter().all(Sender::is_in_order));
        }
    }
}

#[test]
fn shares_follow_a_member_that_starts_and_stops_within_two_seconds() {
    for action in ACTIONS {
        let mut rig = Rig::new(Engine::Core, &pool_with(3, &format!("action = '{action}'")));
        let mut senders = [(1, 30.0, 0..12), (2, 60.0, 0..12), (3, 100.0, 4..8)]
            .map(|(port, mbit, seconds)| Sender::steady(frame(port, 0), mbit).during(seconds));
        run(&mut rig, &mut senders, 12);
        for (seconds, due) in
            [(2..3, &[25.0; 2][..]), (6..7, &[50.0 / 3.0; 3]), (10..11, &[25.0; 2])]
        {
            assert_shares(&rates(&senders[..due.len()], seconds), due, 0.05);
        }
    }
}

#[test]
fn minimums_that_do_not_fit_shrink_in_proportion() {
    let members =
        rule(1, "pool = 'p'; min_rate = '40mbit'") + &rule(2, "pool = 'p'; min_rate = '20mbit'");
    // In their own pool, and in one that its parent holds back.
    let too_small = section("pool", "p", "rate = '45mbit'");
    let held_back = section("pool", "root", "rate = '45mbit'")
        + &section("pool", "p", "parent = 'root'; rate = '60mbit'");
    for pools in [too_small, held_back] {
        let mut senders = [1, 2].map(|port| Sender::steady(frame(port, 0), 60.0));
        run(&mut Rig::new(Engine::Core, &(pools + &members)), &mut senders, 10);
        assert_shares(&rates(&senders, 6..10), &[30.0, 15.0], 0.05);
    }
}

#[test]
fn priority_goes_first_and_shares_are_within_it() {
    let rules = [(1, 10), (2, 10), (3, 90)]
        .map(|(port, score)| rule(port, &format!("pool = 'p'; priority = {score}")));
    let sections = section("pool", "p", "rate = '50mbit'") + &rules.concat();
    for (offered, due) in
        [([10.0, 35.0, 60.0], &[10.0, 35.0, 5.0][..]), ([30.0, 90.0, 60.0], &[25.0, 25.0])]
    {
        let mut senders =
            [1, 2, 3].map(|port| Sender::steady(frame(port, 0), offered[usize::from(port - 1)]));
        run(&mut Rig::new(Engine::Core, &sections), &mut senders, 9);
        assert_shares(&rates(&senders[..due.len()], 5..9), due, 0.05);
    }
}

#[test]
fn a_minimum_goes_before_priority() {
    for (own, priority) in [("p", 0), ("p", 10), ("mast", 10)] {
        for offered in [9.0, 30.0] {
            let sections = [
                section("pool", "p", "rate = '50mbit'") + &section("pool", "mast", "parent = 'p'"),
                rule(1, &format!("pool = '{own}'; min_rate = '10mbit'")),
                rule(2, &format!("pool = 'p'; priority = {priority}")),
                rule(3, "pool = 'p'"),
            ];
            let mut senders = [(1, offered), (2, 90.0), (3, 20.0)]
                .map(|(port, mbit)| Sender::steady(frame(port, 0), mbit));
            run(&mut Rig::new(Engine::Core, &sections.concat()), &mut senders, 8);
            let due = f64::min(offered, 10.0);
            assert_shares(&rates(&senders[..2], 3..8), &[due, 50.0 - due], 0.02);
            assert!(offered > due || senders[0].loss() == 0.0, "{}", senders[0].loss());
        }
    }
}

#[test]
fn a_pool_that_is_not_fair_serves_who_comes_first() {
    let sections = pool_with(2, "").replace("'50mbit'", "'50mbit'\nfair = false");
    let mut senders =
        [(1, 25.0), (2, 75.0)].map(|(port, mbit)| Sender::steady(frame(port, 0), mbit));
    run(&mut Rig::new(Engine::Core, &sections), &mut senders, 4);
    let [modest, greedy] = [0, 1].map(|it| senders[it].mbit(1..4));
    assert!(greedy > 2.5 * modest && (modest + greedy - 50.0).abs() < 0.1, "{modest} and {greedy}");
}

#[test]
fn a_flood_of_flows_gets_a_member_no_more_and_harms_no_other() {
    let mut rig = Rig::new(Engine::Core, &pool_with(2, "fair = true"));
    let flood = (0..3000).map(|flow| Sender::steady(frame(2, flow), 0.04));
    let mut senders = Vec::from_iter([Sender::steady(frame(1, 0), 40.0)].into_iter().chain(flood));
    run(&mut rig, &mut senders, 6);
    let rates = rates(&senders, 3..6);
    assert_shares(&[rates[0], rates[1..].iter().sum()], &[25.0, 25.0], 0.05);
}

#[test]
#[ignore = "needs root"]
fn a_new_rate_for_a_pool_grants_no_burst_and_costs_a_modest_member_nothing() {
    let mut rig = Rig::new(Engine::Tc, &pool_with(2, ""));
    let senders = || [(1, 4.0), (2, 90.0)].map(|(port, mbit)| Sender::steady(frame(port, 0), mbit));
    run(&mut rig, &mut senders(), 3);
    for mbit in [20.0, 70.0, 35.0] {
        rig.set("p", json!({"rate": format!("{mbit}mbit")}));
        let mut senders = senders();
        run(&mut rig, &mut senders, 2);
        assert_eq!(senders[0].loss(), 0.0, "at {mbit}");
        assert_shares(&[rates(&senders, 0..2).iter().sum()], &[mbit], 0.03);
    }
}
