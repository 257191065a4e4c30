//! What senders get out of a limit that clamps windows and curbs bursts.

use shaper_lab::frame::Frame;

use super::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
    transfers::{Link, Tcp, Transfer, loss, mbit, run, run_with},
};

on_every_engine!(kernel, bypass: downloads_share_a_plan_and_lose_nothing);
on_both_hooks!(changes: a_new_limit_is_used_within_two_seconds);

const ALL: std::ops::Range<f64> = 0.0..1000.0;

/// To one of the hosts of [`pool`].
fn flow(host: u8, port: u16) -> Frame {
    Frame::between("192.0.2.1", &format!("10.0.0.{}", host + 1)).to_port(port).sized(1250)
}

fn downloads(host: u8, count: u16, tcp: &Tcp) -> impl Iterator<Item = Transfer> {
    (100..100 + count).map(move |port| Transfer::tcp(flow(host, port), tcp.clone()))
}

fn plan(mbit: f64) -> Rig {
    Rig::rule(Engine::Core, &format!("per = 'all'; rate = '{mbit}mbit'"))
}

/// A rule for each host, with these keys.
fn pool(mbit: f64, hosts: &[&str]) -> Rig {
    let rules = hosts.iter().enumerate().map(|(n, keys)| {
        format!(
            "[[rule]]\nname = '{n}'\ndst = '10.0.0.{}'\nper = 'all'\npool = 'p'\n{keys}\n",
            n + 1
        )
    });
    Rig::new(
        Engine::Core,
        &format!("[[pool]]\nname = 'p'\nrate = '{mbit}mbit'\n{}", String::from_iter(rules)),
    )
}

#[track_caller]
fn assert_near(got: f64, due: f64, percent: f64) {
    assert!(
        (got / due - 1.0).abs() * 100.0 <= percent,
        "{got:.2} is not within {percent}% of {due}"
    );
}

fn downloads_share_a_plan_and_lose_nothing(engine: Engine) {
    let rig = &mut Rig::rule(engine, "per = 'all'; rate = '4mbit'");
    let transfers = &mut Vec::from_iter(downloads(0, 2, &Tcp::at(30.0)));
    run(rig, transfers, Link::None, 3);
    assert_eq!(loss(transfers, ALL), 0.0);
    transfers.iter().for_each(|it| assert_near(it.mbit(1.0..3.0), 2.0, 5.0));
}

fn a_new_limit_is_used_within_two_seconds(engine: Engine) {
    let rig = &mut Rig::rule(engine, "rate = '2mbit'");
    let transfers = &mut Vec::from_iter(downloads(0, 1, &Tcp::at(40.0)));
    run_with(rig, transfers, Link::None, 6, |rig, tick| match tick {
        10 => rig.set("a", serde_json::json!({"rate": "8mbit"})),
        40 => rig.set("a", serde_json::json!({"rate": "4mbit"})),
        _ => {}
    });
    assert_near(mbit(transfers, 3.0..4.0), 8.0, 5.0);
    assert_near(mbit(transfers, 5.0..6.0), 4.0, 5.0);
    assert_eq!(loss(transfers, ALL), 0.0);
}

#[test]
fn each_second_has_the_rate_at_any_distance() {
    for (count, round_trip, scale) in
        [(1, 2.0, 7), (1, 20.0, 14), (1, 80.0, 5), (4, 20.0, 10), (4, 80.0, 12), (30, 20.0, 7)]
    {
        for is_paced in [false, true] {
            let tcp = Tcp::at(round_trip).with(|it| (it.is_paced, it.scale) = (is_paced, scale));
            let transfers = &mut Vec::from_iter(downloads(0, count, &tcp));
            run(&mut plan(50.0), transfers, Link::None, 4);
            assert!(loss(transfers, ALL) <= 0.2, "{count} at {round_trip} ms");
            [2.0, 3.0]
                .into_iter()
                .for_each(|it| assert_near(mbit(transfers, it..it + 1.0), 50.0, 10.0));
        }
    }
}

#[test]
fn senders_that_are_too_near_pause_and_lose_nothing() {
    for (count, round_trip) in [(1, 0.05), (4, 0.05), (4, 2.0)] {
        let transfers = &mut Vec::from_iter(downloads(0, count, &Tcp::at(round_trip)));
        run(&mut plan(10.0), transfers, Link::None, 8);
        assert_eq!(loss(transfers, ALL), 0.0);
        transfers
            .iter()
            .for_each(|it| assert_near(it.mbit(1.0..8.0), 10.0 / f64::from(count), 10.0));
    }
}

#[test]
fn a_small_bucket_holds_a_near_sender_to_its_rate() {
    let rig = &mut Rig::rule(Engine::Core, "rate = '10mbit'; capacity = '100ms'");
    let transfers = &mut Vec::from_iter(downloads(0, 1, &Tcp::at(0.05)));
    run(rig, transfers, Link::None, 3);
    assert_eq!(loss(transfers, ALL), 0.0);
    assert_near(mbit(transfers, 1.0..2.0), 10.0, 3.0);
}

#[test]
fn a_round_trip_that_varies_or_grows_costs_little() {
    for round_trip in [2.0, 20.0] {
        let jittery = Tcp::at(round_trip).with(|it| it.jitter = 40 * MS);
        let rerouted = Tcp::at(round_trip).with(|it| it.reroute = Some((2 * SECOND, 120 * MS)));
        for (tcp, from) in [(jittery, 1.0), (rerouted, 5.0)] {
            let transfers = &mut Vec::from_iter(downloads(0, 1, &tcp));
            run(&mut plan(20.0), transfers, Link::Behind(100.0), 8);
            assert_near(mbit(transfers, from..8.0), 20.0, 5.0);
        }
    }
}

#[test]
fn a_sender_that_is_further_than_the_capacity_lasts_does_not_overflow_it() {
    let transfers = &mut Vec::from_iter(downloads(0, 1, &Tcp::at(300.0)));
    run(&mut plan(20.0), transfers, Link::None, 20);
    assert_eq!(loss(transfers, ALL), 0.0);
    assert!(mbit(transfers, 5.0..20.0) > 12.5, "{}", mbit(transfers, 5.0..20.0));
}

#[test]
fn unlike_senders_get_their_weights_and_guarantees() {
    let rig = &mut pool(30.0, &["", "weight = 2", "min_rate = '12mbit'", "rate = '2mbit'", ""]);
    let senders = [(1, 5.0), (6, 20.0), (1, 80.0), (2, 40.0)];
    let tcps = senders.map(|(_, round_trip)| Tcp::at(round_trip));
    let mut transfers =
        Vec::from_iter((0..4).flat_map(|n| downloads(n as u8, senders[n].0, &tcps[n])));
    transfers.push(Transfer::udp(flow(4, 1), 30.0));
    run(rig, &mut transfers, Link::None, 8);
    for (hosts, due) in [(0..1, 4.0), (1..7, 8.0), (7..8, 12.0), (8..10, 2.0), (10..11, 4.0)] {
        assert_near(mbit(&transfers[hosts], 3.0..8.0), due, 10.0);
    }
    assert_eq!(loss(&transfers[..10], 3.0..8.0), 0.0);
}

#[test]
fn a_priority_holds_between_clamped_senders() {
    let rig = &mut pool(20.0, &["priority = 10\nrate = '15mbit'", "priority = 90"]);
    let tcp = Tcp::at(20.0);
    let transfers = &mut Vec::from_iter(downloads(0, 1, &tcp).chain(downloads(1, 4, &tcp)));
    run(rig, transfers, Link::None, 8);
    assert_near(mbit(&transfers[..1], 3.0..8.0), 15.0, 5.0);
    assert_near(mbit(&transfers[1..], 3.0..8.0), 5.0, 10.0);
}

#[test]
fn a_sender_that_ignores_its_window_gets_only_its_share() {
    for other in [
        Transfer::udp(flow(0, 1), 40.0),
        Transfer::tcp(flow(0, 1), Tcp::at(20.0).with(|it| it.is_deaf = true)),
    ] {
        // It has the bucket full before the other begins.
        let mut transfers = vec![other];
        transfers.extend(downloads(0, 1, &Tcp::at(20.0)).map(|it| it.during(1.0..99.0)));
        run(&mut plan(20.0), &mut transfers, Link::None, 10);
        assert!(transfers[0].mbit(5.0..10.0) <= 11.0);
        assert!(transfers[1].mbit(5.0..10.0) >= 9.0);
    }
}

#[test]
fn with_no_fair_shares_a_clamped_sender_does_not_give_way() {
    let rig = &mut Rig::rule(Engine::Core, "per = 'all'; rate = '20mbit'; fair = false");
    let mut transfers = vec![Transfer::tcp(flow(0, 1), Tcp::at(20.0).with(|it| it.is_deaf = true))];
    transfers.extend(downloads(0, 1, &Tcp::at(20.0)));
    run(rig, &mut transfers, Link::None, 12);
    assert!(transfers[1].mbit(2.0..12.0) >= 5.0, "{}", transfers[1].mbit(2.0..12.0));
}

#[test]
fn a_call_loses_nothing_beside_thirty_downloads() {
    for round_trip in [2.0, 20.0, 80.0] {
        let mut transfers = vec![Transfer::udp(flow(0, 1), 2.5)];
        transfers.extend(downloads(0, 30, &Tcp::at(round_trip)).map(|it| it.during(1.0..99.0)));
        run(&mut plan(20.0), &mut transfers, Link::None, 8);
        assert!(loss(&transfers[..1], ALL) <= 1.0);
        assert_near(mbit(&transfers, 3.0..8.0), 20.0, 10.0);
    }
}

#[test]
fn many_calls_leave_downloads_most_of_their_shares() {
    let mut transfers = Vec::from_iter((0..10).map(|port| Transfer::udp(flow(0, port), 5.0)));
    transfers.extend(downloads(0, 10, &Tcp::at(40.0)));
    run(&mut plan(20.0), &mut transfers, Link::None, 10);
    assert!(mbit(&transfers[10..], 4.0..10.0) >= 6.0, "{}", mbit(&transfers[10..], 4.0..10.0));
}

#[test]
fn a_flood_from_forged_sources_leaves_clamped_senders_their_part() {
    let pool = |keys: &str| {
        format!(
            "[[pool]]\nname = 'p'\nrate = '20mbit'\n{keys}\n[[rule]]\nname = 'a'\nper = 'src'\npool = 'p'"
        )
    };
    let plan = "[[rule]]\nname = 'a'\nper = 'all'\nrate = '20mbit'";
    for (policy, least) in [(pool(""), 5.5), (plan.into(), 5.5), (pool("defend = true"), 15.0)] {
        let mut transfers = vec![Transfer::flood(flow(0, 1).sized(700), 200.0).during(6.0..99.0)];
        transfers.extend(downloads(0, 2, &Tcp::at(30.0)));
        run(&mut Rig::new(Engine::Core, &policy), &mut transfers, Link::None, 14);
        assert!(
            mbit(&transfers[1..], 9.0..14.0) >= least,
            "{} in {policy}",
            mbit(&transfers[1..], 9.0..14.0)
        );
    }
}

/// A game's wait beside four videos, and the mean time of their chunks.
fn beside_videos(rig: &mut Rig, tcp: &Tcp) -> (f64, f64) {
    let mut transfers = vec![Transfer::udp(flow(0, 1).sized(150), 0.12)];
    transfers.extend((0..4).map(|n| {
        let period = 1.7 + 0.2 * f64::from(n);
        let tcp =
            tcp.clone().with(|it| it.chunks = Some(((period * 1e6) as u64, (period * 1e9) as u64)));
        Transfer::tcp(flow(1 + n, 9), tcp).during(0.5 * f64::from(n)..99.0)
    }));
    run(rig, &mut transfers, Link::Behind(55.0), 20);
    assert_eq!(loss(&transfers[..1], ALL), 0.0);
    let times = Vec::from_iter(transfers[1..].iter().flat_map(|it| &it.connection().times));
    (
        transfers[0].usual_wait(),
        times.iter().copied().sum::<u64>() as f64 / times.len() as f64 / 1e6,
    )
}

#[test]
fn a_pool_protects_the_link_behind_it() {
    let hosts = ["rate = '50mbit'"; 5];
    let (wait, _) = beside_videos(&mut pool(50.0, &hosts), &Tcp::at(20.0));
    assert!(wait < 7.0, "{wait}");
    let quic = Tcp::at(20.0).with(|it| (it.is_quic, it.is_paced) = (true, true));
    let (wait, chunk) = beside_videos(&mut pool(50.0, &hosts), &quic);
    let uncurbed = &mut Rig::new(
        Engine::Core,
        "[[pool]]\nname = 'p'\nrate = '50mbit'\ncapacity = '250ms'\n[[rule]]\nname = 'a'\nper = 'dst'\npool = 'p'",
    );
    let (long_wait, quick_chunk) = beside_videos(uncurbed, &quic);
    assert!(
        wait < long_wait / 4.0 && chunk < quick_chunk * 1.25,
        "{wait} and {chunk}, against {long_wait} and {quick_chunk}"
    );
}

#[test]
fn a_line_ahead_of_the_limit_keeps_no_queue() {
    let mut transfers = vec![Transfer::udp(flow(0, 1).sized(100), 0.04).during(2.0..99.0)];
    transfers.extend(downloads(0, 4, &Tcp::at(20.0)));
    run(&mut plan(50.0), &mut transfers, Link::Ahead(52.6), 5);
    assert!(transfers[0].usual_wait() < 5.0);
    assert_near(mbit(&transfers, 2.0..5.0), 50.0, 2.0);
}

#[test]
fn a_stream_within_its_rate_is_not_curbed() {
    for rate in [0.5, 2.0, 10.0, 50.0] {
        let (rig, mut random) = (&mut plan(rate), fastrand::Rng::with_seed(3));
        let (frame, mean_gap) = (flow(0, 1).bytes(), 1e7 / (rate * 0.75));
        let lost = (0..10_000).filter(|_| {
            rig.ns += (-random.f64().ln() * mean_gap) as u64;
            !rig.passes(&frame)
        });
        // The slowest bucket holds only a dozen frames.
        assert!(lost.count() <= if rate < 1.0 { 50 } else { 0 }, "at {rate}");
    }
}

#[test]
fn only_a_default_capacity_curbs_a_burst() {
    // What passes beyond the rate in so many seconds, in milliseconds of it.
    let surplus = |keys: &str, seconds: f64| {
        let (rig, blast) =
            (&mut Rig::rule(Engine::Core, keys), &mut [Transfer::udp(flow(0, 1), 30.0)]);
        run(rig, blast, Link::None, 5);
        (blast[0].mbit(0.0..seconds) / 10.0 - 1.0) * seconds * 1e3
    };
    assert!(surplus("rate = '10mbit'", 0.3) < 100.0);
    assert_near(surplus("rate = '10mbit'", 5.0), 250.0, 2.0);
    assert_near(surplus("rate = '10mbit'; capacity = '250ms'", 0.3), 250.0, 2.0);
    // One that is over at once passes whole, and so does what follows it.
    let rig = &mut plan(10.0);
    assert_eq!(rig.offer(&flow(0, 1), 200, 10_000) + rig.offer(&flow(0, 1), 300, 2 * MS), 500);
}
