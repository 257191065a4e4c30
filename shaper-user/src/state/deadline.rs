//! A time on the kernel's clock, saved so that it means the same after a reboot.

use bytemuck::{Pod, Zeroable};
use shaper_common::abi::time::{TICKS_PER_MS, Ticks};
use shaper_datapath::host;
use shaper_policy::model::calendar::Moment;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Deadline {
    at: Ticks,
    /// A digest of the boot whose clock the ticks are on.
    boot: u64,
    saved_at: Ticks,
    saved_at_wall_ms: u64,
}

pub fn this_boot() -> anyhow::Result<u64> {
    Ok(xxhash_rust::xxh3::xxh3_64(host::boot_id()?.as_bytes()))
}

impl Deadline {
    /// `Ticks::MAX` never comes.
    pub fn new(at: Ticks, boot: u64, now: Moment) -> Self {
        Self { at, boot, saved_at: now.ticks, saved_at_wall_ms: wall_ms(now) }
    }

    /// After a reboot only the wall clock tells how long ago it was saved. One that has been set
    /// back is not believed.
    pub fn ticks(&self, boot: u64, now: Moment) -> Ticks {
        if self.boot == boot || self.at == Ticks::MAX {
            return self.at;
        }
        let since = wall_ms(now).saturating_sub(self.saved_at_wall_ms).saturating_mul(TICKS_PER_MS);
        now.ticks + self.at.saturating_sub(self.saved_at).saturating_sub(since)
    }
}

fn wall_ms(now: Moment) -> u64 {
    now.wall.as_millisecond().max(0) as u64
}

#[cfg(test)]
mod tests {
    use shaper_common::abi::time::TICKS_PER_SECOND;

    use super::*;

    #[test]
    fn a_period_goes_on_after_a_reboot_whatever_the_wall_clock_says() {
        let at = |seconds: u64, wall| Moment {
            ticks: seconds * TICKS_PER_SECOND,
            wall: jiff::Timestamp::from_second(wall).unwrap(),
        };
        let deadline = Deadline::new(1060 * TICKS_PER_SECOND, 1, at(1000, 5000));
        let end = |boot, wall| deadline.ticks(boot, at(0, wall)) / TICKS_PER_SECOND;
        assert_eq!([end(2, 5010), end(2, 5060), end(2, 0), end(1, 9999)], [50, 0, 60, 1060]);
        assert_eq!(Deadline::new(Ticks::MAX, 1, at(1000, 5000)).ticks(2, at(9, 6000)), Ticks::MAX);
    }
}
