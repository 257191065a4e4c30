//! Holds all fragments of a datagram against the same limits, in whatever order they come.
//!
//! **Problem.** Only the first fragment has the ports, or a tunnel's inner packet. It may come last.
//! A sender can also add a decoy: a first fragment with other ports, which the receiver discards.
//!
//! **Approach.** The first fragment leaves its key and its verdict in the
//! [table of datagrams](crate::limiter::datagram). A later one takes the key, and so meets the same
//! rule and bucket. There it is dropped if the first was, and otherwise is charged even to a bucket
//! that is full by now. One that finds nothing is an ordinary packet with no ports.
//!
//! The table also has the bytes that have passed, and who was charged for them. A first fragment that
//! meets another bucket is charged for them too, but they are not counted again. While a bucket
//! still expects bytes of a datagram, no first fragment can take that elsewhere.
//!
//! **Limits.** Some thousand other datagrams between two fragments make the table forget.

use core::hint::black_box;

use bytemuck::Zeroable;

use super::{Answer, Run, job::Job};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Header},
        counters::Verdict,
        key::{Field, Mask, traits},
        time::Ticks,
    },
    features::Features,
    limiter::{
        bucket::FULL_FRAME,
        datagram::{Datagram, Fate, Ledger, Payer},
    },
    machine::Machine,
    parse::Packet,
    steps::{Lookup, SlowSteps},
};

/// What the pipeline knows of a fragment.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Fragment {
    /// It is a piece of two datagrams if it is [`Packet::FRAGMENTED_TWICE`]. The outer one comes first.
    pieces: [Piece; 2],
    now: Ticks,
    /// The bytes of other fragments that it is charged for.
    debt: u32,
    /// Nonzero if that is less than what has passed.
    is_in_arrears: u32,
}

impl Fragment {
    /// The fewest that the debt can have come in.
    fn frames_owed(&self) -> u32 {
        self.debt.div_ceil(FULL_FRAME as u32)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
struct Piece {
    datagram: u64,
    role: Role,
}

#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
enum Role {
    /// It leaves the datagram's record alone.
    Bystander = 0,
    Later,
    First,
    /// The first of a tunnel's datagram, with the inner packet.
    FirstOfTunnel,
}

/// Tells the datagram of a fragment from all others in its direction.
pub fn hash(header: &Header, packet: &Packet) -> u64 {
    header.secret.hash(&packet.key, &Mask::ADDRESSES, packet.id.into())
}

pub fn ask(run: &mut Run<impl SlowSteps>) -> Answer {
    if run.job.packet.is(Packet::FRAGMENT) {
        let has_limits = run.limits.rate.capacity != 0 || run.action.has(CompiledAction::STAGED);
        if !has_limits || run.job.observes() {
            run.job.flags |= Job::UNCHARGED;
        }
        run.machine.follow_first_fragment(run.job).answer()?;
    }
    Ok(())
}

pub fn remember(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    if run.job.packet.is(Packet::FRAGMENT) {
        run.job.verdict = verdict;
        run.machine.remember_fragment(run.job);
    }
}

/// Finds the fragment's datagram, and gives a later fragment the key of the first. This comes before
/// its rule is found. It fails for a later one whose first is unknown.
pub fn complete(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let (policy, packet) = (machine.policy(job.generation), &job.packet);
    let direction = packet.key.get(Field::TRAITS) & traits::EGRESS;
    let own = Piece {
        datagram: hash(policy.header()?, packet) ^ direction << 32,
        role: if packet.key.is_later_fragment() { Role::Later } else { Role::First },
    };
    let has_tunnels = machine.features().has(Features::TUNNELS);
    let fragment = &mut job.fragment;
    (fragment.pieces, fragment.now) = ([own, Piece::zeroed()], machine.now());
    (fragment.debt, fragment.is_in_arrears) = (0, 0);
    if has_tunnels && job.metadata.is_inner != 0 && job.metadata.outer_datagram != 0 {
        let datagram = job.metadata.outer_datagram ^ direction << 32;
        fragment.pieces[0] = Piece { datagram, role: Role::FirstOfTunnel };
        if packet.is(Packet::FRAGMENTED_TWICE) {
            fragment.pieces[1] = own;
        }
    }

    let datagram = Datagram::new(machine, own.datagram, fragment.now);
    if own.role == Role::Later {
        let fate = datagram.fate()?;
        // The outer packet's addresses and the inner one's ports would make no sense together.
        if fate.is_tunnelled() {
            has_tunnels.then_some(())?;
            datagram.read_inner(&mut job.packet.key, &mut job.metadata)?;
        }
        fate.complete(&mut job.packet.key);
    }
    Some(true)
}

/// Gives a later fragment the verdict of the first, and a first one what it owes for the others.
pub fn follow_first(machine: &impl Machine, job: &mut Job) -> Lookup<Verdict> {
    job.verdict = Verdict::Pass;
    for index in 0..2 {
        // Read afresh, so that all paths through the last turn become one for the verifier.
        let job = black_box(&mut *job);
        let Piece { datagram, role } = job.fragment.pieces[index];
        let datagram = Datagram::new(machine, datagram, job.fragment.now);
        match role {
            Role::Bystander => {}
            Role::Later => _ = follow(&datagram, job),
            Role::First | Role::FirstOfTunnel => lead(&datagram, job, index),
        }
    }
    job.packet.bytes += job.fragment.debt;
    job.packet.segments += job.fragment.frames_owed();
    Some(job.verdict)
}

fn follow(datagram: &Datagram<impl Machine>, job: &mut Job) -> Option<()> {
    let fate = datagram.fate()?.followed_under(job.entry.id)?;
    datagram.set_fate(fate);
    job.flags |= Job::COMMITTED;
    if job.verdict == Verdict::Pass {
        job.verdict = fate.verdict();
    }
    Some(())
}

fn lead(datagram: &Datagram<impl Machine>, job: &mut Job, index: usize) {
    let ledger = datagram.ledger();
    if ledger.payer == job.payer() || ledger.payer == job.rule_as_payer() {
        return;
    }
    let is_charged = !job.has(Job::UNCHARGED);
    if ledger.expected != 0 {
        job.fragment.pieces[index].role = Role::Bystander;
        if is_charged {
            job.verdict = Verdict::Denied;
        }
    } else if is_charged {
        // After another first fragment the id may just be in use again, and most of the bytes old.
        let most = if datagram.fate().is_some() { job.packet.remainder } else { u16::MAX };
        job.fragment.debt += u32::from(ledger.passed.min(most));
        job.fragment.is_in_arrears |= u32::from(most < ledger.passed);
    }
}

/// Leaves what has become of the fragment for the others, and gives it its own length again.
pub fn record(machine: &impl Machine, job: &mut Job) -> Lookup {
    job.packet.bytes -= job.fragment.debt;
    job.packet.segments -= job.fragment.frames_owed();
    for index in 0..2 {
        // Read afresh, so that all paths through the last turn become one for the verifier.
        let job = black_box(&mut *job);
        let Piece { datagram, role } = job.fragment.pieces[index];
        if role == Role::Bystander {
            continue;
        }
        let datagram = Datagram::new(machine, datagram, job.fragment.now);
        let mut ledger = datagram.ledger();
        if job.verdict == Verdict::Pass || job.observes() {
            enter(&mut ledger, job, role, datagram.fate().is_some());
        }
        datagram.set_ledger(ledger);
        if role != Role::Later {
            let is_tunnelled =
                machine.features().has(Features::TUNNELS) && role == Role::FirstOfTunnel;
            if is_tunnelled {
                datagram.write_inner(&job.packet.key, job.metadata.vni);
            }
            datagram.set_fate(Fate::new(job.entry.id, job.verdict, is_tunnelled, &job.packet.key));
        }
    }
    Some(())
}

/// Enters a fragment that passes. `follows` tells whether a first fragment has come before it.
fn enter(ledger: &mut Ledger, job: &Job, role: Role, follows: bool) {
    if role == Role::Later {
        if !follows {
            ledger.add_payer(job.rule_as_payer());
        }
        return ledger.add_bytes(job.packet.bytes);
    }
    // A length can be forged, so it lowers neither what is expected nor what is owed in the end.
    if !job.has(Job::UNCHARGED) {
        let ahead = if follows { 0 } else { ledger.passed };
        ledger.expected = ledger.expected.max(job.packet.remainder.saturating_sub(ahead));
    }
    ledger.payer = if job.fragment.is_in_arrears == 0 { job.payer() } else { Payer::SEVERAL };
}

/// Both of the above, for a fragment that meets no rule here.
pub fn pass_uncharged(machine: &impl SlowSteps, job: &mut Job) -> Lookup {
    (job.entry.id, job.action_flags, job.flags) = (0, 0, Job::UNCHARGED);
    machine.follow_first_fragment(job);
    job.verdict = Verdict::Pass;
    machine.remember_fragment(job);
    Some(())
}

impl Job {
    /// The bucket that is charged for it.
    fn payer(&self) -> Payer {
        let has_own = !self.has(Self::UNCHARGED) && self.is_keyed();
        if has_own { Payer::new(self.tag) } else { self.rule_as_payer() }
    }

    /// For a fragment with no ports, which may meet another bucket of the rule than the first does.
    fn rule_as_payer(&self) -> Payer {
        if self.has(Self::UNCHARGED) { Payer::NOBODY } else { Payer::new(self.entry.id) }
    }
}
