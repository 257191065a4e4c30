//! Under a flood of SYNs, a new client proves its address.

use shaper_common::abi::counters::HostCounter;
use shaper_lab::{
    attack::Kind,
    frame::{Frame, Segment, TCP},
};

use super::traffic::{Host, client_frame, policy, rig, run, run_with, segment};
use crate::rig::{Engine, Rig, SECOND};

on_every_engine!(kernel, bypass: only_the_right_reset_earns_a_ticket, replies_are_limited);

mod long {
    use super::*;

    on_every_engine!(native: visitors_are_served_at_once_even_if_each_forged_syn_comes_twice);
}

fn visitors_are_served_at_once_even_if_each_forged_syn_comes_twice(engine: Engine) {
    let is_v6 = engine == Engine::Xdp;
    let mut hosts = [
        Host::visitors(5000, is_v6, true, 100, 0..4000),
        Host::flood(Kind::Syn, is_v6, 20, 500..4000),
        Host::flood(Kind::Syn, is_v6, 20, 1500..4000),
    ];
    let daemon = run(&mut rig(engine, "", ""), &mut hosts, 4000);
    assert_eq!(hosts[0].first_loss(), None);
    // A filter for these SYNs would keep all visitors out.
    assert_eq!(daemon.only_attack().present_signatures[0].clients_share, 1.0);
}

/// Its pool stays flooded for a second.
fn flooded(engine: Engine, keys: &str) -> Rig {
    let mut rig = rig(engine, keys, "");
    run_with(&mut rig, &mut [Host::flood(Kind::Forged, false, 20, 0..30)], 0..30, None);
    rig
}

fn only_the_right_reset_earns_a_ticket(engine: Engine) {
    let (rig, client) = (&mut flooded(engine, ""), client_frame(1, false));
    let syn =
        |port| Frame { sport: port, ..client.clone() }.carrying(&segment(Segment::SYN, 1000, 0));
    let reset = |number| client.carrying(&segment(Segment::RST, number, 0));
    assert!(!rig.passes(&syn(client.sport)) && rig.is_challenged);
    let (number, challenge) = (rig.challenge_number(&client), rig.sent.clone());
    // A NAT lets it through, and the client does not accept it.
    assert!(1000_u32.wrapping_sub(number) < 1 << 15);
    assert!(rig.sends(&challenge));
    assert_eq!(rig.view.host_count(HostCounter::OneWay).packets, 0);

    rig.passes(&reset(number ^ 1));
    assert!(!rig.passes(&syn(1)));
    assert!(!rig.passes(&reset(number)));
    assert_eq!((1..30).filter(|port| rig.passes(&syn(*port))).count(), 16);
    assert_eq!(rig.stats().challenges.answered, 1);

    rig.ns += 10 * SECOND;
    assert!(rig.passes(&reset(number)));
    assert_eq!(rig.stats().challenges.answered, 1);
}

fn replies_are_limited(engine: Engine) {
    let challenged = |rig: &mut Rig, frame: &dyn Fn(u32) -> Vec<u8>| {
        (0..1000).filter(|it| !rig.passes(&frame(*it)) && rig.is_challenged).count()
    };
    let syn = |source| Frame { proto: TCP, syn: true, len: 54, ..Frame::from_source(source) };
    let rig = &mut flooded(engine, "");
    assert_eq!(challenged(rig, &|it| syn(it % 256).bytes()), 125);
    assert_eq!(challenged(rig, &|it| syn((1 + it) << 8).sized(55).bytes()), 0);
    let group = |it| Frame { dst: "224.0.0.1".parse().unwrap(), ..syn((1 + it) << 8) }.bytes();
    assert_eq!(challenged(rig, &group), 0);
    assert_eq!(challenged(rig, &|it| syn((2000 + it) << 8).bytes()), 1000);
    let rig = &mut flooded(engine, "challenge_rate = '1kpps'");
    assert_eq!(challenged(rig, &|it| syn(it << 8).bytes()), 250);
}

#[test]
fn challenges_are_no_flood_on_their_way_out() {
    let mut rig = policy(
        Engine::Core,
        "[[pool]]; name = 'p'; defend = true; [[rule]]; name = 'a'; direction = 'both'; pool = 'p'",
    );
    let mut random = fastrand::Rng::with_seed(1);
    let mut hosts = [Host::new(10_000, 0..2000, move |rig, _| {
        rig.passes(&Kind::Syn.frame(false, &mut random).bytes()) || rig.sends(&rig.sent.clone())
    })];
    assert_eq!(run(&mut rig, &mut hosts, 2000).only_attack().direction, "ingress");
    assert!(rig.stats().challenges.sent > 15_000 && hosts[0].first_loss().is_none());
}

#[test]
fn a_client_may_use_the_ports_of_a_closed_connection_again() {
    let (mut rig, client) = (rig(Engine::Core, "", ""), client_frame(1, false));
    assert!(rig.connects(&client, false));
    rig.passes(&client.carrying(&segment(Segment::RST, 1001, 5001)));
    run(&mut rig, &mut [Host::flood(Kind::Syn, false, 20, 0..7000)], 7000);
    assert!(rig.connects(&client, true) && rig.stats().challenges.answered == 1);
}
