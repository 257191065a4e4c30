//! What a bypass would skip, or cannot work with.

use shaper_lab::{
    inline::Inline,
    neighbour,
    net::{Namespace, stdout_of},
    shaper::Shaper,
    traffic::Udp,
    wait_until,
};

use super::{PASS_ALL, bypassing, exchange, streams};
use crate::started_with;

#[track_caller]
fn expect_off(shaper: &Shaper, words: &str) {
    wait_until(words, || shaper.bypass()["why"].as_str().is_some_and(|why| why.contains(words)));
    assert_eq!(shaper.bypass()["active"], false);
    assert!(shaper.ok("status").contains(words));
}

/// Each packet arrives, and is charged once.
#[track_caller]
fn expect_way(shaper: &Shaper, streams: &[Udp; 2], bypasses: bool) {
    let [before, _] = shaper.verdicts("all");
    assert_eq!(exchange(shaper, streams) >= 20, bypasses);
    assert_eq!(shaper.verdicts("all"), [before + 20, 0]);
}

fn shell(host: &Namespace, script: &str) {
    stdout_of(host.command("sh").args(["-ec", script]).output().unwrap());
}

fn nftables(family: &str, chain: &str) -> [String; 2] {
    let add = format!(
        "nft 'table {family} other {{ chain seen {{ type filter hook {chain} priority 0; counter; }}; }}'"
    );
    [add, format!("nft delete table {family} other")]
}

#[test]
#[ignore = "needs root"]
fn the_bridge_takes_over_for_as_long_as_it_has_more_to_do() {
    let inline @ Inline { middle, outside, .. } = &Inline::create();
    let (streams, shaper) =
        (streams(inline), bypassing(inline, &format!("{PASS_ALL}\nproto = 'udp'")));
    let both = |on: &str, off: &str| [on.to_owned(), off.to_owned()];
    let flag =
        |name: &str, on, off| [on, off].map(|it| format!("bridge link set dev eth1 {name} {it}"));
    let filter = |port: &str, side: &str| {
        [
            format!(
                "tc qdisc replace dev {port} clsact; tc filter add dev {port} {side} priority 9 u32 match u32 0 0"
            ),
            format!("tc filter del dev {port} {side} priority 9"),
        ]
    };
    let cases = [
        (middle, "MTU 1400", both("ip link set eth1 mtu 1400", "ip link set eth1 mtu 1500")),
        (middle, "`isolated on`", flag("isolated", "on", "off")),
        (middle, "`flood off`", flag("flood", "off", "on")),
        (middle, "3 ports", both("ip link add third master br0 type veth", "ip link del third")),
        (
            middle,
            "qdisc `tbf`",
            both(
                "tc qdisc add dev eth1 root tbf rate 1gbit burst 1mb limit 1mb",
                "tc qdisc del dev eth1 root",
            ),
        ),
        (middle, "eth0 has a TC filter", filter("eth0", "egress")),
        (middle, "eth1 has a TC filter", filter("eth1", "ingress")),
        (middle, "chain `seen`", nftables("bridge", "forward")),
        (middle, "chain `seen`", nftables("netdev", "ingress device eth1")),
        (outside, "GRO", both("ethtool -K eth0 gro off", "ethtool -K eth0 gro on")),
    ];
    for (host, words, [add, remove]) in cases {
        shell(host, &add);
        expect_off(&shaper, words);
        assert!(shaper.ok("doctor eth0").contains(words));
        expect_way(&shaper, &streams, false);
        shell(host, &remove);
        shaper.wait_for_bypass();
        expect_way(&shaper, &streams, true);
    }

    middle.run("bridge link set dev eth1 state 0");
    expect_off(&shaper, "not forwarding");
    middle.run("bridge link set dev eth1 state 3");
    shaper.wait_for_bypass();
    // A kernel with no TCX has had the filters.
    if let Some(_links) = neighbour::tcx(middle, "eth1") {
        expect_off(&shaper, "TCX program");
    }
    shaper.wait_for_bypass();
}

#[test]
#[ignore = "needs root"]
fn rules_that_forwarded_frames_never_meet_are_no_obstacle() {
    let Inline { middle, .. } = &Inline::create();
    let [forward, _] = nftables("inet", "forward");
    let has_br_netfilter = std::fs::exists("/proc/sys/net/bridge").unwrap();
    for script in [
        &forward,
        &nftables("bridge", "input")[0],
        "nft 'table bridge empty { chain c { type filter hook forward priority 0; }; }'",
    ] {
        shell(middle, script);
    }
    let shaper = started_with(middle, &format!("bypass = true\n{PASS_ALL}"));
    if has_br_netfilter {
        expect_off(&shaper, "bridge-nf-call");
        shell(
            middle,
            "for setting in /proc/sys/net/bridge/bridge-nf-call-*; do echo 0 >$setting; done",
        );
    }
    shaper.wait_for_bypass();
}

#[test]
#[ignore = "needs root"]
fn it_waits_for_its_bridge_and_refuses_a_policy_for_both_ports() {
    let inline = Inline::unwired();
    inline.connect();
    let shaper = started_with(&inline.middle, &format!("bypass = true\n{PASS_ALL}"));
    expect_off(&shaper, "eth0 is no port of a bridge");
    inline.bridge();
    inline.set_up_hosts();
    shaper.wait_for_bypass();

    shaper.write_policy(&format!(
        "bypass = true\n[[interface]]\nname = 'eth1'\n{PASS_ALL}\nproto = 'udp'"
    ));
    shaper.ok("apply policy.toml");
    expect_off(&shaper, "also names eth1");
    assert_eq!(exchange(&shaper, &streams(&inline)), 0);

    shaper.write_policy(PASS_ALL);
    shaper.ok("apply policy.toml");
    assert!(shaper.ok("doctor eth0").contains("`bypass` could forward to and from eth1"));
}
