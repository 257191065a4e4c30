//! What a rule or a subscriber does with its packets: its fields with defaults filled in, checked
//! against each other, and turned into the kernel's plans.

use std::{fmt, time::Duration};

use shaper_common::{
    bucket::{Limit, Limits, TICKS_PER_SECOND, Ticks},
    image::Plan,
    key::{Field, Mask},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    fields::{Fields, is_on},
    quantity::{Capacity, Rate, Time, Unit},
    ranges::{halves, prefix_mask},
    values::{Action, Per},
};

const DEFAULT_CAPACITY: Duration = Duration::from_millis(250);
const LEAST_DEFAULT_BYTES: u64 = 15_000;
const LEAST_DEFAULT_PACKETS: u64 = 10;

/// Why a field cannot stay as it is.
pub type Fault = (&'static str, String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Treatment {
    pub action: Action,
    pub observe: bool,
    pub scope: Scope,
    /// For ingress and egress, or download and upload. Only `police` has them.
    pub buckets: Option<[BucketSize; 2]>,
    pub plans: [Plan; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BucketSize {
    pub rate: Rate,
    /// In the rate's unit: bytes or packets.
    pub capacity: u64,
}

impl Treatment {
    pub fn of_rule(fields: &Fields) -> Result<Self, Fault> {
        let rates = [("rate", fields.rate), ("egress_rate", fields.egress_rate.or(fields.rate))];
        Self::new(fields, Scope::new(fields)?, rates, 0)
    }

    pub fn of_subscriber(fields: &Fields) -> Result<Self, Fault> {
        let rates = [("download", fields.download), ("upload", fields.upload)];
        Self::new(
            fields,
            Scope::ALL,
            rates.map(|(name, rate)| (name, rate.or(fields.rate))),
            Plan::SUBSCRIBER,
        )
    }

    fn new(
        fields: &Fields,
        scope: Scope,
        rates: [(&'static str, Option<Rate>); 2],
        flags: u64,
    ) -> Result<Self, Fault> {
        let action = fields.action.unwrap_or(Action::Police);
        let observe = is_on(fields.observe);
        let mut plan = Plan { flags, ..Plan::default() };
        plan.flags |= if observe { Plan::OBSERVE } else { 0 };
        plan.flags |= match action {
            Action::Police if scope.parts.is_empty() => Plan::POLICE,
            Action::Police => Plan::POLICE | Plan::PER_FLOW,
            Action::Drop => Plan::DROP,
            Action::Pass => 0,
        };
        if action != Action::Police {
            return Ok(Self { action, observe, scope, buckets: None, plans: [plan; 2] });
        }

        plan.scope = scope.mask();
        plan.scope_salt = xxh3_64(bytemuck::bytes_of(&plan.scope));
        let [first, second] = rates.map(|(name, rate)| {
            let missing = || (name, format!("needs `{name}`, or else `action` pass or drop"));
            let size = BucketSize::new(rate.ok_or_else(missing)?, fields.capacity)?;
            Ok((size, Plan { limits: limits(size, fields)?, ..plan }))
        });
        let (first, mut second) = (first?, second?);
        // Each direction has buckets of its own.
        second.1.scope_salt = !plan.scope_salt;
        Ok(Self {
            action,
            observe,
            scope,
            buckets: Some([first.0, second.0]),
            plans: [first.1, second.1],
        })
    }
}

fn limits(size: BucketSize, fields: &Fields) -> Result<Limits, Fault> {
    let mut limits = Limits {
        rate: size.limit(fields.overhead.map_or(0, |it| it.0 as u16)),
        ..Limits::default()
    };
    if let Some(ceiling) = fields.packet_rate {
        if ceiling.unit != Unit::Packets {
            return Err((
                "packet_rate",
                format!("packet_rate {ceiling} counts no packets: write one like 500pps"),
            ));
        }
        if size.rate.unit != Unit::Bits {
            return Err((
                "packet_rate",
                format!("rate {} counts packets already: unset packet_rate", size.rate),
            ));
        }
        let time = fields.capacity.filter(|capacity| matches!(capacity, Capacity::Time(_)));
        limits.ceiling = BucketSize::new(ceiling, time)?.limit(0);
    }
    // An observing bucket's level says nothing about what an enforcing one has let through.
    let fingerprint = xxh3_64(bytemuck::bytes_of(&limits)) as u32;
    limits.revision = fingerprint.wrapping_add(is_on(fields.observe).into());
    Ok(limits)
}

impl BucketSize {
    fn new(rate: Rate, capacity: Option<Capacity>) -> Result<Self, Fault> {
        let (seconds, units) = rate.seconds_per_unit();
        let leaks_in =
            |time: Duration| (time.as_nanos() * units).div_ceil(seconds * 1_000_000_000) as u64;
        let wrong_unit = |capacity: Capacity, cure: &str| {
            Err((
                "capacity",
                format!("a capacity of {capacity} does not fit a rate of {rate}: write {cure}"),
            ))
        };
        let capacity = match (capacity, rate.unit) {
            (None, Unit::Bits) => leaks_in(DEFAULT_CAPACITY).max(LEAST_DEFAULT_BYTES),
            (None, Unit::Packets) => leaks_in(DEFAULT_CAPACITY).max(LEAST_DEFAULT_PACKETS),
            (Some(Capacity::Time(Time(time))), _) => leaks_in(time),
            (Some(Capacity::Bytes(count)), Unit::Bits)
            | (Some(Capacity::Packets(count)), Unit::Packets) => count,
            (Some(other), Unit::Bits) => {
                return wrong_unit(other, "a size like 64kB, or a time like 200ms");
            }
            (Some(other), Unit::Packets) => {
                return wrong_unit(other, "a number of packets, or a time like 200ms");
            }
        };
        if capacity > leaks_in(Time::LONGEST) {
            return Err((
                "capacity",
                format!("the capacity takes over a year to leak at {rate}: make it smaller"),
            ));
        }
        Ok(Self { rate, capacity })
    }

    pub fn capacity(self) -> Capacity {
        self.amount(self.capacity)
    }

    /// So many of the rate's units.
    pub fn amount(self, units: u64) -> Capacity {
        if self.rate.unit == Unit::Bits { Capacity::Bytes(units) } else { Capacity::Packets(units) }
    }

    /// The smallest capacity that is more than a level.
    pub fn capacity_above(self, level: Ticks) -> u64 {
        (((u128::from(level) + 1) << 32).div_ceil(self.unit_cost())) as u64
    }

    /// In 2⁻³² ticks.
    fn unit_cost(self) -> u128 {
        let (seconds, units) = self.rate.seconds_per_unit();
        ((seconds * u128::from(TICKS_PER_SECOND)) << 32) / units
    }

    fn limit(self, overhead: u16) -> Limit {
        let fixed_point = self.unit_cost();
        let counts_bytes = self.rate.unit == Unit::Bits;
        Limit {
            // From the rounded cost, so that a burst of exactly the capacity fills it exactly.
            capacity: (((fixed_point * u128::from(self.capacity)) >> 32) as u64).max(1),
            unit_ticks: (fixed_point >> 32) as u64,
            unit_fraction: fixed_point as u32,
            per_byte: counts_bytes.into(),
            per_segment: if counts_bytes { overhead } else { 1 },
        }
    }
}

/// What gets a bucket of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// Neither `Flow` nor `All`: those stand for five parts and for none.
    pub parts: Vec<Per>,
    pub prefix4: u32,
    pub prefix6: u32,
}

impl Scope {
    const ALL: Self = Self { parts: Vec::new(), prefix4: 32, prefix6: 128 };
    const FLOW: [Per; 5] = [Per::Src, Per::Dst, Per::Sport, Per::Dport, Per::Proto];

    fn new(fields: &Fields) -> Result<Self, Fault> {
        let mut parts = match fields.per.as_ref().map(|list| list.0.as_slice()) {
            None => vec![Per::Flow],
            Some([Per::All]) => Vec::new(),
            Some([]) => return Err(("per", "`per` is empty: write `all` for one bucket".into())),
            Some(parts) if parts.contains(&Per::All) => {
                return Err(("per", "`all` means one bucket, and goes with no other key".into()));
            }
            Some(parts) => parts.to_vec(),
        };
        if parts.contains(&Per::Flow) {
            parts.retain(|part| *part != Per::Flow);
            parts.extend(Self::FLOW);
        }
        parts.sort();
        parts.dedup();
        Ok(Self {
            parts,
            prefix4: fields.prefix4.map_or(Self::ALL.prefix4, |bits| bits.0),
            prefix6: fields.prefix6.map_or(Self::ALL.prefix6, |bits| bits.0),
        })
    }

    fn mask(&self) -> Mask {
        let ([v4, _], v6) = (halves(prefix_mask(self.prefix4)), halves(prefix_mask(self.prefix6)));
        let mut mask = Mask::default();
        for part in &self.parts {
            match part {
                Per::Src => (mask.v4, mask.src6) = (mask.v4 | v4, v6),
                Per::Dst => (mask.v4, mask.dst6) = (mask.v4 | v4 >> 32, v6),
                _ => {}
            }
            mask.keep(match part {
                Per::Src | Per::Dst | Per::Flow | Per::All => Field::FAMILY,
                Per::Sport => Field::SPORT,
                Per::Dport => Field::DPORT,
                Per::Proto => Field::PROTO,
                Per::Vlan => Field::VLAN,
                Per::Interface => Field::INTERFACE,
            });
        }
        mask
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.parts.iter().map(Per::to_string).collect();
        match self.parts.as_slice() {
            [] => return write!(f, "one bucket for all"),
            parts if parts == Self::FLOW => write!(f, "a bucket per flow ({})", names.join(", "))?,
            _ => write!(f, "a bucket per {}", names.join(" + "))?,
        }
        let has_address = self.parts.iter().any(|part| matches!(part, Per::Src | Per::Dst));
        if has_address && (self.prefix4, self.prefix6) != (Self::ALL.prefix4, Self::ALL.prefix6) {
            write!(f, ", by /{} and /{}", self.prefix4, self.prefix6)?;
        }
        Ok(())
    }
}
