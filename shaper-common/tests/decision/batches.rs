//! A busy CPU reads the clock and charges a bucket once for a batch, unless shares go by its level.

use fastrand::Rng;
use serde_json::json;
use shaper_common::{abi::side::Side, limiter::batch::BATCH};
use shaper_lab::frame::Frame;

use super::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
};

on_both_hooks!(kernel: a_batch_is_charged_and_counted_as_its_packets_would_be);
on_both_hooks!(native: an_old_time_gains_one_tick_at_most, a_new_limit_is_not_charged_at_the_old_price, a_rule_and_a_pool_keep_their_counts_apart);
on_both_hooks!(overload: a_precedent_changes_no_verdict);
on_every_engine!(bytecode: a_quota_that_is_never_spent_changes_no_verdict);

fn rig(engine: Engine, sections: &str) -> Rig {
    let mut rig = Rig::new(engine, &sections.replace(';', "\n"));
    rig.ns = SECOND;
    rig
}

fn has_pending_charges(rig: &Rig) -> bool {
    let mut all = rig.view.memory.cpus.iter().flat_map(|cpu| cpu.pools.iter().chain([&cpu.own]));
    all.any(|pending| pending.passed.packets.get() != 0)
}

/// The core has no batches. At these rates a frame lasts no whole number of ticks.
fn a_batch_is_charged_and_counted_as_its_packets_would_be(engine: Engine) {
    const RUNS: u64 = 12;
    let sections = "[[pool]]; name = 'root'; rate = '390gbit'
        [[pool]]; name = 'p'; rate = '370gbit'; parent = 'root'
        [[rule]]; name = 'a'; dport = 1; per = 'all'; rate = '330gbit'; pool = 'p'
        [[rule]]; name = 'b'; per = 'src'; rate = '310gbit'; overhead = 24; pool = 'p'";
    let levels_and_counts = |engine| {
        let (mut rig, random) = (rig(engine, sections), &mut Rng::with_seed(1));
        let (mut counts, mut has_batched) = (Vec::new(), false);
        for _ in 0..RUNS {
            let frame = Frame::from_source(random.u32(..2)).to_port(random.u16(1..3));
            rig.offer(&frame.sized(random.usize(60..1500)), random.u64(1..2 * BATCH), 0);
            has_batched |= has_pending_charges(&rig);
            counts.push(json!([rig.flows(), rig.stats().pools]));
        }
        // The next packet's time differs, which ends the batch.
        rig.ns += 1;
        rig.offer(&Frame::default().to_port(1), 1, 0);
        assert_eq!((has_batched, has_pending_charges(&rig)), (engine != Engine::Core, false));
        let own = rig.view.state(rig.view.entries().next().unwrap().1, Side::In);
        let buckets = [
            &own.bucket,
            &rig.view.pool_state(0, Side::In).bucket,
            &rig.view.pool_state(1, Side::In).bucket,
        ];
        (buckets.map(|bucket| bucket.empty_at.get()), passed_in(&json!(counts)))
    };
    let [(levels, counts), (unbatched_levels, unbatched_counts)] =
        [engine, Engine::Core].map(levels_and_counts);
    assert_eq!((levels[0], counts), (unbatched_levels[0], unbatched_counts));
    // In the pools, each change of overhead rounds to a whole tick.
    let mut errors =
        levels.iter().zip(unbatched_levels).map(|(level, other)| level.abs_diff(other));
    assert!(errors.all(|ticks| ticks <= RUNS), "{levels:?} and {unbatched_levels:?}");
}

/// Every count of passed packets in a report, in order of size.
fn passed_in(report: &serde_json::Value) -> Vec<u64> {
    let children = report
        .as_array()
        .into_iter()
        .flatten()
        .chain(report.as_object().into_iter().flat_map(|it| it.values()));
    let mut counts =
        Vec::from_iter(children.flat_map(passed_in).chain(report["passed"]["packets"].as_u64()));
    counts.sort_unstable();
    counts
}

/// The worst case: the CPU gets busy early in a tick, and the burst comes at the end of that tick.
fn an_old_time_gains_one_tick_at_most(engine: Engine) {
    const TICK: u64 = 4 * MS;
    let burst_after = |others: u64, gap_ns: u64| {
        let mut rig = rig(
            engine,
            "[[rule]]; name = 'a'; dport = 1; per = 'all'; rate = '2000pps'; capacity = 500
             [[rule]]; name = 'b'; per = 'all'; rate = '1Mpps'",
        );
        rig.set_tick(TICK);
        rig.offer(&Frame::default(), others, gap_ns);
        rig.ns = SECOND + TICK - 1;
        let frame = Frame::default().to_port(1);
        // No more is gained later on.
        let burst = rig.offer(&frame, 600, 0);
        (burst, rig.offer(&frame, 2000, MS / 4))
    };
    assert_eq!(burst_after(BATCH + 1, 0), (500 + 2000 * TICK / SECOND, 1000));
    for (packets, gap_ns) in [(BATCH - 1, 0), (4 * BATCH, 9000)] {
        assert_eq!(burst_after(packets, gap_ns), (500, 1000), "the CPU is not busy");
    }
}

fn a_new_limit_is_not_charged_at_the_old_price(engine: Engine) {
    let mut rig =
        rig(engine, "[[rule]]; name = 'a'; per = 'all'; rate = '100pps'; capacity = '1h'");
    assert_eq!(rig.offer(&Frame::default(), BATCH + 10, 0), BATCH + 10);
    assert!(has_pending_charges(&rig));
    rig.set("a", json!({"rate": "1000pps", "capacity": 200}));
    assert_eq!(rig.offer(&Frame::default(), 300, 0), 200);
    assert_eq!(rig.flows()["flows"][0]["passed"]["packets"], BATCH + 10 + 200);
}

/// Slots of pools and of rules are numbered apart, so one of these pools may have the rule's number.
fn a_rule_and_a_pool_keep_their_counts_apart(engine: Engine) {
    let parent =
        |pool: usize| pool.checked_sub(1).map(|it| format!("parent = 'p{it}'")).unwrap_or_default();
    let pools =
        (0..8).map(|it| format!("[[pool]]; name = 'p{it}'; rate = '100gbit'; {};", parent(it)));
    let rule =
        "[[rule]]; name = 'a'; direction = 'both'; per = 'all'; rate = '100gbit'; pool = 'p7'";
    let mut rig = rig(engine, &(String::from_iter(pools) + rule));
    for egress in [false, engine == Engine::Tc].repeat(BATCH as usize / 5) {
        rig.egress = egress;
        rig.offer(&Frame::default(), 5, 0);
    }
    let sides = (0..8).map(|pool| Side::BOTH.map(|side| &rig.view.pool_state(pool, side).bucket));
    let passed = sides.map(|sides| sides.map(|it| rig.view.passed(it).packets).iter().sum::<u64>());
    assert_eq!(Vec::from_iter(passed), [rig.counters("a").passed.packets; 8]);
}

fn a_quota_that_is_never_spent_changes_no_verdict(engine: Engine) {
    let verdicts = |quota: &str| {
        let mut rig = rig(
            engine,
            &format!(
                "[[pool]]; name = 'root'; rate = '300pps'
                 [[pool]]; name = 'p'; rate = '200pps'; parent = 'root'
                 [[rule]]; name = 'a'; dport = 1; per = 'src'; rate = '150pps'; pool = 'p'; {quota}
                 [[rule]]; name = 'b'; dport = 2; per = 'src'; pool = 'root'; {quota}
                 [[rule]]; name = 'c'; per = 'src'; pool = 'p'; priority = 90; {quota}"
            ),
        );
        let random = &mut Rng::with_seed(2);
        let gaps = [60 * MS, 2 * MS, 60 * MS, 4 * MS].into_iter().flat_map(|gap| [gap; 400]);
        Vec::from_iter(gaps.map(|gap| {
            let frame = Frame::from_source(random.u32(..3) / 2).to_port(random.u16(1..4));
            rig.offer(&frame, 1, random.u64(..gap))
        }))
    };
    let fast = verdicts("");
    assert!(fast.contains(&0) && !fast[..400].contains(&0));
    assert_eq!(fast, verdicts("quota = '1TB/day'"));
}

/// The core starts each packet with a new job, and so knows of no precedent.
fn a_precedent_changes_no_verdict(engine: Engine) {
    let policy = "[[pool]]\nname = 'top'\nrate = '8mbit'
        [[pool]]\nname = 'low'\nparent = 'top'\nrate = '6mbit'
        [[rule]]\nname = 'a'\ndport = 1\nper = 'src'\npool = 'low'
        [[rule]]\nname = 'b'\ndport = 2\nper = 'all'\npool = 'low'\nmin_rate = '1mbit'
        [[rule]]\nname = 'c'\nper = 'src'\npool = 'top'\nweight = 3";
    let [ours, expected] = [engine, Engine::Core].map(|engine| {
        let (mut rig, mut random) = (Rig::new(engine, policy), fastrand::Rng::with_seed(5));
        let mut verdicts = Vec::new();
        for _ in 0..800 {
            rig.ns += 10_000_000;
            for _ in 0..64 {
                let frame = Frame::from_source(random.u32(..20).min(random.u32(..20)));
                let port = random.choice([1, 1, 1, 1, 2, 3]).unwrap();
                verdicts
                    .push(rig.passes(&frame.to_port(port).sized(random.usize(60..1500)).bytes()));
            }
        }
        verdicts
    });
    assert!(expected.iter().filter(|it| !**it).count() > expected.len() / 2);
    assert_eq!(ours.iter().zip(expected).position(|(ours, expected)| *ours != expected), None);
}
