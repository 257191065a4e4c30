//! Saved files that are damaged, or vanish.

use std::{fs, process::Command};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{
    disk::SmallDisk, frame::Frame, net::Pair, shaper::Shaper, traffic::Wire, wait_until,
};

use crate::{TEN_PACKETS, expect_missing, shaper, started};

const QUOTA: [&str; 2] = ["eth0 --proto udp --per all --quota 1000B/1h", "data/quotas.redb"];

/// As `rm -rf` does, it goes on where it cannot remove a mount point.
fn wipe(shaper: &Shaper, folder: &str) {
    Command::new("rm").arg("-rf").arg(shaper.path(folder)).output().unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_damaged_policy_costs_the_live_changes_and_no_limit() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let plans = "name,addresses,download,upload\nann,10.0.0.1,1/hour,1/hour\n";
    shaper.write("plans.csv", plans);
    shaper.write("ban", "203.0.113.9");
    shaper.start_with("[[subscribers]]\nfile = 'plans.csv'\ncapacity = 9");
    let wire = Wire::open(&pair.sender, "eth0");
    // The start has a text of its own for the copy of `plans.csv`, so that one costs nothing.
    for (word, kept_in, sent) in [("ann,", None, 6), ("203.0", Some(1), 12), ("boot", Some(2), 18)]
    {
        shaper.ok("add live --src-file ban --action drop");
        shaper.stop(SIGKILL);
        let mut paths =
            fs::read_dir(shaper.path("run/state")).unwrap().map(|it| it.unwrap().path());
        let path = paths.find(|it| fs::read_to_string(it).unwrap().contains(word)).unwrap();
        fs::write(&path, "damaged").unwrap();
        shaper.start("--config policy.toml");
        expect_missing(&shaper, kept_in.map(|_| "policy").as_slice());
        assert_eq!(shaper.ok("config").contains("live"), kept_in.is_none());
        if let Some(number) = kept_in {
            let kept = shaper.path(&format!("run/unread-{number}")).join(path.file_name().unwrap());
            assert_eq!(fs::read(kept).unwrap(), b"damaged");
        }
        wire.repeat(&Frame::from_source(1), 6);
        assert_eq!(shaper.settled("ann", sent)[0], sent.min(10));
    }
}

#[test]
#[ignore = "needs root"]
fn a_flipped_bit_in_the_quotas_stops_no_start_and_the_use_is_added_once_it_is_mended() {
    for restarts in [false, true] {
        let (pair, [flags, file]) = (Pair::create(), QUOTA);
        let (mut shaper, wire) = (started(&pair.receiver, flags), Wire::open(&pair.sender, "eth0"));
        wire.repeat(&Frame::default().sized(100), 3);
        shaper.stop(SIGTERM);
        let whole = fs::read(shaper.path(file)).unwrap();
        let mut bytes = whole.clone();
        let places = (0..whole.len()).filter(|at| whole[*at..].starts_with(b"usages"));
        places.for_each(|at| bytes[at] ^= 1);
        shaper.write(file, &bytes);

        shaper.start(flags);
        expect_missing(&shaper, &["quotas"]);
        assert!(shaper.ok("status").contains("quotas.redb is damaged"));
        shaper.ok("add other --dport 7 --action drop");
        wire.repeat(&Frame::default().sized(100), 2);
        if restarts {
            assert_eq!(shaper.stop(SIGTERM).code(), Some(1));
        }
        assert!(fs::read(shaper.path(file)).unwrap() == bytes);
        shaper.write("backup", whole);
        fs::rename(shaper.path("backup"), shaper.path(file)).unwrap();
        if restarts {
            shaper.start(flags);
        }
        expect_missing(&shaper, &[]);
        wire.repeat(&Frame::default().sized(100), 8);
        assert_eq!(shaper.settled("default", 10), [7, 3]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_start_needs_no_file_and_no_room() {
    let (pair, [flags, _]) = (Pair::create(), QUOTA);
    let mut shaper = shaper(&pair.receiver);
    let files = ["data/quotas.redb", "data/bans.redb", "data/history.redb"];
    // Not even root can read a folder as a file.
    for file in files.into_iter().chain(["run/departures"]) {
        fs::create_dir_all(shaper.path(file)).unwrap();
    }
    let disk = SmallDisk::mount(shaper.path("run/state"), 64_000);
    disk.fill();
    shaper.start(flags);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default().sized(100), 12);
    assert_eq!(shaper.settled("default", 12), [10, 2]);
    expect_missing(&shaper, &["quotas", "bans", "history", "departures"]);
    assert!(shaper.path("run/unread-1/departures").exists());

    disk.empty();
    files.into_iter().for_each(|file| fs::remove_dir(shaper.path(file)).unwrap());
    expect_missing(&shaper, &["departures"]);
    wait_until("the policy is saved", || shaper.path("run/state/policy.json").exists());
    assert!(shaper.stop(SIGTERM).success());
    shaper.start(flags);
    expect_missing(&shaper, &[]);
    assert_eq!(shaper.json("quota show")["quotas"][0]["remaining"], 0);
}

#[test]
#[ignore = "needs root"]
fn a_second_daemon_on_one_data_directory_is_refused() {
    let (pair, [flags, file]) = (Pair::create(), QUOTA);
    let (first, second) = (started(&pair.receiver, flags), shaper(&pair.sender));
    wait_until("the first has a database", || first.path(file).exists());
    fs::remove_dir(second.path("data")).ok();
    std::os::unix::fs::symlink(first.path("data"), second.path("data")).unwrap();
    second.fails("run eth0 --rate 1mbit", 1, &["another daemon uses"]);
}

#[test]
#[ignore = "needs root"]
fn a_detach_with_a_damaged_policy_keeps_the_counts_for_the_next_start() {
    let (pair, [flags, _]) = (Pair::create(), QUOTA);
    let mut shaper = started(&pair.receiver, flags);
    shaper.stop(SIGKILL);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default().sized(100), 7);
    shaper.write("run/state/policy.json", "damaged");
    shaper.fails("detach", 1, &["start the daemon", "the limits are lifted"]);
    shaper.start(flags);
    assert_eq!(shaper.json("quota show")["quotas"][0]["remaining"], 300);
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
