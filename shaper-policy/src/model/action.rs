//! What a rule or a subscriber does with its packets: its fields with defaults filled in, checked
//! against each other, and turned into the kernel's actions.

use std::time::Duration;

use shaper_common::abi::{
    ban::BanTerms,
    bucket::{Limit, Limits, Revision},
    compiled_policy::CompiledAction,
    side::Side,
    time::{TICKS_PER_SECOND, Ticks},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{adapt::Adaptation, ban, burst::Burst, calendar::Terms, scope::Scope};
use crate::syntax::{
    fields::{Fields, is_on},
    problems::{Fault, fault},
    quantity::{Capacity, Rate, Time, Unit},
    sides::Written,
    values::{Action, Switch},
};

/// The default capacity: what leaks in this time, but at least so many bytes or packets.
const DEFAULT_CAPACITY: (Duration, u64, u64) = (Duration::from_millis(250), 15_000, 10);
/// The same for a queue. It must hold TCP's slow start, which doubles its window once more before
/// the first ECN mark takes effect.
const DEFAULT_QUEUE: (Duration, u64, u64) = (Duration::from_millis(100), 64_000, 44);
/// `fq` accepts departure times (EDT) up to about 70 minutes ahead.
const LONGEST_QUEUE: Duration = Duration::from_mins(30);
const DEFAULT_SCORE: u32 = 50;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ActionConfig {
    pub action: Action,
    pub observe: bool,
    pub scope: Scope,
    /// As written. What holds without them depends on its pools.
    pub clamp_window: Option<Switch>,
    pub fair: Option<Switch>,
    pub measure: Option<Switch>,
    pub adaptation: Option<Box<Adaptation>>,
    /// The bucket of each side, or `None` if there is no rate.
    pub buckets: Option<[BucketSize; 2]>,
    /// The kernel's action for each side. The compiler fills in `stages` from `extras`.
    pub compiled: [CompiledAction; 2],
    /// What [takes their place](shaper_common::stages::plan) during a burst or a suspension.
    pub alternative: Option<Box<[CompiledAction; 2]>>,
    pub extras: Extras,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Extras {
    pub pool: Option<PoolMember>,
    pub quota: Option<Terms>,
    /// The bucket once the quota is spent.
    pub then: Option<(BucketSize, Limits)>,
    pub ban: Option<BanTerms>,
    /// By side.
    pub burst: [Option<Burst>; 2],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolMember {
    pub name: String,
    pub score: u32,
    pub overhead: u16,
    pub weight: u32,
    /// The guaranteed rate of each side.
    pub minimums: [Option<Rate>; 2],
    /// Its packets wait for their share of a fair pool.
    pub waits: bool,
    /// It has no rate of its own, so its packets also wait in a pool that is not fair.
    pub waits_in_line: bool,
    /// How long the packets of each side may wait: the capacity of its own queue, if it has one.
    pub longest_waits: [Option<Ticks>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BucketSize {
    pub rate: Rate,
    /// In the rate's unit: bytes or packets.
    pub capacity: u64,
}

impl ActionConfig {
    pub fn of_rule(fields: &Fields) -> Result<Self, Fault> {
        let rates = [("rate", fields.rate), ("egress_rate", fields.egress_rate.or(fields.rate))];
        let names_transport = fields.proto.is_some() || fields.reads_transport();
        let scope = Scope::new(fields)?;
        let ban = ban::terms(fields, &scope)?;
        let flags = if names_transport { CompiledAction::NAMES_TRANSPORT } else { 0 }
            | if ban.is_some() { CompiledAction::BANS | CompiledAction::STAGED } else { 0 };
        let adaptation = Adaptation::of_rule(fields, &scope)?.map(Box::new);
        let flags = flags
            | adaptation.as_ref().map_or(0, |_| CompiledAction::ADAPTS | CompiledAction::STAGED);
        let config = Self::new(fields, scope, rates, flags)?;
        Ok(Self { extras: Extras { ban, ..config.extras }, adaptation, ..config })
    }

    pub fn of_subscriber(fields: &Fields) -> Result<Self, Fault> {
        let at = |rates| Self::new(fields, Scope::ALL, rates, CompiledAction::SUBSCRIBER);
        let mut config = at(fields.rates().by_key())?;
        let bursts = Burst::of_both_sides(fields, &config, at)?;
        if is_on(fields.suspended) {
            let kept =
                CompiledAction::SUBSCRIBER | CompiledAction::OBSERVE | CompiledAction::SUSPENDED;
            config.compiled.iter_mut().for_each(|it| it.flags |= CompiledAction::SUSPENDED);
            let flags = config.compiled[0].flags & kept | CompiledAction::DROP;
            config.alternative =
                Some(Box::new([CompiledAction { flags, ..Default::default() }; 2]));
        } else if bursts != [None; 2] {
            let alternative = Side::BOTH.map(|side| {
                let usual = &mut config.compiled[side];
                let Some(burst) = bursts[side] else { return *usual };
                usual.flags |= CompiledAction::BURSTS | CompiledAction::STAGED;
                CompiledAction { limits: burst.limits, ..*usual }
            });
            (config.alternative, config.extras.burst) = (Some(alternative.into()), bursts);
        }
        Ok(config)
    }

    pub fn is_suspended(&self) -> bool {
        self.compiled[0].has(CompiledAction::SUSPENDED)
    }

    fn new(fields: &Fields, scope: Scope, rates: [Written; 2], flags: u32) -> Result<Self, Fault> {
        let (action, observe) = (fields.action.unwrap_or_default(), is_on(fields.observe));
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let mut compiled = CompiledAction {
            flags: flags
                | flag(observe, CompiledAction::OBSERVE)
                | flag(action == Action::Pass, CompiledAction::PASS)
                | flag(action == Action::Drop, CompiledAction::DROP),
            ..CompiledAction::default()
        };
        let config = Self {
            action,
            observe,
            scope,
            clamp_window: fields.clamp_window,
            fair: fields.fair,
            measure: fields.measure,
            adaptation: None,
            buckets: None,
            compiled: [compiled; 2],
            alternative: None,
            extras: Extras::default(),
        };
        if !action.limits() {
            return Ok(config);
        }

        let (delays, has_rate) =
            (action == Action::Delay, rates.iter().any(|rate| rate.1.is_some()));
        let mut extras = Extras::new(fields, has_rate)?;
        let [ecn, early_drop] =
            [fields.ecn, fields.early_drop].map(|switch| switch.map_or(delays, |it| it.0));
        if early_drop && !delays && fields.packet_rate.is_some() {
            fault!(
                "early_drop",
                "`early_drop` does not go with `packet_rate` under `police`: unset one"
            );
        }
        compiled.flags |= flag(delays, CompiledAction::DELAY)
            | flag(ecn, CompiledAction::ECN)
            | flag(early_drop, CompiledAction::EARLY_DROP);
        let wants_fairness =
            fields.fair.map_or(delays || flags & CompiledAction::SUBSCRIBER != 0, |it| it.0);
        let has_queue = has_rate || extras.pool.is_some() || extras.then.is_some();
        let is_fair = wants_fairness && has_queue && !config.scope.is_one_flow();
        compiled.flags |= flag(is_fair, CompiledAction::FAIR)
            | flag(extras.pool.is_some(), CompiledAction::POOL)
            | flag(extras.quota.is_some(), CompiledAction::QUOTA);
        let is_staged = delays || ecn || early_drop || is_fair || extras != Extras::default();
        compiled.flags |= flag(is_staged, CompiledAction::STAGED) | config.scope.flags();
        compiled.scope = config.scope.mask();
        compiled.scope_salt = xxh3_64(bytemuck::bytes_of(&compiled.scope));

        let needs_no_rate =
            extras.pool.is_some() || extras.then.is_some() || (extras.quota.is_some() && !delays);
        if !has_rate && needs_no_rate && fields.packet_rate.is_none() {
            return Ok(Self { compiled: [compiled; 2], extras, ..config });
        }
        let [first, second] = rates.map(|(name, rate)| {
            let missing = || (name, format!("needs `{name}`, or else `action` pass or drop"));
            let size = BucketSize::new(rate.ok_or_else(missing)?, fields.capacity, delays)?;
            let limits = limits(size, fields, fields.packet_rate)?;
            // CoDel and a packet ceiling need the word that this takes, and do its job.
            let is_plain = !(delays || ecn || early_drop) && fields.packet_rate.is_none();
            let curbs = flag(
                is_plain && size.may_curb_bursts(fields.capacity),
                CompiledAction::CURBS_BURSTS | CompiledAction::STAGED,
            );
            Ok((size, CompiledAction { limits, flags: compiled.flags | curbs, ..compiled }))
        });
        let (first, second) = (first?, second?);
        if let Some(member) = extras.pool.as_mut().filter(|member| member.waits) {
            member.longest_waits = [first, second].map(|(_, it)| Some(it.limits.rate.capacity));
        }
        Ok(Self {
            buckets: Some([first.0, second.0]),
            compiled: [first.1, second.1],
            extras,
            ..config
        })
    }

    pub fn has_keyed_quota(&self) -> bool {
        self.extras.quota.is_some() && !self.scope.parts.is_empty()
    }

    /// A rule that only observes does not count: ahead of a limit, it would exempt its packets from
    /// that limit.
    pub fn drops(&self) -> bool {
        self.action == Action::Drop && !self.observe
    }

    pub fn delays(&self) -> bool {
        self.action == Action::Delay && !self.observe
    }

    /// The sizes that one side's bucket can have: the usual one first, then those for a spent quota and a burst.
    pub fn sizes(&self, side: Side) -> impl Iterator<Item = (BucketSize, Limits)> {
        self.buckets
            .map(|sizes| (sizes[side], self.compiled[side].limits))
            .into_iter()
            .chain(self.extras.then)
            .chain(self.extras.burst[side].map(|it| (it.size, it.limits)))
    }
}

impl Extras {
    fn new(fields: &Fields, has_rate: bool) -> Result<Self, Fault> {
        let (delays, score) = (
            fields.action == Some(Action::Delay),
            fields.priority.map_or(DEFAULT_SCORE, |it| it.0),
        );
        let overhead = fields.overhead.map_or(0, |it| it.0 as u16);
        // Packets of priority 0 never wait behind others.
        let waits = delays && score > 0 && !is_on(fields.observe);
        let pool = fields.pool.as_ref().map(|name| PoolMember {
            name: name.0.clone(),
            score,
            overhead,
            weight: fields.weight.map_or(1, |it| it.0),
            minimums: fields.minimums().by_side(),
            waits,
            waits_in_line: waits && !has_rate,
            longest_waits: [None; 2],
        });
        let then = fields.quota.and(fields.quota_then).and_then(|then| then.0).map(|rate| {
            let size = BucketSize::new(rate, capacity_as_time(fields), delays)?;
            let ceiling = fields.packet_rate.filter(|_| rate.unit == Unit::Bits);
            Ok((size, limits(size, fields, ceiling)?))
        });
        Ok(Self { pool, quota: Terms::new(fields)?, then: then.transpose()?, ..Self::default() })
    }
}

/// Only a capacity that is written as a time also fits a rule's other rates.
fn capacity_as_time(fields: &Fields) -> Option<Capacity> {
    fields.capacity.filter(|it| matches!(it, Capacity::Time(_)))
}

fn limits(size: BucketSize, fields: &Fields, ceiling: Option<Rate>) -> Result<Limits, Fault> {
    let delays = fields.action == Some(Action::Delay);
    let mut limits = Limits {
        rate: size.limit(fields.overhead.map_or(0, |it| it.0 as u16)),
        ..Limits::default()
    };
    if let Some(ceiling) = ceiling {
        if ceiling.unit != Unit::Packets {
            fault!("packet_rate", "packet_rate {ceiling} counts no packets: write one like 500pps");
        }
        if size.rate.unit != Unit::Bits {
            fault!("packet_rate", "rate {} counts packets already: unset packet_rate", size.rate);
        }
        limits.ceiling = BucketSize::new(ceiling, capacity_as_time(fields), false)?.limit(0);
        if delays {
            limits.ceiling.capacity = 0;
        }
    }
    let flags = if delays { Revision::QUEUE } else { 0 }
        | if is_on(fields.observe) { Revision::OBSERVED } else { 0 };
    Ok(Limits::new(limits.rate, limits.ceiling, flags))
}

impl BucketSize {
    pub fn new(rate: Rate, capacity: Option<Capacity>, is_queue: bool) -> Result<Self, Fault> {
        let (seconds, units) = rate.seconds_per_unit();
        let leaks_in =
            |time: Duration| (time.as_nanos() * units).div_ceil(seconds * 1_000_000_000) as u64;
        let (time, least_bytes, least_packets) =
            if is_queue { DEFAULT_QUEUE } else { DEFAULT_CAPACITY };
        let capacity = match (capacity, rate.unit) {
            (None, Unit::Bits) => leaks_in(time).max(least_bytes),
            (None, Unit::Packets) => leaks_in(time).max(least_packets),
            (Some(Capacity::Time(Time(time))), _) => leaks_in(time),
            (Some(Capacity::Bytes(count)), Unit::Bits)
            | (Some(Capacity::Packets(count)), Unit::Packets) => count,
            (Some(other), unit) => {
                let amount =
                    if unit == Unit::Bits { "a size like 64kB" } else { "a number of packets" };
                let advice = format!("write {amount}, or a time like 200ms");
                fault!("capacity", "a capacity of {other} does not fit a rate of {rate}: {advice}");
            }
        };
        let longest = if is_queue { LONGEST_QUEUE } else { Time::LONGEST };
        if capacity > leaks_in(longest) {
            fault!(
                "capacity",
                "the capacity takes over {} to leak at {rate}: make it smaller",
                Time(longest)
            );
        }
        Ok(Self { rate, capacity })
    }

    /// A capacity that was `written` is a promise of a burst.
    pub fn may_curb_bursts(self, written: Option<Capacity>) -> bool {
        written.is_none() && self.rate.unit == Unit::Bits
    }

    pub fn capacity(self) -> Capacity {
        self.amount(self.capacity)
    }

    /// `units` as bytes or packets, whichever the rate counts.
    pub fn amount(self, units: u64) -> Capacity {
        if self.rate.unit == Unit::Bits { Capacity::Bytes(units) } else { Capacity::Packets(units) }
    }

    /// The smallest capacity, in bytes or packets, that is above a bucket's `level`.
    pub fn capacity_above(self, level: Ticks) -> u64 {
        (((u128::from(level) + 1) << 32).div_ceil(self.unit_cost())) as u64
    }

    /// The time that one byte or packet takes at the rate (GCRA's emission interval), in 2⁻³²
    /// ticks.
    fn unit_cost(self) -> u128 {
        let (seconds, units) = self.rate.seconds_per_unit();
        ((seconds * u128::from(TICKS_PER_SECOND)) << 32) / units
    }

    pub fn limit(self, overhead: u16) -> Limit {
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
