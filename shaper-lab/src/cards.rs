//! The two network cards of the VM that xtask boots. They are wired to each other.

use std::{fs, process::Command};

use crate::net::{Namespace, Pair, stdout_of};

pub const VMXNET3: &str = "vmxnet3";
/// It has four queues, and uses one for each of the two CPUs.
pub const VIRTIO: &str = "virtio_net";

/// Each host has one card as `eth0`, which is down and as its driver has just found it.
pub fn pair(receivers_driver: &str) -> Pair {
    let options = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(options.contains("shaper.cards"), "these cards may be in use: run `cargo xtask vm`");
    let run = |program, words: &[&str]| {
        stdout_of(Command::new(program).args(words).output().unwrap());
    };
    let pair = Pair { sender: Namespace::create(), receiver: Namespace::create() };
    run("modprobe", &["--remove", VMXNET3, VIRTIO]);
    for driver in [VMXNET3, VIRTIO] {
        let host = if driver == receivers_driver { &pair.receiver } else { &pair.sender };
        run("modprobe", &[driver]);
        run("ip", &["link", "set", "eth0", "netns", &host.name]);
    }
    pair
}

/// How often the card's link has gone down or come up.
pub fn carrier_changes(host: &Namespace) -> u64 {
    let links = host.run("ip -json -statistics -statistics link show eth0");
    let links: serde_json::Value = serde_json::from_str(&links).unwrap();
    links[0]["stats64"]["tx"]["carrier_changes"].as_u64().unwrap()
}
