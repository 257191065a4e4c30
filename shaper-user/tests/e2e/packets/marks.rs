//! Firewall marks.

use nix::sys::socket::{setsockopt, sockopt};
use shaper_lab::{net::Pair, traffic::Udp};

use crate::{TEN_PACKETS, started};

#[test]
#[ignore = "needs root"]
fn a_mark_matches_under_its_mask_once_a_change_asks_for_it() {
    let pair = Pair::create();
    let shaper = started(&pair.sender, "eth0 --direction egress --proto udp --rate 1gbit");
    shaper
        .ok(&format!("add marked --mark 0x100/0xff00 --direction egress --per all {TEN_PACKETS}"));
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    for mark in [0x100, 0x7_01ff, 0x300, 0] {
        setsockopt(&udp.from, sockopt::Mark, &mark).unwrap();
        (0..6).for_each(|number| udp.send(number, 100));
    }
    udp.expect(22);
    assert_eq!([shaper.settled("marked", 12), shaper.settled("default", 12)], [[10, 2], [12, 0]]);
    let explain = "explain --src 192.0.2.1 --dst 192.0.2.2 --proto udp --direction egress --mark";
    let verdicts =
        ["0x1ff", "512"].map(|mark| shaper.json(&format!("{explain} {mark}"))["verdict"].take());
    assert_eq!(verdicts, ["drop", "pass"]);
}
