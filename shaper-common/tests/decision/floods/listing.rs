//! What is said of an attack.

use shaper_lab::{
    attack::{Kind, REFLECTED_PORT},
    frame::{Frame, TCP, fragments},
};
use shaper_policy::{Policy, fixtures};

use super::traffic::{Host, POOL, client_frame, policy, rig, run};
use crate::rig::{Engine, Rig};

#[test]
fn pulses_are_one_attack() {
    for (times, gap) in [(3, 1000), (3, 5000), (50, 5000)] {
        let pulse =
            |it: u64| Host::flood(Kind::Reflected, false, times, 100 + it * gap..550 + it * gap);
        let mut hosts = [0, 1, 2].map(pulse);
        let attack = run(&mut rig(Engine::Core, "", ""), &mut hosts, 14_000).only_attack();
        let dropped: u64 =
            hosts.iter().map(|it| times * POOL * 45 / 100 - it.passed(0..14_000)).sum();
        assert!(attack.dropped.packets.abs_diff(dropped) <= 3 * times, "{dropped}: {attack:?}");
        assert!(attack.seconds > 2.0 * gap as f64 / 1000.0, "{attack:?}");
    }
}

#[test]
fn an_attack_is_recorded_under_what_most_of_it_was() {
    let mut hosts = [
        Host::flood(Kind::Reflected, false, 10, 0..20_000),
        Host::flood(Kind::Syn, false, 2, 19_000..23_000),
        Host::upload(client_frame(1, false), 2 * POOL, 15_000..30_000),
    ];
    let attack = run(&mut rig(Engine::Core, "", ""), &mut hosts, 30_000).only_attack();
    assert_eq!(attack.signatures[0].sport, Some(REFLECTED_PORT));
    assert!(!attack.active && (22.0..24.5).contains(&attack.seconds), "{attack:?}");
}

#[test]
fn each_vector_gets_a_signature_and_lets_go_with_the_flood() {
    let mixed = |random: &mut fastrand::Rng| match random.u8(..3) {
        0 => Kind::Reflected.frame(false, random),
        1 => Frame { sport: 11211, len: 1400, ..Kind::Reflected.frame(false, random) },
        _ => Frame { sport: random.u16(..), ..Frame::from_source(random.u32(1 << 16..2 << 16)) },
    };
    let mut hosts = [
        Host::flood_of(20 * POOL, 0..4000, mixed),
        Host::sender(
            Frame { sport: REFLECTED_PORT, len: 482, ..client_frame(2, false) },
            100,
            5500..7000,
        ),
    ];
    let attack = run(&mut rig(Engine::Core, "", ""), &mut hosts, 7000).only_attack();
    for part in ["sport 123 ", "sport 11211 ", "src 10.1.0.0/16 "] {
        assert!(attack.signature.contains(part), "{}", attack.signature);
    }
    assert!(
        attack
            .sources
            .iter()
            .any(|it| it.address.to_string() == "10.1.0.0/16" && (0.25..0.4).contains(&it.share)),
        "{:?}",
        attack.sources
    );
    assert_eq!(hosts[1].loss_from(0), 0.0);
}

#[test]
fn any_signature_becomes_a_rule_that_takes_its_flood_and_no_more() {
    for is_v6 in [false, true] {
        let icmp = if is_v6 { 58 } else { 1 };
        for (proto, sport) in [(TCP, 80), (icmp, 8 << 8), (17, 123)] {
            let frame = move |it: &mut fastrand::Rng| Frame {
                proto,
                sport,
                len: it.usize(200..210),
                ..Kind::Forged.frame(is_v6, it)
            };
            let mut hosts = [Host::flood_of(10 * POOL, 0..2000, frame)];
            let attack = run(&mut rig(Engine::Core, "", ""), &mut hosts, 2000).only_attack();
            let mut fields = attack.signatures[0].conditions();
            fields.set("action", &"drop".into()).unwrap();
            let policy: Policy =
                fixtures::policy("").add("a", fields, None, &Default::default()).unwrap().0;
            let (mut rig, flood) =
                (Rig::with(Engine::Core, policy), frame(&mut fastrand::Rng::with_seed(9)));
            assert!(!rig.passes(&flood.bytes()), "{attack:?}");
            let other_kind = if proto == TCP {
                Frame { syn: true, ..flood.clone() }
            } else {
                Frame { sport: 0, ..flood.clone() }
            };
            assert!(
                rig.passes(&other_kind.bytes()) && rig.passes(&flood.sized(210).bytes()),
                "{attack:?}"
            );
        }
    }
}

#[test]
fn a_rule_that_observes_reports_what_it_would_have_done() {
    for rate in ["", "rate = '400pps'"] {
        let [enforced, observed] = [false, true].map(|observe| {
            let sections = format!("[[pool]]; name = 'p'; defend = true; {rate}; [[rule]]; name = 'a'; per = 'src'; pool = 'p'; observe = {observe}");
            let mut hosts = [Host::player(client_frame(1, false), 50, 0..4000), Host::flood(Kind::Syn, false, 30, 1000..4000)];
            let mut rig = policy(Engine::Core, &sections);
            let attack = run(&mut rig, &mut hosts, 7000).only_attack();
            assert_eq!(hosts[1].first_loss().is_none(), observe);
            assert_eq!((attack.observe, rig.stats().challenges.sent == 0), (observe, observe));
            attack
        });
        assert_eq!(
            (&observed.signature, observed.dropped.packets, observed.clients.lost.packets),
            (&enforced.signature, 0, 0)
        );
        assert!(
            observed.would_drop.packets.abs_diff(enforced.dropped.packets) < 200,
            "{observed:?} {enforced:?}"
        );
    }
}

#[test]
fn all_fragments_of_a_flood_are_counted_and_described() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut hosts = [Host::new(4000, 0..3000, move |rig, turn| {
        let datagram = Kind::Reflected.frame(false, &mut random).sized(3000).bytes();
        let pieces = fragments(&datagram, turn as u16, 1480);
        pieces.iter().filter(|it| rig.passes(it)).count() == 3
    })];
    let attack = run(&mut rig(Engine::Core, "", ""), &mut hosts, 3000).only_attack();
    assert!((11_900..12_100).contains(&attack.present.packets), "{attack:?}");
    let later = attack.present_signatures.iter().filter(|it| it.fragment && it.sport.is_none());
    assert!(later.map(|it| it.share).sum::<f64>() > 0.55, "{attack:?}");
}
