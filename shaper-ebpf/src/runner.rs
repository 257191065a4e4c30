//! Makes a global function of each step of each stage.
//!
//! The verifier walks a global function once, and not once for each path that leads to it. In return
//! it assumes that pointers may be null, and wants a number back. The job lies in a map, so the stack
//! holds the entry point and one step, however many stages there are.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use shaper_common::{
    abi::{
        compiled_policy::{CompiledPolicy, Generation},
        key::Key,
    },
    classify::{self, Match},
    machine::Machine,
    parse::Packet,
    stages::{
        Kind, Phase, Runner, Stage,
        bucket::OwnBucket,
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
struct RawJob(Words);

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

macro_rules! steps {
    ($($stage:ident { $($phase:ident: $function:ident),* })*) => {
        $($(
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $function(job: *mut RawJob) -> u32 {
                // SAFETY: the verifier has proved that it is null or points to the job.
                let Some(job) = (unsafe { job.cast::<Job>().as_mut() }) else { return 0 };
                $stage::step(Phase::$phase, &Kernel::<true>, job);
                1
            }
        )*)*

        /// A step that is missing here makes the verifier refuse the program.
        #[inline(always)]
        fn call(kind: Kind, phase: Phase, job: *mut RawJob) -> u32 {
            match (kind, phase) {
                $($((Kind::$stage, Phase::$phase) => $function(job),)*)*
                _ => unreachable!(),
            }
        }
    };
}

steps! {
    Upkeep { Ask: upkeep_ask, Refused: upkeep_refused }
    Fragment { Ask: fragment_ask, Charge: fragment_charge, Refused: fragment_refused }
    Quota { Ask: quota_ask, Charge: quota_charge }
    OwnBucket { Ask: bucket_ask, Charge: bucket_charge, Refused: bucket_refused }
    Pools { Ask: pool_ask, Charge: pool_charge, Refused: pool_refused }
    KeyShare { Ask: key_share_ask, Charge: key_share_charge }
    FlowShare { Ask: flow_share_ask, Charge: flow_share_charge, Refused: flow_share_refused }
    Queue { Ask: queue_ask, Charge: queue_charge }
}

impl<const ALL_STAGES: bool> Runner for Kernel<ALL_STAGES> {
    const HAS_OPTIONAL_STAGES: bool = ALL_STAGES;

    #[inline(always)]
    fn step<S: Stage>(&self, phase: Phase, job: &mut Job) {
        call(S::KIND, phase, (&raw mut *job).cast());
    }

    #[inline(always)]
    fn search(&self, generation: Generation, key: &Key) -> Match {
        Match(shaper_search(generation.0, key))
    }

    #[inline(always)]
    fn complete_fragment(&self, generation: Generation, packet: &mut Packet) {
        fragment_complete(generation.0, packet);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_search(generation: u64, key: *const Key) -> u32 {
    let policy = Kernel::<true>.policy(Generation(generation));
    // SAFETY: the verifier has proved that it is null or points to a key.
    match (policy.header(), unsafe { key.as_ref() }) {
        (Some(header), Some(key)) => classify::search::<Kernel>(policy, header, key).0,
        _ => Match::NOTHING.0,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fragment_complete(generation: u64, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
    fragment::complete(&Kernel::<true>, Generation(generation), packet).is_some().into()
}
