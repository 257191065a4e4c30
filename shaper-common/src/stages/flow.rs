//! The share of its bucket that a flow gets, so that a light one does not suffer from heavy ones.

use super::{Answer, Run, bucket, clamp::Pacing, job::Job};
use crate::{
    abi::{
        bucket::Bucket,
        compiled_policy::{CompiledAction, CompiledPolicy, Header, Membership},
        counters::Verdict,
        flows::Tag,
        key::Mask,
        state::Node,
    },
    features::Features,
    limiter::fair::{NEARLY_EMPTY, POLICED_WINDOW},
    machine::Machine,
    parse::Packet,
    steps::{Lookup, SlowSteps},
};

/// Decides whether the rule's own bucket puts the packet under pressure.
pub fn look_for_pressure(run: &mut Run<impl Machine>) {
    const ALWAYS: Features = Features::DELAY.or(Features::SIGNALS).or(Features::ADAPTS);
    if run.uses(Features::SHARED_FLOWS) && run.bucket.is_some_and(Bucket::holds_clamped) {
        run.job.action_flags |= CompiledAction::FAIR;
        run.job.flags |= Job::UNDER_PRESSURE;
    } else if run.uses(ALWAYS) || (run.uses(Features::FAIR) && tells_flows_apart(run)) {
        run.job.flags |= Job::UNDER_PRESSURE;
    }
}

/// A plain policer with one bucket ignores its flows for as long as it is nearly empty.
fn tells_flows_apart(run: &Run<impl Machine>) -> bool {
    const NOT_PLAIN: u32 = CompiledAction::PER_FLOW
        | CompiledAction::QUOTA
        | CompiledAction::OBSERVE
        | CompiledAction::BANS;
    let (job, limits) = (&*run.job, run.limits);
    if run.action.has(NOT_PLAIN) || job.packet.is(Packet::FRAGMENT | Packet::LINK_CONTROL) {
        return true;
    }
    let Some(bucket) = run.bucket else { return false };
    bucket.level(job.now) >= limits.rate.capacity / NEARLY_EMPTY || !bucket.is_under(limits)
}

fn is_fair(run: &Run<impl Machine>) -> bool {
    run.machine.features().has(Features::SHARED_FLOWS) && run.job.uses(Features::FAIR)
}

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    if is_fair(run) { run.machine.ask_flow_share(run.job).answer() } else { Ok(()) }
}

/// A light flow that finds the bucket full of another's packets has to be noticed, too.
pub fn note_refusal(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    let is_full = matches!(verdict, Verdict::Overflow | Verdict::Pool | Verdict::Shed);
    if !is_fair(run) || !is_full {
        return;
    }
    // Every packet that a subscriber sends over its plan comes here, so that case takes no call.
    match run.state.filter(|_| !run.job.is_keyed()) {
        Some(state) => {
            meet(&state.node, Some(&state.bucket), run.header, run.job);
            state.node.share.note_overflow(run.job.now);
        }
        None => run.machine.note_refused_flow(run.job),
    }
}

pub fn check(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    let (key, flow) = find_and_meet(machine, job)?;
    let delays = job.uses(Features::DELAY);
    job.add_own_bucket();
    (job.shares.class, job.pacing.parent) = (0, Pacing::KEY);
    job.offer(machine, &key.share, delays, true);
    if !job.has(Job::SHARING | Job::TRACKING) {
        return Some(Verdict::Pass);
    }
    if job.has(Job::BUCKET_SURGES) {
        job.shares.terms.curb();
    }
    let window = if delays { job.shares.own.limit } else { POLICED_WINDOW };
    let (node, place) = job.enter(machine, flow)?;
    job.shares.flow_node = place;
    match job.join_sparse(node, key, window) {
        Some(cost) => job.shares.sparse_flow_cost = cost,
        None => return Some(job.culprits_verdict()),
    }
    if job.has(Job::BESIDE_CLAMPED) && !job.packet.is_tcp() {
        let (shares, level) = (&mut job.shares, key.codel.get().saturating_sub(job.now));
        shares.inelastic_cost = shares.terms.favour(&shares.pressure, level);
    }
    match job.join(machine, node, &Membership { unit_at_minimum: 0, window, weight: 1 }) {
        Some(cost) => job.shares.flow_cost = cost,
        None => return Some(job.culprits_verdict()),
    }
    Some(Verdict::Pass)
}

pub fn note_refused(machine: &impl Machine, job: &mut Job) -> Lookup {
    find_and_meet(machine, job)?.0.share.note_overflow(job.now);
    Some(())
}

/// Gives the key's node, and the flow's tag.
fn find_and_meet<'a>(machine: &'a impl Machine, job: &mut Job) -> Lookup<(&'a Node, Tag)> {
    let (policy, key) = (machine.policy(job.generation), job.key_node(machine)?);
    Some((key, meet(key, bucket::of(machine, job), policy.header()?, job)))
}

/// Tells the key's node of the packet's flow, and gives that flow's tag.
fn meet(key: &Node, bucket: Option<&Bucket>, header: &Header, job: &Job) -> Tag {
    let last_use = bucket.map_or(job.now, |bucket| bucket.empty_at.get());
    let flow = header.secret.hash(&job.packet.key, &Mask::FLOW, job.tag);
    key.share.meet(flow, 0, last_use, job.now);
    Tag(flow)
}
