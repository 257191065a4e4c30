//! `docs/guides/home.md`, whose queues need the kernel's `fq`.

use std::time::Duration;

use shaper_lab::{net::Pair, traffic::Udp};

use crate::{
    fingerprint,
    guides::{
        Guide, Machine,
        limit::{JUMBO_BYTES, Limit, assert_gets_through},
    },
};

/// The default queue holds 100 ms, and at least 64 kB.
fn delayed(mbit: f64) -> Limit {
    let seconds = f64::max(0.1, 64e3 * 8.0 / (mbit * 1e6));
    Limit { capacity: Duration::from_secs_f64(seconds), ..Limit::mbit(mbit).in_jumbo_frames() }
}

#[test]
#[ignore = "needs root and a stock kernel"]
fn the_line_is_shaped_both_ways_and_a_call_gets_past_a_download() {
    let pair = Pair::create();
    let Pair { sender: internet, receiver: home } = &pair;
    [internet, home].iter().for_each(|host| host.ip(&format!("link set eth0 mtu {JUMBO_BYTES}")));
    let (mut guide, mut router) = (Guide::open("home"), Machine::new(home));
    let before = fingerprint(home);
    let download = |port| Udp::new(internet, home, &format!("192.0.2.2:{port}"));
    let upload = |port| Udp::new(home, internet, &format!("192.0.2.1:{port}"));

    guide.follow_to("shaper run", &mut router);
    delayed(20.0).assert_holds(&[&download(5000)]);
    delayed(4.5).assert_holds(&[&upload(5000)]);
    delayed(20.0).exceed_during(&[&download(5001)], || {
        assert_gets_through(&download(5002));
        guide.follow_to("shaper show", &mut router);
    });
    guide.follow_to("shaper set", &mut router);
    delayed(18.0).assert_holds(&[&download(5003)]);

    router.press_ctrl_c();
    assert_eq!(fingerprint(home), before);
    guide.follow_to("systemctl enable", &mut router);
    assert!(home.run("tc qdisc show dev eth0").contains("qdisc fq "));
    delayed(18.0).assert_holds(&[&download(5004)]);
    delayed(4.5).assert_holds(&[&upload(5004)]);

    guide.follow_to("systemctl disable", &mut router);
    assert_eq!(fingerprint(home), before);
    delayed(18.0).assert_lifted(&download(5005));
    delayed(4.5).assert_lifted(&upload(5005));
}
