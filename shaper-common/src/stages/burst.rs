//! [Curbs bursts](crate::limiter::burst) in the buckets and pools that have the default capacity.

use super::{Answer, Run, bucket, job::Job};
use crate::{
    abi::{
        bucket::{Bucket, Limit},
        compiled_policy::{CompiledAction, CompiledPolicy, MAX_DEPTH},
        counters::Verdict,
        key::Mask,
        word::Word,
    },
    features::Features,
    limiter::burst::{ONSET, is_excess},
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

/// Shorter frames are those of games, calls and acknowledgements, and fill no link.
const BULK_FRAME: u32 = 600;

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    let is_filling = |bucket: &Bucket| bucket.level(run.job.now) > ONSET;
    if run.uses(Features::CURBS_BURSTS)
        && run.bucket.is_some_and(is_filling)
        && !run.job.has(Job::BUCKET_FLOODED)
        && run.machine.curb_bucket(run.job, run.action)
    {
        return Err(Verdict::Overflow);
    }
    Ok(())
}

/// Follows the pool whose turn it is.
pub(super) fn ask_pool(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.job.has(Job::FILLS_POOL) && run.job.is_bulk() && run.machine.curb_pool(run.job) {
        Err(Verdict::Shed)
    } else {
        Ok(())
    }
}

pub fn check_bucket(
    machine: &impl Machine,
    job: &mut Job,
    action: &CompiledAction,
) -> Lookup<bool> {
    let (bucket, policy) = (bucket::of(machine, job)?, machine.policy(job.generation));
    let (rate, goes_by_shares) = (&job.limits(&policy, action)?.rate, bucket.holds_clamped());
    let is_excess = check(machine, job, (bucket, &bucket.second), rate, goes_by_shares)?;
    job.flags |= if is_excess { Job::BUCKET_SURGES } else { 0 };
    Some(is_excess && !goes_by_shares)
}

pub fn check_pool(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let charge = &job.pool_charges[job.turn as usize % MAX_DEPTH];
    let (pool, goes_by_shares) = (machine.pool_state(charge.slot)?, job.has(Job::BESIDE_CLAMPED));
    let is_excess = check(machine, job, (&pool.bucket, &pool.burst), &charge.rate, goes_by_shares)?;
    if !is_excess || job.has(Job::PROTECTED) {
        return Some(false);
    }
    job.shares.culprit = job.turn + 1;
    job.shares.terms.curb();
    Some(!goes_by_shares)
}

/// Beside clamped senders the shares are known, and tell better than a vote who sends too much.
fn check(
    machine: &impl Machine,
    job: &Job,
    (bucket, state): (&Bucket, &Word),
    rate: &Limit,
    goes_by_shares: bool,
) -> Lookup<bool> {
    if !job.is_bulk() {
        return Some(false);
    }
    let flow =
        machine.policy(job.generation).header()?.secret.hash(&job.packet.key, &Mask::FLOW, 0);
    let flow = (!goes_by_shares).then_some(flow as u16);
    Some(is_excess(state, flow, bucket.level(job.now), rate.cost_of_a_frame(), job.now))
}

impl Job {
    /// TCP that is not clamped would wait for its timer after such a loss, and fall below its rate.
    fn is_bulk(&self) -> bool {
        self.packet.frame_len() >= BULK_FRAME && !self.packet.is_tcp() && !self.has(Self::COMMITTED)
    }
}
