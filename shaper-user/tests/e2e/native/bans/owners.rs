//! A prefix stays banned while any owner wants it.

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{frame::Frame, net::Pair, shaper::Shaper, wait_until};

use super::{RULES, are_banned, bans, offend};
use crate::{HOOKS, started_with};

fn reasons(shaper: &Shaper) -> Vec<String> {
    let mut all = Vec::<String>::from_iter(
        bans(shaper).iter().map(|it| it["reason"].as_str().unwrap().into()),
    );
    all.sort();
    all
}

#[test]
#[ignore = "needs root"]
fn whoever_lets_go_last_ends_the_ban() {
    for (turn, hook) in HOOKS.into_iter().enumerate() {
        let pair = Pair::create();
        let mut shaper = started_with(&pair.receiver, &format!("hook = '{hook}'\n{RULES}"));
        offend(&pair, 1);
        shaper.settled("trap", 3);
        shaper.ok("ban 10.0.0.1 --for 2h --keep-longer --reason jail");
        shaper.ok("ban 10.0.0.1 --for 3h --reason mine");

        let mut owners = ["trap", "jail", "mine"];
        owners.rotate_left(turn);
        for (lifted, owner) in owners.into_iter().enumerate() {
            shaper.stop([SIGTERM, SIGKILL][lifted % 2]);
            shaper.start("--config policy.toml");
            assert_eq!(bans(&shaper).len(), 3 - lifted);
            let answer = shaper.json(&format!("unban 10.0.0.1 --reason {owner}"));
            let holds = lifted < 2;
            assert_eq!(are_banned(&pair, &shaper, [Frame::from_source(1)]), [holds], "{owner}");
            assert_eq!(answer["warnings"].to_string().contains("still banned"), holds);
            wait_until("the log is right", || shaper.log().contains("unbanned") != holds);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_ban_replaces_only_that_of_its_owner_and_ends_alone() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, RULES);
    shaper.ok("ban 10.0.0.1 --keep-longer --reason jail");
    shaper.ok("ban 10.0.0.1 --for 2h --reason first");
    let answer = shaper.json("ban 10.0.0.1 --for 1h --reason second");
    assert_eq!(answer["warnings"][0], "10.0.0.1 stays banned for longer, for the reason `jail`");
    assert_eq!(reasons(&shaper), ["jail", "second"]);

    shaper.ok("ban 10.0.0.1 --for 100ms --reason brief");
    wait_until("the person's ban has ended", || reasons(&shaper) == ["jail"]);
    assert_eq!(are_banned(&pair, &shaper, [Frame::from_source(1)]), [true]);

    for jail in 1..100 {
        let body =
            format!(r#"{{"addresses": ["10.0.0.1"], "keep_longer": true, "reason": "{jail}"}}"#);
        shaper.request("POST", "/v1/bans", &body);
    }
    shaper.fails("ban 10.0.0.2 10.0.0.1 --keep-longer --reason more", 2, &["100 other reasons"]);
    assert_eq!(shaper.json("unban 10.0.0.1")["count"], 1);
    assert_eq!(are_banned(&pair, &shaper, [1, 2].map(Frame::from_source)), [false; 2]);
}
