//! The policies that are shipped, against each flood and against ordinary traffic.

use std::{sync::Arc, time::Duration};

use shaper_common::limiter::flood::LOWEST_LEARNED;
use shaper_engine::simulate::{Simulation, offline_view};
use shaper_lab::{
    attack::Kind,
    frame::Frame,
    ordinary,
    site::{DNS, Flood, GAME},
};
use shaper_policy::{Policy, fixtures::source, syntax::files::Missing};

use super::traffic::{Host, client_frame, run};
use crate::rig::{Engine, Rig};

const RATE: u64 = 10_000;

fn policies() -> [Policy; 3] {
    let guide = include_str!("../../../../docs/guides/server.md").split("```toml").nth(1).unwrap();
    [
        guide.split("```").next().unwrap(),
        include_str!("../../../../examples/game-server.toml"),
        include_str!("../../../../examples/dns-server.toml"),
    ]
    .map(|text| source(text, &[("banned.txt", "")]).check(Missing::Refuse).unwrap().0)
}

/// It begins after 6 s, and ends after 12.
fn flood(flood: Flood, is_v6: bool) -> Host {
    let (dst, six) = (client_frame(0, is_v6).dst, Duration::from_secs(6));
    let (mut due, mut sent, mut passed) = (0.0, 0, 0);
    // It counts as getting through while no more of it has passed than the limit allows.
    Host::new(1000, 0..12_000, move |rig, ms| {
        let strength = flood.strength(Duration::from_millis(ms.into()), six, six, RATE as f64);
        due += strength * RATE as f64 / 1000.0;
        while sent < due as u64 {
            passed += u64::from(rig.passes(&flood.packet(sent, RATE as f64, dst)) && ms >= 6000);
            sent += 1;
        }
        passed <= LOWEST_LEARNED * u64::from(ms.saturating_sub(5000)) / 1000
    })
}

#[test]
fn no_flood_gets_through_and_no_client_loses() {
    for (number, policy) in policies().into_iter().enumerate() {
        for (turn, kind) in Flood::ALL.into_iter().enumerate() {
            let is_v6 = (number + turn) % 2 == 1;
            let query = move |turn| Frame {
                sport: turn as u16,
                dport: DNS,
                ..client_frame(256 * (1 + turn % 20), is_v6)
            };
            let mut hosts = vec![
                flood(kind, is_v6),
                Host::visitors(22, is_v6, true, 20, 0..12_000),
                Host::lookups(is_v6, 10, 0..12_000),
                Host::answered(100, 0..12_000, query),
            ];
            let behind_a_nat = |sport| Frame { sport, dport: GAME, ..client_frame(1, is_v6) };
            hosts.extend((1..6).map(|port| Host::player(behind_a_nat(port), 64, 0..12_000)));
            let daemon = run(&mut Rig::with(Engine::Core, policy.clone()), &mut hosts, 12_000);
            let losses = Vec::from_iter(hosts.iter().map(Host::first_loss));
            assert_eq!((losses, daemon.attacks().len()), (vec![None; 9], 1), "{number}: {kind:?}");
        }
    }
}

#[test]
fn no_port_and_no_protocol_is_left_open() {
    for policy in policies() {
        for (kind, proto, dport) in [
            (Kind::Syn, 6, 22),
            (Kind::Forged, 6, 53),
            (Kind::Forged, 17, 9),
            (Kind::Botnet, 1, 0),
            (Kind::Botnet, 47, 0),
        ] {
            let frame = move |random: &mut fastrand::Rng| Frame {
                proto,
                dport,
                ..kind.frame(false, random)
            };
            let mut hosts = [Host::flood_of(RATE, 0..2000, frame)];
            run(&mut Rig::with(Engine::Core, policy.clone()), &mut hosts, 2000).only_attack();
            assert!(hosts[0].passed(0..2000) <= 3 * LOWEST_LEARNED, "{proto} {dport}");
        }
    }
}

#[test]
fn an_hour_of_ordinary_traffic_loses_nothing_and_raises_no_alarm() {
    let (capture, local) = (ordinary::capture(60), ordinary::LOCAL.map(|it| it.parse().unwrap()));
    for policy in policies() {
        let view = offline_view(Arc::new(policy), None, Default::default()).unwrap();
        let (mut simulation, mut dropped) = (Simulation::new(&view, &local), 0);
        simulation
            .replay_with(&capture[..], |ruling| dropped += u32::from(!ruling.passes()))
            .unwrap();
        let report = simulation.report(0);
        assert_eq!((dropped, report.attacks.len(), report.seconds.round()), (0, 0, 3600.0));
    }
}
