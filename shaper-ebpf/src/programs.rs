//! The entry points. They differ only in how they read a frame and spell a verdict.

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use shaper_common::{
    bypass::Port,
    classify::Hook,
    features::Features,
    machine::Machine,
    pipeline::{decide, follow},
    ruling::Ruling,
    stages::job::Job,
    steps::SlowSteps,
};

use crate::{
    apply::{Apply, take_diversion},
    bypass::Bypass,
    context::{Context, Tc, Xdp},
    diagnostics,
    kernel::{KERNEL, Kernel},
    steps,
};

/// Most policies use no feature. They get a copy of the pipeline that does not even ask.
macro_rules! with_kernel {
    ($run:ident($($argument:expr),*)) => {{
        const PLAIN: u64 = Features::ALWAYS.or(Features::TEST_CLOCK).0;
        if KERNEL.features().has(Features(!PLAIN)) {
            $run(&KERNEL, $($argument),*)
        } else {
            $run(&Kernel::<PLAIN>, $($argument),*)
        }
    }};
}

fn run<C: Apply + Hook>(context: C) -> C::Action {
    // SAFETY: this is the only call.
    let Some(job) = (unsafe { steps::job() }) else { return C::PASS };
    context.headers(&mut job.packet);
    with_kernel!(rule(context, job))
}

fn rule<C: Apply + Hook>(kernel: &impl SlowSteps, context: C, job: &mut Job) -> C::Action {
    let ruling = decide(kernel, context, job).unwrap_or(Ruling::PASS);
    conclude(kernel, context, job, ruling)
}

fn cross(kernel: &impl SlowSteps, bypass: Bypass, job: &mut Job) -> u32 {
    let ruling = match job.crossing.has(Port::LIMITS) {
        true => decide(kernel, bypass, job),
        false => follow(kernel, bypass, job),
    };
    match ruling.map(|ruling| conclude(kernel, bypass.0, job, ruling)) {
        Some(Xdp::PASS) => bypass.redirect(job),
        Some(action) => action,
        None => Xdp::PASS,
    }
}

fn conclude<C: Apply>(kernel: &impl Machine, context: C, job: &Job, ruling: Ruling) -> C::Action {
    if kernel.features().has(Features::DIAGNOSTICS) {
        // The key may have a tunnel's id or a cgroup in place of the interface by now.
        diagnostics::log_packet(&job.packet, context.envelope().interface, ruling.passes());
    }
    context.apply(ruling, &job.packet)
}

/// For a direction of an interface in which no rule looks.
fn only_follow(context: Tc) -> i32 {
    // SAFETY: this is the only call.
    let Some(job) = (unsafe { steps::job() }) else { return Tc::PASS };
    context.headers(&mut job.packet);
    let ruling = follow(&KERNEL, context, job).unwrap_or(Ruling::PASS);
    context.apply(ruling, &job.packet)
}

#[xdp(frags)]
#[inline(always)]
pub fn shaper_xdp(context: XdpContext) -> u32 {
    run(Xdp(context.ctx))
}

#[xdp(frags)]
#[inline(always)]
pub fn shaper_bypass(context: XdpContext) -> u32 {
    // SAFETY: this is the only call.
    let Some(job) = (unsafe { steps::job() }) else { return Xdp::PASS };
    let bypass = Bypass(Xdp(context.ctx));
    if bypass.read(job).is_none() {
        return Xdp::PASS;
    }
    with_kernel!(cross(bypass, job))
}

macro_rules! classifiers {
    ($($name:ident: $run:ident $direction:ident, bare $bare:literal;)*) => {$(
        #[classifier]
        #[inline(always)]
        pub fn $name(context: TcContext) -> i32 {
            let direction = shaper_common::abi::side::Direction::$direction;
            $run(Tc { skb: context.skb.skb, direction, bare: $bare })
        }
    )*};
}

classifiers! {
    shaper_in: run Ingress, bare false;
    shaper_out: run Egress, bare false;
    shaper_in_bare: run Ingress, bare true;
    shaper_out_bare: run Egress, bare true;
    shaper_ack_in: only_follow Ingress, bare false;
    shaper_ack_out: only_follow Egress, bare false;
    shaper_ack_in_bare: only_follow Ingress, bare true;
    shaper_ack_out_bare: only_follow Egress, bare true;
}

/// The condition of the last filter on ingress, whose action takes delayed packets to the IFB.
#[classifier]
pub fn shaper_divert(context: TcContext) -> i32 {
    const MATCH: i32 = -1;
    if take_diversion(context.skb.skb) { MATCH } else { 0 }
}
