//! Early signals of congestion, and under `delay` the time at which a packet leaves.
//!
//! Both go by the last queue on the packet's way: that of its flow, or else of its key, or else its
//! rule's bucket, or else its pool.

use super::{
    bucket::bucket_of,
    job::{Job, Place, copy},
    stage::{Kind, Phase, Stage},
};
use crate::{
    abi::{compiled_policy::CompiledAction, counters::Verdict, time::Ticks, word::Word},
    limiter::codel::{Backlog, Congestion},
    machine::Machine,
};

pub struct Queue;

impl Stage for Queue {
    const KIND: Kind = Kind::Queue;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        match phase {
            Phase::Ask => {
                job.action.has(CompiledAction::ECN | CompiledAction::EARLY_DROP)
                    && !job.has(Job::COMMITTED)
            }
            _ => {
                job.delays()
                    && !job.observes()
                    && (job.notes.bucket.exists() || job.has(Job::WAITS))
            }
        }
        .into()
    }

    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (codel, last_departure) = last_queue(machine, job)?;
        let (queue, segments) = (&job.notes.pressure, u64::from(job.packet.segments.max(1)));
        let ahead = queue.level.max(job.notes.firm_wait);
        let backlog = Backlog {
            ahead,
            level: ahead + queue.price[0] - queue.price[0] / segments,
            capacity: if job.delays() { job.notes.own.limit } else { queue.limit },
            frame: queue.price[1],
            is_queue: job.delays(),
            is_first: last_departure <= job.now,
        };
        // A packet ceiling has the bucket's second word.
        let has_word = leaf(job).exists() || job.action.limits.ceiling.capacity == 0;
        let can_mark = job.action.has(CompiledAction::ECN) && job.packet.is_markable();
        match backlog.congestion(has_word.then_some(codel), can_mark, job.now) {
            Congestion::None => {}
            _ if can_mark => job.flags |= Job::MARK,
            Congestion::Standing if job.action.has(CompiledAction::EARLY_DROP) => {
                job.verdict = Verdict::Early
            }
            _ => {}
        }
        Some(())
    }

    #[inline(always)]
    fn charge(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let waits = job.has(Job::WAITS) || job.notes.flow_node.exists();
        job.departure = job.departure.max(job.now + if waits { job.notes.wait } else { 0 });
        // Whatever becomes of the shares, a flow never overtakes itself.
        let node = job.node_at(machine, leaf(job))?;
        job.departure = job.departure.max(node.last_departure.get());
        node.last_departure.set(job.departure);
        Some(())
    }
}

#[inline(always)]
fn leaf(job: &Job) -> Place {
    if job.action.has(CompiledAction::FAIR) { job.notes.flow_node } else { job.notes.key_node }
}

/// Makes the job's pressure that of the queue. Gives CoDel's word, and when the last packet leaves.
#[inline(always)]
fn last_queue<'a>(machine: &'a impl Machine, job: &mut Job) -> Option<(&'a Word, Ticks)> {
    // What is critical never waits in a pool, so that is no queue of its.
    let is_in_line = job.has(Job::WAITS) || !job.delays();
    if !job.notes.bucket.exists() && (job.notes.depth == 0 || job.observes() || !is_in_line) {
        return None;
    }
    if let Some(node) = job.node_at(machine, leaf(job)) {
        if !job.notes.flow_node.exists() {
            job.add_own_bucket();
        }
        return Some((&node.codel, node.last_departure.get()));
    }
    copy(&mut job.notes.pressure, &job.notes.own);
    let bucket = match bucket_of(machine, job) {
        Some(bucket) => bucket,
        None => {
            let policy = machine.policy(job.generation);
            &machine
                .pool_state(job.levels.get(&policy, job.notes.path + job.notes.depth - 1)?.slot)?
                .bucket
        }
    };
    Some((&bucket.second, bucket.last_departure()))
}
