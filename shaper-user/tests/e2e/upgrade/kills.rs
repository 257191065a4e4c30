//! strace kills the first start of this version at one system call after another.

use std::{
    collections::HashMap, fs, os::unix::process::ExitStatusExt, path::Path, process::Command,
};

use nix::sys::signal::{SIGKILL, SIGUSR2};
use shaper_lab::{net::Pair, shaper::Shaper, wait_until};

use super::{
    host::{Host, RUN, layouts},
    release,
};

/// With `?`, strace passes over those that an architecture lacks.
const CALLS: &str = "bpf,?mkdir,mkdirat,?rename,renameat,renameat2,?unlink,unlinkat,?rmdir";
const LASTING_BPF_COMMANDS: [&str; 4] = ["OBJ_PIN", "LINK_", "MAP_UPDATE", "MAP_DELETE"];
/// `EVERY_STEP=1` tries all.
const KILLS: usize = 10;

/// A system call whose effect outlasts the process.
struct Step {
    call: String,
    /// Among the calls of that name, from 1.
    number: usize,
    line: String,
}

fn traced(shaper: &Shaper, expression: &str) -> Command {
    let mut strace = shaper.tool("strace");
    // The daemon stays our own child.
    strace.args(["--daemonize", "-o", "trace", "-e", &format!("trace={CALLS}"), "-e", expression]);
    strace.arg(&shaper.program).arg("run").args(RUN.split(' '));
    strace
}

fn steps_of_an_upgrade(old: &Path) -> Vec<Step> {
    let pair = Pair::create();
    let mut host = Host::create(old, &pair, "xdp");
    host.upgrade(|shaper| {
        shaper.stop(SIGUSR2);
        shaper.start_command(traced(shaper, "signal=none"));
        wait_until("one layout is left", || layouts(shaper).len() == 1);
    });
    let (trace, mut counts) = (fs::read_to_string(host.shaper.path("trace")), HashMap::new());
    let step = |line: &str| {
        let (call, arguments) = line.split_once('(')?;
        let number = *counts.entry(call.to_owned()).and_modify(|it| *it += 1).or_insert(1);
        let command = arguments.trim_start_matches("BPF_");
        let lasts = call != "bpf" || LASTING_BPF_COMMANDS.iter().any(|it| command.starts_with(it));
        let step = Step { call: call.into(), number, line: line.into() };
        (lasts && !line.contains(" = -1 ")).then_some(step)
    };
    trace.unwrap().lines().filter_map(step).collect()
}

#[test]
#[ignore = "needs root"]
fn a_kill_at_any_step_loses_nothing_and_the_next_start_finishes() {
    kill_at_each_step(&release());
}

pub fn kill_at_each_step(old: &Path) {
    let steps = steps_of_an_upgrade(old);
    let swaps = |step: &Step| step.line.contains("BPF_LINK_UPDATE");
    assert!(steps.iter().any(swaps), "the trace lacks the swap of the programs");
    let stride = std::env::var_os("EVERY_STEP").map_or(steps.len().div_ceil(KILLS), |_| 1);
    for (index, step) in steps.iter().enumerate() {
        // Around a swap, old and new programs run side by side.
        if index % stride != 0 && !steps[index.saturating_sub(1)..=index].iter().any(swaps) {
            continue;
        }
        println!("step {index} of {}: {}", steps.len(), step.line);
        let pair = Pair::create();
        let mut host = Host::create(old, &pair, "xdp");
        host.upgrade(|shaper| {
            shaper.stop(SIGUSR2);
            let Step { call, number, .. } = step;
            shaper.spawn(traced(shaper, &format!("inject={call}:signal=KILL:when={number}")));
            assert_eq!(shaper.wait().signal(), Some(SIGKILL as i32));
            shaper.start(RUN);
        });
        host.assert_all_is_kept();
    }
}
