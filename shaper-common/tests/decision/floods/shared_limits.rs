//! The ranks hold in each limit that many sources share below a defended pool.

use std::net::IpAddr;

use shaper_lab::{attack::Kind, frame::Frame};

use super::traffic::{Host, POOL, client_frame, policy, run};
use crate::rig::Engine;

on_every_engine!(native: a_customers_players_get_through_and_the_victim_is_named);

const POOLS: &str = "[[pool]]; name = 'p'; rate = '1mpps'; defend = true
                     [[pool]]; name = 'below'; parent = 'p'; rate = '400pps'";

fn to(customer: u8, frame: Frame) -> Frame {
    Frame { dst: IpAddr::from([192, 0, 2, customer]), ..frame }
}

fn a_customers_players_get_through_and_the_victim_is_named(engine: Engine) {
    for (keys, is_shared_by_all) in [
        ("pool = 'p'; per = 'dst'; rate = '400pps'", false),
        ("pool = 'p'; per = 'dst'; rate = '1mbit'", false),
        ("pool = 'p'; per = 'dst'; rate = '1gbit'; packet_rate = '400pps'", false),
        ("pool = 'p'; per = 'dst'; rate = '400pps'; fair = true", false),
        ("pool = 'p'; per = 'all'; rate = '400pps'", true),
        ("pool = 'below'; per = 'src'", true),
    ] {
        let mut hosts = [
            Host::player(client_frame(1, false), 50, 0..3000),
            Host::player(client_frame(2, false), 50, 0..3000),
            Host::visitors(80, false, true, 10, 0..3000),
            Host::flood(Kind::Reflected, false, 20, 500..3000),
            Host::flood_of(if is_shared_by_all { 1 } else { POOL / 4 }, 0..3000, |it| {
                to(3, Kind::Forged.frame(false, it))
            }),
        ];
        let sections = format!("{POOLS}; [[rule]]; name = 'a'; {keys}");
        let attack = run(&mut policy(engine, &sections), &mut hosts, 3000).only_attack();
        assert_eq!([0, 1, 2].map(|it| hosts[it].first_loss()), [None; 3], "{keys}");
        assert!(is_shared_by_all || hosts[4].first_loss().is_none(), "{keys}");
        assert!(hosts[3].loss_from(0) > 0.9);
        let victims = Vec::from_iter(attack.victims.iter().map(|it| it.address.to_string()));
        assert_eq!((&*attack.pool, &victims[..]), ("p", &["192.0.2.2".into()][..]), "{keys}");
    }
}

#[test]
fn proven_flows_share_a_flooded_bucket_fairly() {
    let mut hosts = [
        Host::player(client_frame(1, false), 20, 0..10_000),
        Host::player(client_frame(2, false), 4 * POOL, 0..10_000),
        Host::flood(Kind::Forged, false, 10, 0..10_000),
    ];
    let sections =
        format!("{POOLS}; [[rule]]; name = 'a'; pool = 'p'; per = 'dst'; rate = '400pps'");
    run(&mut policy(Engine::Core, &sections), &mut hosts, 10_000);
    assert!(hosts[0].loss_from(1000) <= 0.01, "{}", hosts[0].loss_from(1000));
    assert!(
        hosts[1].passed(2000..10_000) > 8 * POOL * 85 / 100,
        "{}",
        hosts[1].passed(2000..10_000)
    );
}

#[test]
fn a_flood_that_is_spread_over_a_prefix_names_that() {
    let mut hosts =
        [Host::flood_of(8000, 0..3000, |it| to(it.u8(..), Kind::Reflected.frame(false, it)))];
    let sections = format!(
        "{POOLS}; [[rule]]; name = 'a'; pool = 'p'; per = 'dst'; prefix4 = 24; rate = '400pps'"
    );
    let attack = run(&mut policy(Engine::Core, &sections), &mut hosts, 6000).only_attack();
    assert_eq!(
        (attack.victims[0].address.to_string(), attack.victims[0].share),
        ("192.0.2.0/24".into(), 1.0)
    );
}

#[test]
fn a_source_over_its_own_limit_is_no_attack() {
    let mut hosts = [Host::client(1, false, 5000, 0..3000)];
    let sections =
        format!("{POOLS}; [[rule]]; name = 'a'; pool = 'below'; per = 'src'; rate = '100pps'");
    assert!(run(&mut policy(Engine::Core, &sections), &mut hosts, 3000).events.is_empty());
}
