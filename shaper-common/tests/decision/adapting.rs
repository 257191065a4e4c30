//! Rates that follow their links, with the daemon's monitor on the test clock.

use std::ops::Range;

use shaper_common::{
    abi::{side::Side, state::Cut, time::TICKS_PER_NS},
    features::Features,
};
use shaper_engine::quality::{Monitor, PERIOD};
use shaper_lab::frame::Frame;
use shaper_policy::fixtures::policy_with;

use super::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
    transfers::{Link, Tcp, Transfer, mbit, run_on},
};

on_every_engine!(kernel: a_cut_holds_for_rules_and_pools_and_ends_by_itself);

const ACTIONS: [&str; 2] = ["police", "delay"];
/// In Mbit/s.
const RATE: f64 = 20.0;
const LINE: f64 = 22.0;

fn home(action: &str) -> Rig {
    let rule =
        format!("per = 'all'; direction = 'both'; rate = '{RATE}mbit'; fair = true; adapt = true");
    Rig::rule(Engine::Core, &format!("{rule}; action = '{action}'"))
}

fn mast(action: &str) -> Rig {
    let sections = format!(
        "[[pool]]\nname = 'mast'\ndownload = '{RATE}mbit'\nupload = '{RATE}mbit'\nadapt = true
         [[subscribers]]\nfile = 'plans'\npool = 'mast'\naction = '{action}'"
    );
    let rows = (0..9).map(|it| format!("s{it},10.0.0.{},1gbit,1gbit\n", it + 1));
    let plans = format!("name,addresses,download,upload\n{}", String::from_iter(rows));
    Rig::with(Engine::Core, policy_with(&sections, &[("plans", &plans)]))
}

fn download(host: u8, tcp: Tcp) -> Transfer {
    let [server, client] = [format!("192.0.2.{}", host + 1), format!("10.0.0.{}", host + 1)];
    Transfer::tcp(Frame::between(&server, &client).sized(1250), tcp)
}

/// The first is a ping.
fn downloads(count: u8, tcp: &Tcp) -> Vec<Transfer> {
    let ping = Transfer::udp(Frame::between("192.0.2.99", "10.0.0.9").sized(100), 0.04);
    [ping].into_iter().chain((0..count).map(|host| download(host, tcp.clone()))).collect()
}

/// The download's rate in Mbit/s, at each look.
struct Rates(Vec<f64>);

impl Rates {
    fn lowest(&self, seconds: Range<f64>) -> f64 {
        let at = |time: f64| ((time / PERIOD.as_secs_f64()) as usize).min(self.0.len());
        self.0[at(seconds.start)..at(seconds.end)].iter().fold(f64::INFINITY, |a, b| a.min(*b))
    }
}

fn adapt(
    rig: &mut Rig,
    transfers: &mut [Transfer],
    link: impl Fn(f64) -> Link,
    seconds: u64,
) -> Rates {
    let (mut monitor, mut rates) = (Monitor::default(), Vec::new());
    run_on(rig, transfers, link, seconds, PERIOD, |rig, _| {
        monitor.look(&rig.view, rig.ns * TICKS_PER_NS);
        rates.push(monitor.links.rates()[0].rate.per_second() * 8e-6);
    });
    Rates(rates)
}

type Place = (&'static str, fn(&str) -> Rig, fn(f64) -> Link);
const PLACES: [Place; 2] = [("home", home, Link::Ahead), ("mast", mast, Link::Behind)];

/// Runs `trial` for each place, action, number of flows and round trip, and collects its complaints.
#[track_caller]
fn everywhere(trial: impl Fn(&mut Rig, fn(f64) -> Link, u8, Tcp) -> Result<(), String>) {
    let mut failures = Vec::new();
    for (name, rig, link) in PLACES {
        for action in ACTIONS {
            for (flows, ms) in [(1, 20.0), (4, 20.0), (1, 80.0), (4, 80.0)] {
                let outcome = trial(&mut rig(action), link, flows, Tcp::at(ms));
                failures.extend(
                    outcome.err().map(|it| format!("{name}, {action}, {flows} at {ms} ms: {it}")),
                );
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_line_that_falls_by_half_is_followed_down_and_up() {
    everywhere(|rig, link, flows, tcp| {
        let transfers = &mut downloads(flows, &tcp);
        adapt(
            rig,
            transfers,
            |at| link(if (8.0..23.0).contains(&at) { LINE / 2.0 } else { LINE }),
            35,
        );
        let wait = [50, 90].map(|percent| transfers[0].wait_during(percent, 11.0..23.0));
        let used = [mbit(transfers, 11.0..23.0) / (LINE / 2.0), mbit(transfers, 32.0..33.0) / RATE];
        // Far senders swing for longer after a cut. A lone one is slow to recover from a loss, so
        // under `delay` it does not fill a fixed rate either.
        let is_far = tcp.round_trip > 50 * MS;
        let is_slow = is_far && flows == 1 && !rig.view.features().has(Features::CLAMPS);
        let least = if is_slow { [0.7, 0.7] } else { [0.8, 0.9] };
        let is_good =
            wait[usize::from(!is_far)] <= 30.0 && used[0] >= least[0] && used[1] >= least[1];
        is_good.then_some(()).ok_or(format!("waits {wait:.0?} ms, uses {used:.2?}"))
    });
}

#[test]
fn a_steady_line_keeps_its_rate() {
    everywhere(|rig, link, flows, tcp| {
        let transfers = &mut downloads(flows, &tcp);
        // Slow start meets the link again and again.
        transfers.push(download(5, tcp.with(|it| it.chunks = Some((1_000_000, 3 * SECOND)))));
        let Rates(rates) = adapt(rig, transfers, |_| link(LINE), 20);
        let mean = rates.iter().sum::<f64>() / rates.len() as f64;
        (mean >= 0.99 * RATE).then_some(()).ok_or(format!("the mean is {mean:.1}"))
    });
}

#[test]
fn a_longer_route_does_not_lower_it() {
    everywhere(|rig, link, flows, tcp| {
        let longer = tcp.round_trip + 60 * MS;
        let transfers =
            &mut downloads(flows, &tcp.with(|it| it.reroute = Some((8 * SECOND, longer))));
        let lowest = adapt(rig, transfers, |_| link(LINE), 25).lowest(8.0..25.0);
        (lowest >= RATE).then_some(()).ok_or(format!("it falls to {lowest:.1}"))
    });
}

#[test]
fn one_slow_host_does_not_lower_it() {
    // That of one subscriber, or of one server, while the link is fast.
    for (name, rig, link) in PLACES {
        for (action, neighbours) in ACTIONS.into_iter().flat_map(|it| [(it, 0), (it, 2)]) {
            let mut transfers = downloads(neighbours, &Tcp::at(20.0));
            let own = if name == "home" && neighbours == 0 { 2.0 } else { 4.0 };
            transfers.push(download(7, Tcp::at(20.0)).through(link(own)));
            let lowest =
                adapt(&mut rig(action), &mut transfers, |_| link(1000.0), 20).lowest(0.0..20.0);
            assert!(transfers.last().unwrap().wait_during(50, 10.0..20.0) > 30.0);
            assert_eq!(lowest, RATE, "{name}, {action}, beside {neighbours}");
        }
    }
}

#[test]
fn it_stops_at_its_floor() {
    everywhere(|rig, link, flows, tcp| {
        let line = |at| link(if at < 8.0 { LINE } else { LINE / 8.0 });
        let lowest = adapt(rig, &mut downloads(flows, &tcp), line, 20).lowest(0.0..20.0);
        (lowest == RATE / 5.0).then_some(()).ok_or(format!("it falls to {lowest}"))
    });
}

#[test]
fn five_hundred_pools_follow_their_own_links() {
    const POOLS: u32 = 500;
    let address = |pool: u32| format!("10.0.{}.{}", pool / 200, pool % 200 + 1);
    let pool = |it| {
        format!("[[pool]]\nname = 'p{it}'\ndownload = '2mbit'\nupload = '2mbit'\nadapt = true\n")
    };
    let sections = String::from_iter((0..POOLS).map(pool)) + "[[subscribers]]\nfile = 'plans'";
    let rows = (0..POOLS).map(|it| format!("s{it},{},9mbit,9mbit,p{it}\n", address(it)));
    let plans = format!("name,addresses,download,upload,pool\n{}", String::from_iter(rows));
    let mut rig = Rig::with(Engine::Core, policy_with(&sections, &[("plans", &plans)]));
    let line = |pool: u32| if pool.is_multiple_of(2) { 1.0 } else { 2.2 };
    let mut transfers = Vec::from_iter((0..POOLS).map(|pool| {
        let frame = Frame::between("192.0.2.1", &address(pool)).sized(1250);
        Transfer::tcp(frame, Tcp::at(20.0)).through(Link::Behind(line(pool)))
    }));
    let mut monitor = Monitor::default();
    run_on(
        &mut rig,
        &mut transfers,
        |_| Link::None,
        8,
        PERIOD,
        |rig, _| {
            monitor.look(&rig.view, rig.ns * TICKS_PER_NS);
        },
    );
    for (rates, pool) in monitor.links.rates().chunks(2).zip(0..POOLS) {
        let mbit = rates[0].rate.per_second() * 8e-6;
        let expected = if line(pool) < 2.0 { 0.6..=1.15 } else { 2.0..=2.0 };
        assert!(expected.contains(&mbit) && !rates[1].is_lowered(), "pool {pool} has {mbit}");
    }
}

fn a_cut_holds_for_rules_and_pools_and_ends_by_itself(engine: Engine) {
    // A frame takes 1 ms.
    let limit = "rate = '8mbit'\ncapacity = '5ms'\nadapt = true";
    let rule = "[[rule]]\nname = 'a'\nper = 'all'\n";
    for policy in
        [format!("{rule}{limit}"), format!("[[pool]]\nname = 'p'\n{limit}\n{rule}pool = 'p'")]
    {
        let (mut rig, frame) = (Rig::new(engine, &policy), Frame::default().sized(1000));
        let view = rig.view.clone();
        let word = match view.policy.pools.is_empty() {
            true => view.cut(view.compiled_rule(0), Side::In),
            false => &view.pool_state(0, Side::In).cut,
        };
        rig.ns = SECOND;
        word.set(Cut::new(4 << 16, 2 * SECOND * TICKS_PER_NS).0);
        let passed = [(); 2].map(|()| rig.offer(&frame, 2000, MS / 2));
        assert!(
            (250..=254).contains(&passed[0]) && (995..=1005).contains(&passed[1]),
            "{passed:?}"
        );
    }
}
