//! A ceiling over several rules, which sheds the least important of them first.
//!
//! The curve from overload to threshold stays in the daemon. For each rule it works out the overload
//! above which that rule is shed, and the pool's level that amounts to it, so a packet only compares.

use bytemuck::{Pod, Zeroable};

use crate::{
    abi::{
        counters::{Account, Verdict},
        time::Ticks,
    },
    bucket::Limits,
};

/// In 65,535ths.
pub type Overload = u16;

/// What a rule needs to know of its pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Membership {
    /// With no capacity where the rule has no pool.
    pub limits: Limits,
    pub shed_above_level: Ticks,
    pub shed_above_overload: Overload,
    /// The rule has no rate of its own, so if it delays, its packets wait in the pool.
    pub queues: u16,
    /// That for ingress. The one for egress comes next.
    pub account: u32,
}

/// An overload that the daemon has asked for, which ends by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signal(pub u64);

impl Signal {
    #[inline(always)]
    pub fn new(overload: Overload, until: Ticks) -> Self {
        Self(until & !u64::from(Overload::MAX) | u64::from(overload))
    }

    #[inline(always)]
    pub fn at(self, now: Ticks) -> Overload {
        if now < self.0 { self.0 as Overload } else { 0 }
    }
}

/// The order of [`Account::signals`].
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    Cpu,
    Flows,
    Injected,
}

impl Membership {
    #[inline(always)]
    pub fn verdict(&self, pool: &Account, now: Ticks) -> Verdict {
        let [level, _] = pool.bucket.levels(&self.limits, now);
        let signalled =
            pool.signals().iter().fold(0, |most, it| Signal(it.get()).at(now).max(most));
        if level >= self.limits.rate.capacity {
            Verdict::Pool
        } else if level > self.shed_above_level || signalled > self.shed_above_overload {
            Verdict::Shed
        } else {
            Verdict::Pass
        }
    }
}
