//! The CPU time that a run takes.

use std::{collections::HashSet, fs, ops::Range, thread::available_parallelism};

use aya::programs::loaded_programs;
use shaper_lab::shaper::Shaper;

use super::load::Clock;

/// In CPUs: 0.5 is half of one.
pub struct Usage {
    /// With all else that runs there.
    pub machine: f64,
    /// shaper's programs in the kernel. It is zero unless the kernel has been asked to time them.
    pub programs: f64,
}

impl Usage {
    pub fn during(span: Range<f64>, clock: Clock, shaper: Option<&Shaper>) -> Self {
        let ids = shaper.map(program_ids).unwrap_or_default();
        let [start, end] = [span.start, span.end].map(|time| {
            clock.sleep_until(time);
            (clock.now(), idle_seconds(), run_seconds(&ids))
        });
        let seconds = end.0 - start.0;
        Self {
            machine: cpus() - (end.1 - start.1) / seconds,
            programs: (end.2 - start.2) / seconds,
        }
    }

    pub fn busy_percent(&self) -> f64 {
        100.0 * self.machine / cpus()
    }
}

pub fn cpus() -> f64 {
    available_parallelism().unwrap().get() as f64
}

/// Of all CPUs. The kernel measures this, while it only samples most kinds of work.
pub fn idle_seconds() -> f64 {
    const IDLE_AND_IOWAIT: Range<usize> = 4..6;
    const TICKS_A_SECOND: f64 = 100.0;
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let words = Vec::from_iter(stat.split_whitespace().take(IDLE_AND_IOWAIT.end));
    words[IDLE_AND_IOWAIT].iter().map(|it| it.parse::<f64>().unwrap()).sum::<f64>() / TICKS_A_SECOND
}

/// Those that the daemon has open.
fn program_ids(shaper: &Shaper) -> HashSet<u32> {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", shaper.pid())).unwrap();
    let text = String::from_iter(files.flatten().flat_map(|it| fs::read_to_string(it.path())));
    text.lines().filter_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok()).collect()
}

fn run_seconds(ids: &HashSet<u32>) -> f64 {
    let programs = loaded_programs().flatten().filter(|it| ids.contains(&it.id()));
    programs.map(|it| it.run_time().as_secs_f64()).sum()
}
