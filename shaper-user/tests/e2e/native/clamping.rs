//! Window clamping, with the kernel's own TCP on both sides of a router.

mod hooks;
mod reports;
mod upheaval;

use std::{net::IpAddr, time::Duration};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{
    net::Namespace,
    path::{Layout, Path, SERVER, SERVER6, client_address, client_address6},
    shaper::Shaper,
    transfer::{Connection, End, Transfer},
    wait_until,
};

use crate::{HOOKS, started};

/// Each flow gets this each way. Its window is then a few segments.
const LIMIT: &str = "--direction both --rate 4mbit";
/// A receiver of the lab offers about twice this from the start, and more later.
const LOWERED: u32 = 32_000;
/// Enough to fill a bucket of that limit, and to go on for a while.
const A_WHILE: u64 = 400_000;

#[derive(Clone, Copy)]
enum Family {
    V4,
    V6,
}

fn path() -> Path {
    Path::create(Layout { round_trip: Duration::from_millis(4), ..Layout::default() })
}

fn ends(path: &Path, family: Family) -> (End<'_>, End<'_>) {
    let (client, server): (IpAddr, IpAddr) = match family {
        Family::V4 => (client_address(0).into(), SERVER.into()),
        Family::V6 => (client_address6(0).into(), SERVER6.into()),
    };
    ((&path.clients, client), (&path.server, server))
}

fn connect(path: &Path, family: Family) -> Connection {
    let (client, server) = ends(path, family);
    Connection::open(client, server)
}

/// A download and an upload in each family.
fn four_transfers(path: &Path) -> Vec<Transfer> {
    let both = |family| [connect(path, family).download(), connect(path, family).upload()];
    [Family::V4, Family::V6].into_iter().flat_map(both).collect()
}

/// Hosts then leave their checksums to the router's devices, so its hooks see unfinished ones.
fn offload_checksums(path: &Path) {
    for host in [&path.server, &path.access, &path.clients] {
        host.run("ethtool --offload eth0 tx on");
    }
}

#[track_caller]
fn assert_no_bad_checksum(host: &Namespace) {
    let counters = host.run("nstat --ignore --noupdate --zeros TcpInCsumErrors");
    assert_eq!(counters.split_whitespace().nth(2), Some("0"), "{counters}");
}

/// Waits until each has moved [`A_WHILE`] more bytes, and gives the windows that it had meanwhile.
#[track_caller]
fn windows(transfers: &[Transfer]) -> Vec<Vec<u32>> {
    let goals = Vec::from_iter(transfers.iter().map(|it| it.received() + A_WHILE));
    let mut windows = vec![Vec::new(); transfers.len()];
    wait_until("the data arrives", || {
        windows.iter_mut().zip(transfers).for_each(|(seen, it)| seen.push(it.window()));
        transfers.iter().zip(&goals).all(|(it, goal)| it.received() >= *goal)
    });
    windows
}

/// Waits until each has had a lowered window for a while on end.
#[track_caller]
fn expect_clamped(transfers: &[Transfer]) {
    wait_until("the windows stay lowered", || {
        let windows = windows(transfers).concat();
        assert!(!windows.contains(&0), "a window was closed");
        windows.iter().all(|window| *window < LOWERED)
    });
}

#[track_caller]
fn assert_untouched(transfers: &[Transfer]) {
    let smallest = windows(transfers).concat().into_iter().min().unwrap();
    assert!(smallest >= LOWERED, "a window was lowered to {smallest}");
}

fn packets(shaper: &Shaper, rule: &str, counter: &str) -> u64 {
    shaper.rule(rule)[counter]["packets"].as_u64().unwrap()
}

fn clamp_at_each_hook(prepare: fn(&Path)) {
    for hook in HOOKS {
        println!("at {hook}");
        let path = path();
        prepare(&path);
        let shaper = started(&path.router, &format!("lan --hook {hook} {LIMIT}"));
        let transfers = four_transfers(&path);
        expect_clamped(&transfers);
        transfers.into_iter().for_each(Transfer::assert_intact);
        [&path.server, &path.clients].into_iter().for_each(assert_no_bad_checksum);
        assert!(packets(&shaper, "default", "clamped") > 0);
        assert_eq!(packets(&shaper, "default", "unclamped"), 0);
        assert_eq!(shaper.json("stats")["handshakes"]["followed"], 4);
    }
}

#[test]
#[ignore = "needs root"]
fn each_hook_lowers_windows_and_keeps_whole_checksums_right() {
    clamp_at_each_hook(|_| ());
}

#[test]
#[ignore = "needs root"]
fn each_hook_lowers_windows_and_keeps_offloaded_checksums_right() {
    clamp_at_each_hook(offload_checksums);
}

#[test]
#[ignore = "needs root"]
fn a_signed_connection_is_only_policed() {
    let path = path();
    let shaper = started(&path.router, &format!("lan {LIMIT}"));
    let signed = |family| {
        let (client, server) = ends(&path, family);
        Connection::signed(client, server)
    };
    let transfers = [signed(Family::V4).download(), signed(Family::V6).upload()];
    assert_untouched(&transfers);
    transfers.into_iter().for_each(Transfer::assert_intact);
    let [clamped, unclamped, dropped] =
        ["clamped", "unclamped", "dropped"].map(|it| packets(&shaper, "default", it));
    assert!(clamped == 0 && unclamped > 0 && dropped > 0, "{}", shaper.ok("stats"));
}

#[test]
#[ignore = "needs root"]
fn a_rule_that_observes_or_has_it_turned_off_lowers_no_window() {
    for (flag, refused) in [("--observe", "would_drop"), ("--no-clamp-window", "dropped")] {
        let path = path();
        // The other rule has all connections followed.
        let shaper = started(&path.router, &format!("lan {LIMIT} {flag}"));
        shaper.ok("add other --dport 9 --rate 1mbit");
        let transfers = four_transfers(&path);
        assert_untouched(&transfers);
        assert_untouched(&transfers);
        transfers.into_iter().for_each(Transfer::assert_intact);
        assert!(packets(&shaper, "default", refused) > 0, "{flag}");
    }
}

#[test]
#[ignore = "needs root"]
fn it_needs_no_daemon_and_a_connection_outlasts_a_restart() {
    let path = path();
    // The acknowledgements of an upload then meet only the follower.
    let flags = "lan --rate 4mbit --on-exit keep";
    let mut shaper = started(&path.router, flags);
    let mut transfers = Vec::new();
    for (signal, family) in [(SIGKILL, Family::V4), (SIGTERM, Family::V6)] {
        shaper.stop(signal);
        transfers.push(connect(&path, family).upload());
        expect_clamped(&transfers);
        shaper.start(flags);
        expect_clamped(&transfers);
    }
    transfers.into_iter().for_each(Transfer::assert_intact);
    assert_eq!(packets(&shaper, "default", "unclamped"), 0);
}
