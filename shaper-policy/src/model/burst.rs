//! A higher rate that a subscriber has for a while, and earns back below its own.

use shaper_common::abi::{
    bucket::Limits,
    side::Side,
    time::{TICKS_PER_SECOND, Ticks},
};

use super::action::{ActionConfig, BucketSize};
use crate::syntax::{
    fields::Fields,
    problems::{Fault, fault},
    quantity::{Time, Unit},
    sides::Written,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Burst {
    pub size: BucketSize,
    pub limits: Limits,
    /// The size of its [credit](shaper_common::limiter::credit): how long an idle line takes to earn it.
    pub credit: Ticks,
}

impl Burst {
    /// A side whose own rate is as high has none, as during a boost. `at` gives the `usual` config at other rates.
    pub fn of_both_sides(
        fields: &Fields,
        usual: &ActionConfig,
        at: impl FnOnce([Written; 2]) -> Result<ActionConfig, Fault>,
    ) -> Result<[Option<Self>; 2], Fault> {
        let written =
            [("burst_download", fields.burst_download), ("burst_upload", fields.burst_upload)];
        let Some((key, _)) = written.iter().find(|it| it.1.is_some()) else { return Ok([None; 2]) };
        let Some(sizes) = usual.buckets else {
            if usual.action.limits() {
                fault!(key, "`{key}` needs a rate to go back to: give `download` and `upload`");
            }
            return Ok([None; 2]);
        };
        let peak =
            at(Side::BOTH
                .map(|side| (written[side].0, written[side].1.or(Some(sizes[side].rate)))))?;
        let [first, second] = Side::BOTH.map(|side| {
            let (size, limits) = peak.sizes(side).next().expect("it has rates");
            let credit = credit(fields, written[side].0, sizes[side], size)?;
            Ok(credit.map(|credit| Self { size, limits, credit }))
        });
        Ok([first?, second?])
    }
}

fn credit(
    fields: &Fields,
    key: &'static str,
    usual: BucketSize,
    peak: BucketSize,
) -> Result<Option<Ticks>, Fault> {
    let (usual, peak) = (usual.rate, peak.rate);
    if peak.unit != usual.unit {
        fault!(key, "{key} {peak} is not in the unit of its rate, {usual}");
    }
    if let Some(amount) =
        fields.burst_amount.filter(|it| it.in_packets != (usual.unit == Unit::Packets))
    {
        fault!("burst_amount", "burst_amount {amount} does not fit a rate of {usual}");
    }
    let by_amount = fields.burst_amount.map(|it| it.units as f64 / peak.per_second());
    let by_time = fields.burst_for.map(|it| it.0.as_secs_f64());
    let Some(lasts) = by_time.into_iter().chain(by_amount).reduce(f64::min) else {
        fault!(key, "a burst needs `burst_for` or `burst_amount`");
    };
    let seconds = lasts * (peak.per_second() / usual.per_second() - 1.0);
    let seconds = seconds.min(Time::LONGEST.as_secs_f64());
    Ok(peak.exceeds(usual).then_some((seconds * TICKS_PER_SECOND as f64) as Ticks))
}
