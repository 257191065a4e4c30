//! What tests and the benchmark share. All traffic stays in namespaces that have no route out, and
//! everything here cleans up when it is dropped. Functions panic where they fail, as tests do.

pub mod attack;
pub mod broker;
pub mod browser;
pub mod capture;
pub mod cards;
pub mod clock;
pub mod containers;
pub mod disk;
pub mod fleet;
pub mod flood;
pub mod frame;
pub mod http;
pub mod inline;
pub mod isp;
pub mod neighbour;
pub mod net;
pub mod ordinary;
pub mod path;
pub mod raw;
pub mod shaper;
pub mod site;
pub mod soak;
pub mod steady;
pub mod traffic;
pub mod transfer;
pub mod trouble;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Raises the limit on open files, for a test with hundreds of processes at once.
pub fn allow_many_files() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

/// Polls until `condition` holds. The limit is there for an emulator on a busy machine.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_up_to(Duration::from_secs(90), what, condition);
}

#[track_caller]
fn wait_up_to(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        sleep(Duration::from_millis(5));
    }
}
