//! Keeps calendar periods on the calendar when the wall clock is set.
//!
//! The kernel knows only its steady clock, so the compiler turns the calendar into ticks. A step of
//! the wall clock makes those wrong, in the compiled policy and in each running period. So the
//! policy is compiled again, and then each period gets a new end.

use jiff::{SignedDuration, Timestamp};
use shaper_common::abi::{
    quota::Allowance,
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_engine::view::View;
use shaper_policy::model::calendar::Moment;

const SMALLEST_STEP: SignedDuration = SignedDuration::from_secs(1);
/// The compiled policy knows the ends of only so many periods.
const OLDEST: Ticks = 600 * TICKS_PER_SECOND;
/// A clock that is set back to just before midnight must not grant an allowance for those seconds.
const SHORTEST_PERIOD: Ticks = 60 * TICKS_PER_SECOND;

pub fn is_stale(view: &View, now: Moment) -> bool {
    let is_old = now.ticks > view.compiled_at.ticks + OLDEST;
    (is_old || has_stepped(view.compiled_at, now)) && view.policy.has_quotas()
}

pub fn has_stepped(earlier: Moment, later: Moment) -> bool {
    later.step_since(earlier) > SMALLEST_STEP
}

/// The end of a running period that was `due` when it began. Zero ends it, and leaves no trace that
/// could move the end of the next.
pub fn end_of_running(allowance: &Allowance, due: Timestamp, now: Moment) -> Ticks {
    let next = allowance.next_end(now.ticks, 0);
    if due <= now.wall {
        0
    } else if is_imminent(next, now) && due > now.wall_at(next) + SMALLEST_STEP {
        allowance.next_end(next, 0)
    } else {
        next
    }
}

/// The same for one that is over. The kernel keeps the next end well away from its `end`.
pub fn end_of_finished(allowance: &Allowance, end: Ticks, now: Moment) -> Ticks {
    if is_imminent(allowance.next_end(now.ticks, 0), now) { end } else { 0 }
}

fn is_imminent(end: Ticks, now: Moment) -> bool {
    end < now.ticks + SHORTEST_PERIOD
}
