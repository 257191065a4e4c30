//! What happens to the interfaces of the limited host.

use fastrand::Rng;

use super::traffic::Traffic;
use crate::{
    inline::Inline,
    net::{Namespace, Pair},
    shaper::Shaper,
    wait_until,
};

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

/// A pair, and the box that bridges it.
pub fn bridged_pair() -> (Pair, Option<Namespace>) {
    let Inline { inside, middle, outside } = Inline::create();
    (Pair { sender: inside, receiver: outside }, Some(middle))
}

/// Turns the bypass off or on, or has its table written again. None of this may lose a packet.
pub fn disturb_bridge(host: &Namespace, random: &mut Rng) {
    host.ip(&match random.u8(..5) {
        0 => "link set eth1 mtu 1400".into(),
        1 => "link set eth1 type bridge_slave isolated on".into(),
        2 => format!("link set br0 address 02:00:00:00:01:{:02x}", random.u8(..)),
        _ => "link set eth1 mtu 1500; link set eth1 type bridge_slave isolated off".into(),
    });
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
