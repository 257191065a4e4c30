//! A defended pool with no rate.

use std::net::IpAddr;

use shaper_common::{abi::defence::Reach, limiter::flood::LOWEST_LEARNED};
use shaper_lab::{attack::Kind, frame::Frame};

use super::traffic::{Daemon, Host, client_frame, policy, run, run_with};
use crate::rig::{Engine, Rig};

on_every_engine!(kernel, bypass: it_works_from_the_start_with_no_daemon_and_never_limits_what_is_proven);

fn rig(engine: Engine) -> Rig {
    policy(
        engine,
        "[[pool]]; name = 'p'; defend = true; [[rule]]; name = 'a'; per = 'src'; pool = 'p'",
    )
}

/// From 200 resolvers, each time from another port.
fn query(turn: u32) -> Frame {
    Frame { sport: (turn / 200) as u16, dport: 53, ..client_frame(turn % 200, false) }
}

/// It takes up the first seconds.
fn light_use() -> Host {
    Host::answered(20, 0..40_000, |turn| query(200 * turn))
}

fn limits(daemon: &Daemon) -> [f64; 3] {
    Reach::ALL.map(|reach| daemon.tracker.normals[&("p".into(), "ingress".into())].limit(reach))
}

fn it_works_from_the_start_with_no_daemon_and_never_limits_what_is_proven(engine: Engine) {
    let is_v6 = engine == Engine::Tc;
    let mut hosts = [
        Host::upload(client_frame(1, is_v6), 8000, 300..500),
        Host::visitors(80, is_v6, true, 100, 0..500),
        Host::flood(Kind::Syn, is_v6, 40, 0..500),
    ];
    run_with(&mut rig(engine), &mut hosts, 0..500, None);
    assert_eq!([hosts[0].first_loss(), hosts[1].first_loss()], [None; 2]);
    assert!(hosts[2].passed(0..500) <= LOWEST_LEARNED * 3 / 2);
}

#[test]
fn a_busy_server_is_learned_at_once_and_a_restart_loses_nothing() {
    // Its traffic comes only after an idle minute.
    let mut hosts = [Host::answered(12_000, 60_000..64_000, query)];
    let mut daemon = run(&mut rig(Engine::Core), &mut hosts, 64_000);
    assert_eq!((hosts[0].loss_from(62_000), daemon.events.len()), (0.0, 0));
    assert!((48_000.0..80_000.0).contains(&limits(&daemon)[2]), "{:?}", limits(&daemon));

    let normals = std::mem::take(&mut daemon).tracker.normals;
    daemon.tracker.normals = normals;
    let mut hosts = [Host::answered(24_000, 0..2000, query)];
    run_with(&mut rig(Engine::Core), &mut hosts, 0..2000, Some(&mut daemon));
    assert_eq!(hosts[0].first_loss(), None);
}

#[test]
fn no_attack_teaches_it() {
    let mut random = fastrand::Rng::with_seed(1);
    for (case, flood) in [
        ("from the start", Host::flood(Kind::Reflected, false, 15, 0..40_000)),
        ("growing", Host::flood(Kind::Botnet, false, 15, 0..40_000).growing()),
        (
            "answered",
            Host::answered(6000, 0..40_000, move |_| Kind::Forged.frame(false, &mut random)),
        ),
    ] {
        let mut hosts = [flood, light_use()];
        let daemon = run(&mut rig(Engine::Core), &mut hosts, 40_000);
        assert!(limits(&daemon)[2] < 1.02 * LOWEST_LEARNED as f64, "{case}: {:?}", limits(&daemon));
        assert!(daemon.only_attack().active, "{case}");
    }
}

/// These may as well be real hosts that attack.
#[test]
fn a_surge_that_is_answered_passes_and_teaches_nothing() {
    let surge = || Host::answered(8000, 33_000..40_000, query);
    for (surge, whole_from) in [(surge(), 34_500), (surge().growing(), 33_000)] {
        let (mut rig, mut hosts) = (rig(Engine::Core), [surge, light_use()]);
        let mut daemon = run(&mut rig, &mut hosts, 40_000);
        assert_eq!((hosts[0].loss_from(whole_from), daemon.events.len()), (0.0, 0));
        run_with(&mut rig, &mut hosts, 40_000..80_000, Some(&mut daemon));
        assert!(limits(&daemon)[2] < 1.02 * LOWEST_LEARNED as f64, "{:?}", limits(&daemon));
    }
}

#[test]
fn a_surge_is_held_near_what_the_server_can_answer() {
    // It answers five queries in a millisecond.
    let mut budget = (0, 0);
    let surge = Host::new(30_000, 33_000..43_000, move |rig, turn| {
        let (frame, ms) = (query(turn), rig.ns / 1_000_000);
        let passes = rig.passes(&frame.bytes());
        budget = (ms, if budget.0 == ms { budget.1 } else { 0 } + u32::from(passes));
        if passes && budget.1 <= 5 {
            rig.sends(&frame.reversed().bytes());
        }
        passes
    });
    let mut hosts = [surge, light_use()];
    let daemon = run(&mut rig(Engine::Core), &mut hosts, 43_000);
    let passed = hosts[0].passed(38_000..43_000) / 5;
    assert!((4500..7500).contains(&passed) && daemon.only_attack().active, "{passed}");
}

#[test]
fn it_follows_clients_that_grow_over_minutes_while_another_address_is_flooded() {
    let elsewhere = |it: &mut fastrand::Rng| Frame {
        dst: [198, 18, 0, 1].into(),
        ..Kind::Botnet.frame(false, it)
    };
    let mut hosts = [
        light_use(),
        Host::answered(1000, 40_000..400_000, query),
        Host::flood_of(300, 0..400_000, elsewhere),
    ];
    let rules =
        "[[rule]]; name = 'small'; dst = '198.18.0.1'; per = 'dst'; rate = '50pps'; pool = 'p'
                 [[rule]]; name = 'a'; pool = 'p'";
    let mut rig = policy(Engine::Core, &format!("[[pool]]; name = 'p'; defend = true; {rules}"));
    let mut daemon = Daemon::default();
    run_with(&mut rig, &mut hosts, 0..190_000, Some(&mut daemon));
    assert!((2700.0..2900.0).contains(&limits(&daemon)[2]), "{:?}", limits(&daemon));
    run_with(&mut rig, &mut hosts, 190_000..400_000, Some(&mut daemon));
    assert!((4000.0..4800.0).contains(&limits(&daemon)[2]), "{:?}", limits(&daemon));
    assert!(daemon.only_attack().active);
}

/// 10,000 queries a second go to a hundred addresses in ten prefixes.
#[test]
fn one_address_or_prefix_is_found_flooded_far_below_the_total() {
    let to = |prefix: u32, host: u32, frame| Frame {
        dst: IpAddr::from([198, 18, prefix as u8, host as u8]),
        ..frame
    };
    for (hosts_hit, victim) in [(1, "198.18.3.0"), (250, "198.18.3.0/24")] {
        let mut hosts = [
            Host::answered(10_000, 0..7000, move |turn| to(turn % 10, turn / 10 % 10, query(turn))),
            Host::flood_of(20_000, 4000..7000, move |it| {
                to(3, it.u32(..hosts_hit), Kind::Reflected.frame(false, it))
            }),
        ];
        let daemon = run(&mut rig(Engine::Core), &mut hosts, 7000);
        assert!(
            limits(&daemon)[2] > 35_000.0 && hosts[1].loss_from(5000) > 0.5,
            "{:?}",
            limits(&daemon)
        );
        assert!(hosts[0].loss_from(2000) <= 0.01, "{}", hosts[0].loss_from(2000));
        assert_eq!(daemon.only_attack().victims[0].address.to_string(), victim);
    }
}
