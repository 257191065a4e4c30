//! What only tests use: a clock that they set, and programs that apply a ruling that they give.

use aya_ebpf::{
    btf_maps::Array,
    macros::{btf_map, classifier, xdp},
    programs::{TcContext, XdpContext},
};
use shaper_common::{
    features::Features,
    machine::Machine,
    ruling::{Disposition, Edits, Ruling},
};

use crate::{
    apply::Apply,
    context::{Tc, Xdp},
    kernel::KERNEL,
    steps,
};

/// The time, and the length of one of the kernel's ticks.
#[btf_map]
static CLOCK_NS: Array<u64, 2> = Array::new();
/// The number of a disposition, what a challenge acknowledges, and the edits.
#[btf_map]
static RULING: Array<[u32; 3], 1> = Array::new();

pub fn clock(index: u32) -> Option<u64> {
    KERNEL.features().has(Features::TEST_CLOCK).then(|| CLOCK_NS.get(index).map_or(0, |ns| *ns))
}

fn apply_given<C: Apply>(context: C) -> C::Action {
    // SAFETY: this is the only call.
    let (Some(job), Some(&[number, challenge, edits])) = (unsafe { steps::job() }, RULING.get(0))
    else {
        return C::PASS;
    };
    let disposition = match number {
        0 => Disposition::Pass,
        1 => Disposition::Drop,
        _ => Disposition::Challenge,
    };
    context.headers(&mut job.packet);
    context
        .apply(Ruling { disposition, challenge, edits: Edits(edits), ..Ruling::PASS }, &job.packet)
}

#[xdp(frags)]
pub fn test_ruling_xdp(context: XdpContext) -> u32 {
    apply_given(Xdp(context.ctx))
}

#[classifier]
pub fn test_ruling_tc(context: TcContext) -> i32 {
    apply_given(Tc::ingress(context.skb.skb))
}
