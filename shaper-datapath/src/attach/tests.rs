//! The limits do not hang on the files of the run directory.

use std::{fs, path::Path, sync::Arc};

use shaper_lab::{frame::Frame, net::Pair, traffic::Wire};
use shaper_policy::{Source, syntax::files::Missing};

use super::leftovers;
use crate::{Datapath, OnFailure, Options, attach::netns_owner, bpf::pins::Pins};

/// Unmounts the pins, also after a failure.
struct Mounted(Pins);

impl Drop for Mounted {
    fn drop(&mut self) {
        self.0.clone().remove().ok();
    }
}

fn dropping_udp(run_dir: &Path, pins: &Pins, hook: &str) -> Datapath {
    let text = format!(
        "[[interface]]\nname = 'eth0'\nhook = '{hook}'\n[[rule]]\nname = 'a'\nproto = 'udp'\naction = 'drop'"
    );
    let source = Source { path: "test".into(), text: Arc::new(text.into()), files: <_>::default() };
    let (policy, _) = source.check(Missing::Refuse).unwrap();
    let mut datapath = Datapath::open(Some(run_dir), Some(pins), 64, Options::default()).unwrap();
    datapath.enforce(&Arc::new(policy), OnFailure::Refuse).unwrap();
    datapath
}

#[test]
#[ignore = "needs root"]
fn links_outlast_their_pins_and_are_pinned_again() {
    for hook in ["xdp-generic", "tc"] {
        let (pair, folder) = (Pair::create(), tempfile::tempdir().unwrap());
        let (run_dir, wire) = (folder.path(), Wire::open(&pair.sender, "eth0"));
        let Mounted(pins) = &Mounted(Pins::find_or_mount(run_dir).unwrap());
        pair.receiver.within(|| {
            // `InReceives` counts what has got past the hooks.
            let received = || {
                let counters = fs::read_to_string("/proc/thread-self/net/snmp").unwrap();
                counters.lines().nth(1).unwrap().split(' ').nth(3).unwrap().to_owned()
            };
            let is_limited = || {
                let before = received();
                wire.repeat(&Frame::default(), 1);
                received() == before
            };
            netns_owner::claim(run_dir).unwrap();
            let datapath = dropping_udp(run_dir, pins, hook);
            assert!(!datapath.wiring.restore_files().unwrap());

            fs::remove_dir_all(pins.links()).unwrap();
            netns_owner::release(run_dir);
            // Deleting a device waits for RCU callbacks, and so for the removed pins to let go.
            pair.receiver.ip("link add spare type bridge; link delete spare");
            assert!(is_limited());

            assert!(datapath.wiring.restore_files().unwrap());
            assert!(!datapath.wiring.restore_files().unwrap());
            drop(datapath);
            assert!(is_limited() && run_dir.join("namespace").exists());
            leftovers::remove(run_dir).unwrap();
            assert!(!is_limited());
        });
    }
}
