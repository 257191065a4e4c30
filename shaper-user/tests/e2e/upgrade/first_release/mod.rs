//! What the first release stored still opens: its pinned maps, its saved policy, its databases and
//! the commands that it sent.

mod history;

use std::path::PathBuf;

use shaper_lab::net::Pair;

use super::{
    host::{Host, RUN},
    kills, take_over,
};

fn program() -> PathBuf {
    let path = std::env::var_os("SHAPER_FIRST_RELEASE");
    path.expect("SHAPER_FIRST_RELEASE names the first release's shaper: xtask sets it").into()
}

mod kernel {
    /// TC's hook is a filter on older kernels, and a link on newer ones.
    #[test]
    #[ignore = "needs root"]
    fn all_is_kept_under_a_flood_at_tc() {
        super::take_over::upgrade_under_a_flood(&super::program(), "tc");
    }
}

#[test]
#[ignore = "needs root"]
fn all_is_kept_under_a_flood_at_xdp() {
    take_over::upgrade_under_a_flood(&program(), "xdp");
    take_over::upgrade_under_a_flood(&program(), "xdp-generic");
}

#[test]
#[ignore = "needs root"]
fn a_rule_from_flags_keeps_its_bucket_and_meets_its_deadlines() {
    take_over::upgrade_a_rule_from_flags(&program());
}

#[test]
#[ignore = "needs root"]
fn quota_use_is_read_from_what_a_stopped_release_has_saved() {
    take_over::upgrade_after_a_stop(&program());
}

#[test]
#[ignore = "needs root"]
fn detach_saves_what_the_programs_of_the_release_have_counted() {
    take_over::detach_and_upgrade(&program());
}

#[test]
#[ignore = "needs root"]
fn an_upgrade_that_is_refused_loses_nothing_and_the_next_start_finishes() {
    let pair = Pair::create();
    let mut host = Host::create(&program(), &pair, "tc");
    host.upgrade(|shaper| {
        take_over::fail_to_upgrade(shaper);
        shaper.start(RUN);
    });
    host.assert_all_is_kept();
}

#[test]
#[ignore = "needs root"]
fn a_kill_at_any_step_loses_nothing_and_the_next_start_finishes() {
    kills::kill_at_each_step(&program());
}

#[test]
#[ignore = "needs root"]
#[cfg(feature = "fleet")]
fn the_spool_and_the_queue_of_a_node_outlast_its_upgrade() {
    super::fleet::upgrade_with_a_spool_and_a_queue(&program());
}
