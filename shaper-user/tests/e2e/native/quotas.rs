//! Quotas are never forgotten.

use std::{fs, thread};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{
    disk::SmallDisk,
    frame::Frame,
    net::Pair,
    shaper::Shaper,
    traffic::{Wire, pin_to_cpu},
    wait_until,
};

use crate::{shaper, started};

fn remaining(shaper: &Shaper) -> u64 {
    shaper.json("quota show")["quotas"][0]["remaining"].as_u64().unwrap()
}

#[test]
#[ignore = "needs root"]
fn use_outlives_stops_crashes_and_every_map() {
    for (per, key) in [("all", ""), ("src", "--key 192.0.2.1")] {
        let pair = Pair::create();
        let flags = format!("eth0 --proto udp --per {per} --quota 10MB/7d");
        let (mut shaper, wire) =
            (started(&pair.receiver, &flags), Wire::open(&pair.sender, "eth0"));
        let spend = |megabytes: u64| wire.repeat(&Frame::default().sized(1000), megabytes * 1000);
        spend(3);
        shaper.stop(SIGTERM);
        shaper.start(&flags);
        spend(3);
        shaper.stop(SIGKILL);
        spend(2);
        shaper.ok("detach");
        shaper.start(&flags);
        assert_eq!(remaining(&shaper), 2_000_000);

        shaper.ok(&format!("quota grant default 20MB {key}"));
        thread::scope(|scope| {
            for cpu in [0, 1] {
                scope.spawn(move || (pin_to_cpu(cpu), spend(15)));
            }
        });
        assert_eq!(shaper.settled("default", 30_000), [22_000, 8000]);
        shaper.ok("quota reset default");
        assert_eq!(remaining(&shaper), 30_000_000);

        shaper.stop(SIGTERM);
        shaper.write("data/quotas.redb", "damaged");
        shaper.fails(&format!("run {flags}"), 1, &["damaged, and is kept"]);
        assert_eq!(fs::read(shaper.path("data/quotas.redb")).unwrap(), b"damaged");
    }
}

#[test]
#[ignore = "needs root"]
fn saving_goes_on_after_a_full_disk() {
    let pair = Pair::create();
    let (mut shaper, flags) = (shaper(&pair.receiver), "eth0 --proto udp --per src --quota 1MB/7d");
    let disk = SmallDisk::mount(shaper.path("data"), 16_000_000);
    shaper.start(flags);
    disk.fill();
    let frames = Vec::from_iter((0..5000).map(|number| Frame::from_source(number).bytes()));
    Wire::open(&pair.sender, "eth0").send_all(&frames);
    wait_until("it is reported", || shaper.log().contains("cannot save the quotas"));
    disk.empty();
    assert!(shaper.stop(SIGTERM).success());
    shaper.start(flags);
    assert_eq!(shaper.json("quota show")["keys"], 5000);
}

#[test]
#[ignore = "needs root"]
fn the_quota_of_an_interface_that_has_gone_keeps_its_name() {
    let (pair, flags) = (Pair::create(), "eth* --proto udp --per interface --quota 1MB/7d");
    let mut shaper = started(&pair.receiver, flags);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default().sized(1000), 1);
    shaper.settled("default", 1);
    pair.receiver.ip("link delete eth0");
    shaper.stop(SIGTERM);
    shaper.start(flags);
    assert_eq!(shaper.json("quota show")["quotas"][0]["key"]["interface"], "eth0");
    assert_eq!(remaining(&shaper), 999_000);
}
