//! The hook of a [bypass](shaper_common::bypass), and the count of the frames that its redirects lose.

use core::ffi::c_void;

use aya_ebpf::{
    EbpfContext, bindings::xdp_md, helpers::generated::bpf_redirect, macros::raw_tracepoint,
    programs::RawTracePointContext,
};
use shaper_common::{
    abi::counters::HostCounter,
    bypass::{Crossing, Port},
    classify::Hook,
    features::Features,
    machine::Machine,
    parse::Envelope,
    rewrite::Checksum,
    stages::job::Job,
};

use crate::{
    context::{Context, Paged, Xdp},
    kernel::{KERNEL, bypass_table},
    socket::read,
    steps::hidden,
};

#[derive(Clone, Copy)]
pub struct Bypass(pub Xdp);

impl Bypass {
    /// Parses the frame as the limited port would meet it. Gives `None` if it has to take the bridge.
    pub fn read(self, job: &mut Job) -> Option<()> {
        let (Self(context), Job { crossing, packet, .. }) = (self, job);
        let arrival = context.envelope().interface;
        crossing.plan(&KERNEL, bypass_table()?, arrival, &context.linear())?;
        // The verifier knows nothing of what is read back, so both directions become one path.
        let crossing: &mut Crossing = core::hint::black_box(crossing);
        let egress = crossing.has(Port::EGRESS);
        let interface = arrival ^ ((arrival ^ crossing.target) * hidden(egress.into()));
        context.headers_at(packet, &Envelope { interface, egress, ..context.envelope() });
        crossing.unfinished = Checksum::NONE;
        if crossing.has(Port::VIRTUAL) {
            crossing.unfinished =
                packet.unfinished_checksum(&context.linear()).unwrap_or(Checksum::NONE);
        }
        Some(())
    }

    pub fn redirect(self, Job { crossing, packet, .. }: &Job) -> u32 {
        // A redirected frame loses the note that a card has yet to do this.
        if crossing.unfinished != Checksum::NONE {
            finish_checksum_xdp(self.0.0, bytemuck::cast(crossing.unfinished));
        }
        KERNEL.count_for_host(HostCounter::Bypassed, packet);
        // SAFETY: the helper takes only numbers.
        unsafe { bpf_redirect(crossing.target, 0) as u32 }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn finish_checksum_xdp(context: *mut xdp_md, checksum: u64) -> u32 {
    let checksum: Checksum = bytemuck::cast(checksum);
    hidden(checksum.finish(&mut Paged(Xdp(context))).is_some().into())
}

impl Hook for Bypass {
    const BYPASSES: bool = true;

    fn unwrap(self, features: Features, job: &mut Job) {
        self.0.unwrap(features, job);
    }

    fn read_segment(self, job: &mut Job) {
        self.0.read_segment(job);
    }

    fn copy_headers(self, job: &mut Job) {
        self.0.copy_headers(job);
    }
}

/// The kernel has refused a redirect. Its first argument is the device that the frame came from.
#[raw_tracepoint]
pub fn shaper_refused(context: RawTracePointContext) -> i32 {
    count_lost(argument(context.as_ptr(), 0), 1);
    0
}

/// A driver has been handed some frames. The arguments are both devices, and how many it has sent
/// and dropped.
#[raw_tracepoint]
pub fn shaper_unsent(context: RawTracePointContext) -> i32 {
    if let dropped @ 1.. = argument(context.as_ptr(), 3) as i32 {
        count_lost(argument(context.as_ptr(), 1), dropped as u64);
    }
    0
}

fn argument(context: *mut c_void, number: usize) -> u64 {
    // SAFETY: the context is an array of arguments, and the kernel checks that it has this one.
    unsafe { context.cast::<u64>().add(number).read_volatile() }
}

/// A tracepoint hears of the devices of every namespace.
fn count_lost(device: u64, frames: u64) -> Option<()> {
    let table = bypass_table()?;
    let [index, namespace, cookie] = table.offsets.each_ref().map(|it| it.get() as u32);
    table.port(read(device, index))?;
    if read::<u64>(read(device, namespace), cookie) == table.namespace.get() {
        KERNEL.tally(KERNEL.cpu(), HostCounter::BypassLost.into())?.add_unshared(frames, 0);
    }
    Some(())
}
