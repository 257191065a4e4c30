//! `docs/guides/host.md`. Veths with the names of taps stand in for the VMs' devices.

use serde_json::{Value as Json, json};
use shaper_lab::{
    containers::{Pod, Runtime},
    net::Namespace,
    traffic::Udp,
    wait_until,
};

use super::{
    Guide, Machine,
    limit::{JUMBO_BYTES, Limit},
};

/// What a guest receives, and what it sends.
fn streams(host: &Namespace, guest: &Namespace, network: &str) -> [Udp; 2] {
    [
        Udp::new(host, guest, &format!("{network}.2:0")),
        Udp::new(guest, host, &format!("{network}.1:0")),
    ]
}

fn start_vm(host: &Namespace, guest: &Namespace, number: u8) -> [Udp; 2] {
    let (tap, network) = (format!("tap{number}"), format!("10.0.{number}"));
    host.link(&tap, &format!("{network}.1"), guest, &format!("{network}.2"));
    host.ip(&format!("link set {tap} mtu {JUMBO_BYTES}"));
    guest.ip(&format!("link set eth0 mtu {JUMBO_BYTES}"));
    streams(host, guest, &network)
}

#[test]
#[ignore = "needs root"]
fn vms_and_containers_get_their_rates_and_a_spent_quota_slows_one_vm() {
    let [namespace, first, second] = [(); 3].map(|()| Namespace::create());
    // No test can spend 2 TB.
    let mut host = Machine::new(&namespace).replacing("2TB/month", "25MB/30d");
    let (mut guide, plan) = (Guide::open("host"), Limit::mbit(20.0));
    let [to_first, from_first] = start_vm(&namespace, &first, 0);
    guide.follow_to("systemctl enable", &mut host);
    let [to_second, _] = start_vm(&namespace, &second, 1);
    wait_until("the new tap is limited", || host.shaper.ok("status").contains("tap1"));
    plan.assert_holds(&[&to_second]);
    plan.assert_holds(&[&from_first]);
    guide.follow_to("quota show", &mut host);

    plan.exceed_during(&[&to_first, &from_first], || {
        wait_until("the quota is spent", || {
            host.shaper.json("quota show guests --key tap0")["quotas"][0]["remaining"] == 0
        });
    });
    Limit::mbit(2.0).assert_holds(&[&to_first]);
    guide.follow_to("quota grant", &mut host);
    plan.assert_holds(&[&to_first]);
    guide.follow_to("shaper config", &mut host);
    Limit::mbit(60.0).in_jumbo_frames().assert_holds(&[&to_second]);

    guide.follow_to(".conflist", &mut host);
    let network: Json = host.read("/etc/cni/net.d/10-pods.conflist").parse().unwrap();
    let (mut runtime, pod) = (Runtime::new(&host.shaper), Pod::new("web", json!({})));
    runtime.configure("1.0.0", network["plugins"][1].clone());
    runtime.add(&pod);
    let [to_pod, from_pod] = streams(&namespace, &pod.namespace, "192.0.2");
    Limit::mbit(10.0).assert_holds(&[&to_pod]);
    Limit::mbit(5.0).assert_holds(&[&from_pod]);
    Limit::mbit(10.0).exceed_during(&[&to_pod], || guide.follow_to("shaper show", &mut host));

    guide.follow_to("systemctl disable", &mut host);
    [&to_first, &from_first, &to_pod, &from_pod].iter().for_each(|it| plan.assert_lifted(it));
}
