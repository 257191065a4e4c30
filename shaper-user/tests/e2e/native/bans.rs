//! Bans, by hand and by rules.

mod networks;
mod order;
mod owners;

use std::{fs, os::unix::fs::FileExt};

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use serde_json::{Value as Json, json};
use shaper_lab::{
    disk::SmallDisk,
    frame::Frame,
    net::{Pair, Process, stdout_of},
    shaper::Shaper,
    traffic::{Udp, Wire},
    wait_until,
};

use crate::{HOOKS, shaper, started, started_with};

const RULES: &str = "[[rule]]\nname = 'ssh'\ndport = 22\naction = 'pass'
                     [[rule]]\nname = 'trap'\ndport = 23\naction = 'drop'\nban_after = '3/10s'
                     [[rule]]\nname = 'rest'\nrate = '1gbit'";

fn bans(shaper: &Shaper) -> Vec<Json> {
    serde_json::from_value(shaper.json("bans")["bans"].take()).unwrap()
}

fn addresses(shaper: &Shaper) -> Vec<String> {
    let mut all =
        Vec::from_iter(bans(shaper).iter().map(|ban| ban["address"].as_str().unwrap().to_owned()));
    all.sort();
    all
}

/// Sends a source into the trap.
fn offend(pair: &Pair, source: u32) {
    Wire::open(&pair.sender, "eth0").repeat(&Frame::from_source(source).to_port(23), 3);
}

/// Tells for each frame whether a ban has dropped it.
fn are_banned<const N: usize>(pair: &Pair, shaper: &Shaper, frames: [Frame; N]) -> [bool; N] {
    let counts = || {
        let stats = shaper.request("GET", "/v1/stats", "");
        let rules = stats["rules"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|it| [&it["passed"], &it["dropped"]]);
        let packets = |count: &Json| count["packets"].as_u64().unwrap();
        (packets(&stats["banned"]), rules.map(packets).sum::<u64>())
    };
    frames.map(|frame| {
        let before = counts();
        Wire::open(&pair.sender, "eth0").repeat(&frame, 1);
        wait_until("the frame is counted", || counts() != before);
        counts().0 > before.0
    })
}

#[test]
#[ignore = "needs root"]
fn a_ban_drops_its_source_behind_pass_rules() {
    for hook in HOOKS {
        let pair = Pair::create();
        let shaper = started_with(&pair.receiver, &format!("hook = '{hook}'\n{RULES}"));
        assert!(
            shaper
                .ok("ban 10.0.0.1 10.0.1.0/24,2001:db8:5::/48 2001:db8::9 --reason =scans")
                .contains("4 sources")
        );
        let v6 = |src| Frame::between(src, "2001:db8::2");
        let [banned, free] = [[1, 300], [2, 512]].map(|it| it.map(Frame::from_source));
        assert_eq!(are_banned(&pair, &shaper, banned.clone()), [true; 2]);
        assert_eq!(are_banned(&pair, &shaper, free), [false; 2]);
        assert_eq!(are_banned(&pair, &shaper, banned.clone().map(|it| it.to_port(22))), [false; 2]);
        let frames = ["2001:db8:5:6::7", "2001:db8::9", "2001:db8::8", "a00:1::"].map(v6);
        assert_eq!(are_banned(&pair, &shaper, frames), [true, true, false, false]);
        for ban in bans(&shaper) {
            assert_eq!(
                [&ban["dropped"]["packets"], &ban["reason"], &ban["seconds_left"]],
                [&json!(1), &json!("=scans"), &Json::Null]
            );
        }

        let question = "explain --src 10.0.1.7 --dst 192.0.2.2";
        assert!(
            shaper.ok(question).contains("10.0.1.0/24 (no end): =scans\nverdict  drop (banned)")
        );
        assert_eq!(shaper.json(&format!("{question} --dport 22"))["verdict"], "pass");
        assert_eq!(shaper.json("bans 10.0.1.7")["bans"][0]["dropped"]["packets"], 1);
        assert!(
            shaper.json("unban 10.0.1.7")["warnings"][0]
                .as_str()
                .unwrap()
                .contains("a part of 10.0.1.0/24")
        );
        shaper.ok("unban 10.0.1.0/24");
        assert_eq!(are_banned(&pair, &shaper, banned), [true, false]);
    }
}

#[test]
#[ignore = "needs root"]
fn bans_hold_under_a_policy_with_only_egress_rules() {
    for hook in ["auto"].into_iter().chain(HOOKS) {
        let pair = Pair::create();
        let mut shaper = started_with(&pair.receiver, &format!("hook = '{hook}'\n{RULES}"));
        let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
        let assert_banned = |shaper: &Shaper, dropped: u64| {
            udp.send(0, 100);
            wait_until("the ban has dropped it", || {
                bans(shaper)[0]["dropped"]["packets"] == dropped
            });
            assert!(udp.received().is_empty());
        };
        shaper.ok("ban 192.0.2.1");
        let rule = "[[rule]]\nname = 'up'\ndirection = 'egress'\nrate = '1gbit'";
        shaper.write_policy(&format!("hook = '{hook}'\n{rule}"));
        shaper.ok("apply policy.toml");
        assert_banned(&shaper, 1);
        let attached = shaper.json("status")["interfaces"][0]["attached"].to_string();
        assert_eq!(attached.contains("xdp"), hook.contains("xdp"), "{attached}");
        shaper.stop(SIGTERM);
        shaper.start("--config policy.toml");
        assert_banned(&shaper, 2);
        shaper.ok("unban 192.0.2.1");
        udp.send(1, 100);
        udp.expect(1);
    }
}

#[test]
#[ignore = "needs root"]
fn the_hosts_own_networks_are_banned_only_by_force() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --rate 1gbit");
    shaper.write("bogons", "10.0.0.0/8\n127.0.0.0/8\n192.0.2.0/24\n2001:db8::/32\n");
    let covered = ["192.0.2.0/24 covers 192.0.2.2 on eth0", "covers 2001:db8::2", "--force"];
    shaper.fails("ban --file bogons", 2, &covered);
    assert!(bans(&shaper).is_empty());
    assert_eq!(shaper.json("ban 192.0.2.1 127.0.0.0/8")["count"], 2);
    shaper.ok("ban --file bogons --force");
    assert!(addresses(&shaper).contains(&"192.0.2.0/24".into()));
}

#[test]
#[ignore = "needs root"]
fn bad_requests_change_nothing() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --direction egress --rate 1gbit");
    shaper.write("bad", "10.0.0.1\nten\n");
    shaper.fails("ban --file bad", 2, &["bad:2", "`ten`"]);
    shaper.fails("ban 10.0.0.1 10.0.0.256", 2, &["10.0.0.256"]);
    shaper.fails("ban 10.0.0.1 ::/0", 2, &["everybody"]);
    shaper.fails(&format!("ban 10.0.0.1 --reason {}", "x".repeat(256)), 2, &["255"]);
    shaper.fails("set default --ban-after 5/s", 2, &["incoming"]);
    assert!(bans(&shaper).is_empty() && !shaper.path("data/bans.redb").exists());

    shaper.write(
        "list",
        "\u{feff}# scanners\r\n10.0.0.2\r\n10.0.0.3 ; again\r\n10.0.0.2\r\n10.0.0.7-10.0.0.9\r\n",
    );
    assert_eq!(shaper.json("ban --file list")["warnings"], json!([]));
    assert_eq!(addresses(&shaper), ["10.0.0.2", "10.0.0.3", "10.0.0.7", "10.0.0.8/31"]);
    assert_eq!(shaper.json("unban --file list")["count"], 4);
    assert_eq!(shaper.json("unban 10.0.0.2")["changed"], false);
}

#[test]
#[ignore = "needs root"]
fn the_entries_of_an_ipset_keep_their_timeouts() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --rate 1gbit");
    let hours_left = || {
        let hours = |ban: &Json| ban["seconds_left"].as_f64().map(|it| (it / 3600.0).ceil() as u32);
        Vec::from_iter(bans(&shaper).iter().map(hours))
    };
    shaper.write(
        "set",
        "add s 10.0.0.1 timeout 3600\nadd s 10.0.0.2 timeout 0 comment \"a timeout 60\"
         add s 10.0.0.3-10.0.0.4 timeout 7200",
    );
    shaper.ok("ban --file set");
    assert_eq!(hours_left(), [Some(1), None, Some(2), Some(2)]);
    shaper.ok("ban --file set --for 5h");
    assert_eq!(hours_left(), [Some(5); 4]);
    shaper.write("set", "add s 10.0.0.1 timeout soon");
    shaper.fails("ban --file set", 2, &["set:1", "`soon` is no timeout"]);
}

#[test]
#[ignore = "needs root"]
fn bans_outlast_everything_and_end_with_no_daemon() {
    let pair = Pair::create();
    let mut shaper = started_with(&pair.receiver, RULES);
    shaper.ok("ban 10.0.0.1 --for 2h --reason kept");
    shaper.ok("ban 10.0.0.2 10.0.0.9");
    shaper.ok("unban 10.0.0.9");
    offend(&pair, 3);
    let frames = [1, 2, 3, 9].map(Frame::from_source);
    assert_eq!(are_banned(&pair, &shaper, frames.clone()), [true, true, true, false]);
    shaper.write_policy(&RULES.replace("1gbit", "2gbit"));
    shaper.ok("apply policy.toml");
    // A stop takes every map away, as a reboot does.
    for signal in [SIGTERM, SIGKILL] {
        shaper.stop(signal);
        shaper.start("--config policy.toml");
        assert_eq!(are_banned(&pair, &shaper, frames.clone()), [true, true, true, false]);
    }
    let [timed, _, automatic] = &bans(&shaper)[..] else { panic!("{:?}", bans(&shaper)) };
    assert!((7000.0..7200.0).contains(&timed["seconds_left"].as_f64().unwrap()));
    assert_eq!(
        [&timed["reason"], &timed["dropped"]["packets"], &automatic["rule"]],
        [&json!("kept"), &json!(3), &json!("trap")]
    );

    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:7000");
    shaper.ok("ban 192.0.2.1 --for 2s");
    shaper.stop(SIGKILL);
    offend(&pair, 4);
    wait_until("the ban has ended", || {
        udp.send(0, 100);
        !udp.received().is_empty()
    });
    shaper.ok("detach");
    shaper.start("--config policy.toml");
    assert_eq!(addresses(&shaper), ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"]);

    shaper.stop(SIGTERM);
    shaper.write("data/bans.redb", "damaged");
    shaper.start("--config policy.toml");
    crate::expect_missing(&shaper, &["bans"]);
    assert_eq!(std::fs::read(shaper.path("data/bans.redb")).unwrap(), b"damaged");
}

#[test]
#[ignore = "needs root"]
fn a_file_restored_under_the_daemon_brings_back_reasons_and_undoes_no_unban() {
    // Only the second leaves the bans in the kernel.
    for signal in [SIGTERM, SIGKILL] {
        let pair = Pair::create();
        let mut shaper = started_with(&pair.receiver, RULES);
        shaper.ok("ban 10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.4 --reason old");
        shaper.stop(signal);
        fs::rename(shaper.path("data/bans.redb"), shaper.path("backup")).unwrap();
        shaper.write("data/bans.redb", "damaged");
        shaper.start("--config policy.toml");
        crate::expect_missing(&shaper, &["bans"]);
        shaper.ok("unban 10.0.0.2");
        shaper.ok("unban 10.0.0.3 --reason old");
        shaper.ok("ban 10.0.0.4 10.0.0.5 --reason new");
        fs::rename(shaper.path("backup"), shaper.path("data/bans.redb")).unwrap();
        crate::expect_missing(&shaper, &[]);
        for _ in 0..2 {
            assert_eq!(addresses(&shaper), ["10.0.0.1", "10.0.0.4", "10.0.0.5"]);
            let reason = |it| shaper.json(&format!("bans 10.0.0.{it}"))["bans"][0]["reason"].take();
            assert_eq!([1, 4].map(reason), ["old", "new"]);
            let frames = [1, 2, 3].map(Frame::from_source);
            assert_eq!(are_banned(&pair, &shaper, frames), [true, false, false]);
            assert!(shaper.stop(SIGTERM).success());
            shaper.start("--config policy.toml");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_file_that_replaces_a_damaged_one_gets_the_unchanged_bans_too() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let disk = SmallDisk::mount(shaper.path("data"), 16 << 20);
    shaper.start_with(RULES);
    shaper.ok("ban 11.0.0.1");
    // After a failed save the daemon opens the file anew, and so sees the damage.
    disk.fill();
    let list = (0..20_000).map(|it| format!("{}\n", Frame::from_source(it).src));
    shaper.write("list", String::from_iter(list));
    assert!(shaper.json("ban --file list")["warnings"].to_string().contains("would not outlast"));
    let save_error = || shaper.json("status")["bans"]["save_error"].take();
    let file = fs::File::options().write(true).open(shaper.path("data/bans.redb")).unwrap();
    wait_until("the damage is seen", || {
        // A save that is under way may write the header again.
        file.write_all_at(b"damaged", 0).unwrap();
        save_error().to_string().contains("is damaged")
    });
    drop(file);
    disk.empty();
    fs::remove_file(shaper.path("data/bans.redb")).unwrap();
    wait_until("the bans are saved", || save_error().is_null());
    shaper.stop(SIGTERM);
    shaper.start("--config policy.toml");
    assert_eq!(shaper.json("bans --top 1")["ban_count"], 20_001);
    shaper.stop(SIGTERM);
}

#[test]
#[ignore = "needs root"]
fn two_thousand_offenders_are_all_listed() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, RULES);
    shaper.ok("ban 10.9.9.9");
    let frames = (0..3).flat_map(|_| 0..2000).map(|it| Frame::from_source(it).to_port(23).bytes());
    Wire::open(&pair.sender, "eth0").send_all(&Vec::from_iter(frames));
    shaper.settled("trap", 6000);
    assert_eq!(bans(&shaper).len(), 2001);
    assert_eq!(
        [&shaper.json("status")["bans"]["automatic"], &shaper.json("status")["bans"]["manual"]],
        [2000, 1]
    );
    assert!(shaper.log().contains("banned by rule `trap`"));
    shaper.ok("unban 10.0.0.5");
    shaper.ok("ban 10.0.0.6 --reason mine");
    assert_eq!(are_banned(&pair, &shaper, [5, 6].map(Frame::from_source)), [false, true]);
    assert_eq!(shaper.json("bans 10.0.0.6")["bans"][0]["reason"], "mine");
    assert_eq!(shaper.json("unban --all --reason trap")["count"], 1999);
    assert_eq!(addresses(&shaper), ["10.0.0.6", "10.9.9.9"]);
}

#[test]
#[ignore = "needs root"]
fn more_bans_than_the_ring_holds_are_all_listed() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, &RULES.replace("3/10s", "1/s"));
    let daemon = shaper.daemon.as_ref().unwrap();
    daemon.signal(SIGSTOP);
    let frames = (0..10_000).map(|it| Frame::from_source(it).to_port(23).bytes());
    Wire::open(&pair.sender, "eth0").send_all(&Vec::from_iter(frames));
    daemon.signal(SIGCONT);
    shaper.settled("trap", 10_000);
    assert_eq!(shaper.json("bans --top 1")["ban_count"], 10_000);
    assert_eq!(shaper.json("unban --all --reason trap")["count"], 10_000);
    assert!(bans(&shaper).is_empty());
}

#[test]
#[ignore = "needs root"]
fn no_ban_is_cut_short_or_left_behind_silently() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, RULES);
    let warning = |command| shaper.json(command)["warnings"][0].to_string();
    shaper.ok("ban 10.0.0.1 10.0.0.2 10.1.0.0/16");
    assert_eq!(shaper.json("ban 10.0.0.1 --for 1h --keep-longer")["changed"], false);
    assert!(warning("ban 10.0.0.1 --for 1h").contains("was banned for longer"));
    assert!(warning("unban 10.0.0.1 --reason other").contains("for another reason"));
    assert!(warning("unban 10.0.0.0/16").contains("leaves 2 bans inside"));
    assert_eq!(shaper.json("bans 10.0.0.0/8")["bans"].as_array().unwrap().len(), 3);
    shaper.fails("unban", 2, &["ADDRESS"]);
    assert_eq!(shaper.json("unban --all")["count"], 3);

    let shared = shaper.json("add shared --dport 53 --per all --rate 1mbit --ban-after 5/s");
    assert!(shared["warnings"].to_string().contains("victims"), "{shared}");
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn there_is_room_for_a_million_and_a_full_disk_keeps_no_offender_in() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let disk = SmallDisk::mount(shaper.path("data"), 8 << 20);
    shaper.start_with(RULES);
    disk.fill();
    let list = (0..999_999).map(|it| format!("{}\n", Frame::from_source(it).src));
    shaper.write("list", String::from_iter(list));
    assert!(
        shaper.json("ban --file list")["warnings"][0]
            .as_str()
            .unwrap()
            .contains("would not outlast a stop")
    );
    assert!(shaper.ok("status").contains("cannot save the bans"));
    shaper.fails("ban 11.0.0.1 11.0.0.2", 2, &["room for 1,000,000", "none is made"]);
    shaper.ok("ban 11.0.0.1 10.0.0.1");
    assert_eq!(
        are_banned(&pair, &shaper, [999_998, 999_999].map(Frame::from_source)),
        [true, false]
    );
    shaper.stop(SIGKILL);
    // With no maps left, nothing tries to save them.
    fs::remove_file(shaper.path("run/state/policy.json")).unwrap();
}

#[test]
#[ignore = "needs root"]
fn fail2ban_bans_and_unbans() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, RULES);
    let at = |name| shaper.path(name).display().to_string();
    for folder in ["action.d", "filter.d"] {
        fs::create_dir(shaper.path(folder)).unwrap();
    }
    shaper.write("action.d/shaper.conf", include_str!("../../../../packaging/fail2ban.conf"));
    shaper.write(
        "filter.d/login.conf",
        "[Definition]\nfailregex = failed from <HOST>\ndatepattern = {NONE}",
    );
    let (socket, pid, log, program) =
        (at("f2b.sock"), at("f2b.pid"), at("auth.log"), shaper.program.display());
    shaper.write("fail2ban.conf", format!("[Definition]\nsocket = {socket}\npidfile = {pid}\ndbfile = None\nlogtarget = STDERR\nloglevel = WARNING\nsyslogsocket = auto\nallowipv6 = yes"));
    shaper.write("jail.conf", format!("[login]\nenabled = true\nfilter = login\nbackend = polling\nusedns = no\nignoreself = false\nlogpath = {log}\nmaxretry = 2\nbantime = 600\naction = shaper[shaper={program}]"));
    shaper.write("auth.log", "");
    let fail2ban = |program: &str, arguments: &str| {
        let mut command = shaper.tool(program);
        command.args(["-c", &at(""), "-s", &socket]).args(arguments.split(' '));
        command
    };
    let _server = Process::spawn(&mut fail2ban("fail2ban-server", "-f start"));
    wait_until("the jail runs", || {
        fail2ban("fail2ban-client", "status login").output().unwrap().status.success()
    });

    shaper.write("auth.log", "failed from 10.0.0.1\nfailed from 2001:db8::7\n".repeat(2));
    wait_until("both are banned", || addresses(&shaper) == ["10.0.0.1", "2001:db8::7"]);
    let ban = bans(&shaper).remove(0);
    assert_eq!(ban["reason"], "fail2ban: login");
    assert!((500.0..=600.0).contains(&ban["seconds_left"].as_f64().unwrap()));
    assert_eq!(are_banned(&pair, &shaper, [Frame::from_source(1)]), [true]);
    // A person bans before the jail does, after it, and for a shorter time.
    let jail = |line: &str| {
        stdout_of(fail2ban("fail2ban-client", &format!("set login {line}")).output().unwrap());
    };
    shaper.ok("ban 10.0.0.3 10.0.0.1 --reason mine");
    shaper.ok("ban 10.0.0.4 --for 1h --reason mine");
    for line in ["bantime -1", "banip 10.0.0.2", "banip 10.0.0.3", "banip 10.0.0.4"] {
        jail(line);
    }
    wait_until("the jail has banned them", || bans(&shaper).len() == 8);
    ["unbanip 10.0.0.1", "unbanip 10.0.0.3", "unbanip 10.0.0.4"].into_iter().for_each(jail);
    wait_until("the list has followed", || {
        addresses(&shaper) == ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4", "2001:db8::7"]
    });
    for address in ["10.0.0.1", "10.0.0.3", "10.0.0.4"] {
        assert_eq!(shaper.json(&format!("bans {address}"))["bans"][0]["reason"], "mine");
    }
    assert_eq!(are_banned(&pair, &shaper, [1, 3, 4].map(Frame::from_source)), [true; 3]);
    assert_eq!(shaper.json("bans 10.0.0.2")["bans"][0]["seconds_left"], Json::Null);
}
