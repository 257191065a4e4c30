//! How the [pipeline](crate::pipeline) calls its slow steps.
//!
//! In the kernel each is a global function. The verifier walks it once, not once for each path that
//! leads to it, and the steps' stack frames lie side by side. In return, a step takes no pointer but
//! those to the job and the action, and gives back one number.

use crate::{abi::compiled_policy::CompiledAction, machine::Machine, stages::job::Job};
pub use crate::{
    abi::counters::Verdict,
    classify::{Match, Tunnel},
    limiter::clamp::edge::Clamp,
    stages::bucket::Admission,
};

/// What a function gives that looks records up. The records are always there, so `None` only
/// satisfies the verifier. The step then ends with [`Outcome::SKIPPED`].
pub type Lookup<T = ()> = Option<T>;

/// The result of a slow step.
pub trait Outcome: Copy {
    /// What a step gives that has done nothing.
    const SKIPPED: Self;

    fn into_number(self) -> u32;
    fn from_number(number: u32) -> Self;
}

macro_rules! outcomes {
    ($($type:ty = $skipped:expr, $into:expr, $from:expr;)*) => {$(
        impl Outcome for $type {
            const SKIPPED: Self = $skipped;

            fn into_number(self) -> u32 {
                $into(self)
            }

            fn from_number(number: u32) -> Self {
                $from(number)
            }
        }
    )*};
}

outcomes! {
    () = (), |()| 0, |_| ();
    Clamp = Clamp::UNCHANGED, |Clamp(number)| number, Clamp;
    bool = false, u32::from, |number| number != 0;
    Verdict = Verdict::Pass, |verdict| verdict as u32, Verdict::from_number;
    Match = Match::NOTHING, |Match(number)| number, Match;
    Tunnel = Tunnel::NONE, |Tunnel(number)| number, Tunnel;
    Admission = Admission::MISSED, |Admission(number)| number, Admission;
}

macro_rules! declare {
    ($(fn $name:ident($job:ident $(, $action:ident)?) -> $outcome:ty = $($path:ident)::+, $features:ident;)*) => {
        /// A machine that decides. User space keeps these plain calls.
        pub trait SlowSteps: Machine + Sized {$(
            fn $name(&self, $job: &mut Job $(, $action: &CompiledAction)?) -> $outcome {
                crate::$($path)::+(self, $job $(, $action)?).unwrap_or(Outcome::SKIPPED)
            }
        )*}
    };
}

crate::with_slow_steps!(declare);
