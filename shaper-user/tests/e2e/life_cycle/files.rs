//! Saved files that are damaged, or vanish.

use std::{fs, process::Command};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{frame::Frame, net::Pair, shaper::Shaper, traffic::Wire, wait_until};

use crate::{TEN_PACKETS, shaper, started};

const QUOTA: [&str; 2] = ["eth0 --proto udp --per all --quota 1000B/1h", "data/quotas.redb"];

/// As `rm -rf` does, it goes on where it cannot remove a mount point.
fn wipe(shaper: &Shaper, folder: &str) {
    Command::new("rm").arg("-rf").arg(shaper.path(folder)).output().unwrap();
}

#[test]
#[ignore = "needs root"]
fn damaged_state_stops_the_start_and_is_kept_with_the_limits() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let plans =
        "name,addresses,download,upload\nann,10.0.0.1,1/hour,1/hour\nbob,10.0.0.2,1pps,1pps\n";
    shaper.write("plans.csv", plans);
    shaper.start_with("[[subscribers]]\nfile = 'plans.csv'\ncapacity = 9");
    shaper.stop(SIGKILL);
    for file in fs::read_dir(shaper.path("run/state")).unwrap() {
        let path = file.unwrap().path();
        let whole = fs::read_to_string(&path).unwrap();
        let damaged = whole.split("bob").next().unwrap().replace("eth0", "eth1");
        fs::write(&path, &damaged).unwrap();
        shaper.fails(
            "run --config policy.toml",
            1,
            &["stay in force", "damaged", "remove that file"],
        );
        assert_eq!(fs::read_to_string(&path).unwrap(), damaged);
        fs::write(&path, whole).unwrap();
    }
    Wire::open(&pair.sender, "eth0").repeat(&Frame::from_source(1), 12);
    shaper.start("--config policy.toml");
    assert_eq!(shaper.settled("ann", 12), [10, 2]);
}

#[test]
#[ignore = "needs root"]
fn a_flipped_bit_in_the_quotas_stops_the_start() {
    let (pair, [flags, file]) = (Pair::create(), QUOTA);
    let mut shaper = started(&pair.receiver, flags);
    shaper.stop(SIGTERM);
    let mut bytes = fs::read(shaper.path(file)).unwrap();
    let places = Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at..].starts_with(b"usages")));
    places.into_iter().for_each(|at| bytes[at] ^= 1);
    shaper.write(file, &bytes);
    shaper.fails(&format!("run {flags}"), 1, &["quotas.redb is damaged", "move it away"]);
    assert!(fs::read(shaper.path(file)).unwrap() == bytes);
}

#[test]
#[ignore = "needs root"]
fn a_vanished_data_directory_comes_back_whole() {
    let (pair, [flags, file]) = (Pair::create(), QUOTA);
    let mut shaper = started(&pair.receiver, flags);
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::default().sized(100), 7);
    shaper.settled("default", 7);
    shaper.stop(SIGTERM);
    // This daemon has nothing new to save, so only a copy can bring the use back.
    shaper.start(flags);
    wipe(&shaper, "data");
    wait_until("it is restored", || shaper.log().contains(&format!("{file} had vanished")));
    shaper.stop(SIGTERM);
    shaper.start(flags);
    wire.repeat(&Frame::default().sized(100), 7);
    assert_eq!(shaper.settled("default", 7), [3, 4]);
}

#[test]
#[ignore = "needs root"]
fn a_vanished_run_directory_comes_back_with_socket_lock_changes_and_pins() {
    let pair = Pair::create();
    let flags = format!("eth0 {TEN_PACKETS}");
    let mut shaper = started(&pair.receiver, &flags);
    shaper.write("ban", "203.0.113.9");
    shaper.ok("add ban --src-file ban --action drop --for 1h");
    let (config, wire) = (shaper.ok("config"), Wire::open(&pair.sender, "eth0"));
    wire.repeat(&Frame::default(), 12);
    wipe(&shaper, "run");
    wait_until("it is restored", || {
        shaper.log().contains("files had vanished from the run directory, and are restored")
            && shaper.output("status").status.success()
            && ["lock", "state/policy.json"].iter().all(|it| shaper.path("run").join(it).exists())
    });
    shaper.fails(&format!("run {flags}"), 1, &["running already"]);
    shaper.stop(SIGKILL);
    wire.repeat(&Frame::default(), 3);
    shaper.start(&flags);
    assert_eq!(shaper.ok("config"), config);
    wire.repeat(&Frame::default(), 5);
    assert_eq!(shaper.settled("default", 20), [10, 10]);
}
