//! This version takes over what the release has left in the kernel and on the disk.

use std::{fs, path::Path};

use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use shaper_lab::{frame::Frame, net::Pair, shaper::Shaper, traffic::Wire, wait_until};

use super::{
    host::{Host, RUN},
    release,
};
use crate::{CANNOT_ATTACH, TEN_PACKETS, fingerprint, this_version};

pub fn upgrade_under_a_flood(old: &Path, hook: &str) {
    let pair = Pair::create();
    let mut host = Host::create(old, &pair, hook);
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
        super::upgrade_under_a_flood(&super::release(), "tc");
    }
}

#[test]
#[ignore = "needs root"]
fn all_is_kept_under_a_flood_at_xdp() {
    upgrade_under_a_flood(&release(), "xdp");
    upgrade_under_a_flood(&release(), "xdp-generic");
}

#[test]
#[ignore = "needs root"]
fn a_rule_from_flags_keeps_its_bucket_and_meets_its_deadlines() {
    upgrade_a_rule_from_flags(&release());
}

pub fn upgrade_a_rule_from_flags(old: &Path) {
    let pair = Pair::create();
    let (mut shaper, wire) = (Shaper::new(old, &pair.receiver), Wire::open(&pair.sender, "eth0"));
    let flags = format!("eth0 {TEN_PACKETS}");
    shaper.start(&flags);
    wire.repeat(&Frame::default(), 4);
    shaper.ok("add lasting --dport 7 --action drop");
    shaper.ok("set lasting --dport 8 --for 2s");
    shaper.ok("add unconfirmed --dport 9 --action drop --confirm-within 2s");
    shaper.stop(SIGKILL);

    shaper.program = this_version().into();
    shaper.fails("status", 1, &["in force on eth0, with no daemon"]);
    shaper.start(&flags);
    wait_until("both changes are undone", || {
        let config = shaper.ok("config");
        config.contains("dport = 7") && !config.contains("unconfirmed")
    });
    wire.repeat(&Frame::default(), 8);
    assert_eq!(shaper.settled("default", 12), [10, 2]);
}

/// Stops the old daemon, and has this version refuse to start.
pub fn fail_to_upgrade(shaper: &mut Shaper) {
    shaper.stop(SIGUSR2);
    let policy = fs::read_to_string(shaper.path("policy.toml")).unwrap();
    shaper.write("refused.toml", policy + CANNOT_ATTACH);
    shaper.fails("run --config refused.toml", 1, &["stay in force", "no XDP"]);
}

#[test]
#[ignore = "needs root"]
fn the_release_takes_over_again_after_an_upgrade_that_is_refused() {
    let pair = Pair::create();
    let mut host = Host::create(&release(), &pair, "tc");
    host.upgrade(|shaper| {
        fail_to_upgrade(shaper);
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
    upgrade_after_a_stop(&release());
}

pub fn upgrade_after_a_stop(old: &Path) {
    let pair = Pair::create();
    let mut host = Host::create(old, &pair, "tc");
    assert!(host.shaper.stop(SIGTERM).success());
    assert!(!host.shaper.path("run").exists());
    host.shaper.program = this_version().into();
    host.shaper.start(RUN);
    host.assert_quotas_are_kept();
}

#[test]
#[ignore = "needs root"]
fn detach_saves_what_the_programs_of_the_release_have_counted() {
    detach_and_upgrade(&release());
}

pub fn detach_and_upgrade(old: &Path) {
    let pair = Pair::create();
    let before = fingerprint(&pair.receiver);
    let mut host = Host::create(old, &pair, "tc");
    host.shaper.stop(SIGKILL);
    host.upgrade(|shaper| shaper.fails("status", 1, &["with no daemon"]));
    assert_eq!(host.shaper.json("detach")["changed"], true);
    assert_eq!(fingerprint(&pair.receiver), before);
    host.shaper.start(RUN);
    host.assert_quotas_are_kept();
}
