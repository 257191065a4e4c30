//! Where nobody answers, sources are served by how long they have been there.

use shaper_lab::{
    attack::{Kind, REFLECTED_PORT},
    frame::{Frame, TCP},
};

use super::traffic::{Host, POOL, client_frame, policy, rig, run, run_with};
use crate::rig::{Engine, Rig};

on_every_engine!(native: clients_get_through_each_kind_of_flood, the_flood_cannot_wash_a_client_out);

mod brief {
    use super::*;

    on_every_engine!(kernel: a_client_goes_first_with_no_daemon);
}

fn clients_get_through_each_kind_of_flood(engine: Engine) {
    for (number, kind) in Kind::ALL.into_iter().enumerate() {
        // Between them, the hooks take each kind in both families.
        let is_v6 = (number % 2 == 0) == (engine == Engine::Tc);
        let mut hosts = vec![
            Host::client(1, is_v6, 200, 0..10_000),
            Host::client(2, is_v6, 1, 0..10_000),
            Host::client(3, is_v6, 40, 6000..10_000),
            Host::flood(kind, is_v6, 50, 5000..10_000),
        ];
        // Their challenges are lost, so they send the SYN again after a second.
        hosts.extend((10..50).map(|it| {
            let syn = Frame { proto: TCP, syn: true, len: 74, ..client_frame(it, is_v6) };
            Host::sender(syn, 1, 6000 + 25 * u64::from(it)..8300)
        }));
        let daemon = run(&mut rig(engine, "", ""), &mut hosts, 13_000);

        assert_eq!([hosts[0].loss_from(0), hosts[1].loss_from(0)], [0.0; 2], "{kind:?}");
        let passed: u64 = hosts.iter().map(|it| it.passed(5000..10_000)).sum();
        if kind == Kind::Syn {
            // Once they have a signature, they are challenged even where the pool has room.
            assert!(hosts[3].passed(5500..10_000) < POOL / 10, "{}", hosts[3].passed(5500..10_000));
        } else {
            assert!((POOL * 5 * 95 / 100..=POOL * 21 / 4).contains(&passed), "{kind:?}: {passed}");
        }
        if kind != Kind::Botnet {
            assert_eq!(hosts[2].loss_from(7000), 0.0, "{kind:?}");
            assert!(hosts[4..].iter().all(|it| it.passed(0..10_000) > 0), "{kind:?}");
        }
        let kinds = Vec::from_iter(daemon.events.iter().map(|it| &it.1.kind));
        assert_eq!(kinds, ["attack_started", "attack_ended"]);
        let attack = daemon.only_attack();
        let signature = &attack.signatures[0];
        assert!(!attack.active && (4.7..5.6).contains(&attack.seconds), "{attack:?}");
        let peak = attack.peak_packets_per_second / (50 * POOL) as f64;
        assert!((peak - 1.0).abs() < 0.05, "{attack:?}");
        assert_eq!((signature.dport, signature.tcp_syn), (Some(5000), kind == Kind::Syn));
        assert_eq!(signature.sport, (kind == Kind::Reflected).then_some(REFLECTED_PORT));
        assert_eq!(signature.sources_repeat, matches!(kind, Kind::Reflected | Kind::Botnet));
    }
}

fn a_client_goes_first_with_no_daemon(engine: Engine) {
    let mut hosts =
        [Host::client(1, false, 100, 0..4500), Host::flood(Kind::Botnet, false, 5, 3500..4500)];
    run_with(&mut rig(engine, "", ""), &mut hosts, 0..4500, None);
    assert_eq!(hosts[0].loss_from(0), 0.0);
    assert!(hosts[1].loss_from(0) > 0.8);
}

/// The table has room for 131,072 sources, and the client is silent while twice as many come.
fn the_flood_cannot_wash_a_client_out(engine: Engine) {
    let mut hosts = [
        Host::client(1, false, 10, 0..4000),
        Host::flood(Kind::Forged, false, 250, 4000..6700),
        Host::flood(Kind::Botnet, false, 10, 4000..6700),
        Host::client(1, false, 200, 6600..6700),
    ];
    run_with(&mut rig(engine, "", ""), &mut hosts, 0..6700, None);
    assert_eq!(hosts[3].loss_from(0), 0.0);
}

#[test]
fn a_pool_that_is_not_overloaded_drops_nothing() {
    let strangers = Host::flood_of(POOL * 95 / 100, 0..10_000, |it| Kind::Forged.frame(false, it));
    let mut hosts = [strangers, Host::flood(Kind::Syn, false, 150, 11_000..11_002)];
    let daemon = run(&mut rig(Engine::Core, "", ""), &mut hosts, 12_000);
    assert_eq!((hosts.map(|it| it.loss_from(0)), daemon.events.len()), ([0.0; 2], 0));
}

#[test]
fn a_client_that_fills_the_pool_is_no_attack_and_keeps_nobody_out() {
    let mut hosts = [
        Host::client(1, false, 300, 0..4000),
        Host::client(1, false, 2000, 4000..11_000),
        Host::client(2, false, 50, 6000..11_000),
    ];
    let daemon = run(&mut rig(Engine::Core, "", ""), &mut hosts, 11_000);
    assert_eq!((hosts[2].loss_from(7000), daemon.events.len()), (0.0, 0));
}

#[test]
fn a_newcomer_gets_in_while_both_a_client_and_a_flood_fill_the_pool() {
    let mut hosts = [
        Host::client(1, false, 100, 0..4000),
        Host::client(1, false, 1000, 4000..10_000),
        Host::flood(Kind::Forged, false, 10, 5000..10_000),
        Host::client(2, false, 20, 6000..10_000),
    ];
    run_with(&mut rig(Engine::Core, "", ""), &mut hosts, 0..10_000, None);
    assert!(hosts[3].loss_from(7000) < 0.05, "{}", hosts[3].loss_from(7000));
}

/// The pool takes over a second to fill, and each of the hosts has come back several times by then.
#[test]
fn a_botnet_that_is_only_just_too_much_never_gets_established() {
    let bots =
        (100..168).map(|it| Host::client(it, false, 5, 5000 + 3 * u64::from(it % 68)..12_000));
    let mut hosts =
        Vec::from_iter([Host::client(1, false, 120, 0..12_000)].into_iter().chain(bots));
    run_with(&mut rig(Engine::Core, "", ""), &mut hosts, 0..12_000, None);
    assert!(hosts[0].loss_from(5000) <= 0.01, "{}", hosts[0].loss_from(5000));
}

/// 300 sources send a packet a second for six seconds, and then ten times the pool's rate.
#[test]
fn a_few_packets_in_advance_do_not_put_forgers_level_with_a_client() {
    for has_daemon in [false, true] {
        let forged =
            |rig: &mut Rig, turn| rig.passes(&client_frame(100 + turn % 300, false).bytes());
        let mut hosts = [
            Host::client(1, false, 50, 0..12_000),
            Host::new(300, 1000..7000, forged),
            Host::new(10 * POOL, 7000..12_000, forged),
        ];
        let mut daemon = has_daemon.then(Default::default);
        run_with(&mut rig(Engine::Core, "", ""), &mut hosts, 0..12_000, daemon.as_mut());
        assert_eq!(hosts[0].loss_from(0), 0.0);
        assert!(daemon.is_none_or(|it| it.only_attack().active));
    }
}

/// The client's packets come just ahead of the flood's bursts, where a sampler that goes by time would look.
#[test]
fn newcomers_that_fit_into_the_pool_get_no_signature() {
    let mut hosts = [
        Host::client(1, false, POOL / 5, 1000..8000),
        Host::flood(Kind::Reflected, false, 10, 0..8000),
    ];
    run(&mut rig(Engine::Core, "", ""), &mut hosts, 8000);
    assert_eq!(hosts[0].loss_from(4000), 0.0);
}

#[test]
fn a_flood_in_pulses_never_gets_established() {
    let pulses = (2..8).map(|it| Host::flood(Kind::Botnet, false, 20, it * 3000..it * 3000 + 800));
    let mut hosts =
        Vec::from_iter([Host::client(1, false, 200, 0..22_000)].into_iter().chain(pulses));
    run_with(&mut rig(Engine::Core, "", ""), &mut hosts, 0..22_000, None);
    assert_eq!(hosts[0].loss_from(0), 0.0);
}

#[test]
fn it_holds_below_and_above_other_pools_and_under_delay() {
    let (parent, child) = (
        "parent = 'q'; [[pool]]; name = 'q'; rate = '10kpps'",
        "[[pool]]; name = 'q'; parent = 'p'",
    );
    for (pool, rule) in [
        (parent, ""),
        (child, ""),
        ("fair = false", ""),
        ("", "action = 'delay'"),
        ("", "priority = 0"),
    ] {
        let mut rig = rig(Engine::Core, pool, rule);
        if pool == child {
            let (policy, _) = rig
                .view
                .policy
                .set("a", &serde_json::from_str(r#"{"pool": "q"}"#).unwrap(), &Default::default())
                .unwrap();
            rig = Rig::with(Engine::Core, policy);
        }
        let mut hosts = [
            Host::client(1, false, 100, 0..7000),
            Host::flood(Kind::Forged, false, 10, 4000..7000),
        ];
        run_with(&mut rig, &mut hosts, 0..7000, None);
        assert!(hosts[0].loss_from(4000) <= 0.01, "{pool}{rule}: {}", hosts[0].loss_from(4000));
    }
}

/// Its sources drive the stretch up, which is not to touch the members of another priority.
#[test]
fn with_no_defence_a_flood_still_spares_what_is_more_important() {
    let sections = "[[pool]]; name = 'p'; rate = '400pps'
                    [[rule]]; name = 'a'; src = '10.0.0.0/8'; per = 'src'; pool = 'p'; priority = 10
                    [[rule]]; name = 'b'; per = 'src'; pool = 'p'; priority = 90";
    let mut hosts = [
        Host::client(1, false, 100, 0..6000),
        Host::client(2, false, 100, 0..6000),
        Host::flood(Kind::Forged, false, 10, 1000..6000),
    ];
    run_with(&mut policy(Engine::Core, sections), &mut hosts, 0..6000, None);
    assert_eq!([hosts[0].loss_from(0), hosts[1].loss_from(0)], [0.0; 2]);
}
