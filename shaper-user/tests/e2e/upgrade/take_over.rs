//! This version takes over what the release has left in the kernel and on the disk.

use std::fs;

use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use shaper_lab::{frame::Frame, net::Pair, traffic::Wire, wait_until};

use super::{
    host::{Host, RUN},
    release, released,
};
use crate::{SHAPER, TEN_PACKETS, fingerprint};

fn upgrade_under_a_flood(hook: &str) {
    let pair = Pair::create();
    let mut host = Host::create(&pair, hook);
    host.upgrade(|shaper| {
        assert!(shaper.stop(SIGUSR2).success());
        shaper.start(RUN);
    });
    host.assert_all_is_kept();
}

mod kernel {
    /// TC's hook is a filter on older kernels, and a link on newer ones.
    #[test]
    #[ignore = "needs root"]
    fn all_is_kept_under_a_flood_at_tc() {
        super::upgrade_under_a_flood("tc");
    }
}

#[test]
#[ignore = "needs root"]
fn all_is_kept_under_a_flood_at_xdp() {
    upgrade_under_a_flood("xdp");
    upgrade_under_a_flood("xdp-generic");
}

#[test]
#[ignore = "needs root"]
fn a_rule_from_flags_keeps_its_bucket_and_meets_its_deadlines() {
    let pair = Pair::create();
    let (mut shaper, wire) = (released(&pair.receiver), Wire::open(&pair.sender, "eth0"));
    let flags = format!("eth0 {TEN_PACKETS}");
    shaper.start(&flags);
    wire.repeat(&Frame::default(), 4);
    shaper.ok("add lasting --dport 7 --action drop");
    shaper.ok("set lasting --dport 8 --for 2s");
    shaper.ok("add unconfirmed --dport 9 --action drop --confirm-within 2s");
    shaper.stop(SIGKILL);

    shaper.program = SHAPER.into();
    shaper.fails("status", 1, &["in force on eth0, with no daemon"]);
    shaper.start(&flags);
    wait_until("both changes are undone", || {
        let config = shaper.ok("config");
        config.contains("dport = 7") && !config.contains("unconfirmed")
    });
    wire.repeat(&Frame::default(), 8);
    assert_eq!(shaper.settled("default", 12), [10, 2]);
}

#[test]
#[ignore = "needs root"]
fn the_release_takes_over_again_after_an_upgrade_that_is_refused() {
    let pair = Pair::create();
    let mut host = Host::create(&pair, "tc");
    host.upgrade(|shaper| {
        shaper.stop(SIGUSR2);
        let saved = fs::read(shaper.path("data/quotas.redb")).unwrap();
        shaper.write("data/quotas.redb", "damaged");
        shaper.fails(&format!("run {RUN}"), 1, &["stay in force", "damaged"]);
        shaper.write("data/quotas.redb", saved);
        shaper.program = release();
        shaper.start(RUN);
    });
    host.upgrade(|shaper| {
        shaper.stop(SIGUSR2);
        shaper.start(RUN);
    });
    host.assert_all_is_kept();
}

#[test]
#[ignore = "needs root"]
fn quota_use_is_read_from_what_a_stopped_release_has_saved() {
    let pair = Pair::create();
    let mut host = Host::create(&pair, "tc");
    assert!(host.shaper.stop(SIGTERM).success());
    assert!(!host.shaper.path("run").exists());
    host.shaper.program = SHAPER.into();
    host.shaper.start(RUN);
    host.assert_quotas_are_kept();
}

#[test]
#[ignore = "needs root"]
fn detach_saves_what_the_programs_of_the_release_have_counted() {
    let pair = Pair::create();
    let before = fingerprint(&pair.receiver);
    let mut host = Host::create(&pair, "tc");
    host.shaper.stop(SIGKILL);
    host.upgrade(|shaper| shaper.fails("status", 1, &["with no daemon"]));
    assert_eq!(host.shaper.json("detach")["changed"], true);
    assert_eq!(fingerprint(&pair.receiver), before);
    host.shaper.start(RUN);
    host.assert_quotas_are_kept();
}

#[test]
#[ignore = "needs root"]
fn prepare_pins_for_a_release_that_could_not() {
    for hook in ["xdp-generic", "tc"] {
        let pair = Pair::create();
        let mut host = Host::started_by(&pair, hook, |shaper| {
            let mut setpriv = shaper.tool("setpriv");
            setpriv
                .arg("--bounding-set=-sys_admin")
                .arg(&shaper.program)
                .arg("run")
                .args(RUN.split(' '));
            shaper.start_command(setpriv);
            assert_eq!(shaper.json("status")["pinned"], false);
        });
        host.upgrade(|shaper| (0..2).for_each(|_| drop(shaper.ok("prepare --user root"))));
        host.note_maps();
        host.upgrade(|shaper| {
            shaper.stop(SIGKILL);
            shaper.start(RUN);
        });
        host.assert_all_is_kept();
    }
}
