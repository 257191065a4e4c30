//! The network cards of the VM that xtask boots. A vmxnet3 is wired to a virtio-net, and a second
//! virtio-net to an e1000.

use std::{fs, process::Command};

use crate::{
    inline::Inline,
    net::{Namespace, Pair, stdout_of},
};

pub const VMXNET3: &str = "vmxnet3";
/// It has four queues, and uses one for each of the two CPUs.
pub const VIRTIO: &str = "virtio_net";
const E1000: &str = "e1000";

fn run(program: &str, words: &[&str]) {
    stdout_of(Command::new(program).args(words).output().unwrap());
}

/// Each host has one card as `eth0`, which is down and as its driver has just found it.
pub fn pair(receivers_driver: &str) -> Pair {
    let options = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(options.contains("shaper.cards"), "these cards may be in use: run `cargo xtask vm`");
    let pair = Pair { sender: Namespace::create(), receiver: Namespace::create() };
    run("modprobe", &["--remove", VMXNET3, VIRTIO, E1000]);
    for driver in [VMXNET3, VIRTIO] {
        let host = if driver == receivers_driver { &pair.receiver } else { &pair.sender };
        run("modprobe", &[driver]);
        run("ip", &["link", "set", "eth0", "netns", &host.name]);
    }
    pair
}

/// The box's `eth0` has this driver, and its `eth1` is a virtio-net.
pub fn inline(driver: &str) -> Inline {
    let Pair { sender: inside, receiver: middle } = pair(driver);
    let inline = Inline { inside, middle, outside: Namespace::create() };
    run("ip", &["link", "set", "eth1", "netns", &inline.middle.name]);
    run("modprobe", &[E1000]);
    run("ip", &["link", "set", "eth0", "netns", &inline.outside.name]);
    inline.bridge();
    inline.set_up_hosts();
    inline.wait_until_forwarding();
    inline
}

/// How often the card's link has gone down or come up.
pub fn carrier_changes(host: &Namespace) -> u64 {
    let links = host.run("ip -json -statistics -statistics link show eth0");
    let links: serde_json::Value = serde_json::from_str(&links).unwrap();
    links[0]["stats64"]["tx"]["carrier_changes"].as_u64().unwrap()
}
