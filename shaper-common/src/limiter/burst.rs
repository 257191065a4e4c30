//! Keeps a deep bucket from flooding the link behind it, for senders whose window is out of reach.
//!
//! **Problem.** A bucket has to be deep for a sender to make up for a loss. But an idle one lets its
//! whole depth through at any speed, and that then waits at a link which is only a little faster.
//!
//! **Approach.** What waits there is the level's quick rise, not the level. So a *floor* follows the
//! level down at once, and up at a 16th of the rate. While the level is well above that floor,
//! the flow that sends most loses single packets. If it is the only one and takes no notice, it loses
//! all that would lift the level further. A burst that is over within milliseconds passes whole, since a
//! loss would slow nobody down.
//!
//! **Limits.** Several flows that take no notice fill the bucket as they would any other. They have
//! to, since fair shares and priorities go by its level.

use super::fair::{part, times};
use crate::abi::{
    bucket::Burst,
    time::{TICKS_PER_MS, Ticks},
    word::Word,
};

/// How far the level may rise above the floor. Up to half of that, there is nothing to look at.
const RISE: Ticks = 12 * TICKS_PER_MS;
/// How far it may rise for a sender that takes no notice of single losses.
pub const HIGHEST_RISE: Ticks = 5 * RISE / 2;
pub const ONSET: Ticks = RISE / 2;
/// In a bucket where a full frame lasts longer, the rises grow with the frame. A few frames are no flood.
const LONGEST_FRAME: Ticks = TICKS_PER_MS;

/// The units of a [`Burst`], as shifts of ticks: about a millisecond, and a 32nd of that.
const STEP: u32 = 24;
const FLOOR: u32 = 19;
const FLOOR_PER_STEP: u64 = 2;
/// In steps: for how long a burst passes whole, and the most that one gap in it counts for.
const GRACE: u8 = 16;
const LONGEST_GAP: u16 = 4;
const SIGNAL_INTERVAL: u8 = 25;
/// In steps: the time of a CPU's batch can be one of the kernel's ticks old.
const LONGEST_LAG: u16 = 16;
/// A flow stands out with this lead in a majority vote, in which each step has one ballot.
const LEAD: u8 = 3;
/// It has this lead only if no other flow has sent for as many steps.
const ALONE: u8 = 16;

/// Tells whether a packet that finds the bucket at `level` is one too many. With no `flow`, the
/// caller knows better whose packets those are. Races cost a ballot or a loss.
pub fn is_excess(state: &Word, flow: Option<u16>, level: Ticks, frame: Ticks, now: Ticks) -> bool {
    let level =
        if frame > LONGEST_FRAME { times(level, part(LONGEST_FRAME, frame)) } else { level };
    let mut burst: Burst = bytemuck::cast(state.get());
    let steps = ((now >> STEP) as u16).wrapping_sub(burst.at);
    // Another CPU may have read its clock later than ours.
    let is_new_step = (1..u16::MAX - LONGEST_LAG).contains(&steps);
    if is_new_step {
        burst.follow(level, steps);
        flow.inspect(|flow| burst.vote(*flow));
    }
    let is_other = flow.is_some_and(|flow| flow != burst.flow);
    let was_alone = burst.lead > LEAD + 1;
    if is_other {
        burst.lead = burst.lead.min(LEAD + 1);
    }
    let lead = flow.map_or(LEAD, |_| if is_other { 0 } else { burst.lead });
    let rise = if burst.lasted >= GRACE { level.saturating_sub(burst.floor()) } else { 0 };
    // One loss is all that a sender needs to slow down. Many would make it wait for a timer.
    let is_signal =
        is_new_step && lead >= LEAD && rise > RISE && burst.lasted >= GRACE + SIGNAL_INTERVAL;
    if is_signal {
        burst.lasted = GRACE;
    }
    if is_new_step || (is_other && was_alone) {
        state.set(bytemuck::cast(burst));
    }
    is_signal || (lead >= ALONE && rise > HIGHEST_RISE)
}

impl Burst {
    fn floor(self) -> Ticks {
        Ticks::from(self.floor) << FLOOR
    }

    fn follow(&mut self, level: Ticks, steps: u16) {
        let mut floor = level.min(self.floor() + ((u64::from(steps) * FLOOR_PER_STEP) << FLOOR));
        let lasted = self.lasted.saturating_add(steps.min(LONGEST_GAP) as u8);
        self.lasted = if level < floor + ONSET {
            0
        } else if self.lasted < GRACE && lasted >= GRACE {
            // What has passed is not held against the packets that follow.
            floor = floor.max(level.saturating_sub(RISE * 3 / 4));
            GRACE + SIGNAL_INTERVAL
        } else {
            lasted
        };
        (self.at, self.floor) =
            (self.at.wrapping_add(steps), (floor >> FLOOR).min(u16::MAX.into()) as u16);
    }

    fn vote(&mut self, flow: u16) {
        match self.lead {
            lead if flow == self.flow => self.lead = lead.min(ALONE - 1) + 1,
            0 | 1 => (self.flow, self.lead) = (flow, 1),
            lead => self.lead = lead.min(LEAD + 1) - 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_whose_time_is_a_tick_old_does_not_lift_the_curb() {
        let state = Word::default();
        for ms in 0..100 {
            let (level, now) = (2 * ms * TICKS_PER_MS, (1000 + ms) * TICKS_PER_MS);
            for now in [now, now - 10 * TICKS_PER_MS] {
                assert!(is_excess(&state, Some(1), level, 1, now) || ms < 50, "at {ms} ms");
            }
        }
    }
}
