//! Makes a global function of asking each stage, and one each of charging and of refusing.
//!
//! The verifier walks a global function once, and not once for each path that leads to it. In return
//! it assumes that pointers may be null, and wants a number back. The job lies in a map, so the stack
//! holds the entry point and one of these, however many stages there are.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use shaper_common::{
    abi::{
        compiled_policy::{CompiledAction, CompiledEntry, Generation, Level, Slice},
        flows::Tag,
        key::Address,
        time::Ticks,
        trie::TrieNode,
    },
    classify::{self, Hook, Match, Matched},
    decide,
    machine::Machine,
    parse::Packet,
    stages::{
        Kind, Runner, Stage,
        ban::Bans,
        bucket::{self, Admission, OwnBucket},
        defence::Defence,
        fast_path,
        flow::FlowShare,
        fragment::{self, Fragment},
        job::Job,
        key::KeyShare,
        pool::Pools,
        queue::Queue,
        quota::Quota,
        upkeep::Upkeep,
    },
};

use crate::kernel::Kernel;

type Words = [u64; size_of::<Job>() / 8];

/// A job as the verifier sees it.
#[repr(C)]
pub struct RawJob(Words);

/// # Safety
/// `job` must be the argument of a global function, of which the verifier has proved that it is
/// null or points to the job.
#[inline(always)]
pub unsafe fn job_at<'a>(job: *mut RawJob) -> Option<&'a mut Job> {
    // SAFETY: the caller vouches for it.
    unsafe { job.cast::<Job>().as_mut() }
}

/// A program is never interrupted by another on its CPU: both hooks run with softirqs off.
#[btf_map]
static JOBS: PerCpuArray<Words, 1> = PerCpuArray::new();

/// # Safety
/// A program may call this once.
#[inline(always)]
pub unsafe fn job() -> Option<&'static mut Job> {
    // SAFETY: this CPU has the value to itself, and it is all zeros or an earlier job.
    Some(unsafe { &mut *JOBS.get_ptr_mut(0)?.cast() })
}

macro_rules! global {
    ($($function:ident = $step:path, $all:literal;)*) => {$(
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $function(job: *mut RawJob) -> u32 {
            // SAFETY: this is a global function.
            let Some(job) = (unsafe { job_at(job) }) else { return 0 };
            $step(&Kernel::<$all>, job);
            1
        }
    )*};
}

macro_rules! stages {
    ($($stage:ident: $function:ident,)*) => {
        global! { $($function = $stage::ask, true;)* }

        #[inline(always)]
        fn ask(kind: Kind, job: *mut RawJob) -> u32 {
            match kind {
                $(Kind::$stage => $function(job),)*
            }
        }
    };
}

stages! {
    Bans: ask_bans,
    Upkeep: ask_upkeep,
    Fragment: ask_fragment,
    Quota: ask_quota,
    OwnBucket: ask_bucket,
    Defence: ask_defence,
    Pools: ask_pool,
    KeyShare: ask_key_share,
    FlowShare: ask_flow_share,
    Queue: ask_queue,
}

global! {
    charge_all = decide::charge, true;
    charge_plain = decide::charge, false;
    refused_all = decide::refused, true;
    refused_plain = decide::refused, false;
}

impl<const ALL_STAGES: bool> Runner for Kernel<ALL_STAGES> {
    const HAS_OPTIONAL_STAGES: bool = ALL_STAGES;

    #[inline(always)]
    fn ask<S: Stage>(&self, job: &mut Job) {
        ask(S::KIND, (&raw mut *job).cast());
    }

    #[inline(always)]
    fn charge(&self, job: &mut Job) {
        (if ALL_STAGES { charge_all } else { charge_plain })((&raw mut *job).cast());
    }

    #[inline(always)]
    fn refused(&self, job: &mut Job) {
        (if ALL_STAGES { refused_all } else { refused_plain })((&raw mut *job).cast());
    }

    #[inline(always)]
    fn search<H: Hook>(&self, generation: Generation, job: &mut Job) -> Match {
        let search = if H::HAS_METADATA { search_metadata } else { search_headers };
        Match(search(generation.0, (&raw mut *job).cast()))
    }

    #[inline(always)]
    fn descend(
        &self,
        generation: Generation,
        nodes: Slice<TrieNode>,
        child: u32,
        [high, low]: Address,
    ) -> u32 {
        descend_trie(generation.0, nodes.first_block, child, high, low)
    }

    #[inline(always)]
    fn admit(&self, side: Matched, packet: &Packet, tag: Tag, now: Ticks) -> Admission {
        // A function has five arguments at most, and a label keeps only the low bits of the id.
        let id_and_slot = side.entry.id << 32 | u64::from(side.slot);
        // The verifier does not know the range of the result, so the optimiser must not either.
        Admission(core::hint::black_box(admit_flow(side.action, id_and_slot, packet, tag.0, now)))
    }

    #[inline(always)]
    fn pass_calm_pools(
        &self,
        generation: Generation,
        route: u32,
        tag: Tag,
        packet: &Packet,
        now: Ticks,
    ) -> bool {
        pass_calm_pools(generation.0, route, tag.0, packet, now) != 0
    }

    #[inline(always)]
    fn charge_pool(&self, level: &Level, turn: u32, overhead: u16, packet: &Packet, now: Ticks) {
        charge_pool(level, turn, overhead, packet, now);
    }

    #[inline(always)]
    fn complete_fragment(&self, generation: Generation, packet: &mut Packet) {
        fragment_complete(generation.0, packet);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_headers(generation: u64, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    search::<false>(generation, unsafe { job_at(job) })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_metadata(generation: u64, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    search::<true>(generation, unsafe { job_at(job) })
}

#[inline(always)]
fn search<const HAS_METADATA: bool>(generation: u64, job: Option<&mut Job>) -> u32 {
    let Some(job) = job else { return Match::NOTHING.0 };
    let found = classify::search::<HAS_METADATA>(&Kernel::<true>, Generation(generation), job);
    found.unwrap_or(Match::NOTHING).0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn descend_trie(generation: u64, nodes: u32, child: u32, high: u64, low: u64) -> u32 {
    let policy = Kernel::<true>.policy(Generation(generation));
    classify::descend(policy, Slice::at(nodes), child, [high, low])
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn admit_flow(
    action: *const CompiledAction,
    id_and_slot: u64,
    packet: *const Packet,
    tag: u64,
    now: Ticks,
) -> u32 {
    // SAFETY: the verifier has proved that each is null or points to what its type says.
    let (Some(action), Some(packet)) = (unsafe { (action.as_ref(), packet.as_ref()) }) else {
        return Admission::MISSED.0;
    };
    let entry = CompiledEntry { id: id_and_slot >> 32, ..CompiledEntry::default() };
    let side = Matched {
        entry,
        side: shaper_common::abi::side::Side::In,
        action,
        slot: id_and_slot as u32,
    };
    bucket::admit(&Kernel::<true>, side, packet, Tag(tag), now).0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fragment_complete(generation: u64, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
    fragment::complete(&Kernel::<true>, Generation(generation), packet).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn pass_calm_pools(
    generation: u64,
    route: u32,
    tag: u64,
    packet: *const Packet,
    now: Ticks,
) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let Some(packet) = (unsafe { packet.as_ref() }) else { return 0 };
    let (kernel, generation) = (&Kernel::<true>, Generation(generation));
    fast_path::pass_calm_pools(kernel, generation, route, Tag(tag), packet, now).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_pool(
    level: *const Level,
    turn: u32,
    overhead: u16,
    packet: *const Packet,
    now: Ticks,
) -> u32 {
    // SAFETY: the verifier has proved that each is null or points to what its type says.
    let (Some(level), Some(packet)) = (unsafe { (level.as_ref(), packet.as_ref()) }) else {
        return 0;
    };
    fast_path::charge_pool(&Kernel::<true>, level, turn, overhead, packet, now).is_some().into()
}
