//! Checks weights and minimums against the pools in which they count.

use foldhash::HashSet;
use shaper_common::abi::side::Side;

use crate::{
    model::{
        policy::{Policy, PolicyEntry},
        pool::Pool,
        subject::Kind,
        tree::Tree,
    },
    syntax::{
        problems::{Place, Problems},
        quantity::{Rate, Unit},
        sides::SidedRate,
    },
};

/// What a rule, a subscriber or a pool asks of the pool above it.
pub struct ShareRequest<'a> {
    kind: Kind,
    name: &'a str,
    /// The key that names that pool, and its value.
    above: (&'static str, Option<&'a str>),
    has_weight: bool,
    minimums: SidedRate,
    own_rates: Option<[Rate; 2]>,
}

impl<'a> ShareRequest<'a> {
    pub fn of_entry(PolicyEntry { name, id, fields, config, .. }: PolicyEntry<'a>) -> Self {
        Self {
            kind: Kind::of(id),
            name,
            above: ("pool", fields.pool.as_ref().map(|name| name.0.as_str())),
            has_weight: fields.weight.is_some(),
            minimums: fields.minimums(),
            own_rates: config.buckets.map(|sizes| sizes.map(|size| size.rate)),
        }
    }

    pub fn of_pool(pool: &'a Pool) -> Self {
        let Pool { name, fields, rates, .. } = pool;
        Self {
            kind: Kind::Pool,
            name,
            above: ("parent", pool.parent()),
            has_weight: fields.weight.is_some(),
            minimums: fields.minimums(),
            own_rates: Some(*rates),
        }
    }

    pub fn has_minimum(&self) -> bool {
        self.minimums.by_side() != [None; 2]
    }

    /// Whether it is a direct member of `pool`.
    pub fn is_in(&self, pool: &Pool) -> bool {
        self.above.1 == Some(&pool.name)
    }

    /// Whether a pool is the one that it is in, or lies above that.
    pub fn is_below(&self, policy: &Policy, pool: usize) -> bool {
        let own = self.above.1.and_then(|name| policy.pool_index(name));
        own.is_some_and(|own| policy.lineage(own).any(|it| it == pool))
    }

    fn pool<'p>(&self, policy: &'p Policy) -> Option<&'p Pool> {
        policy.pools.get(policy.pool_index(self.above.1?)?)
    }

    /// Refuses a minimum that cannot be given.
    pub fn check(
        &self,
        policy: &Policy,
        place_of: impl Fn(&str) -> Place,
        problems: &mut Problems,
    ) {
        let fault = |side: Side| {
            let (key, Some(minimum)) = self.minimums.source(side) else { return None };
            let exceeded = self
                .own_rates
                .map(|rates| rates[side])
                .filter(|own| own.unit == minimum.unit && own.per_second() < minimum.per_second());
            let why = match (self.pool(policy), exceeded) {
                (Some(pool), _) if pool.unit() != minimum.unit => {
                    let unit = if pool.unit() == Unit::Bits { "bits" } else { "packets" };
                    format!("is not in the unit of pool `{}`: write it in {unit}", pool.name)
                }
                (_, Some(own)) => format!("is above its own rate of {own}: lower the minimum"),
                _ => return None,
            };
            Some((key, format!("{} `{}`: {key} {minimum} {why}", self.kind, self.name)))
        };
        if let Some((key, message)) = Side::BOTH.into_iter().find_map(fault) {
            problems.error(place_of(key), message);
        }
    }
}

/// Warns of weights and minimums that have no effect. Subscribers come by the thousand, so of
/// those it names only the first for each key and pool.
#[derive(Default)]
pub struct IdleRequests<'a>(HashSet<(&'static str, Option<&'a str>)>);

impl<'a> IdleRequests<'a> {
    pub fn warn(
        &mut self,
        policy: &Policy,
        request: &ShareRequest<'a>,
        place_of: impl Fn(&str) -> Place,
        problems: &mut Problems,
    ) {
        let ShareRequest { kind, name, above: (above, pool), has_weight, minimums, .. } = *request;
        let minimum = Side::BOTH
            .iter()
            .map(|side| minimums.source(*side))
            .find_map(|(key, rate)| rate.and(Some(key)));
        for key in has_weight.then_some("weight").into_iter().chain(minimum) {
            let is_idle =
                pool.is_none() || request.pool(policy).is_some_and(|pool| !pool.is_fair());
            if is_idle && (kind != Kind::Subscriber || self.0.insert((key, pool))) {
                let why = match pool {
                    Some(pool) => format!("in pool `{pool}`, which has `fair = false`"),
                    None => format!("with no `{above}`"),
                };
                problems
                    .warn(place_of(key), format!("{kind} `{name}`: `{key}` has no effect {why}"));
            }
        }
    }
}

/// Warns of each pool that `is_affected` and whose members' minimums add up to more than it has,
/// or that cannot keep the minimums in the pools below it.
pub fn warn_of_overcommitment(
    policy: &Policy,
    is_affected: impl Fn(usize) -> bool,
    place_of: impl Fn(usize) -> Place,
    problems: &mut Problems,
) {
    let Tree(branches) = Tree::of(policy);
    for (index, (pool, branch)) in policy.pools.iter().zip(&branches).enumerate() {
        if let Some(parent) = branch.parent.filter(|it| !policy.pools[*it].is_fair())
            && pool.is_fair()
            && branch.minimums != [0.0; 2]
            && (is_affected(index) || is_affected(parent))
        {
            let (name, parent) = (&pool.name, &policy.pools[parent].name);
            let cause = format!("do not hold in pool `{parent}`, which has `fair = false`");
            problems.warn(place_of(index), format!("pool `{name}`: its members' minimums {cause}"));
        }
        let percents = Side::BOTH.map(|side| 100.0 * branch.overcommit(side, pool.rates[side]));
        let side = if percents[Side::Out] > percents[Side::In] { Side::Out } else { Side::In };
        // Sums of floats are not exact.
        if percents[side] > 100.001 && pool.is_fair() && is_affected(index) {
            let (name, rate, percent) = (&pool.name, pool.rates[side], percents[side].ceil());
            let cause = format!("its members' minimums add up to {percent}% of its {rate}");
            let risk = "when all are busy, each gets less in proportion";
            problems.warn(place_of(index), format!("pool `{name}`: {cause}; {risk}"));
        }
    }
}
