//! What holds of the loaded programs as such.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    process::Command,
    sync::Arc,
    time::Instant,
};

use aya::programs::ProgramInfo;
use shaper_common::{
    abi::side::Direction::{Egress, Ingress},
    features::Features,
};
use shaper_datapath::{
    Options,
    bpf::{pinned::Pinned, programs::Programs},
};
use shaper_engine::simulate::{Simulation, offline_view};
use shaper_lab::{capture, frame::Frame, net::stdout_of};
use shaper_policy::{compile::Dimensions, fixtures::policy, model::limits::MAX_RULES};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use super::rig::{Engine, Rig};

/// The deepest chain of calls in a loaded program, in bytes of stack as Linux 6.1 rounds them.
fn stack_depth(program: &ProgramInfo) -> i64 {
    let dump = ["prog", "dump", "xlated", "id", &program.id().to_string(), "opcodes"];
    let dump = stdout_of(Command::new("bpftool").args(dump).output().unwrap());
    // A function starts with its name, and each instruction is followed by its bytes.
    let lines = Vec::from_iter(dump.lines().filter(|line| !line.starts_with(';')));
    let (mut code, mut starts) = (Vec::new(), Vec::new());
    for lines in lines.windows(3) {
        let Some((at, text)) = lines[1].trim_start().split_once(": (") else { continue };
        let Ok(at) = at.parse::<i64>() else { continue };
        starts.extend(lines[0].ends_with("):").then_some(at));
        code.push((at, &text[4..], lines[2]));
    }
    let number_after = |text: &str, start: &str| {
        let rest = text.split_once(start)?.1;
        rest[..rest.find([')', '#', ']']).unwrap_or(rest.len())].parse::<i64>().ok()
    };
    let callee = |&(at, text, bytes): &(i64, &str, &str)| {
        // The dump has only 16 bits for the distance. Older kernels cut a longer one. Newer ones
        // give 0 for it, but have the function's number right.
        match number_after(text, "call pc").or(number_after(text, "subprog["))? {
            0 => Some(starts[usize::from_str_radix(bytes.split_whitespace().nth(4)?, 16).unwrap()]),
            distance => Some((at + 1 + distance).rem_euclid(1 << 16)),
        }
    };
    let mut functions = BTreeMap::<i64, (i64, Vec<i64>)>::new();
    for (line, next) in code.iter().zip(&code[1..]) {
        let start = starts.iter().rfind(|start| **start <= line.0).unwrap();
        let (frame, callees) = functions.entry(*start).or_default();
        // An address on the stack is either used at once, or worked out in two instructions.
        let taken =
            line.1.strip_suffix("= r10").and_then(|to| number_after(next.1, &format!("{to}+= -")));
        *frame = number_after(line.1, "(r10 -").or(taken).unwrap_or(0).max(*frame);
        callees.extend(callee(line));
    }
    fn depth(functions: &BTreeMap<i64, (i64, Vec<i64>)>, start: i64) -> i64 {
        let (frame, callees) = &functions[&start];
        let below = callees.iter().map(|callee| depth(functions, *callee)).max();
        (frame.max(&1) + 31) / 32 * 32 + below.unwrap_or(0)
    }
    depth(&functions, 0)
}

/// Prints what each program costs the verifier of this kernel.
#[test]
#[ignore = "needs root"]
fn half_of_the_verifiers_budget_and_a_quarter_of_the_stack_are_left() {
    const BUDGET: u32 = 1_000_000;
    const STACK: i64 = 512;
    type Load = fn(&mut Programs) -> ProgramInfo;
    // A refusal comes with the verifier's log.
    let log = tracing_subscriber::fmt::layer().with_test_writer();
    tracing_subscriber::registry()
        .with(log)
        .with(Targets::new().with_target("shaper", Level::DEBUG))
        .try_init()
        .ok();
    let mut programs =
        Programs::new(Dimensions::new(1024, 2), &Pinned::default(), Options::default()).unwrap();
    let loads: [(&str, Load); 9] = [
        ("xdp", |it| it.xdp().unwrap().info().unwrap()),
        ("bypass", |it| it.bypass().unwrap().info().unwrap()),
        ("in", |it| it.tc(Ingress, false).unwrap().info().unwrap()),
        ("out", |it| it.tc(Egress, false).unwrap().info().unwrap()),
        ("in, bare", |it| it.tc(Ingress, true).unwrap().info().unwrap()),
        ("out, bare", |it| it.tc(Egress, true).unwrap().info().unwrap()),
        ("follow", |it| it.follower(Egress, false).unwrap().info().unwrap()),
        ("follow, bare", |it| it.follower(Egress, true).unwrap().info().unwrap()),
        ("divert", |it| it.divert().unwrap().info().unwrap()),
    ];
    let all = Features::OF_POLICIES | Features::DIAGNOSTICS | Features::TEST_CLOCK;
    let sets =
        [("none", Features::ALWAYS), ("shares", Features::POOL | Features::FAIR), ("all", all)];
    let mut table = "\nfeatures program    instructions verified     ms stack\n".to_owned();
    let (mut fits, mut sizes) = (true, Vec::new());
    for (set, features) in sets {
        programs.fit(features).unwrap();
        for (name, load) in loads {
            let start = Instant::now();
            let info = load(&mut programs);
            let (ms, stack) = (start.elapsed().as_millis(), stack_depth(&info));
            let size = info.size_translated().unwrap() / 8;
            let verified = info.verified_instruction_count().unwrap();
            table += &format!("{set:8} {name:10} {size:12} {verified:8} {ms:6} {stack:5}\n");
            fits &= verified < BUDGET / 2 && stack <= STACK * 3 / 4;
            sizes.extend((name == "xdp").then_some(size));
        }
    }
    // Past the capture, so that a run that passes shows it too.
    io::stdout().write_all(table.as_bytes()).unwrap();
    assert!(fits, "a program is too near a limit");
    assert!(sizes.is_sorted_by(|a, b| a < b), "unused features are still in the program");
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
