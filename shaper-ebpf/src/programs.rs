//! The entry points. They differ in how they read a frame and spell a verdict, and each comes with
//! and without the later stages, so that a policy that needs none pays for none.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use shaper_common::{
    abi::{compiled_policy::Image, time::TICKS_PER_NS},
    classify::{self, Answer},
    decide::decide,
    parse::Packet,
};

use crate::{
    actions::take_diversion,
    context::{Context, Tc, Xdp},
    diagnostics,
    kernel::{self, Kernel},
};

#[xdp(frags)]
pub fn shaper_xdp(context: XdpContext) -> u32 {
    xdp::<false>(&context)
}

#[xdp(frags)]
pub fn staged_xdp(context: XdpContext) -> u32 {
    xdp::<true>(&context)
}

#[inline(always)]
fn xdp<const STAGES: bool>(context: &XdpContext) -> u32 {
    let (context, mut packet) = (Xdp(context.ctx), Packet::default());
    context.headers(&mut packet);
    let order = order::<STAGES>(&packet);
    if STAGES && order & MARK != 0 {
        context.mark(&packet);
    }
    if order == DROP { xdp_action::XDP_DROP } else { xdp_action::XDP_PASS }
}

macro_rules! classifiers {
    ($($plain:ident, $staged:ident: egress $egress:literal, bare $bare:literal;)*) => {$(
        #[classifier]
        pub fn $plain(context: TcContext) -> i32 {
            tc::<false>(Tc { skb: context.skb.skb, egress: $egress, bare: $bare })
        }

        #[classifier]
        pub fn $staged(context: TcContext) -> i32 {
            tc::<true>(Tc { skb: context.skb.skb, egress: $egress, bare: $bare })
        }
    )*};
}

classifiers! {
    shaper_in, staged_in: egress false, bare false;
    shaper_out, staged_out: egress true, bare false;
    shaper_in_bare, staged_in_bare: egress false, bare true;
    shaper_out_bare, staged_out_bare: egress true, bare true;
}

/// The condition of the last filter on ingress, whose action takes delayed packets to the IFB.
#[classifier]
pub fn shaper_divert(context: TcContext) -> i32 {
    const MATCH: i32 = -1;
    if take_diversion(context.skb.skb) { MATCH } else { 0 }
}

#[inline(always)]
fn tc<const STAGES: bool>(context: Tc) -> i32 {
    let mut packet = Packet::default();
    context.read(&mut packet);
    let order = order::<STAGES>(&packet);
    if STAGES && order & MARK != 0 {
        context.mark(&packet);
    }
    if STAGES && order >= TICKS_PER_NS {
        context.hold_until(order / TICKS_PER_NS);
    }
    // `TC_ACT_OK` would skip every program and filter behind ours.
    if order == DROP { TC_ACT_SHOT } else { TC_ACT_UNSPEC }
}

/// A ruling in the one word that a global function can return: a time of departure, with these in
/// place of its fraction of a nanosecond.
type Order = u64;
const PASS: Order = 0;
const DROP: Order = 1;
const UNDECIDED: Order = 2;
const MARK: Order = 4;

#[inline(always)]
fn order<const STAGES: bool>(packet: &Packet) -> Order {
    let order = if STAGES { order_in_steps(packet) } else { rule::<false>(packet, 0) };
    diagnostics::report(packet, order != DROP);
    order
}

/// The stack has no room for a search beside the stages, so a decision that needs one gives up and
/// is made again with the answer. If the policy changes in between, the answer does not fit. That
/// can happen only once, since the daemon waits for running programs after each change.
#[inline(always)]
fn order_in_steps(packet: &Packet) -> Order {
    let mut order = shaper_decide(packet, Answer::default().0);
    for _ in 0..2 {
        if order == UNDECIDED {
            order = shaper_decide(packet, shaper_search(packet));
        }
    }
    order
}

/// Global for the same reason as the parsers.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_decide(packet: *const Packet, answer: u64) -> Order {
    rule::<true>(packet, answer)
}

#[inline(always)]
fn rule<const STAGES: bool>(packet: *const Packet, answer: u64) -> Order {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let (Some(packet), Some(image)) = (unsafe { packet.as_ref() }, kernel::image()) else {
        return UNDECIDED;
    };
    match decide(&Kernel::<STAGES> { answer: Answer(answer) }, image, packet) {
        Some(ruling) if ruling.passes() => {
            ruling.departure & !(TICKS_PER_NS - 1) | if ruling.mark { MARK } else { PASS }
        }
        Some(_) => DROP,
        None => UNDECIDED,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_search(packet: *const Packet) -> u64 {
    // SAFETY: as above.
    let packet = unsafe { packet.as_ref() };
    let answer = || {
        let (image, key) = (kernel::image()?, &packet?.key);
        let header = image.header()?;
        let found = classify::search(image, header, key);
        Some(Answer::new(classify::question(header, key), found))
    };
    answer().unwrap_or_default().0
}
