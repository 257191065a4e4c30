//! The entry points. They differ only in how they read a frame and spell a verdict.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use shaper_common::{
    classify::{self, Answer},
    decide::decide,
    frame::Packet,
    image::Image,
};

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

const DROP: u32 = 0;
const PASS: u32 = 1;
const UNDECIDED: u32 = 2;

/// The stack has no room for a search inside a decision, so a decision that needs one gives up and
/// is made again with the answer. If the policy changes in between, the answer does not fit. That
/// can happen only once, since the daemon waits for running programs after each change.
#[inline(always)]
fn passes(packet: &Packet) -> bool {
    let mut verdict = shaper_decide(packet, Answer::default().0);
    for _ in 0..2 {
        if verdict == UNDECIDED {
            verdict = shaper_decide(packet, shaper_search(packet));
        }
    }
    let passes = verdict != DROP;
    diagnostics::report(packet, passes);
    passes
}

/// A global function, so that the verifier walks it once and not once for each path through the
/// parser. In return it assumes that the pointer may be null.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_decide(packet: *const Packet, answer: u64) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let packet = unsafe { packet.as_ref() };
    let ruling = || decide(&Kernel { answer: Answer(answer) }, Kernel::image()?, packet?);
    ruling().map_or(UNDECIDED, |ruling| if ruling.passes() { PASS } else { DROP })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_search(packet: *const Packet) -> u64 {
    // SAFETY: as above.
    let packet = unsafe { packet.as_ref() };
    let answer = || {
        let (image, key) = (Kernel::image()?, &packet?.key);
        let header = image.header()?;
        let found = classify::search(image, header, key);
        Some(Answer::new(classify::question(header, key), found))
    };
    answer().unwrap_or_default().0
}
