//! What holds of the loaded programs as such.

use std::sync::Arc;

use shaper_common::abi::compiled_policy::Header;
use shaper_datapath::{
    Options,
    bpf::{pinned::Pinned, programs::Programs},
};
use shaper_engine::simulate::{Simulation, offline_view};
use shaper_lab::{capture, frame::Frame};
use shaper_policy::{compile::Dimensions, fixtures::policy, model::limits::MAX_RULES};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use super::rig::{Engine, Rig};

/// Each stage is verified once, on a stack frame beside those of the others. So twice the
/// stages take less than twice these instructions, and no more stack.
#[test]
#[ignore = "needs root"]
fn the_verifier_has_half_its_budget_left() {
    const BUDGET: u32 = 1_000_000;
    // A refusal comes with the verifier's log.
    let log = tracing_subscriber::fmt::layer().with_test_writer();
    tracing_subscriber::registry()
        .with(log)
        .with(Targets::new().with_target("shaper", Level::DEBUG))
        .try_init()
        .ok();
    let options = Options { diagnose: true, test_clock: true };
    let mut programs =
        Programs::new(Dimensions::new(1024, 2), &Pinned::default(), options).unwrap();
    let mut counts = vec![programs.divert().unwrap().info()];
    for needs in [0, Header::STAGED, Header::METADATA] {
        programs.needs = needs;
        counts.push(programs.xdp().unwrap().info());
        for (egress, bare) in [(false, false), (false, true), (true, false), (true, true)] {
            counts.push(programs.tc(egress, bare).unwrap().info());
        }
    }
    let counts = Vec::from_iter(
        counts.into_iter().map(|info| info.unwrap().verified_instruction_count().unwrap()),
    );
    println!("verified instructions: {counts:?}");
    assert!(counts.iter().all(|count| *count < BUDGET / 2), "{counts:?}");
}

#[test]
#[ignore = "needs root"]
fn the_last_rule_of_the_fullest_policy_is_found() {
    let rule = |port| format!("[[rule]]\nname = 'r{port}'\ndport = {port}\naction = 'drop'\n");
    let mut rig = Rig::new(Engine::Xdp, &(1..=MAX_RULES).map(rule).collect::<String>());
    assert!(!rig.passes(&Frame::default().to_port(MAX_RULES as u16).bytes()));
    assert!(rig.passes(&Frame::default().to_port(MAX_RULES as u16 + 1).bytes()));
    assert_eq!(rig.counters(&format!("r{MAX_RULES}")).dropped.packets, 1);
}

#[test]
#[ignore = "needs root"]
fn simulate_agrees_packet_for_packet() {
    let rules = "[[rule]]\nname = 'dns'\ndport = 53\nper = 'src'\nrate = '70pps'
                 [[rule]]\nname = 'rest'\nper = 'all'\nrate = '3.3mbit'\ncapacity = '9kB'";
    let (mut random, mut ns) = (fastrand::Rng::with_seed(7), 0);
    let packets = Vec::from_iter((0..3000).map(|_| {
        ns += random.u64(..1_000_000);
        let frame = Frame::from_source(random.u32(..8))
            .to_port(random.u16(53..55))
            .sized(random.usize(60..1500));
        (ns, frame.bytes())
    }));
    let view = offline_view(Arc::new(policy(rules)), None, Default::default()).unwrap();
    let (file, mut simulated) =
        (capture::pcap(capture::ETHERNET, 128, packets.clone()), Vec::new());
    Simulation::new(&view, &[])
        .replay_with(file.as_slice(), |ruling| simulated.push(ruling.passes()))
        .unwrap();
    assert!(simulated.contains(&true) && simulated.contains(&false));

    for engine in [Engine::Xdp, Engine::Tc] {
        let mut rig = Rig::new(engine, rules);
        let verdicts = packets.iter().map(|(ns, bytes)| {
            rig.ns = *ns;
            rig.passes(bytes)
        });
        assert_eq!(Vec::from_iter(verdicts), simulated);
    }
}
