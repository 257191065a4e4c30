//! The decision, frame by frame on a test clock: in the core, and in the loaded bytecode.

/// Makes tests of functions that take a [`rig::Engine`]: one for the core and one for both hooks.
/// With `bypass`, they also run at a bypass that has TC behind it.
macro_rules! on_every_engine {
    ($kernel:ident, bypass: $($test:ident),* $(,)?) => {
        mod bypass {$(
            #[test]
            #[ignore = "needs root"]
            fn $test() {
                super::$test(super::Engine::Bypass);
            }
        )*}
        on_every_engine!($kernel: $($test),*);
    };
    ($kernel:ident: $($test:ident),* $(,)?) => {
        mod core {$(
            #[test]
            fn $test() {
                super::$test(super::Engine::Core);
            }
        )*}
        on_both_hooks!($kernel: $($test),*);
    };
}

macro_rules! on_both_hooks {
    ($kernel:ident: $($test:ident),* $(,)?) => {
        mod $kernel {$(
            #[test]
            #[ignore = "needs root"]
            fn $test() {
                super::$test(super::Engine::Xdp);
                super::$test(super::Engine::Tc);
            }
        )*}
    };
}

mod adapting;
mod bans;
mod batches;
mod bucket;
mod bypass;
mod bytecode;
mod clamping;
mod connections;
mod fair;
mod floods;
mod fragments;
mod link_control;
mod marks;
mod matching;
mod measuring;
mod model;
mod pinned;
mod plans;
mod races;
mod rig;
mod rulings;
mod senders;
mod stages;
mod table;
mod transfers;
mod tunnels;
mod wrappings;
