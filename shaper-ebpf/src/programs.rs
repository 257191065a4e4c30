//! The entry points. They differ only in how they read a frame and spell a verdict.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use shaper_common::{account::Verdict, decide::decide, frame::Packet};

use crate::{
    context::{Context, Tc, Xdp},
    diagnostics,
    kernel::Kernel,
};

#[xdp(frags)]
pub fn shaper_xdp(context: XdpContext) -> u32 {
    let mut packet = Packet::default();
    Xdp(context.ctx).headers(&mut packet);
    if passes(&packet) { xdp_action::XDP_PASS } else { xdp_action::XDP_DROP }
}

#[classifier]
pub fn shaper_in(context: TcContext) -> i32 {
    tc::<false, false>(&context)
}

#[classifier]
pub fn shaper_out(context: TcContext) -> i32 {
    tc::<true, false>(&context)
}

#[classifier]
pub fn shaper_in_bare(context: TcContext) -> i32 {
    tc::<false, true>(&context)
}

#[classifier]
pub fn shaper_out_bare(context: TcContext) -> i32 {
    tc::<true, true>(&context)
}

#[inline(always)]
fn tc<const EGRESS: bool, const BARE: bool>(context: &TcContext) -> i32 {
    let context = Tc::<EGRESS, BARE>(context.skb.skb);
    let mut packet = Packet::default();
    context.headers(&mut packet);
    context.split(&mut packet);
    // `TC_ACT_OK` would skip every program and filter behind ours.
    if passes(&packet) { TC_ACT_UNSPEC } else { TC_ACT_SHOT }
}

#[inline(always)]
fn passes(packet: &Packet) -> bool {
    let verdict = shaper_decide(packet);
    diagnostics::report(packet, verdict);
    verdict == Verdict::Pass as u32
}

/// A global function, so that the verifier walks it once and not once for each path through the
/// parser. In return it assumes that the pointer may be null.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_decide(packet: *const Packet) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let packet = unsafe { packet.as_ref() };
    let verdict = || decide(&Kernel, Kernel::image()?, packet?);
    verdict().unwrap_or(Verdict::Pass) as u32
}
