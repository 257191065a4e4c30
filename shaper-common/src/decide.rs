//! The path of a packet from its headers to its verdict.

use crate::{
    abi::{
        compiled_policy::{CompiledPolicy, Generation, Header},
        counters::{Counter, HostCounter, Verdict},
        key::Field,
        time::Ticks,
    },
    classify::{Hook, Matched},
    parse::Packet,
    stages::{
        Phase::{Ask, Charge, Refused},
        Runner, Stage,
        ban::Bans,
        bucket::OwnBucket,
        defence::Defence,
        fast_path,
        flow::FlowShare,
        fragment::Fragment,
        job::Job,
        key::KeyShare,
        pool::Pools,
        queue::Queue,
        quota::Quota,
        upkeep::Upkeep,
    },
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ruling {
    pub verdict: Verdict,
    /// The rule only observes, so the packet passes whatever the verdict.
    pub observed: bool,
    /// It is to carry an ECN mark.
    pub mark: bool,
    /// To be left on the packet, so that the same rule does not charge it again at the next
    /// interface. Zero where interfaces are not stacked.
    pub receipt: u16,
    /// When it is to leave; zero unless its rule delays.
    pub departure: Ticks,
}

impl Ruling {
    #[inline(always)]
    pub fn passes(&self) -> bool {
        self.verdict == Verdict::Pass || self.observed
    }
}

/// The stages, in order. All are asked before any is charged, so a refused packet takes nothing.
#[inline(always)]
fn ask(runner: &impl Runner, job: &mut Job) {
    Upkeep::run(Ask, runner, job);
    Fragment::run(Ask, runner, job);
    Quota::run(Ask, runner, job);
    OwnBucket::run(Ask, runner, job);
    Defence::run(Ask, runner, job);
    Pools::run(Ask, runner, job);
    KeyShare::run(Ask, runner, job);
    FlowShare::run(Ask, runner, job);
    Queue::run(Ask, runner, job);
}

#[inline(always)]
pub fn charge(runner: &impl Runner, job: &mut Job) {
    // The quota goes first, as the one stage that can still refuse: it is exact on all CPUs.
    Quota::run(Charge, runner, job);
    if job.verdict == Verdict::Pass {
        OwnBucket::run(Charge, runner, job);
        Pools::run(Charge, runner, job);
        KeyShare::run(Charge, runner, job);
        FlowShare::run(Charge, runner, job);
        Queue::run(Charge, runner, job);
        Fragment::run(Charge, runner, job);
    }
}

#[inline(always)]
pub fn refused(runner: &impl Runner, job: &mut Job) {
    // A link's upkeep goes first, as the one stage that can overturn a refusal.
    Upkeep::run(Refused, runner, job);
    if job.verdict != Verdict::Pass {
        OwnBucket::run(Refused, runner, job);
        Defence::run(Refused, runner, job);
        Pools::run(Refused, runner, job);
        FlowShare::run(Refused, runner, job);
        Fragment::run(Refused, runner, job);
        Bans::run(Refused, runner, job);
    }
}

/// Decides about the job's packet, charges it and counts it. `None` lets it pass: there is no policy.
#[inline(always)]
pub fn decide<H: Hook>(runner: &impl Runner, hook: H, job: &mut Job) -> Option<Ruling> {
    let generation = runner.generation()?;
    if !H::HAS_METADATA {
        return rule(runner, hook, generation, job);
    }
    hook.open_tunnel(generation, job);
    // Its rule may put a tunnel's id or a cgroup there.
    let interface = job.packet.key.get(Field::INTERFACE);
    let ruling = rule(runner, hook, generation, job);
    job.packet.key.replace(Field::INTERFACE, interface);
    ruling
}

#[inline(always)]
fn rule<H: Hook>(
    runner: &impl Runner,
    hook: H,
    generation: Generation,
    job: &mut Job,
) -> Option<Ruling> {
    let packet = &mut job.packet;
    let policy = runner.policy(generation);
    let header = policy.header()?;
    if packet.notes != 0 {
        if packet.is(Packet::EXEMPT) {
            runner.count_for_host(HostCounter::Exempt, packet);
            return Some(Ruling::default());
        }
        if packet.is(Packet::MALFORMED) {
            runner.count_for_host(HostCounter::Malformed, packet);
        }
        if packet.is(Packet::FRAGMENT) {
            runner.complete_fragment(generation, packet);
        }
    }
    if H::HAS_METADATA {
        hook.read_socket(generation, header, job);
    }
    let side = Matched::of::<H>(runner, &policy, header, generation, job).unwrap_or(Matched::NONE);
    if H::HAS_METADATA {
        job.metadata.complete(&mut job.packet.key, side.action);
    }
    if Bans::concern(runner, side, &job.packet) {
        runner.ask::<Bans>(job);
        if job.verdict == Verdict::Banned {
            return Some(Ruling { verdict: Verdict::Banned, ..Ruling::default() });
        }
    }
    let packet = &job.packet;
    let mut receipt = 0;
    let mut is_paid = false;
    if side.exists() && header.flags & Header::STACKED_INTERFACES != 0 {
        receipt = side.receipt(header);
        is_paid = receipt == packet.receipt;
    }

    // Most packets need no job.
    if packet.notes & !Packet::MALFORMED == 0 {
        if !side.exists() {
            runner.count_for_host(HostCounter::Unmatched, packet);
            return Some(Ruling::default());
        }
        if is_paid {
            return Some(Ruling::default());
        }
        if let Some(verdict) = fast_path::decide(runner, (generation, header), side, packet) {
            side.count(runner, verdict.into(), packet);
            return Some(Ruling { verdict, receipt, ..Ruling::default() });
        }
    }
    job.start(generation, header, if is_paid { Matched::NONE } else { side });
    ask(runner, job);
    if job.is_open() {
        runner.charge(job);
    }
    if job.verdict != Verdict::Pass {
        runner.refused(job);
    }
    Some(Ruling { receipt, ..finish(runner, job, is_paid) })
}

/// Counts the packet.
#[inline(always)]
fn finish(runner: &impl Runner, job: &Job, is_paid: bool) -> Ruling {
    let (side, packet, verdict) = (job.side(), &job.packet, job.verdict);
    if job.has(Job::EXEMPT) || !side.exists() {
        if !is_paid {
            runner.count_for_host(
                if job.has(Job::EXEMPT) { HostCounter::Exempt } else { HostCounter::Unmatched },
                packet,
            );
        }
        return Ruling::default();
    }
    let passes = verdict == Verdict::Pass;
    let (observed, mark) = (!passes && job.observes(), passes && job.has(Job::MARK));
    if observed || mark {
        side.count(runner, if mark { Counter::MARKED } else { Counter::WOULD_DROP }, packet);
    }
    side.count(runner, if observed { Verdict::Pass } else { verdict }.into(), packet);
    Ruling { verdict, observed, mark, receipt: 0, departure: job.departure }
}
