//! Quotas are never forgotten.

mod slots;

use std::{fs, thread};

use jiff::Timestamp;
use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use shaper_lab::{
    clock::WallClock,
    disk::SmallDisk,
    frame::Frame,
    net::{Pair, stdout_of},
    shaper::Shaper,
    traffic::{Wire, pin_to_cpu},
    wait_until,
};

use crate::{CANNOT_ATTACH, shaper, started, started_with};

const METRICS: &str = "127.0.0.1:9469";

fn metric(shaper: &Shaper, name: &str) -> u64 {
    let metrics = shaper.namespace.run(&format!("curl -sf http://{METRICS}/metrics"));
    let value = metrics.lines().find_map(|line| line.strip_prefix(&format!("shaper_{name} ")));
    value.unwrap().parse().unwrap()
}

/// One packet of 100 bytes from each of these sources.
fn send_from(pair: &Pair, sources: std::ops::Range<u32>, port: u16) {
    let frames = Vec::from_iter(sources.map(|it| Frame::from_source(it).to_port(port).bytes()));
    Wire::open(&pair.sender, "eth0").send_all(&frames);
}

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
        // The maps take more descriptors than this, as those of a large policy do of the usual 1024.
        let mut detach = shaper.tool("prlimit");
        stdout_of(detach.arg("--nofile=24:").arg(&shaper.program).arg("detach").output().unwrap());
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
        shaper.start("eth0 --rate 1gbit");
        shaper.fails("add first --quota 1MB/day", 1, &["damaged, and is kept"]);
        assert_eq!(fs::read(shaper.path("data/quotas.redb")).unwrap(), b"damaged");
    }
}

#[test]
#[ignore = "needs root"]
fn use_outlives_a_failed_start_and_resizes() {
    let pair = Pair::create();
    let policy = |keys: u32| {
        format!(
            "[daemon]\nmax_quota_keys = {keys}\n[[rule]]\nname = 'a'\ndport = 1\nquota = '1kB/7d'"
        )
    };
    let mut shaper = started_with(&pair.receiver, &policy(1000));
    let mut spent = 0;
    let mut spend = || {
        send_from(&pair, 0..500, 1);
        spent += 100;
        spent
    };
    spend();
    shaper.stop(SIGUSR2);
    // This start gets as far as making its new table.
    shaper.write_policy(&(policy(50_000) + CANNOT_ATTACH));
    shaper.fails("run --config policy.toml", 1, &["stay in force", "no XDP"]);

    for keys in [1000, 50_000, 600, 50_000] {
        // With no daemon, only the kernel knows of this.
        let used = spend();
        shaper.start_with(&policy(keys));
        let quotas = shaper.json("quota show");
        assert_eq!(quotas["keys"], 500);
        assert!(quotas["quotas"].as_array().unwrap().iter().all(|it| it["used"] == used), "{keys}");
        spend();
        shaper.stop(SIGKILL);
    }
}

#[test]
#[ignore = "needs root"]
fn use_outlives_the_removal_of_its_rule() {
    let pair = Pair::create();
    let mut shaper = started(&pair.receiver, "eth0 --dport 9 --rate 1mbit");
    for per in ["all", "src"] {
        let add = format!("add by-{per} --dport 1 --per {per} --quota 1kB/7d");
        shaper.ok(&add);
        for (left, restarts) in [(900, false), (800, false), (700, true)] {
            send_from(&pair, 0..1, 1);
            shaper.ok(&format!("remove by-{per}"));
            if restarts {
                shaper.stop(SIGTERM);
                shaper.start("eth0 --dport 9 --rate 1mbit");
            }
            shaper.ok(&add);
            assert_eq!(remaining(&shaper), left, "per {per}");
        }
        shaper.ok(&format!("remove by-{per}"));
    }
}

fn with_a_full_disk(test: impl FnOnce(&mut Shaper, &SmallDisk, &str)) {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let flags = format!("eth0 --proto udp --per src --quota 1MB/7d --metrics {METRICS}");
    let disk = SmallDisk::mount(shaper.path("data"), 16_000_000);
    shaper.start(&flags);
    disk.fill();
    send_from(&pair, 0..5000, 1);
    test(&mut shaper, &disk, &flags);
    assert!(shaper.stop(SIGTERM).success());
    assert!(!shaper.path("run/bpf").exists());
    shaper.start(&flags);
    assert_eq!(shaper.json("quota show")["keys"], 5000);
    assert_eq!(remaining(&shaper), 999_900);
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_shows_until_a_save_succeeds() {
    with_a_full_disk(|shaper, disk, _| {
        let error = || shaper.json("status")["quotas"]["save_error"].take();
        wait_until("it is reported", || shaper.log().contains("cannot save the quotas"));
        assert!(error().as_str().unwrap().contains("No space left"), "{}", error());
        assert!(shaper.ok("status").contains("FAILED: cannot save the quotas"));
        assert_eq!(metric(shaper, "quota_save_failing"), 1);
        disk.empty();
        wait_until("it is saved", || shaper.log().contains("the quotas are saved again"));
        assert!(error().is_null());
        assert_eq!(metric(shaper, "quota_save_failing"), 0);
    });
}

#[test]
#[ignore = "needs root"]
fn a_stop_with_a_full_disk_leaves_the_use_in_the_kernel() {
    with_a_full_disk(|shaper, disk, flags| {
        assert_eq!(shaper.stop(SIGTERM).code(), Some(1));
        assert!(shaper.log().contains("the kernel keeps what quotas have counted"));
        assert!(!shaper.namespace.run("ip link show eth0").contains("xdp"));
        shaper.fails("detach", 1, &["No space left", "the kernel keeps"]);
        // Limits must not wait for room on the disk.
        shaper.start(flags);
        assert_eq!(shaper.json("quota show")["keys"], 5000);
        disk.empty();
    });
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

#[test]
#[ignore = "needs root"]
fn a_monthly_quota_follows_a_clock_that_is_corrected() {
    for per in ["all", "src"] {
        let pair = Pair::create();
        let mut shaper = shaper(&pair.receiver);
        let clock = WallClock::new(&shaper, "2027-03-10 12:00:00");
        clock.start(&mut shaper, &format!("eth0 --proto udp --per {per} --quota 1kB/month"));
        let wire = Wire::open(&pair.sender, "eth0");
        let quota = || shaper.request("GET", "/v1/quotas", "")["quotas"][0].clone();
        // The test's clock stands still, so by it the end comes a second nearer every second.
        let resets_on = |day: &str| {
            let expected: Timestamp = format!("{day}T00:00Z").parse().unwrap();
            let at = quota()["resets_at"].as_str().map(|it| it.parse::<Timestamp>().unwrap());
            at.is_some_and(|at| at.duration_until(expected).as_secs().abs() < 60)
        };
        wire.repeat(&Frame::default(), 12);
        assert_eq!(shaper.settled("default", 12), [10, 2]);

        clock.set("2027-04-02 12:00:00");
        wait_until("it is reset", || quota()["used"].as_u64().is_none_or(|used| used == 0));
        wire.repeat(&Frame::default(), 12);
        assert_eq!(shaper.settled("default", 24), [20, 4]);
        wait_until("it resets on 1 May", || resets_on("2027-05-01"));

        clock.set("2027-02-20 12:00:00");
        wait_until("it resets on 1 March", || resets_on("2027-03-01"));
        wire.repeat(&Frame::default(), 12);
        assert_eq!(shaper.settled("default", 36), [20, 16]);
    }
}
