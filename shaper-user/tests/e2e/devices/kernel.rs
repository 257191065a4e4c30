//! A device is found by any of its names, whatever else has been set on it, however this version of
//! the kernel lists and announces it.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use serde_json::json;
use shaper_lab::{
    frame::Frame,
    net::{Namespace, Pair, stdout_of},
    traffic::Wire,
};

use super::wait_for_interfaces;
use crate::{TEN_PACKETS, shaper, started};

/// Runs `ip` with words that need not be UTF-8.
fn ip(host: &Namespace, line: &[u8]) {
    let words = line.split(|byte| *byte == b' ').map(OsStr::from_bytes);
    stdout_of(host.command("ip").args(words).output().unwrap());
}

#[test]
#[ignore = "needs root"]
fn nothing_that_is_set_on_a_device_hides_it_or_another() {
    let pair = Pair::create();
    let host = &pair.receiver;
    let shaper = started(host, &format!("eth* {TEN_PACKETS}"));
    ip(host, b"link set eth0 alias B\xfcro");
    ip(host, b"link property add dev eth0 altname B\xfcro");
    // These make its message longer than the kernel's usual buffer.
    host.ip(&String::from_iter(
        (0..400).map(|number| format!("link property add dev eth0 altname {number:x>120};")),
    ));
    ip(host, b"link add eth\xe9 up type veth peer name peer");
    host.ip("link set peer up");

    wait_for_interfaces(&shaper, |all| all.len() == 2);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 6);
    Wire::open(host, "peer").repeat(&Frame::default(), 6);
    assert_eq!(shaper.settled("default", 12), [10, 2]);
    let log = shaper.log();
    assert!(!log.contains("ERROR") && !log.contains("no longer"), "{log}");
}

#[test]
#[ignore = "needs root"]
fn a_policy_may_use_alternative_names() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    shaper.write(
        "policy.toml",
        "[[interface]]\nname = 'uplink'\n\
         [[rule]]\nname = 'a'\ninterface = 'isp*'\nproto = 'udp'\ndirection = 'egress'\naction = 'drop'",
    );
    shaper.start("--config policy.toml");
    assert_eq!(shaper.json("status")["waiting_for"], json!(["uplink"]));

    pair.receiver.ip("link property add dev eth0 altname uplink altname isp1");
    wait_for_interfaces(&shaper, |all| {
        all.len() == 1 && all[0]["attached"] == json!(["tc-ingress", "tc-egress"])
    });
    let status = shaper.json("status");
    assert_eq!(status["waiting_for"], json!([]));
    assert_eq!(status["interfaces"][0]["name"], "eth0");
    assert_eq!(status["interfaces"][0]["alternative_names"], json!(["uplink", "isp1"]));
    Wire::open(&pair.receiver, "eth0").repeat(&Frame::default(), 3);
    assert_eq!(shaper.settled("a", 3), [0, 3]);
}
