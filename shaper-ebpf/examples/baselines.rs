//! What the benchmark holds shaper against. None of this is in the shipped object.

#![no_std]
#![cfg(target_arch = "bpf")]
#![feature(asm_experimental_arch)]

#[path = "../src/context.rs"]
#[expect(dead_code, reason = "the baselines run only at XDP")]
mod context;
#[path = "../src/runtime.rs"]
mod runtime;

use aya_ebpf::{
    bindings::{
        TC_ACT_UNSPEC,
        xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS, XDP_TX},
    },
    helpers::generated::{bpf_ktime_get_ns, bpf_redirect},
    macros::{classifier, map, xdp},
    maps::{Array, LruHashMap, PerCpuArray, ProgramArray},
    programs::{TcContext, XdpContext},
};
use shaper_common::{abi::key::Address, parse::Packet};

use crate::context::{Context, Xdp};

/// The program that `vary_source` hands its frame to.
#[map]
static SUBJECT: ProgramArray = ProgramArray::with_max_entries(1, 0);
/// A running number, a mask on it, which four bytes of the frame take it, and a factor on it.
#[map]
static SOURCES: Array<[u32; 4]> = Array::with_max_entries(1, 0);
/// Packets, bytes and the last time seen.
#[map]
static COUNTERS: PerCpuArray<[u64; 3]> = PerCpuArray::with_max_entries(1, 0);
/// By the index of the device that a frame comes from: the one that it goes to.
#[map]
static TARGETS: Array<u32> = Array::with_max_entries(1 << 16, 0);
/// Tokens and the time of the last refill.
#[map]
static BUCKETS: LruHashMap<Address, [u64; 2]> = LruHashMap::with_max_entries(262_144, 0);

/// A test run repeats one frame; this gives it another source each time, or another number elsewhere.
#[xdp(frags)]
pub fn vary_source(context: XdpContext) -> u32 {
    let Some(state) = SOURCES.get_ptr_mut(0) else { return XDP_ABORTED };
    // SAFETY: the benchmark runs this on one CPU at a time.
    let [number, mask, offset, factor] = unsafe { &mut *state };
    *number = number.wrapping_add(1);
    let source = context.data() + (*offset & 0xff) as usize;
    if source + size_of::<u32>() > context.data_end() {
        return XDP_ABORTED;
    }
    // SAFETY: the bytes lie in the frame, and a tail call that fails just returns.
    unsafe {
        *(source as *mut u32) = (*number & *mask).wrapping_mul(*factor).to_be();
        SUBJECT.tail_call(&context, 0);
    }
    XDP_ABORTED
}

#[xdp(frags)]
pub fn empty(_: XdpContext) -> u32 {
    XDP_DROP
}

#[xdp(frags)]
pub fn pass(_: XdpContext) -> u32 {
    XDP_PASS
}

/// The least that an answer costs.
#[xdp(frags)]
pub fn send_back(_: XdpContext) -> u32 {
    XDP_TX
}

/// What the hook costs by itself.
#[classifier]
pub fn empty_at_tc(_: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

#[xdp(frags)]
pub fn redirect(context: XdpContext) -> u32 {
    let Some(target) = TARGETS.get(context.ingress_ifindex() as u32) else { return XDP_ABORTED };
    // SAFETY: the helper takes only numbers.
    unsafe { bpf_redirect(*target, 0) as u32 }
}

#[xdp(frags)]
pub fn sink(_: XdpContext) -> u32 {
    count(&Packet::default(), 0);
    XDP_DROP
}

/// The least that any limiter does: parse, read the clock, count.
#[xdp(frags)]
pub fn floor(context: XdpContext) -> u32 {
    let (packet, now) = arrival(&context);
    count(&packet, now);
    XDP_DROP
}

/// A token bucket for each source in an LRU hash, at the benchmark's 100 packets a second.
#[xdp(frags)]
pub fn textbook(context: XdpContext) -> u32 {
    const PACKET_NS: u64 = 10_000_000;
    const CAPACITY_NS: u64 = 25 * PACKET_NS;
    let (packet, now) = arrival(&context);
    count(&packet, now);
    let Some(bucket) = BUCKETS.get_ptr_mut(packet.key.src) else {
        let _ = BUCKETS.insert(packet.key.src, [CAPACITY_NS - PACKET_NS, now], 0);
        return XDP_PASS;
    };
    // SAFETY: the pointer is a map value. Like its models, this limiter ignores other CPUs.
    let [tokens, refilled] = unsafe { &mut *bucket };
    *tokens = CAPACITY_NS.min(*tokens + (now - *refilled));
    *refilled = now;
    let Some(left) = tokens.checked_sub(PACKET_NS) else { return XDP_DROP };
    *tokens = left;
    XDP_PASS
}

fn arrival(context: &XdpContext) -> (Packet, u64) {
    let mut packet = Packet::default();
    Xdp(context.ctx).headers(&mut packet);
    core::hint::black_box(&packet);
    // SAFETY: the helper takes no arguments.
    (packet, unsafe { bpf_ktime_get_ns() })
}

fn count(packet: &Packet, now: u64) {
    if let Some(counters) = COUNTERS.get_ptr_mut(0) {
        // SAFETY: this CPU owns the value.
        let [packets, bytes, seen] = unsafe { &mut *counters };
        (*packets, *bytes, *seen) = (*packets + 1, *bytes + u64::from(packet.bytes), now);
    }
}
