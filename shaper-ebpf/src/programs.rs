//! The entry points. They differ in how they read a frame and spell a verdict. Each comes plain, with
//! the optional stages, and with those and metadata, so that a policy pays only for what it needs.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use shaper_common::{
    abi::time::TICKS_PER_NS,
    classify::Hook,
    decide::{Ruling, decide},
    stages::job::Job,
};

use crate::{
    actions::take_diversion,
    context::{Context, Tc, Xdp},
    diagnostics,
    kernel::Kernel,
    metadata::Headers,
    runner,
};

#[xdp(frags)]
#[inline(always)]
pub fn shaper_xdp(context: XdpContext) -> u32 {
    xdp::<false>(&context, Headers)
}

#[xdp(frags)]
#[inline(always)]
pub fn staged_xdp(context: XdpContext) -> u32 {
    xdp::<true>(&context, Headers)
}

#[xdp(frags)]
#[inline(always)]
pub fn full_xdp(context: XdpContext) -> u32 {
    xdp::<true>(&context, Xdp(context.ctx))
}

#[inline(always)]
fn xdp<const STAGES: bool>(context: &XdpContext, hook: impl Hook) -> u32 {
    // SAFETY: this is the only call.
    let (context, Some(job)) = (Xdp(context.ctx), unsafe { runner::job() }) else {
        return xdp_action::XDP_PASS;
    };
    context.headers(&mut job.packet);
    let ruling = rule::<STAGES>(hook, job);
    if STAGES && ruling.mark {
        context.mark(&job.packet);
    }
    if ruling.passes() { xdp_action::XDP_PASS } else { xdp_action::XDP_DROP }
}

macro_rules! classifiers {
    ($($plain:ident, $staged:ident, $full:ident: egress $egress:literal, bare $bare:literal;)*) => {$(
        #[classifier]
        #[inline(always)]
        pub fn $plain(context: TcContext) -> i32 {
            tc::<false, _>(Tc { skb: context.skb.skb, egress: $egress, bare: $bare }, Headers)
        }

        #[classifier]
        #[inline(always)]
        pub fn $staged(context: TcContext) -> i32 {
            tc::<true, _>(Tc { skb: context.skb.skb, egress: $egress, bare: $bare }, Headers)
        }

        #[classifier]
        #[inline(always)]
        pub fn $full(context: TcContext) -> i32 {
            let context = Tc { skb: context.skb.skb, egress: $egress, bare: $bare };
            tc::<true, _>(context, context)
        }
    )*};
}

classifiers! {
    shaper_in, staged_in, full_in: egress false, bare false;
    shaper_out, staged_out, full_out: egress true, bare false;
    shaper_in_bare, staged_in_bare, full_in_bare: egress false, bare true;
    shaper_out_bare, staged_out_bare, full_out_bare: egress true, bare true;
}

/// The condition of the last filter on ingress, whose action takes delayed packets to the IFB.
#[classifier]
pub fn shaper_divert(context: TcContext) -> i32 {
    const MATCH: i32 = -1;
    if take_diversion(context.skb.skb) { MATCH } else { 0 }
}

#[inline(always)]
fn tc<const STAGES: bool, H: Hook>(context: Tc, hook: H) -> i32 {
    // SAFETY: this is the only call.
    let Some(job) = (unsafe { runner::job() }) else { return TC_ACT_UNSPEC };
    context.headers(&mut job.packet);
    if !H::HAS_METADATA {
        context.split(&mut job.packet);
    }
    job.packet.receipt = context.receipt();
    let ruling = rule::<STAGES>(hook, job);
    if !ruling.passes() {
        return TC_ACT_SHOT;
    }
    if ruling.receipt != 0 {
        context.leave_receipt(ruling.receipt);
    }
    if STAGES && ruling.mark {
        context.mark(&job.packet);
    }
    if STAGES && ruling.departure != 0 {
        context.hold_until(ruling.departure / TICKS_PER_NS);
    }
    // `TC_ACT_OK` would skip every program and filter behind ours.
    TC_ACT_UNSPEC
}

#[inline(always)]
fn rule<const STAGES: bool>(hook: impl Hook, job: &mut Job) -> Ruling {
    let ruling = decide(&Kernel::<STAGES>, hook, job).unwrap_or_default();
    diagnostics::report(&job.packet, ruling.passes());
    ruling
}
