//! A minute of `cargo xtask soak`.

use std::time::Duration;

use shaper_lab::soak::Soak;

use crate::{this_version, upgrade::release};

#[test]
#[ignore = "needs root"]
fn a_minute_of_faults_leaves_no_gap_lost_change_or_excess() {
    let (shaper, time) = (this_version().into(), Duration::from_secs(60));
    // On a slow machine it goes on until the seed has brought each kind of fault.
    let figures = Soak { shaper, release: release(), seed: 0, time, kills: 50 }.run();
    println!("{figures}");
    let faults = [figures.upgrades, figures.link_events, figures.full_disks];
    assert!(!faults.contains(&0) && figures.worst.values().all(|ratio| *ratio > 0.0));
}

#[test]
#[ignore = "needs root"]
fn faults_on_a_bridge_with_a_bypass_leave_none_either() {
    let (shaper, time) = (this_version().into(), Duration::ZERO);
    let figures = Soak { shaper, release: release(), seed: 6, time, kills: 20 }.run();
    println!("{figures}");
    assert!(
        figures.link_events > 0 && (1..figures.packets_arrived).contains(&figures.packets_bypassed)
    );
}
