//! A time on the kernel's clock, saved so that it means the same after a reboot.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use jiff::Timestamp;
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

pub fn this_boot() -> Result<u64> {
    Ok(xxhash_rust::xxh3::xxh3_64(host::boot_id()?.as_bytes()))
}

impl Deadline {
    /// `Ticks::MAX` never comes.
    pub fn new(at: Ticks, boot: u64, now: Moment) -> Self {
        Self { at, boot, saved_at: now.ticks, saved_at_wall_ms: ms_of(now.wall) }
    }

    /// For one that is `due` at a time of the wall clock, even if that clock is wrong just `now`.
    pub fn with_due(at: Ticks, due: Timestamp, boot: u64, now: Ticks) -> Self {
        let left_ms = at.saturating_sub(now) / TICKS_PER_MS;
        Self { at, boot, saved_at: now, saved_at_wall_ms: ms_of(due).saturating_sub(left_ms) }
    }

    pub fn due(&self) -> Result<Timestamp> {
        let wall = Timestamp::from_millisecond(self.saved_at_wall_ms.try_into()?)?;
        Ok(Moment { ticks: self.saved_at, wall }.wall_at(self.at))
    }

    /// After a reboot only the wall clock tells how long ago it was saved. One that has been set
    /// back is not believed.
    pub fn ticks(&self, boot: u64, now: Moment) -> Ticks {
        if self.boot == boot || self.at == Ticks::MAX {
            return self.at;
        }
        let since =
            ms_of(now.wall).saturating_sub(self.saved_at_wall_ms).saturating_mul(TICKS_PER_MS);
        now.ticks + self.at.saturating_sub(self.saved_at).saturating_sub(since)
    }
}

fn ms_of(wall: Timestamp) -> u64 {
    wall.as_millisecond().max(0) as u64
}

#[cfg(test)]
mod tests {
    use shaper_common::abi::time::TICKS_PER_SECOND;

    use super::*;

    #[test]
    fn a_period_goes_on_after_a_reboot_whatever_the_wall_clock_says() {
        let at = |seconds: u64, wall| Moment {
            ticks: seconds * TICKS_PER_SECOND,
            wall: Timestamp::from_second(wall).unwrap(),
        };
        let deadline = Deadline::new(1060 * TICKS_PER_SECOND, 1, at(1000, 5000));
        let end = |boot, wall| deadline.ticks(boot, at(0, wall)) / TICKS_PER_SECOND;
        assert_eq!([end(2, 5010), end(2, 5060), end(2, 0), end(1, 9999)], [50, 0, 60, 1060]);
        assert_eq!(Deadline::new(Ticks::MAX, 1, at(1000, 5000)).ticks(2, at(9, 6000)), Ticks::MAX);

        let due = Timestamp::from_second(1_800_000_000).unwrap();
        let deadline = Deadline::with_due(60 * TICKS_PER_SECOND, due, 1, 0);
        assert_eq!(deadline.due().unwrap(), due);
        assert_eq!(deadline.ticks(2, at(0, due.as_second() - 9)), 9 * TICKS_PER_SECOND);
    }
}
