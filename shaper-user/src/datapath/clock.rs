//! The time as the programs read it.

use shaper_common::abi::time::{Ticks, ticks_in};

use crate::{host, policy::model::calendar::Moment};

pub fn now() -> Ticks {
    ticks_in(host::uptime())
}

pub fn moment() -> Moment {
    Moment { ticks: now(), wall: jiff::Timestamp::now() }
}
