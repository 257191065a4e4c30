//! What is proven goes first, and is never a flood.

use shaper_common::abi::{defence::Class, side::Side};
use shaper_lab::{
    attack::Kind,
    frame::{Frame, Segment},
};

use super::traffic::{Host, POOL, client_frame, policy, rig, run, run_with, segment};
use crate::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel, bypass: only_an_answer_or_a_whole_handshake_is_proof);

mod long {
    use super::*;

    on_every_engine!(native: players_and_lookups_get_through_a_reflection_that_grows);
}

/// Whether the frame counts as proven.
fn is_proven(rig: &mut Rig, frame: &[u8]) -> bool {
    let proven = |rig: &Rig| {
        let slot = rig.view.pool_slots()[0] + Side::In as u32;
        rig.view.memory.defenders[slot].tallies[Class::Proven.tally(false)].get()[0]
    };
    let before = proven(rig);
    assert!(rig.passes(frame));
    proven(rig) > before
}

fn only_an_answer_or_a_whole_handshake_is_proof(engine: Engine) {
    const SYN_ACK: u8 = Segment::SYN | Segment::ACK;
    let rig = &mut rig(engine, "", "");
    for is_v6 in [false, true] {
        let [udp, own, tcp, half, old, reset, ping] =
            [1, 2, 3, 4, 5, 6, 7].map(|it| client_frame(it, is_v6));
        let ack = |frame: &Frame, number| frame.carrying(&segment(Segment::ACK, 1001, number));
        let answer = |rig: &mut Rig, frame: &Frame, flags| {
            rig.sends(&frame.reversed().carrying(&segment(flags, 5000, 1001)))
        };

        assert!(!is_proven(rig, &udp.bytes()) && !is_proven(rig, &udp.bytes()));
        rig.sends(&udp.reversed().bytes());
        assert!(is_proven(rig, &udp.bytes()));
        assert!(!is_proven(rig, &Frame { sport: 1, ..udp.clone() }.bytes()));

        rig.sends(&own.reversed().carrying(&segment(Segment::SYN, 1000, 0)));
        assert!(!is_proven(rig, &own.carrying(&segment(SYN_ACK, 5000, 1 << 30))));
        assert!(is_proven(rig, &own.carrying(&segment(SYN_ACK, 5000, 1001))));

        assert!(rig.connects(&tcp, false) && is_proven(rig, &ack(&tcp, 5001)));
        assert!(!is_proven(rig, &tcp.carrying(&segment(Segment::SYN, 7, 0))));
        assert!(is_proven(rig, &ack(&tcp, 5001)));

        // A forger does not see the SYN-ACK, and gets nowhere with a reset and some patience.
        rig.passes(&half.carrying(&segment(Segment::SYN, 1000, 0)));
        answer(rig, &half, SYN_ACK);
        assert!(!is_proven(rig, &ack(&half, 1 << 30)));
        rig.passes(&half.carrying(&segment(Segment::RST, 1001, 0)));
        rig.ns += 10 * SECOND;
        assert!(!is_proven(rig, &ack(&half, 1 << 30)) && !is_proven(rig, &ack(&half, 1 << 30)));

        // It was open before shaper started.
        assert!(!is_proven(rig, &ack(&old, 5001)));
        answer(rig, &old, Segment::ACK);
        assert!(is_proven(rig, &ack(&old, 5001)));

        rig.passes(&ack(&reset, 5001));
        answer(rig, &reset, Segment::RST | Segment::ACK);
        assert!(!is_proven(rig, &ack(&reset, 5001)));

        let overlay = udp.clone().to_port(4789);
        rig.sends(&Frame { sport: 50_000, dport: 4789, ..overlay.reversed() }.bytes());
        assert!(is_proven(rig, &overlay.bytes()));

        let ping = Frame { proto: if is_v6 { 58 } else { 1 }, ..ping };
        rig.sends(&ping.reversed().bytes());
        assert!(!is_proven(rig, &ping.bytes()));

        // Its own packets do not keep the proof alive.
        let lately = [100, 100].map(|seconds| {
            rig.ns += seconds * SECOND;
            is_proven(rig, &udp.bytes())
        });
        assert_eq!(lately, [true, false]);
        assert!(is_proven(rig, &ack(&tcp, 5001)));
    }
}

fn players_and_lookups_get_through_a_reflection_that_grows(engine: Engine) {
    let is_v6 = engine == Engine::Tc;
    // So few reflectors that all are long-standing before the pool is full.
    let reflected = move |it: &mut fastrand::Rng| Frame {
        sport: 53,
        len: 482,
        ..client_frame(100 + it.u32(..30), is_v6)
    };
    let growing = vec![Host::flood_of(3 * POOL, 0..25_000, reflected).growing()];
    let stepping = vec![
        Host::flood_of(20 * POOL, 5000..9000, reflected),
        Host::flood_of(POOL / 2, 0..5000, reflected),
    ];
    for (mut hosts, end) in [(growing, 25_000), (stepping, 9000)] {
        let floods = hosts.len();
        hosts.extend((1..4).map(|it| Host::player(client_frame(it, is_v6), 40, 0..end)));
        hosts.push(Host::lookups(is_v6, 10, 0..end));
        let daemon = run(&mut rig(engine, "", ""), &mut hosts, end);
        assert!(hosts[floods..].iter().all(|it| it.first_loss().is_none()));
        let (first_drop, listed) = (hosts[0].first_loss().unwrap(), daemon.events[0].0);
        assert!((first_drop..first_drop + 1000).contains(&listed), "{first_drop}, {listed}");
        assert_eq!(daemon.only_attack().signatures[0].sport, Some(53));
    }
}

#[test]
fn an_upload_is_no_flood_and_visitors_fare_as_under_a_plain_limit() {
    let losses = ["defend = true", ""].map(|defend| {
        let sections = format!("[[pool]]; name = 'p'; rate = '{POOL}pps'; {defend}; [[rule]]; name = 'a'; per = 'src'; pool = 'p'");
        let mut hosts = [
            Host::upload(client_frame(1, false), 2 * POOL, 0..10_000),
            Host::visitors(80, false, false, POOL / 5, 0..10_000),
        ];
        assert!(run(&mut policy(Engine::Core, &sections), &mut hosts, 10_000).events.is_empty());
        hosts.map(|it| it.loss_from(2000))
    });
    assert!(losses[0] == losses[1] && losses[0][1] == 0.0, "{losses:?}");
}

#[test]
fn a_crowd_is_no_flood() {
    let mut hosts = [Host::visitors(80, false, false, POOL * 45 / 100, 0..10_000)];
    assert!(run(&mut rig(Engine::Core, "", ""), &mut hosts, 10_000).events.is_empty());
    assert_eq!(hosts[0].first_loss(), None);
    // One that is too large for the pool answers its challenges.
    let mut hosts = [Host::visitors(80, false, true, POOL * 3 / 2, 0..10_000)];
    assert!(run(&mut rig(Engine::Core, "", ""), &mut hosts, 10_000).events.is_empty());
}

#[test]
fn proven_senders_share_a_flooded_pool_fairly() {
    let mut hosts = [
        Host::player(client_frame(1, false), 20, 0..12_000),
        Host::upload(client_frame(2, false), POOL, 0..12_000),
        Host::upload(client_frame(3, false), 4 * POOL, 0..12_000),
        Host::flood(Kind::Forged, false, 10, 1000..12_000),
    ];
    let daemon = run(&mut rig(Engine::Core, "", ""), &mut hosts, 12_000);
    let [light, heavy] = [1, 2].map(|it| hosts[it].passed(4000..12_000) as f64 / 8.0);
    assert!(hosts[0].loss_from(1000) <= 0.01, "{}", hosts[0].loss_from(1000));
    assert!(
        (light / heavy - 1.0).abs() < 0.1 && light + heavy > 0.85 * POOL as f64,
        "{light}, {heavy}"
    );
    let clients = daemon.only_attack().clients;
    let lost = clients.lost.packets as f64 / clients.offered.packets as f64;
    assert!((0.78..0.85).contains(&lost), "{lost}");
}

/// The table has 16,384 slots, and the server answers five times as many forged queries.
#[test]
fn answered_queries_do_not_push_a_player_out() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut hosts = [
        Host::player(client_frame(1, false), 10, 0..1000),
        Host::answered(10_000, 1000..9000, move |_| Kind::Forged.frame(false, &mut random)),
    ];
    let rig = &mut policy(
        Engine::Core,
        "[[pool]]; name = 'p'; rate = '1mpps'; defend = true; [[rule]]; name = 'a'; pool = 'p'",
    );
    run_with(rig, &mut hosts, 0..9000, None);
    assert!(is_proven(rig, &client_frame(1, false).bytes()));
}
