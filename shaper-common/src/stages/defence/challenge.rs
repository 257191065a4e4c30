//! Answers a SYN that a flooded limit has refused with a [challenge](crate::limiter::challenge),
//! and takes the reset that comes back.

use crate::{
    abi::{
        compiled_policy::CompiledPolicy,
        connection::{Status, option},
        counters::{HostCounter, Verdict},
        defence::REPLY_BUDGETS,
        flows::Tag,
        key::{Key, Mask},
        time::{TICKS_PER_SECOND, Ticks},
    },
    classify::Hook,
    features::Features,
    limiter::{challenge, connection_table::identify, flood::fill},
    machine::Machine,
    parse::Segment,
    ruling::{Disposition, Ruling},
    stages::{
        connection::{self, Tcp},
        job::Job,
    },
    steps::{Lookup, SlowSteps},
};

/// A forger can aim the challenges at a victim, so each /24 or /56 gets 500 a second at most.
const NETWORK: Mask = Mask { v4: !0 << 40, src6: [!0 << 8, 0], dst6: [0; 2], ..Mask::ADDRESSES };
const COST_FOR_A_NETWORK: Ticks = TICKS_PER_SECOND / 500;
const CAPACITY: Ticks = TICKS_PER_SECOND / 4;

pub(super) fn offer(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job, ruling: &mut Ruling) {
    let is_due = !ruling.passes() && job.has(Job::FLOODED) && job.packet.is_opening_syn();
    if is_due && !job.is_proven() {
        hook.read_segment(job);
        if machine.make_challenge(job) {
            (ruling.disposition, ruling.challenge) =
                (Disposition::Challenge, job.defence.challenge);
        }
    }
}

/// Tells whether the packet is the answer to a challenge. That is meant for us, and meets no rule.
pub fn is_answer(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job) -> bool {
    machine.features().has(Features::DEFENDED)
        && job.tcp.has(Tcp::FOLLOWED)
        && job.packet.tcp_flags() & Segment::RST != 0
        && {
            connection::look_up(machine, hook, job);
            machine.take_answer(job)
        }
}

/// Tells whether the SYN gets one.
pub fn make(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let (syn, key, now) = (&job.tcp.segment, &job.packet.key, job.now);
    let kind = syn.flags & (Segment::SYN | Segment::ACK | Segment::RST | Segment::FIN);
    // No data is ever reflected, and the sender of a signed SYN would not believe us.
    let is_plain =
        kind == Segment::SYN && syn.payload == 0 && syn.options & option::UNTOUCHABLE == 0;
    // A proof would not help against a quota, or against the sender's own limit.
    let is_crowded_out =
        matches!(job.verdict, Verdict::Pool | Verdict::Shed) || job.has(Job::BUCKET_FLOODED);
    if !is_plain || !is_crowded_out || !is_unicast(key) {
        return Some(false);
    }
    let policy = machine.policy(job.generation);
    let (secret, cost) = (&policy.header()?.secret, job.stages(&policy)?.challenge_cost);
    let network =
        machine.reply_budget((secret.hash(key, &NETWORK, 0) % REPLY_BUDGETS as u64) as _)?;
    if fill(network, COST_FOR_A_NETWORK, CAPACITY, now) >= CAPACITY
        || fill(&machine.defender(job.defence.slot)?.challenges, cost, CAPACITY, now) >= CAPACITY
    {
        return Some(false);
    }
    let until = machine.challenging_until()?;
    if until.get() < now + challenge::LASTS {
        until.set(now + challenge::LASTS + TICKS_PER_SECOND);
    }
    job.defence.challenge = challenge::number(identify(secret, key).0, syn.sequence, now);
    machine.count_for_host(HostCounter::Challenge, &job.packet);
    Some(true)
}

pub fn take_answer(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let (tcp, now) = (&job.tcp, machine.now());
    let is_live = || {
        tcp.connection(machine)
            .is_some_and(|it| it.entry.status.get().phase() == Status::ESTABLISHED)
    };
    if now >= machine.challenging_until()?.get()
        || !tcp.segment.is_read()
        || !challenge::has_cookie(Tag(tcp.tag), tcp.segment.sequence, now)
        || is_live()
    {
        return Some(false);
    }
    let policy = machine.policy(job.generation);
    let header = policy.header()?;
    let ticket = challenge::ticket(&header.secret, &job.packet.key);
    let granted = machine.connections_of(ticket, header.node_sets)?.grant(ticket, now);
    let counter =
        if granted.is_some() { HostCounter::Proof } else { HostCounter::NoConnectionSlot };
    machine.count_for_host(counter, &job.packet);
    Some(true)
}

fn is_unicast(key: &Key) -> bool {
    let first_of_groups = if key.is_v6() { 0xff } else { 224 };
    key.src[0] >> 56 < first_of_groups && key.dst[0] >> 56 < first_of_groups
}
