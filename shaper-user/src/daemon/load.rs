//! Tells pools that ask for it how loaded the host is. Each signal expires in the kernel, so a
//! daemon that dies cannot leave shedding on.

use std::{fs, time::Duration};

use shaper_common::abi::{
    state::{Cause, Signal},
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_engine::{clock, view::View};

use super::handle::Handle;

const PERIOD: Duration = Duration::from_millis(250);
const LIFETIME: Ticks = 2 * TICKS_PER_SECOND;
/// Load is followed up within a second and down over several, so that shedding does not flap.
const RISE: f64 = 0.4;
const FALL: f64 = 0.1;

#[derive(Default)]
struct Smoothed(f64);

impl Smoothed {
    fn follow(&mut self, sample: f64) -> f64 {
        self.0 += (sample - self.0) * if sample > self.0 { RISE } else { FALL };
        self.0
    }
}

pub async fn report(mut daemon: Handle) {
    let (mut cpu, mut flows, mut before) = (Smoothed::default(), Smoothed::default(), cpu_times());
    loop {
        daemon
            .wait_for_pool(|it| {
                it.fields.shed_on_cpu.is_some() || it.fields.shed_on_flows.is_some()
            })
            .await;
        tokio::time::sleep(PERIOD).await;
        let (view, now, times) = (daemon.snapshot().view.clone(), clock::now(), cpu_times());
        let [idle, all] = [0, 1].map(|index| times[index].saturating_sub(before[index]) as f64);
        let cpu = cpu.follow(if all > 0.0 { 100.0 * (1.0 - idle / all) } else { 0.0 });
        let flows = flows.follow(view.estimate_flows(now));
        before = times;
        signal(&view, cpu, flows, now + LIFETIME);
    }
}

fn signal(view: &View, cpu: f64, flows: f64, until: Ticks) {
    for (index, pool) in view.policy.pools.iter().enumerate() {
        let by_cpu = pool.fields.shed_on_cpu.map_or(0, |ramp| ramp.overload_at(cpu));
        let by_flows = pool.fields.shed_on_flows.map_or(0, |ramp| ramp.overload_at(flows));
        view.signal(index, Cause::Cpu, Signal::new(by_cpu, until));
        view.signal(index, Cause::Flows, Signal::new(by_flows, until));
    }
}

/// The idle time and the total time of all CPUs since boot.
fn cpu_times() -> [u64; 2] {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let times = Vec::from_iter(
        stat.split_whitespace().skip(1).take(8).filter_map(|time| time.parse::<u64>().ok()),
    );
    [times.iter().skip(3).take(2).sum(), times.iter().sum()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_that_flaps_gives_a_steady_signal() {
        let mut load = Smoothed::default();
        let followed = Vec::from_iter(
            (0..60).map(|step| load.follow(if step % 2 == 0 { 100.0 } else { 50.0 })),
        );
        assert!(followed[20..].iter().all(|value| (87.0..94.0).contains(value)), "{followed:?}");
    }
}
