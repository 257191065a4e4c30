//! The kernel's own clocks. A process in a time namespace reads them with an offset, and eBPF
//! programs read them without.

use std::{fs, io, sync::LazyLock, time::Duration};

use nix::{
    sys::time::TimeSpec,
    time::{ClockId, clock_gettime},
};
use shaper_common::abi::time::{TICKS_PER_SECOND, Ticks, ticks_in};
use shaper_policy::model::calendar::Moment;

/// A process with several threads cannot change its time namespace, so this holds for good.
static OFFSETS: LazyLock<[TimeSpec; 2]> = LazyLock::new(|| {
    let offsets = match fs::read_to_string("/proc/self/timens_offsets") {
        // This kernel has no time namespaces.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return [TimeSpec::new(0, 0); 2],
        read => read.expect("a process can read its own time offsets"),
    };
    ["monotonic", "boottime"]
        .map(|clock| offset(&offsets, clock).expect("each clock has an offset"))
});

/// The clock of the buckets and of all deadlines. It is the same for every process until a reboot.
pub fn uptime() -> Duration {
    read(ClockId::CLOCK_MONOTONIC, OFFSETS[0])
}

/// How long [`uptime`] has stood still since boot.
pub fn time_suspended() -> Duration {
    read(ClockId::CLOCK_BOOTTIME, OFFSETS[1]).saturating_sub(uptime())
}

fn read(clock: ClockId, offset: TimeSpec) -> Duration {
    (clock_gettime(clock).expect("Linux has this clock") - offset).into()
}

fn offset(offsets: &str, clock: &str) -> Option<TimeSpec> {
    let mut words = offsets.lines().find_map(|line| line.strip_prefix(clock))?.split_whitespace();
    Some(TimeSpec::new(words.next()?.parse().ok()?, words.next()?.parse().ok()?))
}

/// [`uptime`] as the programs read it.
pub fn now() -> Ticks {
    ticks_in(uptime())
}

pub fn seconds(ticks: Ticks) -> f64 {
    ticks as f64 / TICKS_PER_SECOND as f64
}

pub fn moment() -> Moment {
    Moment { ticks: now(), wall: jiff::Timestamp::now() }
}
