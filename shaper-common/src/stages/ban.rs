//! Drops what comes from a banned source, and bans a source that its rule has dropped too often.

use super::{Run, bucket, job::Job, link_control};
use crate::{
    abi::{
        ban::{Network, Origin, Prefix, STRIKE_SETS},
        compiled_policy::{CompiledAction, CompiledPolicy},
        counters::{HostCounter, Verdict},
        flows::Tag,
        key::{Field, Key, Mask, family},
    },
    features::Features,
    limiter::ban_table,
    machine::Machine,
    parse::Packet,
    ruling::Ruling,
    steps::{Lookup, SlowSteps},
};

pub fn is_banned(machine: &impl SlowSteps, action: Option<&CompiledAction>, job: &mut Job) -> bool {
    let Some(bans) = machine.host_state().map(|host| &host.bans) else { return false };
    !bans.is_empty()
        && !job.packet.key.is_egress()
        && !action.is_some_and(|it| it.has(CompiledAction::PASS))
        // One step for both would take too much of the stack.
        && (bans.has(Origin::Manual) && machine.find_manual_ban(job)
            || bans.has(Origin::Automatic) && machine.find_automatic_ban(job))
}

/// For a packet whose source [is banned](is_banned).
pub fn ruling(machine: &impl SlowSteps, job: &mut Job) -> Ruling {
    if job.packet.is(Packet::NEIGHBOUR_DISCOVERY) && machine.spare_from_ban(job) {
        return Ruling::PASS;
    }
    Ruling::BANNED
}

/// Neighbour discovery passes a ban within its budget. Only the rest is counted as banned.
pub fn spare(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    job.action_flags = 0;
    if link_control::exempt(machine, job)? {
        return Some(true);
    }
    job.packet.notes &= !Packet::NEIGHBOUR_DISCOVERY;
    machine.count_for_host(HostCounter::Banned, &job.packet);
    let is_counted = ban_table::charge(machine, Origin::Manual, job);
    if !is_counted {
        ban_table::charge(machine, Origin::Automatic, job);
    }
    Some(false)
}

pub fn note_refusal(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    if run.uses(Features::BANS) {
        run.job.verdict = verdict;
        run.machine.count_strike(run.job, run.action);
    }
}

pub fn find_manual(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    find(machine, Origin::Manual, job)
}

pub fn find_automatic(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    find(machine, Origin::Automatic, job)
}

/// Looks for a ban on the packet's source, and counts the packet there.
fn find(machine: &impl Machine, origin: Origin, job: &mut Job) -> Lookup<bool> {
    let is_banned = ban_table::enforce(machine, origin, job);
    if is_banned && !job.packet.is(Packet::NEIGHBOUR_DISCOVERY) {
        machine.count_for_host(HostCounter::Banned, &job.packet);
    }
    Some(is_banned)
}

/// Counts a drop against the packet's source, and bans that in its network once it has had too many.
pub fn strike(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup {
    let (policy, now) = (machine.policy(job.generation), job.now);
    // Or a full pool would keep an offender's bucket from overflowing, and so spare it the ban.
    if let Verdict::Pool | Verdict::Shed = job.verdict
        && let Some(bucket) = bucket::of(machine, job)
    {
        bucket.fill(job.limits(&policy, action)?, &job.packet, now);
    }
    let (terms, key) = (&job.stages(&policy)?.ban, &job.packet.key);
    let counts = terms.verdicts >> (job.verdict as u32 % 16) & 1 != 0;
    if !counts || key.is_egress() || key.get(Field::FAMILY) == family::UNKNOWN {
        return Some(());
    }
    let network = Network::of(machine, job);
    job.banned = Prefix::of_source(key, terms.lengths[usize::from(key.is_v6())]).within(network);
    let source = Key { src: job.banned.address, dst: [0; 2], fields: key.fields };
    let hash =
        policy.header()?.secret.hash(&source, &Mask::ADDRESSES, job.entry.id ^ network.salt());
    let strikes = machine.strikes(Tag(hash).set_among(STRIKE_SETS))?;
    if strikes.strike(hash, job.packet.segments.into(), terms, now)
        && !ban_table::add(machine, &job.banned, [now, now + terms.lasts, job.entry.id, 0, 0])
    {
        machine.count_for_host(HostCounter::NoBanSlot, &job.packet);
    }
    Some(())
}
