//! What happens to the interfaces of the limited host.

use fastrand::Rng;

use super::traffic::Traffic;
use crate::{net::Pair, shaper::Shaper, wait_until};

/// An event that `eth0` outlasts, and that may open no gap even with no daemon.
pub fn disturb(pair: &Pair, traffic: &Traffic, hook: &str, random: &mut Rng) {
    let commands = match random.u8(..5) {
        // veth drops its native XDP program before it stops receiving, whoever's that is.
        0 if hook == "xdp" => {
            traffic.pause_while(|| pair.receiver.ip("link set eth0 down"));
            "link set eth0 up".into()
        }
        0 => "link set eth0 down; link set eth0 up".into(),
        1 => format!("link set eth0 mtu {}", random.u16(1280..=1500)),
        2 => {
            "link property add dev eth0 altname up0; link property del dev eth0 altname up0".into()
        }
        3 => "link add eth1 type veth peer name far1; link set eth1 up; link delete eth1".into(),
        _ => return pair.sender.ip("link set eth0 down; link set eth0 up"),
    };
    pair.receiver.ip(&commands);
}

/// Gives the index of the new `eth0`.
pub fn replace_veth(pair: &Pair) -> u32 {
    pair.receiver.ip("link delete eth0");
    pair.connect("");
    pair.receiver.within(|| nix::net::if_::if_nametoindex("eth0").unwrap())
}

pub fn wait_until_limited(shaper: &Shaper, index: u32, hooks: usize) {
    wait_until("the new interface is limited", || {
        let status = shaper.request("GET", "/v1/status", "");
        let mut interfaces = status["interfaces"].as_array().unwrap().iter();
        interfaces.any(|it| it["index"] == index && it["attached"].get(hooks - 1).is_some())
    });
}
