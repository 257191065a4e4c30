//! Drops what comes from a banned source, and bans a source that its rule has dropped too often.

use super::{Run, bucket, job::Job};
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
    parse::{Packet, Vni},
    steps::{Lookup, SlowSteps},
};

pub fn is_banned(machine: &impl SlowSteps, action: Option<&CompiledAction>, job: &mut Job) -> bool {
    machine.host_state().is_some_and(|host| !host.bans.is_empty())
        && !job.packet.key.is_egress()
        && !job.packet.is(Packet::NEIGHBOUR_DISCOVERY)
        && !action.is_some_and(|it| it.has(CompiledAction::PASS))
        && machine.find_ban(job)
}

pub fn note_refusal(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    if run.uses(Features::BANS) {
        run.job.verdict = verdict;
        run.machine.count_strike(run.job, run.action);
    }
}

/// Looks for a ban on the packet's source, and counts the packet there.
pub fn find(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let Job { packet, metadata, banned, .. } = job;
    let network = || {
        let vni = if machine.features().has(Features::METADATA) { metadata.vni } else { Vni::NONE };
        Network::of(machine, &packet.key, vni, packet.key.get(Field::INTERFACE) as u32)
    };
    let is_banned = ban_table::enforce(machine, Origin::Manual, packet, network, banned)
        || ban_table::enforce(machine, Origin::Automatic, packet, network, banned);
    if is_banned {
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
    let (vni, interface) = match machine.features().has(Features::METADATA) {
        true => (job.metadata.vni, job.interface),
        false => (Vni::NONE, key.get(Field::INTERFACE) as u32),
    };
    let network = Network::of(machine, key, vni, interface);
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
