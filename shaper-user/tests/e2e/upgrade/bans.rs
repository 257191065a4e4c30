//! Bans by hand and by rules, and the drops that count towards the next one.

use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use serde_json::Value as Json;
use shaper_lab::{
    flood::flood_during,
    frame::Frame,
    net::Pair,
    shaper::Shaper,
    traffic::{Udp, Wire},
    wait_until,
};

use super::{host::RUN, released};
use crate::this_version;

const RULES: &str = "[[rule]]\nname = 'trap'\ndport = 23\naction = 'drop'\nban_after = '4/1h'
                     [[rule]]\nname = 'rest'\nproto = 'udp'\nrate = '1gbit'";

/// The release has banned the sender and a prefix by hand, and source 1 by a rule. Source 2 is
/// halfway to a ban.
fn host(pair: &Pair) -> Shaper<'_> {
    let mut shaper = released(&pair.receiver);
    shaper.start_with(RULES);
    shaper.ok("ban 192.0.2.1 --for 2h --reason kept");
    shaper.ok("ban 2001:db8:5::/48");
    offend(pair, 1, 4);
    offend(pair, 2, 2);
    shaper.settled("trap", 6);
    wait_until("the rule's ban is listed", || bans(&shaper).len() == 3);
    shaper
}

fn offend(pair: &Pair, source: u32, times: u64) {
    Wire::open(&pair.sender, "eth0").repeat(&Frame::from_source(source).to_port(23), times);
}

/// In the order of their addresses.
fn bans(shaper: &Shaper) -> Vec<Json> {
    let listed = shaper.request("GET", "/v1/bans", "")["bans"].take();
    let mut bans: Vec<Json> = serde_json::from_value(listed).unwrap();
    bans.sort_by_key(|ban| ban["address"].to_string());
    bans
}

/// Sends one packet for each ban. `dropped` is what the sender's ban has dropped so far.
#[track_caller]
fn assert_in_force(pair: &Pair, shaper: &Shaper, before: &[Json], dropped: u64) {
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::from_source(1), 1);
    wire.repeat(&Frame::between("192.0.2.1", "192.0.2.2"), 1);
    wire.repeat(&Frame::between("2001:db8:5::7", "2001:db8::2"), 1);
    let drops = || Vec::from_iter(bans(shaper).iter().map(|it| it["dropped"]["packets"].clone()));
    wait_until("each ban has dropped its packet", || drops() == [1, dropped + 1, 1]);
    assert_eq!(shaper.verdicts("rest"), [0, 0]);
    for (before, after) in before.iter().zip(bans(shaper)) {
        for key in ["address", "reason", "rule"] {
            assert_eq!(after[key], before[key], "{before} became {after}");
        }
        match [before, &after].map(|ban| ban["seconds_left"].as_f64()) {
            [Some(was), Some(is)] => assert!(was - 600.0 < is && is <= was, "{was} became {is}"),
            ends => assert_eq!(ends, [None; 2]),
        }
    }
}

#[test]
#[ignore = "needs root"]
fn bans_hold_under_a_flood_and_earlier_drops_still_count() {
    for signal in [SIGUSR2, SIGKILL] {
        let pair = Pair::create();
        let mut shaper = host(&pair);
        let before = bans(&shaper);
        let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
        let mut sent = 0;
        let send = || {
            udp.send(sent, 100);
            sent += 1;
        };
        flood_during(300.0, send, || {
            shaper.stop(signal);
            shaper.program = this_version().into();
            shaper.start(RUN);
        });
        assert_in_force(&pair, &shaper, &before, sent);
        assert_eq!(udp.received().len(), 0);

        offend(&pair, 2, 2);
        wait_until("source 2 is banned", || {
            bans(&shaper).iter().any(|ban| ban["address"] == "10.0.0.2")
        });
    }
}

#[test]
#[ignore = "needs root"]
fn bans_are_read_from_what_a_stopped_release_has_saved() {
    let pair = Pair::create();
    let mut shaper = host(&pair);
    let before = bans(&shaper);
    assert!(shaper.stop(SIGTERM).success());
    shaper.program = this_version().into();
    shaper.start(RUN);
    assert_in_force(&pair, &shaper, &before, 0);

    // The release has noted no network, so its rule's ban still holds in all.
    let tagged = Frame { tags: vec![7], ..Frame::from_source(1) };
    Wire::open(&pair.sender, "eth0").repeat(&tagged, 1);
    wait_until("the ban has dropped it", || bans(&shaper)[0]["dropped"]["packets"] == 2);
}

#[test]
#[ignore = "needs root"]
fn a_jail_keeps_the_ban_that_it_has_made_under_the_release() {
    let pair = Pair::create();
    let mut shaper = host(&pair);
    let body = r#"{"addresses": ["10.0.0.7"], "keep_longer": true, "reason": "fail2ban: sshd"}"#;
    shaper.request("POST", "/v1/bans", body);
    let reasons =
        |shaper: &Shaper| Vec::from_iter(bans(shaper).iter().map(|it| it["reason"].clone()));
    let before = reasons(&shaper);
    for _ in 0..2 {
        assert!(shaper.stop(SIGTERM).success());
        shaper.program = this_version().into();
        shaper.start(RUN);
        assert_eq!(reasons(&shaper), before);
        shaper.ok("ban 10.0.0.7 --reason mine");
        shaper.ok("unban 10.0.0.7 --reason mine");
        assert_eq!(reasons(&shaper), before);
    }
}
