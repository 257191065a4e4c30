//! Makes a global function of each of the pipeline's [slow steps](shaper_common::steps).
//!
//! The verifier assumes that such a function's pointers may be null, and wants a number back. Linux
//! 6.1 verifies it even where nothing calls it, so each starts by checking for its feature.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use shaper_common::{
    abi::{compiled_policy::CompiledAction, word::opaque},
    features::Features,
    machine::Machine,
    stages::job::Job,
    steps::*,
    with_slow_steps,
};

use crate::kernel::{KERNEL, Kernel};

type Words = [u64; size_of::<Job>() / 8];

/// A job as the verifier sees it.
#[repr(C)]
pub struct RawJob(Words);

impl RawJob {
    pub fn of(job: &mut Job) -> *mut Self {
        (&raw mut *job).cast()
    }

    /// Gives `None` in a program that has none of `features`.
    ///
    /// # Safety
    /// `job` must be the argument of a global function, of which the verifier has proved that it is
    /// null or points to the job.
    pub unsafe fn open<'a>(job: *mut Self, features: Features) -> Option<&'a mut Job> {
        if features != Features::ALWAYS && !KERNEL.features().has(features) {
            return None;
        }
        // SAFETY: the caller vouches for it.
        unsafe { job.cast::<Job>().as_mut() }
    }
}

/// The job lies in a map, since the stack has no room for it. A program is never interrupted by
/// another on its CPU: both hooks run with softirqs off.
#[btf_map]
static JOBS: PerCpuArray<Words, 1> = PerCpuArray::new();

/// # Safety
/// A program may call this once.
pub unsafe fn job() -> Option<&'static mut Job> {
    // SAFETY: this CPU has the value to itself, and it is all zeros or an earlier job.
    Some(unsafe { &mut *JOBS.get_ptr_mut(0)?.cast() })
}

macro_rules! define {
    ($(fn $name:ident($job:ident $(, $action:ident)?) -> $outcome:ty = $($path:ident)::+, $features:ident;)*) => {
        $(
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $name($job: *mut RawJob $(, $action: *const CompiledAction)?) -> u32 {
                const SKIPPED: $outcome = Outcome::SKIPPED;
                // SAFETY: this is a global function, whose pointers are null or valid.
                let arguments = unsafe { (RawJob::open($job, Features::$features), $($action.as_ref(),)?) };
                let (Some($job), $(Some($action),)?) = arguments else {
                    return hidden(SKIPPED.into_number());
                };
                let outcome = shaper_common::$($path)::+(&KERNEL, $job $(, $action)?);
                hidden(outcome.unwrap_or(SKIPPED).into_number())
            }
        )*

        impl<const POSSIBLE: u64> SlowSteps for Kernel<POSSIBLE> {$(
            fn $name(&self, $job: &mut Job $(, $action: &CompiledAction)?) -> $outcome {
                Outcome::from_number($name(RawJob::of($job) $(, $action)?))
            }
        )*}
    };
}

with_slow_steps!(define);

/// The verifier knows nothing of a global function's result, so the optimiser must not either.
pub fn hidden(number: u32) -> u32 {
    opaque(number as usize) as u32
}
