//! The pools as a tree, and what their members add up to.

use shaper_common::{
    abi::{
        compiled_policy::CompiledAction,
        side::{Direction, Side},
    },
    limiter::bucket::FULL_FRAME,
};

use super::{action::ActionConfig, policy::Policy, pool::Pool};
use crate::syntax::quantity::{Rate, Unit};

/// One branch for each pool, in the order of the policy.
pub struct Tree(pub Vec<Branch>);

#[derive(Clone, Debug, Default)]
pub struct Branch {
    pub parent: Option<usize>,
    /// By side: the sum of its members' minimums, in bytes or packets a second. A rule counts once,
    /// however many keys it has.
    pub minimums: [f64; 2],
    /// True if a rule in it promises a minimum to each of any number of keys.
    pub has_open_promise: bool,
    /// One of its bytes or packets in its parent's unit, for full frames.
    unit_in_parent: f64,
    /// A bit for each priority among the rules and subscribers below it.
    pub priorities: u128,
    /// By side: whether any rule or subscriber below it can charge that.
    pub is_used: [bool; 2],
    /// True if there is one in it, or in a pool below it.
    pub has_subscribers: bool,
    /// True if some member's packets are delayed in this pool.
    pub is_queue: bool,
}

impl Tree {
    pub fn of(policy: &Policy) -> Self {
        let parent_of = |pool: &Pool| policy.pool_index(pool.parent()?);
        let branches =
            policy.pools.iter().map(|pool| Branch { parent: parent_of(pool), ..Branch::default() });
        let mut tree = Self(branches.collect());
        if tree.0.is_empty() {
            return tree;
        }
        for rule in &policy.rules {
            let sides =
                Direction::BOTH.map(|direction| rule.conditions.direction.includes(direction));
            tree.enter(policy, &rule.config, sides, 1);
        }
        let mut users = vec![0; policy.services.len()];
        policy.roster.summaries.iter().filter_map(|it| it.service).for_each(|it| users[it] += 1);
        for (index, exception) in &policy.exceptions {
            policy.roster.subscribers[*index].service.inspect(|it| users[*it] -= 1);
            tree.enter(policy, &exception.service.config, [true; 2], 1);
        }
        for (service, users) in policy.services.iter().zip(users).filter(|it| it.1 > 0) {
            tree.enter(policy, &service.config, [true; 2], users);
        }
        for index in tree.top_down().into_iter().rev() {
            tree.pass_guarantees_up(policy, index);
        }
        tree
    }

    fn pass_guarantees_up(&mut self, policy: &Policy, index: usize) {
        let (pool, Some(parent)) = (&policy.pools[index], self.0[index].parent) else { return };
        self.0[index].unit_in_parent = match (pool.unit(), policy.pools[parent].unit()) {
            (own, parents) if own == parents => 1.0,
            (Unit::Bits, _) => 1.0 / FULL_FRAME as f64,
            _ => FULL_FRAME as f64,
        };
        for side in Side::BOTH {
            self.0[parent].minimums[side] += self.0[index].guarantee(pool, side, side);
        }
    }

    /// A pool, its parent, and so on up to the root.
    pub fn lineage(&self, pool: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(pool), |pool| self.0[*pool].parent)
    }

    /// Each pool ahead of those below it, and otherwise in the order of the policy.
    pub fn top_down(&self) -> Vec<usize> {
        top_down(&Vec::from_iter(self.0.iter().map(|branch| branch.parent)))
    }

    /// The same, with the children of each in the order of a key.
    pub fn top_down_by<K: Ord>(&self, key: impl Fn(usize) -> K) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.0.len());
        order.sort_by_cached_key(|index| key(*index));
        depth_first(order.into_iter().map(|index| (index, self.0[index].parent)))
    }

    fn enter(&mut self, policy: &Policy, config: &ActionConfig, sides: [bool; 2], times: u32) {
        let Some(member) = config.extras.pool.as_ref() else { return };
        let Some(pool) = policy.pool_index(&member.name) else { return };
        for side in Side::BOTH.into_iter().filter(|side| sides[*side] && !config.observe) {
            let minimum = member.minimums[side].map_or(0.0, Rate::per_second);
            self.0[pool].minimums[side] += minimum * f64::from(times);
            self.0[pool].has_open_promise |=
                minimum > 0.0 && config.compiled[side].has(CompiledAction::PER_FLOW);
        }
        for index in Vec::from_iter(self.lineage(pool)) {
            let branch = &mut self.0[index];
            branch.is_used = Side::BOTH.map(|side| branch.is_used[side] || sides[side]);
            branch.has_subscribers |= config.compiled[0].has(CompiledAction::SUBSCRIBER);
            branch.priorities |= u128::from(!config.observe) << member.score;
            branch.is_queue |=
                if policy.pools[index].is_fair() { member.waits } else { member.waits_in_line };
        }
    }
}

impl Branch {
    /// What a side of the pool is sure of in its parent, in that one's unit: its own minimum, or what it
    /// needs to keep the promises to its members on their side.
    pub fn guarantee(&self, pool: &Pool, side: Side, members_side: Side) -> f64 {
        let promises = if pool.is_fair() { self.minimums[members_side] } else { 0.0 };
        let needed = promises.min(pool.rates[side].per_second()) * self.unit_in_parent;
        pool.minimum(side).map_or(0.0, Rate::per_second).max(needed)
    }

    /// How many times the pool's rate its members' minimums add up to.
    pub fn promised(&self, side: Side, rate: Rate) -> f64 {
        self.minimums[side] / rate.per_second()
    }

    /// The sides that its members use, or the first side if they use none.
    pub fn sides(&self) -> impl Iterator<Item = Side> + use<> {
        let is_used = if self.is_used == [false; 2] { [true, false] } else { self.is_used };
        Side::BOTH.into_iter().filter(move |side| is_used[*side])
    }

    /// What its members' minimums are divided by so that they fit.
    pub fn overcommit(&self, side: Side, rate: Rate) -> f64 {
        self.promised(side, rate).max(1.0)
    }
}

/// Depth first from the roots, given the parent of each. It leaves out what is in or below a cycle.
pub fn top_down(parents: &[Option<usize>]) -> Vec<usize> {
    depth_first(parents.iter().copied().enumerate())
}

fn depth_first(
    pools: impl DoubleEndedIterator<Item = (usize, Option<usize>)> + ExactSizeIterator,
) -> Vec<usize> {
    let (mut children, mut pending) = (vec![Vec::new(); pools.len()], Vec::new());
    for (index, parent) in pools.rev() {
        parent.map_or(&mut pending, |parent| &mut children[parent]).push(index);
    }
    let visit = || pending.pop().inspect(|next| pending.append(&mut children[*next]));
    std::iter::from_fn(visit).collect()
}
