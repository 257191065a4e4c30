//! More devices than get a link each, and devices that come and go quickly.

use std::fs;

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{frame::Frame, net::Namespace, shaper::Shaper, traffic::Wire};

use super::wait_for_interfaces;
use crate::{shaper, started};

const DROP: &str = "--proto udp --action drop";

fn add_veths(host: &Namespace, count: u32) {
    let add = |n| format!("link add v{n} up type veth peer name p{n}; link set p{n} up;");
    host.ip(&String::from_iter((0..count).map(add)));
}

fn links(shaper: &Shaper) -> usize {
    fs::read_dir(shaper.path("run/bpf/links")).unwrap().count()
}

#[test]
#[ignore = "needs root"]
fn beyond_the_first_links_filters_limit_alike_and_go_without_a_trace() {
    let host = Namespace::create();
    add_veths(&host, 40);
    // A filter would run behind the program of this neighbour, and behind the filters of this qdisc.
    let _neighbour = started(&host, "v39 --proto tcp --action drop");
    host.run("tc qdisc add dev v38 clsact");
    let (mut shaper, before) = (shaper(&host), host.run("tc qdisc show"));
    let send =
        || (0..40).for_each(|n| Wire::open(&host, &format!("p{n}")).repeat(&Frame::default(), 1));

    shaper.start(&format!("v* {DROP}"));
    assert_eq!(links(&shaper), 32 + 2);
    send();
    shaper.stop(SIGKILL);
    send();
    shaper.start(&format!("v* {DROP}"));
    send();
    assert_eq!((shaper.settled("default", 120), links(&shaper)), ([0, 120], 32 + 2));
    shaper.stop(SIGTERM);
    assert_eq!(host.run("tc qdisc show"), before);
    assert_eq!(fs::read_dir(shaper.path("run")).unwrap().count(), 0);
}

#[test]
#[ignore = "needs root"]
fn devices_that_come_and_go_leave_no_errors() {
    let host = Namespace::create();
    let shaper = started(&host, &format!("v* {DROP} --direction both"));
    for _ in 0..3 {
        add_veths(&host, 30);
        host.ip(&String::from_iter((0..30).map(|n| format!("link set v{n} group 7;"))));
        host.ip("link delete group 7");
    }
    host.ip("link add vlast type bridge");
    wait_for_interfaces(&shaper, |all| all.len() == 1 && all[0]["name"] == "vlast");
    let log = shaper.log();
    assert!(!log.contains("ERROR") && !log.contains("WARN v"), "{log}");
}
