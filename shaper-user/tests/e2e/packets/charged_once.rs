//! A packet that crosses two devices of one rule is charged at only one of them. That holds
//! at TC, which `auto` chooses here. XDP cannot pass the word on, and gets a warning.

use std::time::Instant;

use shaper_lab::{
    net::{Namespace, Pair},
    shaper::Shaper,
    traffic::Udp,
    wait_until,
};

use crate::started_with;

const BRIDGE: &str = "link add upper type bridge; link set eth0 master upper";
const MACVLAN: &str = "link add upper link eth0 type macvlan";
const CAPACITY: u64 = 100;

/// Each host has its address on a device `upper`, which `commands` put on top of its `eth0`.
fn stacked(commands: &str) -> Pair {
    let pair = Pair::create();
    for (host, own) in [(&pair.sender, 1), (&pair.receiver, 2)] {
        host.ip(&format!(
            "{commands}; link set upper up; address add 198.51.100.{own}/24 dev upper"
        ));
        // Or `eth0` would answer for `upper`, and its packets would cross only one device.
        host.sysctl("net.ipv4.conf.all.arp_ignore", "1");
    }
    let udp = Udp::new(&pair.sender, &pair.receiver, "198.51.100.2:5000");
    wait_until("the hosts reach each other", || {
        udp.send(0, 100);
        !udp.received().is_empty()
    });
    pair
}

fn limited<'a>(host: &'a Namespace, fields: &str) -> Shaper<'a> {
    started_with(
        host,
        &format!(
            "[[interface]]\nname = 'upper'\n\
             [[rule]]\nname = 'a'\nproto = 'udp'\ndport = 6000\nper = 'all'\ncapacity = {CAPACITY}\n{fields}"
        ),
    )
}

/// Sends more than the bucket holds, and expects all that it holds to arrive, and to count once.
#[track_caller]
fn expect_the_capacity(shaper: &Shaper, udp: &Udp, rate: f64, case: &str) {
    const SENT: u64 = CAPACITY * 3 / 2;
    let (before, start, mut arrived) = (shaper.verdicts("a"), Instant::now(), 0);
    (0..SENT).for_each(|number| udp.send(number, 100));
    let most = CAPACITY + 2 + (rate * start.elapsed().as_secs_f64()) as u64;
    wait_until("each has arrived or is dropped", || {
        arrived += udp.received().len() as u64;
        arrived + shaper.verdicts("a")[1] - before[1] >= SENT
    });
    assert!((CAPACITY..=most).contains(&arrived), "{case}: {arrived} have arrived");
    assert_eq!(shaper.verdicts("a")[0] - before[0], arrived, "{case}");
}

fn is_policed_once(commands: &str) {
    let pair = stacked(commands);
    let inward = Udp::new(&pair.sender, &pair.receiver, "198.51.100.2:6000");
    let outward = Udp::new(&pair.receiver, &pair.sender, "198.51.100.1:6000");
    let shaper = limited(&pair.receiver, "direction = 'both'\nrate = '1/min'");
    expect_the_capacity(&shaper, &inward, 1.0 / 60.0, "ingress");
    expect_the_capacity(&shaper, &outward, 1.0 / 60.0, "egress");
}

#[test]
#[ignore = "needs root"]
fn on_a_bridge_and_its_port() {
    is_policed_once(BRIDGE);
}

#[test]
#[ignore = "needs root"]
fn on_a_macvlan_and_its_lower_device() {
    is_policed_once(MACVLAN);
}

mod stock {
    use super::*;

    const BOND: &str = "link add upper type bond; link set eth0 down; link set eth0 master upper";
    const VLAN: &str = "link add upper link eth0 type vlan id 208";

    #[test]
    #[ignore = "needs root and a stock kernel"]
    fn on_a_bond_and_its_port() {
        is_policed_once(BOND);
    }

    #[test]
    #[ignore = "needs root and a stock kernel"]
    fn on_a_vlan_and_its_lower_device() {
        is_policed_once(VLAN);
    }

    #[test]
    #[ignore = "needs root and a stock kernel"]
    fn when_it_is_delayed_on_the_way_in() {
        for commands in [BRIDGE, VLAN] {
            let pair = stacked(commands);
            let shaper =
                limited(&pair.receiver, "action = 'delay'\nrate = '100pps'\nearly_drop = false");
            let udp = Udp::new(&pair.sender, &pair.receiver, "198.51.100.2:6000");
            expect_the_capacity(&shaper, &udp, 100.0, commands);
        }
    }
}
