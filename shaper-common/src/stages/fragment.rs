//! Gives later fragments the fate of the first, so that what is admitted can be put together.
//!
//! The first fragment leaves its ports and its verdict under a hash of its datagram. A later one
//! takes the ports, and so meets the same rule and bucket. There it is dropped if the first was, and
//! otherwise is charged even to a bucket that is full by now.
//!
//! A later fragment that finds nothing is an ordinary packet with no ports. If no limit charges it,
//! the first fragment pays for it when it comes.

use super::{Answer, Run, job::Job};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy},
        counters::Verdict,
        key::{Field, Mask, traits},
        state::{FRAGMENT_SLOTS, FragmentSlot},
    },
    machine::Machine,
    parse::Packet,
    steps::{Lookup, SlowSteps},
};

/// From the top: bits of the rule's id, how many more fragments may follow, the verdict, and the
/// fields of the key that only a first fragment has. With [`Fate::PENDING`] for a verdict, those
/// fields count the bytes that have gone ahead unpaid.
#[derive(Clone, Copy)]
struct Fate(u64);

impl Fate {
    const FIELDS: u64 = Mask::FLOW.fields[0] & !Mask::ADDRESSES.fields[0];
    const VERDICT_SHIFT: u32 = Self::FIELDS.count_ones();
    const PENDING: u32 = 31;
    const ONE_MORE: u64 = 32 << Self::VERDICT_SHIFT;
    const MORE: u64 = 127 * Self::ONE_MORE;
    const RULE: u64 = !(Self::MORE | (Self::ONE_MORE - 1));

    fn new(rule: u64, verdict: u32, fields: u64) -> Self {
        Self(
            rule & Self::RULE
                | Self::MORE
                | u64::from(verdict) << Self::VERDICT_SHIFT
                | fields & Self::FIELDS,
        )
    }

    fn verdict(self) -> u32 {
        (self.0 >> Self::VERDICT_SHIFT) as u32 & Self::PENDING
    }

    fn is_decided(self) -> bool {
        self.0 & Self::MORE != 0 && self.verdict() != Self::PENDING
    }

    fn unpaid_bytes(self) -> u32 {
        if self.verdict() == Self::PENDING {
            (self.0 & Self::FIELDS).min(u16::MAX.into()) as u32
        } else {
            0
        }
    }
}

struct Datagram<'a> {
    slot: &'a FragmentSlot,
    hash: u64,
}

impl<'a> Datagram<'a> {
    fn of(machine: &'a impl Machine, Job { packet, generation, .. }: &Job) -> Lookup<Self> {
        let salt = u64::from(packet.datagram) << 8 | packet.key.get(Field::TRAITS) & traits::EGRESS;
        let hash =
            machine.policy(*generation).header()?.secret.hash(&packet.key, &Mask::ADDRESSES, salt);
        Some(Self { slot: machine.fragments(hash as u32 % FRAGMENT_SLOTS)?, hash })
    }

    /// All zeros if there is none.
    fn fate(&self) -> Fate {
        let fate = self.slot.fate.get();
        Fate(if self.slot.check.get() ^ fate == self.hash { fate } else { 0 })
    }

    fn record(&self, fate: Fate) {
        self.slot.fate.set(fate.0);
        self.slot.check.set(self.hash ^ fate.0);
    }
}

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.job.packet.is(Packet::FRAGMENT) {
        run.machine.follow_first_fragment(run.job).answer()?;
    }
    Ok(())
}

pub fn remember(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    if run.job.packet.is(Packet::FRAGMENT) {
        if run.limits.rate.capacity == 0 && !run.action.has(CompiledAction::STAGED) {
            run.job.flags |= Job::UNCHARGED;
        }
        run.job.verdict = verdict;
        run.machine.remember_fragment(run.job);
    }
}

/// Adds to a fragment what the others of its datagram have left for it. This comes before its rule is found.
pub fn complete(machine: &impl Machine, job: &mut Job) -> Lookup {
    let (fate, packet) = (Datagram::of(machine, job)?.fate(), &mut job.packet);
    if !packet.key.is_later_fragment() {
        packet.bytes += fate.unpaid_bytes();
    } else if fate.is_decided() {
        packet.key.fields[0] = packet.key.fields[0] & !Fate::FIELDS | fate.0 & Fate::FIELDS;
    }
    Some(())
}

/// Gives a later fragment the verdict of the first, if that has met the same rule.
pub fn follow_first(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    let datagram = Datagram::of(machine, job)?;
    let fate = datagram.fate();
    let has_same_rule = (fate.0 ^ job.entry.id) & Fate::RULE == 0;
    if !job.packet.key.is_later_fragment() || !fate.is_decided() || !has_same_rule {
        return Some(Verdict::Pass);
    }
    datagram.record(Fate(fate.0 - Fate::ONE_MORE));
    job.flags |= Job::COMMITTED;
    Some(Verdict::from_number(fate.verdict()))
}

/// Leaves the fate of a first fragment for the later ones, or the bytes of an uncharged later one
/// for the first.
pub fn record(machine: &impl Machine, job: &mut Job) -> Lookup {
    let datagram = Datagram::of(machine, job)?;
    let fate = datagram.fate();
    if !job.packet.key.is_later_fragment() {
        datagram.record(Fate::new(job.entry.id, job.verdict as u32, job.packet.key.fields[0]));
    } else if job.has(Job::UNCHARGED) && !fate.is_decided() && job.verdict == Verdict::Pass {
        let unpaid = u64::from(fate.unpaid_bytes()) + u64::from(job.packet.bytes);
        datagram.record(Fate::new(0, Fate::PENDING, unpaid));
    }
    Some(())
}

/// Both of the above, for a fragment that meets no rule here.
pub fn pass_uncharged(machine: &impl SlowSteps, job: &mut Job) -> Lookup {
    (job.entry.id, job.flags, job.verdict) = (0, Job::UNCHARGED, Verdict::Pass);
    machine.follow_first_fragment(job);
    machine.remember_fragment(job);
    Some(())
}
