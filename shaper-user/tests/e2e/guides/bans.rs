//! Gets a source banned, and tells that it is.

use serde_json::Value as Json;
use shaper_lab::{shaper::Shaper, traffic::Udp, wait_until};

/// Sends too much until a rule has banned the stream's source.
#[track_caller]
pub fn offend(shaper: &Shaper, stream: &Udp) {
    wait_until("the offender is banned", || {
        (0..200).for_each(|number| stream.send(number, 100));
        !ban_of(shaper, stream).is_null()
    });
}

/// Waits for the ban, which may come from another node, and asserts that it lets nothing through.
#[track_caller]
pub fn assert_banned(shaper: &Shaper, stream: &Udp) {
    const MARK: u64 = u64::MAX;
    wait_until("the ban is there", || !ban_of(shaper, stream).is_null());
    let dropped = || ban_of(shaper, stream)["dropped"]["packets"].as_u64().unwrap();
    let before = dropped();
    (0..10).for_each(|_| stream.send(MARK, 100));
    wait_until("the ban has dropped them", || dropped() >= before + 10);
    assert!(!stream.received().contains(&MARK));
}

fn ban_of(shaper: &Shaper, stream: &Udp) -> Json {
    let source = stream.from.local_addr().unwrap().ip();
    shaper.request("GET", &format!("/v1/bans?address={source}"), "")["bans"][0].clone()
}
