//! Early signals of congestion, and under `delay` the packet's earliest departure time (EDT).
//!
//! Both go by the last queue on the packet's way: that of its flow, or else of its key, or else its
//! rule's bucket, or else its pool.

use super::{
    Answer, Run, bucket,
    job::{Job, Place},
};
use crate::{
    abi::{compiled_policy::CompiledAction, counters::Verdict, time::Ticks, word::Word},
    features::Features,
    limiter::codel::{Backlog, Congestion},
    machine::Machine,
    steps::{Lookup, SlowSteps},
};

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.uses(Features::SIGNALS) && !run.job.has(Job::COMMITTED) {
        run.machine.signal_congestion(run.job, run.action).answer()?;
    }
    Ok(())
}

/// Marks the packet, or drops it early, if its sender has to slow down.
pub fn signal(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup<Verdict> {
    let delays = job.uses(Features::DELAY);
    // What is critical never waits in a pool, so that is no queue of its.
    let waits_in_pool = job.depth != 0 && !job.observes() && (job.has(Job::WAITS) || !delays);
    if !job.bucket.exists() && !waits_in_pool {
        return Some(Verdict::Pass);
    }
    // A packet ceiling takes the bucket's second word, which CoDel has otherwise.
    let has_ceiling = job.limits(&machine.policy(job.generation), action)?.ceiling.capacity != 0;
    let (codel, last_departure) = last_queue(machine, job)?;
    let (queue, segments) = (&job.shares.pressure, u64::from(job.packet.segments.max(1)));
    let ahead = queue.level.max(job.shares.firm_wait);
    let backlog = Backlog {
        ahead,
        level: ahead + queue.price[0] - queue.price[0] / segments,
        capacity: if delays { job.shares.own.limit } else { queue.limit },
        frame: queue.price[1],
        is_queue: delays,
        is_first: last_departure <= job.now,
    };
    let has_word = leaf(job).exists() || !has_ceiling;
    let can_mark = job.uses(Features::ECN) && job.packet.is_markable();
    match backlog.congestion(has_word.then_some(codel), can_mark, job.now) {
        Congestion::None => {}
        _ if can_mark && job.observes() => {}
        _ if can_mark => job.shares.edits = job.shares.edits.with_congestion_mark(),
        Congestion::Standing if job.uses(Features::EARLY_DROP) => return Some(Verdict::Early),
        _ => {}
    }
    Some(Verdict::Pass)
}

/// Works out when a delayed packet leaves.
pub(super) fn schedule(machine: &impl Machine, job: &mut Job) {
    let is_queued = job.bucket.exists() || job.has(Job::WAITS);
    if !job.uses(Features::DELAY) || job.observes() || !is_queued {
        return;
    }
    let waits = job.has(Job::WAITS) || job.shares.flow_node.exists();
    let mut departure = job.shares.departure.max(job.now + if waits { job.shares.wait } else { 0 });
    // Whatever becomes of the shares, a flow never overtakes itself.
    if let Some(node) = job.node_at(machine, leaf(job)) {
        departure = departure.max(node.last_departure.get());
        node.last_departure.set(departure);
    }
    job.shares.departure = departure;
}

fn leaf(job: &Job) -> Place {
    if job.uses(Features::FAIR) { job.shares.flow_node } else { job.shares.key_node }
}

/// Makes the job's pressure that of the queue. Gives CoDel's word, and when the last packet leaves.
fn last_queue<'a>(machine: &'a impl Machine, job: &mut Job) -> Lookup<(&'a Word, Ticks)> {
    if let Some(node) = job.node_at(machine, leaf(job)) {
        if !job.shares.flow_node.exists() {
            job.add_own_bucket();
        }
        return Some((&node.codel, node.last_departure.get()));
    }
    job.shares.pressure = job.shares.own;
    let bucket = match bucket::of(machine, job) {
        Some(bucket) => bucket,
        None => {
            let policy = machine.policy(job.generation);
            &machine.pool_state(job.levels.get(&policy, job.path + job.depth - 1)?.slot)?.bucket
        }
    };
    Some((&bucket.second, bucket.last_departure()))
}
