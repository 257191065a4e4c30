//! The program as its users run it. Tests that need root are ignored by plain `cargo test`;
//! `cargo xtask test` runs them all.

mod changes;
mod devices;
mod guides;
mod life_cycle;
mod manual;
mod native;
mod offline;
mod packets;
mod stock;
mod subscribers;
mod systemd;
mod traffic;
mod tree;
mod upgrade;
mod usage;

use shaper_lab::{net::Namespace, shaper::Shaper};

const SHAPER: &str = env!("CARGO_BIN_EXE_shaper");
const HOOKS: [&str; 3] = ["xdp", "xdp-generic", "tc"];
/// Ten packets of UDP pass and no more: the tenth finds the level just below nine.
const TEN_PACKETS: &str = "--proto udp --rate 1/hour --capacity 9";

fn shaper(namespace: &Namespace) -> Shaper<'_> {
    Shaper::new(SHAPER, namespace)
}

#[track_caller]
fn started<'a>(namespace: &'a Namespace, arguments: &str) -> Shaper<'a> {
    let mut shaper = shaper(namespace);
    shaper.start(arguments);
    shaper
}

#[track_caller]
fn started_with<'a>(namespace: &'a Namespace, sections: &str) -> Shaper<'a> {
    let mut shaper = shaper(namespace);
    shaper.start_with(sections);
    shaper
}

/// All that shaper could change about `eth0`.
fn fingerprint(namespace: &Namespace) -> String {
    let commands = [
        "ip -oneline link show",
        "tc qdisc show",
        "tc filter show dev eth0 ingress",
        "tc filter show dev eth0 egress",
    ];
    commands.map(|command| namespace.run(command)).concat()
}
