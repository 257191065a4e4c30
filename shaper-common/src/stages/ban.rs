//! Drops what comes from a banned source, and bans a source that its rule has dropped too often.

use super::{
    job::Job,
    stage::{Kind, Phase, Stage},
};
use crate::{
    abi::{
        ban::{Origin, Prefix, STRIKE_SETS},
        compiled_policy::{CompiledAction, CompiledPolicy},
        counters::{HostCounter, Verdict},
        flows::Tag,
        key::{Field, Key, Mask, family},
    },
    classify::Matched,
    limiter::ban_table,
    machine::Machine,
    parse::Packet,
};

pub struct Bans;

impl Bans {
    /// Whether a packet has to be asked about. That comes ahead of its job, and of every limit.
    #[inline(always)]
    pub fn concern(machine: &impl Machine, side: Matched, packet: &Packet) -> bool {
        machine.host_state().is_some_and(|host| !host.bans.is_empty())
            && !packet.key.is_egress()
            && !packet.is(Packet::NEIGHBOUR_DISCOVERY)
            && !side.action.has(CompiledAction::PASS)
    }
}

impl Stage for Bans {
    const KIND: Kind = Kind::Bans;

    #[inline(always)]
    fn turns(job: &Job, phase: Phase) -> u32 {
        let bans = job.action.has(CompiledAction::BANS) && !job.packet.key.is_egress();
        (phase == Phase::Refused && bans).into()
    }

    /// Needs nothing of the job but its packet, and always sets the verdict.
    #[inline(always)]
    fn ask(machine: &impl Machine, job: &mut Job) -> Option<()> {
        job.verdict = Verdict::Pass;
        if !ban_table::enforce(machine, Origin::Manual, &job.packet, &mut job.banned)
            && !ban_table::enforce(machine, Origin::Automatic, &job.packet, &mut job.banned)
        {
            return None;
        }
        machine.count_for_host(HostCounter::Banned, &job.packet);
        job.refuse(Verdict::Banned)
    }

    #[inline(always)]
    fn refused(machine: &impl Machine, job: &mut Job) -> Option<()> {
        let (policy, now) = (machine.policy(job.generation), job.now(machine));
        let (terms, key) = (&job.stages(&policy)?.ban, &job.packet.key);
        if terms.verdicts >> (job.verdict as u32 % 16) & 1 == 0
            || key.get(Field::FAMILY) == family::UNKNOWN
        {
            return None;
        }
        job.banned = Prefix::of_source(key, terms.lengths[usize::from(key.is_v6())].into());
        let source = Key { src: job.banned.address, dst: [0; 2], fields: key.fields };
        let hash = policy.header()?.secret.hash(&source, &Mask::ADDRESSES, job.entry.id);
        let strikes = machine.strikes(Tag(hash).set_among(STRIKE_SETS))?;
        if !strikes.strike(hash, job.packet.segments.into(), terms, now) {
            return None;
        }
        if !ban_table::add(machine, &job.banned, [now, now + terms.lasts, job.entry.id, 0, 0]) {
            machine.count_for_host(HostCounter::NoBanSlot, &job.packet);
        }
        Some(())
    }
}
