//! Holds a packet against the gauge of each kind of limit.

use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Level},
        counters::Verdict,
        defence::{GAUGES, Gauge, Rank, Reach},
        key::{Field, Mask, scramble},
        time::Ticks,
        word::unbounded,
    },
    features::Features,
    limiter::flood::{LEARNED_CAPACITY, Load, fill},
    machine::Machine,
    stages::{
        bucket,
        job::{Job, Place},
    },
    steps::{Lookup, SlowSteps},
};

impl Reach {
    /// The part of a key that tells one of its limits from another.
    pub const fn mask(self) -> Mask {
        let (v4, dst6) = match self {
            Self::Address => (0xffff_ffff, [!0; 2]),
            Self::Prefix => (0xffff_ff00, [!0 << 16, 0]),
            Self::Total => return Mask { v4: 0, fields: [0; 2], src6: [0; 2], dst6: [0; 2] },
        };
        Mask { v4, fields: [0; 2], src6: [0; 2], dst6 }.and(Field::FAMILY)
    }
}

pub fn bucket(machine: &impl SlowSteps, job: &mut Job, action: &CompiledAction) -> Lookup<Verdict> {
    let (policy, bucket) = (machine.policy(job.generation), bucket::of(machine, job)?);
    let limits = job.limits(&policy, action)?;
    let mut load = Load {
        cost: bucket.cost(&limits.rate, &job.packet),
        level: bucket.level(job.now),
        top: limits.rate.capacity,
    };
    if limits.ceiling.capacity != 0 {
        load.cost = load.cost.max(bucket.cost(&limits.ceiling, &job.packet));
        load.level = load.level.max(bucket.second.get().saturating_sub(job.now));
        load.top = load.top.min(limits.ceiling.capacity);
    }
    let hash = if job.bucket.kind == Place::TABLE { job.tag } else { job.slot.into() };
    let gauge = hashed(machine, hash)?;
    if !meet(machine, job, gauge, load) {
        return Some(Verdict::Pass);
    }
    job.flags |= Job::BUCKET_FLOODED;
    if job.is_proven() {
        // Shares keep the level halfway from the floor to the top, which no other rank can reach. In a
        // queue, what others have put there is time to wait all the same.
        if !job.uses(Features::DELAY) {
            job.defence.floor = Rank::ceiling(Rank::Established as u32, [0, load.top]);
        }
        return Some(Verdict::Pass);
    }
    // The flood is not to steer the shares of the proven flows.
    job.action_flags &= !CompiledAction::FAIR;
    let ceiling = Rank::ceiling(job.rank_at(gauge, load), [0, load.top]);
    let is_refused = load.level >= ceiling && !job.has(Job::COMMITTED);
    Some(if is_refused && job.verdict == Verdict::Pass { Verdict::Overflow } else { job.verdict })
}

/// `job.turn` is a [`Reach`]. Tells whether the packet is refused.
pub fn learned(machine: &impl SlowSteps, job: &mut Job) -> Lookup<bool> {
    let (policy, slot) = (machine.policy(job.generation), job.defence.slot);
    let (secret, key) = (&policy.header()?.secret, &job.packet.key);
    let salt = u64::from(slot) << 8 | u64::from(job.turn) << 1 | u64::from(job.observes());
    let gauge = match job.turn {
        0 => hashed(machine, secret.hash(key, &const { Reach::Address.mask() }, salt))?,
        1 => hashed(machine, secret.hash(key, &const { Reach::Prefix.mask() }, salt))?,
        _ if job.observes() => hashed(machine, salt)?,
        _ => &machine.pool_state(slot)?.flood.gauge,
    };
    let cost = machine.defender(slot)?.learned_cost(job.turn as usize);
    let cost = cost.wrapping_mul(job.packet.segments.into());
    Some(police(machine, job, gauge, cost, LEARNED_CAPACITY))
}

/// For the pool whose turn it is. Tells whether the packet is refused, which it is only if its rule
/// observes. Such a rule does not fill the pool, so it gets a bucket beside that.
pub fn pool(machine: &impl SlowSteps, job: &mut Job) -> Lookup<bool> {
    let policy = machine.policy(job.generation);
    let level = job.levels.get(&policy, job.path + job.turn)?;
    if level.flags & Level::GUARDED == 0 {
        return Some(false);
    }
    let pool = machine.pool_state(level.slot)?;
    let rate = level.limits.rate.with_overhead(job.stages(&policy)?.overhead);
    let cost = rate.cost(rate.units(job.packet.bytes.into(), job.packet.segments.into()), 0);
    let (cost, top) = (unbounded(pool.cost_here(level.flags, cost, job.now)), level.band[1]);
    if job.observes() {
        return Some(police(machine, job, hashed(machine, !u64::from(level.slot))?, cost, top));
    }
    let (gauge, load) = (&pool.flood.gauge, Load { cost, level: pool.bucket.level(job.now), top });
    if meet(machine, job, gauge, load) && job.turn < job.defence.flooded_from {
        (job.defence.flooded_from, job.defence.rank_in_pools) =
            (job.turn, job.rank_at(gauge, load));
        job.flags |= Job::UNDER_PRESSURE;
    }
    Some(false)
}

fn hashed(machine: &impl Machine, hash: u64) -> Lookup<&Gauge> {
    machine.gauge((scramble(hash) % GAUGES as u64) as usize)
}

/// Tells the gauge of the packet, and whether its limit is flooded. If so, the packet has a rank.
fn meet(machine: &impl SlowSteps, job: &mut Job, gauge: &Gauge, load: Load) -> bool {
    if !job.is_proven() {
        gauge.note_unproven(load, job.now);
    } else if !job.packet.is_tcp() {
        gauge.note_proven(load, job.now);
    }
    if !gauge.is_flooded(job.now) {
        return false;
    }
    job.flags |= Job::FLOODED;
    if job.defence.rank == 0 {
        machine.rank_source(job);
        machine.screen_packet(job);
    }
    true
}

/// Makes a limit of the gauge's own bucket. Tells whether that refuses the packet.
fn police(machine: &impl SlowSteps, job: &mut Job, gauge: &Gauge, cost: Ticks, top: Ticks) -> bool {
    let level = gauge.admitted.get().saturating_sub(job.now);
    let ceiling = match meet(machine, job, gauge, Load { cost, level, top }) {
        true => Rank::ceiling(job.defence.rank, [0, top]),
        false => top,
    };
    fill(&gauge.admitted, cost, ceiling, job.now) >= ceiling && !job.has(Job::COMMITTED)
}

impl Job {
    /// Its rank at one flooded limit.
    fn rank_at(&self, gauge: &Gauge, load: Load) -> u32 {
        let rank = self.defence.rank;
        if self.is_proven() || gauge.take_reserve(rank, load, self.now) {
            Rank::Proven as u32
        } else {
            rank
        }
    }
}
