//! Compiles what rules and subscribers have beyond a bucket: quotas, and paths through the pools.

use foldhash::HashMap;
use shaper_common::{
    abi::{
        bucket::{Limit, Limits, Revision},
        compiled_policy::{CompiledAction, Level, Membership, Stages},
        defence::Rank,
        side::{Direction, Side},
        time::{TICKS_PER_SECOND, Ticks},
    },
    limiter::fair::{ONE, POLICED_WINDOW, POOL_WINDOW, RESERVE},
};

use super::dimensions::Dimensions;
use crate::{
    model::{
        action::{ActionConfig, Extras, PoolMember},
        calendar::Moment,
        policy::Policy,
        shedding::{level_above, spared_up_to},
        tree::Tree,
    },
    syntax::{quantity::Rate, values::WhenFull},
};

/// For each priority: one for each [`Rank`], and one for when there is no flood.
const CLASSES: u32 = Rank::ALL.len() as u32 + 1;

/// Twenty ticks of the coarsest kernel clock, so a time that is one tick old hardly matters.
const SHORTEST_BATCHABLE: Ticks = TICKS_PER_SECOND / 5;

pub struct StageCompiler<'a> {
    policy: &'a Policy,
    pub tree: Tree,
    /// The first slot of each pool.
    slots: &'a [u32],
    /// By pool and side.
    pub limits: Vec<[Limits; 2]>,
    pub levels: Vec<Level>,
    /// Where in `levels` a path starts, by pool, priority, side and direction.
    paths: HashMap<(usize, u32, Side, Direction), u32>,
    /// By priority.
    spared: [Option<u16>; 101],
}

impl<'a> StageCompiler<'a> {
    pub fn new(policy: &'a Policy, slots: &'a [u32]) -> Self {
        let tree = Tree::of(policy);
        let limits = policy.pools.iter().zip(&tree.0).map(|(pool, branch)| {
            let flags = if branch.is_queue { Revision::QUEUE } else { 0 };
            let rate = |side| pool.size(side).map(|size| size.limit(0)).unwrap_or_default();
            Side::BOTH.map(|side| Limits::new(rate(side), Limit::default(), flags))
        });
        Self {
            policy,
            limits: limits.collect(),
            levels: Vec::with_capacity(super::size::levels(policy, &tree)),
            tree,
            slots,
            paths: HashMap::default(),
            spared: [None; 101],
        }
    }

    pub fn compile(&mut self, extras: &Extras, now: Moment) -> Stages {
        let drops_without_slot = self.policy.settings.on_quota_table_full == WhenFull::Drop;
        let zone = self.policy.settings.timezone.as_ref();
        let mut stages = Stages {
            flags: if drops_without_slot { Stages::DROPS_WITHOUT_SLOT } else { 0 },
            then: extras.then.map(|(_, limits)| limits).unwrap_or_default(),
            quota: extras
                .quota
                .as_ref()
                .map(|terms| terms.allowance(zone, now))
                .unwrap_or_default(),
            credits: extras.burst.map(|it| it.map_or(0, |burst| burst.credit)),
            ban: extras.ban.unwrap_or_default(),
            source_sets: Dimensions::source_sets(self.policy.settings.max_flows),
            ..Stages::default()
        };
        extras.pool.iter().for_each(|member| self.join(member, &mut stages));
        stages
    }

    /// The flags of an action that depend on the pools over it.
    pub fn flags_of(&self, action: &CompiledAction, config: &ActionConfig) -> u32 {
        const TIMED: u32 = CompiledAction::DELAY
            | CompiledAction::ECN
            | CompiledAction::EARLY_DROP
            | CompiledAction::ADAPTS;
        let pool = self.policy.pool_of(config);
        let pools = || pool.into_iter().flat_map(|pool| self.tree.lineage(pool));
        let own = [action.limits].into_iter().chain(config.extras.then.map(|it| it.1));
        let limits = pools().flat_map(|pool| self.limits[pool]).chain(own);
        let mut capacities = limits.flat_map(|it| [it.rate.capacity, it.ceiling.capacity]);
        let is_batchable =
            !action.has(TIMED) && capacities.all(|it| it == 0 || it >= SHORTEST_BATCHABLE);
        let is_defended = self.policy.defends(config);
        let clamps = self.policy.clamps(config);
        let is_fair_if_clamped = clamps && config.fair.is_none() && !config.scope.is_one_flow();
        (CompiledAction::BATCHABLE * u32::from(is_batchable))
            | ((CompiledAction::CLAMPS | CompiledAction::STAGED) * u32::from(clamps))
            | (CompiledAction::FAIR_IF_CLAMPED * u32::from(is_fair_if_clamped))
            | (CompiledAction::DEFENDED * u32::from(is_defended))
            | (CompiledAction::MEASURED * u32::from(self.policy.measures(config)))
    }

    fn join(&mut self, member: &PoolMember, stages: &mut Stages) {
        let Some(pool) = self.policy.pool_index(&member.name) else { return };
        stages.depth = self.tree.lineage(pool).count() as u16;
        stages.overhead = member.overhead;
        if let Some(defender) = self.policy.defender_of(pool) {
            stages.defender = self.tree.lineage(defender).count() as u32;
            let defender = &self.policy.pools[defender];
            stages.challenge_cost = (TICKS_PER_SECOND as f64 / defender.challenge_rate()) as Ticks;
            stages.flags |= if defender.learns() { Stages::LEARNS } else { 0 };
        }
        stages.flags |= if member.waits { Stages::WAITS_FOR_SHARE } else { 0 }
            | if member.waits_in_line { Stages::WAITS_IN_LINE } else { 0 };
        stages.paths = Side::BOTH.map(|side| {
            Direction::BOTH.map(|direction| self.path(pool, member.score, side, direction))
        });
        stages.membership = Side::BOTH.map(|side| {
            let wait = member.longest_waits[side].unwrap_or(self.limits[pool][side].rate.capacity);
            membership(
                member.weight,
                member.minimums[side].map_or(0.0, Rate::per_second),
                if member.waits { wait } else { POLICED_WINDOW },
            )
        });
    }

    fn path(&mut self, pool: usize, score: u32, side: Side, direction: Direction) -> u32 {
        let mut lineage = Vec::from_iter(self.tree.lineage(pool));
        lineage.reverse();
        // Where no pool goes by the direction, both directions take one path.
        let pools = &self.policy.pools;
        let is_alike = lineage.iter().all(|it| pools[*it].has_subscriber_sides());
        let direction = if is_alike { Direction::Ingress } else { direction };
        if let Some(start) = self.paths.get(&(pool, score, side, direction)) {
            return *start;
        }
        let start = self.levels.len() as u32;
        let path =
            Vec::from_iter(lineage.into_iter().map(|it| self.level(it, score, side, direction)));
        self.levels.extend(&path);
        if self.policy.defender_of(pool).is_some() {
            let ranked = |rank| path.iter().map(move |level| for_rank(level, rank));
            self.levels.extend(Rank::ALL.into_iter().flat_map(ranked));
        }
        self.paths.insert((pool, score, side, direction), start);
        start
    }

    fn level(&mut self, index: usize, score: u32, entry_side: Side, direction: Direction) -> Level {
        let (pool, branch) = (&self.policy.pools[index], &self.tree.0[index]);
        let side = pool.side_for(entry_side, direction);
        let (limits, capacity) = (self.limits[index][side], self.limits[index][side].rate.capacity);
        let mut spared =
            |score: u32| *self.spared[score as usize].get_or_insert_with(|| spared_up_to(score));
        let (shed_above, less_important) = (spared(score), branch.priorities >> score >> 1);
        let promised =
            if pool.is_fair() { branch.promised(entry_side, pool.rates[side]) } else { 0.0 };
        // Neither a priority nor a crowd of keys may fill the reserve that the others' minimums need.
        let has_reserve =
            promised > 0.0 && (branch.priorities.count_ones() > 1 || branch.has_open_promise);
        let open = if has_reserve { capacity - capacity / (ONE / RESERVE) } else { capacity };
        let top = level_above(open, shed_above);
        let floor = match less_important {
            0 => 0,
            _ => level_above(open, spared(score + 1 + less_important.trailing_zeros())),
        };
        let is_guarded = pool.has_rate && self.policy.defender_of(index).is_some();
        let curbs_bursts = !branch.is_queue
            && pool.size(side).is_ok_and(|it| it.may_curb_bursts(pool.fields.capacity));
        Level {
            limits,
            band: [floor.min(top - 1), top],
            membership: membership(
                pool.weight(),
                branch.guarantee(pool, side, entry_side),
                if branch.is_queue { capacity } else { POOL_WINDOW },
            ),
            overcommit: (branch.overcommit(entry_side, pool.rates[side]) * ONE as f64)
                .min(f64::from(u32::MAX)) as u64,
            slot: self.slots[index] + side as u32,
            shed_above,
            priority: score as u16,
            flags: if pool.is_fair() { Level::FAIR } else { 0 }
                | if branch.is_queue { Level::QUEUE } else { 0 }
                | if is_guarded { Level::GUARDED } else { 0 }
                | if curbs_bursts { Level::CURBS_BURSTS } else { 0 }
                | if pool.is_shared() { Level::SHARED } else { 0 },
            class: score * CLASSES + CLASSES - 1,
            promised: (promised.min(1.0) * ONE as f64).ceil() as u32,
            reserved: 0,
        }
    }
}

/// Ranks divide the band of their priority, as priorities divide the pool.
fn for_rank(level: &Level, rank: Rank) -> Level {
    let high = Rank::ceiling(rank as u32, level.band);
    let low = match rank {
        Rank::Suspect => level.band[0],
        // TCP sends in bursts, and shares need room for those.
        Rank::Proven => Rank::ceiling(Rank::Returning as u32, level.band),
        _ => Rank::ceiling(rank as u32 - 1, level.band),
    };
    // Strangers send one packet each, so there is nothing to share among them.
    let shares = !matches!(rank, Rank::Suspect | Rank::Stranger);
    Level {
        band: [low.min(high - 1), high],
        // The flood keeps the level up, which is no burst.
        flags: level.flags & !Level::CURBS_BURSTS & !if shares { 0 } else { Level::FAIR },
        class: level.class - rank as u32,
        ..*level
    }
}

/// `minimum` is in bytes or packets a second.
fn membership(weight: u32, minimum: f64, window: Ticks) -> Membership {
    // The kernel multiplies it by the units of a packet, which may be millions.
    const SLOWEST: f64 = (1u64 << 42) as f64;
    let unit = (256.0 * TICKS_PER_SECOND as f64 / minimum).clamp(1.0, SLOWEST) as u64;
    let unit_at_minimum = if minimum > 0.0 { unit } else { 0 };
    Membership { unit_at_minimum, window, weight: weight.into() }
}
