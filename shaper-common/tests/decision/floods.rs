//! A defended pool keeps its clients through a flood.

use std::ops::Range;

use shaper_common::abi::time::TICKS_PER_NS;
use shaper_engine::{
    attacks::{PERIOD, Tracker},
    report::events::Event,
};
use shaper_lab::{
    attack::{Kind, REFLECTED_PORT},
    frame::{Frame, TCP},
};
use shaper_policy::model::calendar::Moment;

use super::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
};

on_every_engine!(native: clients_get_through_each_kind_of_flood, the_flood_cannot_wash_a_client_out);

mod brief {
    use super::*;

    on_every_engine!(kernel: a_client_goes_first_with_no_daemon);
}

/// Packets a second.
const POOL: u64 = 400;

fn rig(engine: Engine, pool: &str, rule: &str) -> Rig {
    let sections = format!(
        "[[pool]]; name = 'p'; rate = '{POOL}pps'; defend = true; {pool}; [[rule]]; name = 'a'; per = 'src'; pool = 'p'; {rule}"
    );
    Rig::new(engine, &sections.replace(';', "\n"))
}

/// Sends at a steady rate. Its times are in milliseconds.
struct Host {
    next_frame: Box<dyn FnMut() -> Frame>,
    per_second: u64,
    active: Range<u64>,
    log: Vec<(u64, bool)>,
}

impl Host {
    fn client(number: u16, is_v6: bool, per_second: u64, active: Range<u64>) -> Self {
        let frame = match is_v6 {
            true => Frame::between(&format!("2001:db8:1::{number:x}"), "2001:db8::2"),
            false => Frame::from_source(number.into()),
        };
        Self { next_frame: Box::new(move || frame.clone()), per_second, active, log: Vec::new() }
    }

    /// With so many times the pool's rate.
    fn flood(kind: Kind, is_v6: bool, times: u64, active: Range<u64>) -> Self {
        let mut random = fastrand::Rng::with_seed(2);
        Self {
            next_frame: Box::new(move || kind.frame(is_v6, &mut random)),
            ..Self::client(0, false, times * POOL, active)
        }
    }

    fn changed(mut self, change: impl Fn(Frame) -> Frame + 'static) -> Self {
        Self { next_frame: Box::new(move || change((self.next_frame)())), log: Vec::new(), ..self }
    }

    fn passed(&self, during: Range<u64>) -> usize {
        self.log.iter().filter(|(at, passed)| during.contains(at) && *passed).count()
    }

    fn loss_from(&self, start: u64) -> f64 {
        1.0 - self.passed(start..u64::MAX) as f64
            / self.log.iter().filter(|it| it.0 >= start).count() as f64
    }
}

/// With a `daemon`, gives its events.
fn run(
    rig: &mut Rig,
    hosts: &mut [Host],
    until: u64,
    mut daemon: Option<&mut Tracker>,
) -> Vec<Event> {
    let mut events = Vec::new();
    for now in 0..until {
        rig.ns = SECOND + now * MS;
        let ticks = rig.ns * TICKS_PER_NS;
        if let Some(tracker) = daemon.as_mut().filter(|_| ticks.is_multiple_of(PERIOD)) {
            events.extend(tracker.look(&rig.view, Moment { ticks, wall: Default::default() }));
        }
        for host in hosts.iter_mut().filter(|it| it.active.contains(&now)) {
            let due = ((now - host.active.start) * host.per_second / 1000 + 1) as usize;
            while host.log.len() < due {
                rig.ns += 1000;
                host.log.push((now, rig.passes(&(host.next_frame)().bytes())));
            }
        }
    }
    events
}

fn clients_get_through_each_kind_of_flood(engine: Engine) {
    for (number, kind) in Kind::ALL.into_iter().enumerate() {
        // Between them, the hooks take each kind in both families.
        let is_v6 = (number % 2 == 0) == (engine == Engine::Tc);
        let syn = |it| Frame { proto: TCP, syn: true, len: 74, ..it };
        let mut hosts = vec![
            Host::client(1, is_v6, 200, 0..10_000),
            Host::client(2, is_v6, 1, 0..10_000),
            Host::client(3, is_v6, 40, 6000..10_000),
            Host::flood(kind, is_v6, 50, 5000..10_000),
        ];
        hosts
            .extend((10..50).map(|it| {
                Host::client(it, is_v6, 1, 6000 + 25 * u64::from(it)..8300).changed(syn)
            }));
        let (mut rig, mut daemon) = (rig(engine, "", ""), Tracker::default());
        let events = run(&mut rig, &mut hosts, 13_000, Some(&mut daemon));

        assert_eq!([hosts[0].loss_from(0), hosts[1].loss_from(0)], [0.0; 2], "{kind:?}");
        let passed: usize = hosts.iter().map(|it| it.passed(5000..10_000)).sum();
        assert!(
            (POOL * 5 * 95 / 100..=POOL * 21 / 4).contains(&(passed as u64)),
            "{kind:?}: {passed}"
        );
        if kind != Kind::Botnet {
            assert_eq!(hosts[2].loss_from(7000), 0.0, "{kind:?}");
            assert!(hosts[4..].iter().all(|it| it.passed(0..10_000) > 0), "{kind:?}");
        }
        assert_eq!(
            Vec::from_iter(events.iter().map(|it| &it.kind)),
            ["attack_started", "attack_ended"]
        );
        let [attack] = &daemon.attacks().attacks[..] else { panic!("{kind:?} is not one attack") };
        let signature = &attack.signatures[0];
        assert!(!attack.active && (4.7..5.6).contains(&attack.seconds), "{attack:?}");
        assert!(
            (attack.peak_packets_per_second / (50 * POOL) as f64 - 1.0).abs() < 0.05,
            "{attack:?}"
        );
        assert_eq!((signature.dport, signature.tcp_syn), (Some(5000), kind == Kind::Syn));
        assert_eq!(signature.sport, (kind == Kind::Reflected).then_some(REFLECTED_PORT.into()));
        assert_eq!(signature.sources_repeat, matches!(kind, Kind::Reflected | Kind::Botnet));
    }
}

fn a_client_goes_first_with_no_daemon(engine: Engine) {
    let mut hosts =
        [Host::client(1, false, 100, 0..4500), Host::flood(Kind::Botnet, false, 5, 3500..4500)];
    run(&mut rig(engine, "", ""), &mut hosts, 4500, None);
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
    run(&mut rig(engine, "", ""), &mut hosts, 6700, None);
    assert_eq!(hosts[3].loss_from(0), 0.0);
}

#[test]
fn a_pool_that_is_not_overloaded_drops_nothing() {
    let strangers =
        Host { per_second: POOL * 95 / 100, ..Host::flood(Kind::Forged, false, 1, 0..10_000) };
    let burst = Host { per_second: POOL * 200, ..Host::flood(Kind::Syn, false, 1, 11_000..11_002) };
    let mut hosts = [strangers, burst];
    let events =
        run(&mut rig(Engine::Core, "", ""), &mut hosts, 12_000, Some(&mut Tracker::default()));
    assert_eq!((hosts.map(|it| it.loss_from(0)), events.len()), ([0.0; 2], 0));
}

#[test]
fn clients_that_fill_the_pool_are_no_flood_and_keep_nobody_out() {
    let mut hosts = [
        Host::client(1, false, 300, 0..4000),
        Host::client(1, false, 2000, 4000..11_000),
        Host::client(2, false, 50, 6000..11_000),
    ];
    let events =
        run(&mut rig(Engine::Core, "", ""), &mut hosts, 11_000, Some(&mut Tracker::default()));
    assert_eq!((hosts[2].loss_from(7000), events.len()), (0.0, 0));
}

#[test]
fn a_newcomer_gets_in_while_both_a_client_and_a_flood_fill_the_pool() {
    let mut hosts = [
        Host::client(1, false, 100, 0..4000),
        Host::client(1, false, 1000, 4000..10_000),
        Host::flood(Kind::Forged, false, 10, 5000..10_000),
        Host::client(2, false, 20, 6000..10_000),
    ];
    run(&mut rig(Engine::Core, "", ""), &mut hosts, 10_000, None);
    assert!(hosts[3].loss_from(7000) < 0.05, "{}", hosts[3].loss_from(7000));
}

/// The pool takes over a second to fill, and each of the hosts has come back several times by then.
#[test]
fn a_botnet_that_is_only_just_too_much_never_gets_established() {
    let bots =
        (100..168).map(|it| Host::client(it, false, 5, 5000 + 3 * u64::from(it % 68)..12_000));
    let mut hosts =
        Vec::from_iter([Host::client(1, false, 120, 0..12_000)].into_iter().chain(bots));
    run(&mut rig(Engine::Core, "", ""), &mut hosts, 12_000, None);
    assert!(hosts[0].loss_from(5000) <= 0.01, "{}", hosts[0].loss_from(5000));
}

/// The client's packets come just ahead of the flood's bursts, where a sampler that goes by time would look.
#[test]
fn newcomers_that_fit_into_the_pool_get_no_signature() {
    let mut hosts = [
        Host::client(1, false, POOL / 5, 1000..8000),
        Host::flood(Kind::Reflected, false, 10, 0..8000),
    ];
    run(&mut rig(Engine::Core, "", ""), &mut hosts, 8000, Some(&mut Tracker::default()));
    assert_eq!(hosts[0].loss_from(4000), 0.0);
}

#[test]
fn a_flood_in_pulses_never_gets_established() {
    let pulses = (2..8).map(|it| Host::flood(Kind::Botnet, false, 20, it * 3000..it * 3000 + 800));
    let mut hosts =
        Vec::from_iter([Host::client(1, false, 200, 0..22_000)].into_iter().chain(pulses));
    run(&mut rig(Engine::Core, "", ""), &mut hosts, 22_000, None);
    assert_eq!(hosts[0].loss_from(0), 0.0);
}

#[test]
fn each_vector_gets_a_signature_and_lets_go_with_the_flood() {
    let mut random = fastrand::Rng::with_seed(3);
    let mixed = Box::new(move || match random.u8(..3) {
        0 => Kind::Reflected.frame(false, &mut random),
        1 => Frame { sport: 11211, len: 1400, ..Kind::Reflected.frame(false, &mut random) },
        _ => Frame { sport: random.u16(..), ..Frame::from_source(random.u32(1 << 16..2 << 16)) },
    });
    let mut hosts = [
        Host { next_frame: mixed, ..Host::flood(Kind::Forged, false, 20, 0..4000) },
        Host::client(2, false, 100, 5500..7000).changed(|it| Frame {
            sport: REFLECTED_PORT,
            len: 482,
            ..it
        }),
    ];
    let mut daemon = Tracker::default();
    run(&mut rig(Engine::Core, "", ""), &mut hosts, 7000, Some(&mut daemon));
    let signature = daemon.attacks().attacks.remove(0).signature;
    for part in ["sport 123 ", "sport 11211 ", "src 10.1.0.0/16 "] {
        assert!(signature.contains(part), "{signature}");
    }
    assert_eq!(hosts[1].loss_from(0), 0.0);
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
        run(&mut rig, &mut hosts, 7000, None);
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
    run(&mut Rig::new(Engine::Core, &sections.replace(';', "\n")), &mut hosts, 6000, None);
    assert_eq!([hosts[0].loss_from(0), hosts[1].loss_from(0)], [0.0; 2]);
}
