//! Quotas are never forgotten.

use std::{fs, thread};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{
    frame::Frame,
    net::Pair,
    shaper::Shaper,
    traffic::{Wire, pin_to_cpu},
};

use crate::started;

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
