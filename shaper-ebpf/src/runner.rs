//! Makes a global function of asking each stage, and one each of charging and of refusing.
//!
//! The verifier walks a global function once, and not once for each path that leads to it. In return
//! it assumes that pointers may be null, and wants a number back. The job lies in a map, so the stack
//! holds the entry point and one of these, however many stages there are.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use shaper_common::{
    abi::{
        compiled_policy::{CompiledPolicy, Generation},
        key::Key,
    },
    classify::{self, Match, Metadata},
    decide,
    machine::Machine,
    parse::Packet,
    stages::{
        Kind, Runner, Stage,
        ban::Bans,
        bucket::OwnBucket,
        defence::Defence,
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
    fn search(&self, generation: Generation, key: &Key, metadata: Option<&mut Metadata>) -> Match {
        let Some(metadata) = metadata else { return Match(shaper_search(generation.0, key)) };
        find_rows(generation.0, metadata);
        Match(search_with_rows(generation.0, key, metadata))
    }

    #[inline(always)]
    fn complete_fragment(&self, generation: Generation, packet: &mut Packet) {
        fragment_complete(generation.0, packet);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_search(generation: u64, key: *const Key) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a key.
    search(generation, unsafe { key.as_ref() }, &[])
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_with_rows(generation: u64, key: *const Key, metadata: *const Metadata) -> u32 {
    // SAFETY: the verifier has proved that each is null or points to what its type says.
    let (key, metadata) = unsafe { (key.as_ref(), metadata.as_ref()) };
    metadata.map_or(Match::NOTHING.0, |metadata| search(generation, key, &metadata.rows))
}

#[inline(always)]
fn search<const N: usize>(generation: u64, key: Option<&Key>, more_rows: &[u32; N]) -> u32 {
    let policy = Kernel::<true>.policy(Generation(generation));
    match (policy.header(), key) {
        (Some(header), Some(key)) => {
            classify::search::<Kernel, N>(policy, header, key, more_rows).0
        }
        _ => Match::NOTHING.0,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_rows(generation: u64, metadata: *mut Metadata) -> u32 {
    let policy = Kernel::<true>.policy(Generation(generation));
    // SAFETY: the verifier has proved that it is null or points to metadata.
    if let (Some(header), Some(metadata)) = (policy.header(), unsafe { metadata.as_mut() }) {
        metadata.find_rows::<Kernel>(policy, header);
    }
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fragment_complete(generation: u64, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
    fragment::complete(&Kernel::<true>, Generation(generation), packet).is_some().into()
}
