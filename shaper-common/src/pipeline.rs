//! The path of a packet from its headers to its ruling, in the order in which it happens.
//!
//! Each [stage](crate::stages) first checks, inline, whether the packet needs it. Most do not. One
//! that does enters a *slow step*, which the kernel runs as a function of its own.

use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Header},
        counters::{Counter, HostCounter, Verdict},
        key::Field,
    },
    bypass,
    classify::{Hook, Matched},
    features::Features,
    parse::Packet,
    ruling::{Disposition, Ruling},
    stages::{
        Answer, Run, ban, bucket, burst, clamp, connection, defence, flow, fragment, job::Job, key,
        link_control, plan, pool, queue, quota,
    },
    steps::SlowSteps,
};

/// Decides about the job's packet, charges it and counts it. `None` leaves it undecided: there
/// is no policy, or it cannot [`bypass`] the stack.
pub fn decide(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job) -> Option<Ruling> {
    let follows = machine.features().has(Features::CONNECTIONS);
    if follows {
        (job.flags, job.action_flags, job.tcp.flags) = (0, 0, 0);
    }
    let mut ruling = apply_policy(machine, hook, job)?;
    if follows {
        defence::conclude(machine, hook, job, &mut ruling);
        connection::follow(machine, hook, job, &mut ruling);
    }
    Some(ruling)
}

/// For the direction of an interface that no rule looks at, and that only has to see acknowledgements.
pub fn follow(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job) -> Option<Ruling> {
    (job.generation, job.action_flags, job.tcp.flags) = (machine.generation()?, 0, 0);
    connection::start(machine, machine.policy(job.generation).header()?, job);
    let mut ruling = Ruling::PASS;
    connection::follow(machine, hook, job, &mut ruling);
    Some(ruling)
}

fn apply_policy<H: Hook>(machine: &impl SlowSteps, hook: H, job: &mut Job) -> Option<Ruling> {
    job.generation = machine.generation()?;
    let policy = machine.policy(job.generation);
    let header = policy.header()?;

    hook.unwrap(machine.features(), job);
    if job.packet.notes != 0 {
        if job.packet.is(Packet::EXEMPT) {
            machine.count_for_host(HostCounter::Exempt, &job.packet);
            return Some(Ruling::PASS);
        }
        if job.packet.is(Packet::MALFORMED) {
            // Some bridges drop these.
            if H::BYPASSES {
                return None;
            }
            machine.count_for_host(HostCounter::Malformed, &job.packet);
        }
        // A first fragment that was left to the stack may still be on its way there.
        if job.packet.is(Packet::FRAGMENT) && !machine.complete_fragment(job) && H::BYPASSES {
            return None;
        }
    }

    if machine.features().has(Features::CONNECTIONS) {
        connection::start(machine, header, job);
        if defence::challenge::is_answer(machine, hook, job) {
            return Some(Ruling::TAKEN);
        }
    }
    hook.read_socket(machine.features(), header, job);
    if machine.features().has(Features::METADATA) {
        job.interface = job.packet.key.get(Field::INTERFACE) as u32;
    }
    let Some(matched) = Matched::of(machine, &policy, header, job) else {
        return Some(without_rule(machine, job));
    };
    if ban::is_banned(machine, Some(matched.action), job) {
        return Some(ban::ruling(machine, job));
    }
    let matched = plan::choose(machine, (&policy, header), matched, job)?;
    if H::BYPASSES && bypass::needs_stack(machine, &matched) {
        return None;
    }
    if machine.features().has(Features::METADATA) {
        job.metadata.complete(&mut job.packet.key, matched.action);
    }
    job.charged_mark = 0;
    if header.flags & Header::STACKED_INTERFACES != 0 {
        job.charged_mark = matched.charged_mark(header);
        if job.charged_mark == hook.charged_mark() {
            return Some(pass_uncharged(machine, job));
        }
    }

    let run = &mut Run::start(machine, header, matched, job)?;
    let ruling = limit(run, hook, &policy);
    Some(Ruling { charged_mark: run.job.charged_mark, ..ruling })
}

/// Holds a packet against the limits of its rule.
fn limit<'a>(
    run: &mut Run<'a, impl SlowSteps>,
    hook: impl Hook,
    policy: &'a impl CompiledPolicy,
) -> Ruling {
    if link_control::passes_ahead_of_rule(run) {
        return Ruling::PASS;
    }
    let Err(refusal) = ask(run, hook, policy).and_then(|()| charge(run)) else {
        return count(run, Verdict::Pass);
    };
    if link_control::passes_in_spite_of(run, refusal) {
        return Ruling::PASS;
    }
    refuse(run, refusal);
    count(run, refusal)
}

/// Every limit is asked before any is charged, so a refused packet takes nothing from any.
fn ask<'a>(
    run: &mut Run<'a, impl SlowSteps>,
    hook: impl Hook,
    policy: &'a impl CompiledPolicy,
) -> Answer {
    defence::look_ahead(run);
    clamp::look_ahead(run, hook);
    let own =
        fragment::ask(run).and_then(|()| quota::ask(run, policy)).and_then(|()| bucket::ask(run));
    defence::ask(run, hook, own)?;
    clamp::look_for_stream(run);
    burst::ask(run)?;
    key::ask_ahead(run)?;
    pool::look_for_congestion(run);
    if run.is_under_pressure() {
        run.machine.measure_pressure(run.job, run.action);
        pool::ask(run)?;
        key::ask(run)?;
        flow::ask(run)?;
        queue::ask(run)?;
    }
    Ok(())
}

fn charge(run: &mut Run<impl SlowSteps>) -> Answer {
    // The quota goes first, as the one limit that can still refuse: it is exact on all CPUs.
    quota::charge(run)?;
    bucket::charge(run);
    plan::charge(run);
    pool::charge(run);
    if run.is_under_pressure() {
        run.machine.charge_shares(run.job);
    }
    fragment::remember(run, Verdict::Pass);
    Ok(())
}

fn refuse(run: &mut Run<impl SlowSteps>, verdict: Verdict) {
    fragment::remember(run, verdict);
    bucket::note_refusal(run, verdict);
    if run.is_under_pressure() {
        pool::note_refusal(run, verdict);
        flow::note_refusal(run, verdict);
    }
    ban::note_refusal(run, verdict);
}

/// Counts the packet for its rule, and says what is to be done with it.
fn count(run: &Run<impl SlowSteps>, verdict: Verdict) -> Ruling {
    let mut ruling = Ruling { verdict, ..Ruling::PASS };
    let mut counter = verdict.into();
    if verdict == Verdict::Pass {
        if run.is_under_pressure() {
            (ruling.edits, ruling.departure) = (run.job.shares.edits, run.job.shares.departure);
            if ruling.edits.marks_congestion() {
                run.count(Counter::MARKED);
            }
        }
    } else if run.action.has(CompiledAction::OBSERVE) {
        run.count(Counter::WOULD_DROP);
        if run.uses(Features::POOL) && matches!(verdict, Verdict::Pool | Verdict::Shed) {
            run.count(Counter::POOL_WOULD_DROP);
        }
        counter = Verdict::Pass.into();
    } else {
        ruling.disposition = Disposition::Drop;
    }
    run.count(counter);
    ruling
}

fn without_rule(machine: &impl SlowSteps, job: &mut Job) -> Ruling {
    if ban::is_banned(machine, None, job) {
        return ban::ruling(machine, job);
    }
    let is_exempt = job.packet.is(Packet::NEIGHBOUR_DISCOVERY);
    let counter = if is_exempt { HostCounter::Exempt } else { HostCounter::Unmatched };
    machine.count_for_host(counter, &job.packet);
    pass_uncharged(machine, job)
}

/// For a packet that has no rule, or that its rule has charged at an earlier interface.
fn pass_uncharged(machine: &impl SlowSteps, job: &mut Job) -> Ruling {
    if job.packet.is(Packet::FRAGMENT) {
        machine.pass_uncharged_fragment(job);
    }
    Ruling::PASS
}

/// Hands the list of slow steps to another macro. Each has its signature, the function that it
/// runs, and the [`Features`] of which a program needs any to contain it.
#[macro_export]
macro_rules! with_slow_steps {
    ($then:ident) => {
        $then! {
            fn find_tunnel(job) -> Tunnel = classify::find_tunnel, TUNNELS;
            fn complete_fragment(job) -> bool = stages::fragment::complete, ALWAYS;
            fn find_rows(job) -> bool = classify::search::find_rows, ALWAYS;
            fn find_first_rule(job) -> () = classify::search::find_first_rule, ALWAYS;
            fn find_subscriber(job) -> Match = classify::search::find_subscriber, ALWAYS;
            fn find_manual_ban(job) -> bool = stages::ban::find_manual, ALWAYS;
            fn find_automatic_ban(job) -> bool = stages::ban::find_automatic, ALWAYS;
            fn spare_from_ban(job) -> bool = stages::ban::spare, ALWAYS;
            fn takes_alternative(job, action) -> bool = stages::plan::takes_alternative, ALTERNATIVES;
            fn pass_uncharged_fragment(job) -> () = stages::fragment::pass_uncharged, ALWAYS;
            fn exempt_link_control(job) -> bool = stages::link_control::exempt, ALWAYS;

            fn prepare_defence(job) -> () = stages::defence::prepare, DEFENDED;
            fn follow_first_fragment(job) -> Verdict = stages::fragment::follow_first, ALWAYS;
            fn enter_quota_key(job, action) -> Verdict = stages::quota::find_or_enter, QUOTA;
            fn renew_quota(job) -> () = stages::quota::renew, QUOTA;
            fn exhaust_quota(job) -> Verdict = stages::quota::exhaust, QUOTA;
            fn admit_flow(job, action) -> Admission = stages::bucket::admit, ALWAYS;
            fn adopt_limits(job, action) -> () = stages::bucket::adopt, ALWAYS;
            fn find_connection(job) -> () = stages::connection::find, CONNECTIONS;
            fn defend(job, action) -> Verdict = stages::defence::check, DEFENDED;
            fn seek_proof(job) -> () = stages::defence::rank::by_proof, DEFENDED;
            fn rank_source(job) -> () = stages::defence::rank::by_source, DEFENDED;
            fn screen_packet(job) -> () = stages::defence::rank::by_signature, DEFENDED;
            fn guard_bucket(job, action) -> Verdict = stages::defence::guard::bucket, DEFENDED;
            fn guard_learned(job) -> bool = stages::defence::guard::learned, DEFENDED;
            fn guard_pool(job) -> bool = stages::defence::guard::pool, DEFENDED;
            fn find_stream(job, action) -> () = stages::clamp::find, CLAMPS;
            fn curb_bucket(job, action) -> bool = stages::burst::check_bucket, CURBS_BURSTS;
            fn repeat_refusal(job) -> Verdict = stages::key::repeat, POOL;
            fn survey_pools(job) -> bool = stages::pool::is_any_congested, POOL;
            fn measure_pressure(job, action) -> () = stages::member::measure, PRESSURE;
            fn ask_pool(job) -> Verdict = stages::pool::check, POOL;
            fn curb_pool(job) -> bool = stages::burst::check_pool, POOL;
            fn ask_key_share(job) -> Verdict = stages::key::check, POOL;
            fn ask_flow_share(job) -> Verdict = stages::flow::check, SHARED_FLOWS;
            fn signal_congestion(job, action) -> Verdict = stages::queue::signal, SIGNALS;

            fn announce_low_quota(job) -> () = stages::quota::announce_low, QUOTA;
            fn settle_bucket(job) -> () = stages::bucket::settle, ALWAYS;
            fn reprice_bucket(job, action) -> () = stages::bucket::reprice, ALWAYS;
            fn spend_credit(job) -> () = stages::plan::spend_credit, BURSTS;
            fn charge_pools(job) -> () = stages::pool::charge_all, POOL;
            fn settle_pool(job) -> () = stages::pool::settle, POOL;
            fn reprice_pool(job) -> () = stages::pool::reprice, POOL;
            fn charge_shares(job) -> () = stages::member::charge, PRESSURE;
            fn remember_fragment(job) -> () = stages::fragment::record, ALWAYS;

            fn announce_overflow(job) -> () = stages::bucket::announce, ALWAYS;
            fn blame_pool(job) -> () = stages::pool::blame, POOL;
            fn note_refused_flow(job) -> () = stages::flow::note_refused, SHARED_FLOWS;
            fn count_strike(job, action) -> () = stages::ban::strike, BANS;

            fn tally_defended(job) -> bool = stages::defence::sample::tally, DEFENDED;
            fn keep_sample(job) -> () = stages::defence::sample::keep, DEFENDED;
            fn make_challenge(job) -> bool = stages::defence::challenge::make, DEFENDED;
            fn take_answer(job) -> bool = stages::defence::challenge::take_answer, DEFENDED;

            fn follow_exchange(job) -> () = stages::connection::note_exchange, DEFENDED;
            fn follow_connection(job) -> bool = stages::connection::note, CONNECTIONS;
            fn pace_stream(job) -> () = stages::clamp::pace, CLAMPS;
            fn clamp_window(job) -> Clamp = stages::clamp::window, CONNECTIONS;
            fn measure_segment(job) -> () = stages::measure::segment, MEASURED;
            fn measure_handshake(job) -> () = stages::measure::handshake, MEASURED;
            fn end_round_trip(job) -> () = stages::measure::end_round_trip, MEASURED;
            fn claim_stream(job) -> bool = stages::measure::claim, MEASURED;
            fn report_segments(job) -> () = stages::measure::report_segments, MEASURED;
        }
    };
}
