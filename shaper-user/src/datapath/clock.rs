//! The time as the programs read it.

use shaper_common::abi::time::{TICKS_PER_NS, Ticks};

use crate::{host, policy::model::calendar::Moment};

pub fn now() -> Ticks {
    host::uptime().as_nanos() as u64 * TICKS_PER_NS
}

pub fn moment() -> Moment {
    Moment { ticks: now(), wall: jiff::Timestamp::now() }
}
