//! A rate that follows its link: how low it may go, and whom it may ping.

use std::net::IpAddr;

use shaper_common::abi::side::Side;

use super::{pool::PoolFields, scope::Scope};
use crate::syntax::{
    adapt::{Address, Floor},
    fields::{Fields, is_on},
    problems::{Fault, fault},
    quantity::{Rate, Unit},
    values::{List, Switch},
};

const DEFAULT_FLOOR: Floor = Floor::Percent(20);
/// The kernel multiplies a packet's cost by less than 256.
const LOWEST_PART: f64 = 0.01;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adaptation {
    pub ceilings: [Rate; 2],
    floor: Floor,
    pub pinged: Vec<IpAddr>,
}

impl Adaptation {
    pub fn of_rule(fields: &Fields, scope: &Scope) -> Result<Option<Self>, Fault> {
        let rates = fields.rate.filter(|_| fields.action.unwrap_or_default().limits());
        let rates = rates.map(|rate| [rate, fields.egress_rate.unwrap_or(rate)]);
        if is_on(fields.adapt) {
            if !scope.parts.is_empty() {
                let advice = "write per = \"all\", or put the rule into a pool that adapts";
                fault!("adapt", "`adapt` needs one bucket for all: {advice}");
            }
            if fields.measure == Some(Switch(false)) {
                fault!("adapt", "`adapt` goes by round trips: unset `measure`");
            }
        }
        Self::new(fields.adapt, fields.adapt_floor, fields.adapt_ping.as_ref(), rates)
    }

    pub fn of_pool(fields: &PoolFields, rates: Option<[Rate; 2]>) -> Result<Option<Self>, Fault> {
        if is_on(fields.adapt) && is_on(fields.shared) {
            fault!("adapt", "a pool that a fleet shares is no link: unset `adapt` or `shared`");
        }
        Self::new(fields.adapt, fields.adapt_floor, fields.adapt_ping.as_ref(), rates)
    }

    fn new(
        adapt: Option<Switch>,
        floor: Option<Floor>,
        pinged: Option<&List<Address>>,
        rates: Option<[Rate; 2]>,
    ) -> Result<Option<Self>, Fault> {
        // `adapt = false` keeps its settings for later.
        let mut settings =
            [floor.and(Some("adapt_floor")), pinged.and(Some("adapt_ping"))].into_iter();
        if let (None, Some(key)) = (adapt, settings.find_map(|key| key)) {
            fault!(key, "`{key}` needs `adapt`");
        }
        if !is_on(adapt) {
            return Ok(None);
        }
        let Some(ceilings) = rates.filter(|it| it.iter().all(|it| it.unit == Unit::Bits)) else {
            fault!("adapt", "`adapt` needs a rate in bits or bytes, as the most that the link has");
        };
        let pinged = pinged.iter().flat_map(|it| &it.0).map(|it| it.0).collect();
        let adaptation = Self { ceilings, floor: floor.unwrap_or(DEFAULT_FLOOR), pinged };
        if let Floor::Rate(floor) = adaptation.floor {
            let highest = ceilings.map(Rate::per_second).into_iter().fold(0.0, f64::max);
            if floor.unit != Unit::Bits || floor.per_second() > highest {
                fault!("adapt_floor", "adapt_floor {floor} has to be a part of the rate: lower it");
            }
        }
        Ok(Some(adaptation))
    }

    /// In bytes a second. A side whose rate is below a floor that is written as a rate stays as it is.
    pub fn floor(&self, side: Side) -> f64 {
        let ceiling = self.ceilings[side].per_second();
        match self.floor {
            Floor::Percent(percent) => ceiling * f64::from(percent) / 100.0,
            Floor::Rate(rate) => rate.per_second().clamp(ceiling * LOWEST_PART, ceiling),
        }
    }
}
