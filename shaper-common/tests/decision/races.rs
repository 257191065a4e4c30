//! Two CPUs run the loaded bytecode in step, so that they meet the same words in the same instant.

use std::{
    hint::spin_loop,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    thread,
};

use aya::{
    maps::{Array, Map},
    programs::{TestRun, TestRunOptions},
};
use shaper_lab::traffic::pin_to_cpu;

use super::rig::Rig;

mod connections;
mod floods;
mod native;

/// How many meetings a thread has come to. One that has ended, even by a panic, holds nobody up.
struct Pace<'a> {
    own: &'a AtomicU32,
    other: &'a AtomicU32,
}

impl Pace<'_> {
    /// It spins, since threads that sleep wake too far apart.
    fn meet(&self) {
        let meeting = self.own.fetch_add(1, SeqCst) + 1;
        while self.other.load(SeqCst) < meeting {
            spin_loop();
        }
    }
}

impl Drop for Pace<'_> {
    fn drop(&mut self) {
        self.own.store(u32::MAX, SeqCst);
    }
}

/// In each round, both CPUs offer `frame(round, cpu)` at `ns(round)`. Gives how many passed in each.
fn race(
    rig: &mut Rig,
    rounds: u32,
    ns: impl Fn(u64) -> u64 + Sync,
    frame: impl Fn(u32, usize) -> Vec<u8> + Sync,
) -> Vec<u64> {
    const XDP_PASS: u32 = 2;
    static BOTH_CPUS: Mutex<()> = Mutex::new(());
    let programs = &mut rig.datapath.as_mut().unwrap().programs;
    let clock = Array::try_from(Map::Array(programs.share_map("CLOCK_NS").unwrap())).unwrap();
    let (program, meetings) = (&*programs.xdp().unwrap(), [0, 0].map(AtomicU32::new));
    let run = |cpu: usize, mut clock: Option<Array<_, u64>>| {
        let pace = Pace { own: &meetings[cpu], other: &meetings[1 - cpu] };
        pin_to_cpu(cpu);
        Vec::from_iter((0..rounds).map(|round| {
            let frame = frame(round, cpu);
            let options = TestRunOptions { data_in: Some(&frame), ..TestRunOptions::default() };
            pace.meet();
            clock.iter_mut().for_each(|clock| clock.set(0, ns(round.into()), 0).unwrap());
            pace.meet();
            u64::from(program.test_run(options).unwrap().return_value == XDP_PASS)
        }))
    };
    let _alone = BOTH_CPUS.lock();
    let [first, second] = thread::scope(|scope| {
        [scope.spawn(|| run(0, Some(clock))), scope.spawn(|| run(1, None))]
            .map(|thread| thread.join().unwrap())
    });
    rig.ns = ns(u64::from(rounds) - 1);
    first.iter().zip(second).map(|(first, second)| first + second).collect()
}
