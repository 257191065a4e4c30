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

use std::{env, sync::LazyLock};

use shaper_lab::{net::Namespace, shaper::Shaper, wait_until};

const HOOKS: [&str; 3] = ["xdp", "xdp-generic", "tc"];
/// Ten packets of UDP pass and no more: the tenth finds the level just below nine.
const TEN_PACKETS: &str = "--proto udp --rate 1/hour --capacity 9";
/// A section that fails a start at its last step.
const CANNOT_ATTACH: &str = "\n[[interface]]\nname = 'lo'\nhook = 'xdp'";

/// The program under test. `release-check` names the static one.
fn this_version() -> &'static str {
    static NAMED: LazyLock<Option<String>> = LazyLock::new(|| env::var("SHAPER_PROGRAM").ok());
    NAMED.as_deref().unwrap_or(env!("CARGO_BIN_EXE_shaper"))
}

fn shaper(namespace: &Namespace) -> Shaper<'_> {
    Shaper::new(this_version(), namespace)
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

/// Waits until `status` lists just these kinds of saved data as missing.
#[track_caller]
fn expect_missing(shaper: &Shaper, expected: &[&str]) {
    wait_until("status says what is missing", || {
        let status = shaper.request("GET", "/v1/status", "");
        status["not_restored"].as_array().unwrap().iter().map(|it| &it["what"]).eq(expected)
    });
    assert_eq!(shaper.ok("status").matches("MISSING: ").count(), expected.len());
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
