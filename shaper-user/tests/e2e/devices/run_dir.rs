//! The limits do not hang on the files of the run directory.

use std::{fs, process::Command};

use nix::sys::signal::SIGKILL;
use shaper_lab::{frame::Frame, net::Pair, traffic::Wire, wait_until};

use crate::{HOOKS, fingerprint, shaper};

#[test]
#[ignore = "needs root"]
fn links_outlast_their_pins_and_are_pinned_again() {
    for hook in HOOKS {
        let pair = Pair::create();
        let (mut shaper, before) = (shaper(&pair.receiver), fingerprint(&pair.receiver));
        let flags = format!("eth0 --hook {hook} --proto udp --action drop");
        shaper.start(&flags);
        let wire = Wire::open(&pair.sender, "eth0");
        let links = || fs::read_dir(shaper.path("run/bpf/links")).map_or(0, Iterator::count);
        // It fails at the mount point, having removed all else.
        Command::new("rm").arg("-rf").arg(shaper.path("run")).output().unwrap();
        let mut sent = 0;
        wait_until("the files are back", || {
            wire.repeat(&Frame::default(), 1);
            sent += 1;
            links() == 1 && shaper.path("run/namespace").exists() && shaper.socket().exists()
        });
        assert_eq!(shaper.settled("default", sent), [0, sent]);

        shaper.stop(SIGKILL);
        shaper.fails("status", 1, &["limits are in force on eth0"]);
        shaper.ok("detach");
        assert_eq!(fingerprint(&pair.receiver), before);
    }
}
