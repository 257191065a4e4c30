//! The pools as a tree, and what their members add up to.

use shaper_common::abi::side::{Direction, Side};

use super::{action::ActionConfig, policy::Policy, pool::Pool};
use crate::syntax::quantity::Rate;

/// One branch for each pool, in the order of the policy.
pub struct Tree(pub Vec<Branch>);

#[derive(Clone, Debug, Default)]
pub struct Branch {
    pub parent: Option<usize>,
    /// By side: the sum of its members' minimums, in bytes or packets a second. A rule counts once,
    /// however many keys it has.
    pub minimums: [f64; 2],
    /// A bit for each priority among the rules and subscribers below it.
    pub priorities: u128,
    /// By side: whether any rule or subscriber below it can charge that.
    pub is_used: [bool; 2],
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
        for (index, pool) in policy.pools.iter().enumerate() {
            if let Some(parent) = tree.0[index].parent {
                tree.0[parent].promise(Side::BOTH.map(|side| pool.minimum(side)), 1);
            }
        }
        for rule in &policy.rules {
            let sides =
                Direction::BOTH.map(|direction| rule.conditions.direction.includes(direction));
            tree.enter(policy, &rule.config, sides, 1);
        }
        let mut users = vec![0; policy.roster.services.len()];
        policy.roster.summaries.iter().filter_map(|it| it.service).for_each(|it| users[it] += 1);
        for (index, exception) in &policy.exceptions {
            policy.roster.subscribers[*index].service.inspect(|it| users[*it] -= 1);
            tree.enter(policy, &exception.service.config, [true; 2], 1);
        }
        for (service, users) in policy.roster.services.iter().zip(users).filter(|it| it.1 > 0) {
            tree.enter(policy, &service.config, [true; 2], users);
        }
        tree
    }

    /// A pool, its parent, and so on up to the root.
    pub fn lineage(&self, pool: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(pool), |pool| self.0[*pool].parent)
    }

    /// Each pool ahead of those below it, and otherwise in the order of the policy.
    pub fn top_down(&self) -> Vec<usize> {
        top_down(&Vec::from_iter(self.0.iter().map(|branch| branch.parent)))
    }

    fn enter(&mut self, policy: &Policy, config: &ActionConfig, sides: [bool; 2], times: u32) {
        let Some(member) = config.extras.pool.as_ref() else { return };
        let Some(pool) = policy.pool_index(&member.name) else { return };
        self.0[pool].promise(
            Side::BOTH.map(|side| member.minimums[side].filter(|_| sides[side] && !config.observe)),
            times,
        );
        for index in Vec::from_iter(self.lineage(pool)) {
            let branch = &mut self.0[index];
            branch.is_used = Side::BOTH.map(|side| branch.is_used[side] || sides[side]);
            branch.priorities |= u128::from(!config.observe) << member.score;
            branch.is_queue |=
                if policy.pools[index].is_fair() { member.waits } else { member.waits_in_line };
        }
    }
}

impl Branch {
    fn promise(&mut self, minimums: [Option<Rate>; 2], times: u32) {
        for (sum, minimum) in self.minimums.iter_mut().zip(minimums) {
            *sum += minimum.map_or(0.0, Rate::per_second) * f64::from(times);
        }
    }

    /// The sides that its members use, or the first side if they use none.
    pub fn sides(&self) -> impl Iterator<Item = Side> + use<> {
        let is_used = if self.is_used == [false; 2] { [true, false] } else { self.is_used };
        Side::BOTH.into_iter().filter(move |side| is_used[*side])
    }

    /// How many times the pool's rate its members' minimums add up to, or 1 if they fit.
    pub fn overcommit(&self, side: Side, rate: Rate) -> f64 {
        (self.minimums[side] / rate.per_second()).max(1.0)
    }
}

/// Depth first from the roots, given the parent of each. It leaves out what is in or below a cycle.
pub fn top_down(parents: &[Option<usize>]) -> Vec<usize> {
    let (mut children, mut pending) = (vec![Vec::new(); parents.len()], Vec::new());
    for (index, parent) in parents.iter().enumerate().rev() {
        parent.map_or(&mut pending, |parent| &mut children[parent]).push(index);
    }
    let visit = || pending.pop().inspect(|next| pending.append(&mut children[*next]));
    std::iter::from_fn(visit).collect()
}
