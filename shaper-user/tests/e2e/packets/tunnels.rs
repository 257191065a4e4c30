//! The packets inside the kernel's own VXLAN devices.

use std::{
    io::{self, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use serde_json::json;
use shaper_lab::{
    capture,
    frame::{Frame, Tunnel},
    net::Pair,
    traffic::Udp,
};

use crate::{TEN_PACKETS, shaper, started};

/// Joins the hosts by one more tunnel, in which they have 10.0.N.0/24 and fd00:N::/64. `kind` may
/// mention `OWN` and `OTHER`, the last digits of their addresses.
pub fn connect(pair: &Pair, n: usize, kind: &str) {
    for (host, own, other) in [(&pair.sender, "1", "2"), (&pair.receiver, "2", "1")] {
        let kind = kind.replace("OWN", own).replace("OTHER", other);
        host.ip(&format!(
            "link add t{n} up type {kind}; address add 10.0.{n}.{own}/24 dev t{n};
             address add fd00:{n}::{own}/64 dev t{n} nodad"
        ));
    }
}

/// Sends six packets of each family through a tunnel, and waits for so many of each.
#[track_caller]
pub fn send_through(pair: &Pair, n: usize, expected: [u64; 2]) {
    for (to, count) in [format!("10.0.{n}.2"), format!("[fd00:{n}::2]")].iter().zip(expected) {
        let udp = Udp::new(&pair.sender, &pair.receiver, &format!("{to}:5000"));
        (0..6).for_each(|number| udp.send(number, 100));
        udp.expect(count);
    }
}

#[test]
#[ignore = "needs root"]
fn each_vxlan_has_its_limit_at_each_hook() {
    for flags in ["--hook xdp", "--hook tc", "--direction egress"] {
        let pair = Pair::create();
        connect(&pair, 1, "vxlan id 1 remote 192.0.2.OTHER dstport 4789");
        connect(&pair, 2, "vxlan id 16777215 remote 2001:db8::OTHER dstport 8472");
        let host = if flags.contains("egress") { &pair.sender } else { &pair.receiver };
        let rule = format!("--dport 5000 --per vni {TEN_PACKETS} {flags}");
        let shaper = started(host, &format!("eth0 --tunnels vxlan,vxlan:8472 {rule}"));
        [1, 2].into_iter().for_each(|n| send_through(&pair, n, [6, 4]));
        assert_eq!(shaper.settled("default", 24), [20, 4]);

        let flows = shaper.json("flows")["flows"].take();
        let flow = |n: usize| json!([flows[n]["key"], flows[n]["passed"]["bytes"]]);
        assert_eq!(
            [flow(0), flow(1)],
            [json!([{"vni": 16_777_215}, 1700]), json!([{"vni": 1}, 1500])]
        );
        let direction = if flags.contains("egress") { "egress" } else { "ingress" };
        let explain = format!(
            "explain --src 10.0.1.1 --dst 10.0.1.2 --proto udp --dport 5000 --direction {direction} --vni"
        );
        let verdicts = [1, 2].map(|vni| shaper.json(&format!("{explain} {vni}"))["verdict"].take());
        assert_eq!(verdicts, ["drop", "pass"]);
    }
}

#[test]
#[ignore = "needs root"]
fn an_aggregate_in_a_tunnel_costs_its_outer_frames() {
    let pair = Pair::create();
    connect(&pair, 1, "vxlan id 1 remote 192.0.2.OTHER dstport 4789 dev eth0");
    let flags = "eth0 --tunnels vxlan --vni 1 --proto tcp --hook tc --rate 100gbit";
    let shaper = started(&pair.receiver, flags);
    let listener = pair.receiver.within(|| TcpListener::bind("10.0.1.2:5000").unwrap());
    let mut stream = pair.sender.within(|| TcpStream::connect("10.0.1.2:5000").unwrap());
    thread::spawn(move || stream.write_all(&vec![0; 1 << 20]));
    assert_eq!(io::copy(&mut listener.accept().unwrap().0, &mut io::sink()).unwrap(), 1 << 20);
    let passed = shaper.rule("default")["passed"].take();
    let [packets, bytes] = ["packets", "bytes"].map(|unit| passed[unit].as_u64().unwrap());
    assert!(packets > 500 && (1400..=1514).contains(&(bytes / packets)), "{passed}");
}

#[test]
#[ignore = "needs root"]
fn simulate_looks_inside_too() {
    let pair = Pair::create();
    let (shaper, outer) = (shaper(&pair.receiver), Frame::v6());
    let frames = (0..24).map(|n| (n, Tunnel::Gtp(1).wrap(n as u32 % 2, &outer, &Frame::default())));
    shaper.write("gtp.pcap", capture::pcap(capture::ETHERNET, 256, frames));
    let rule = format!("--dport 5000 --per vni,dst {TEN_PACKETS}");
    for flags in
        ["", "--direction egress --local 2001:db8::1", "--direction egress --local 192.0.2.1"]
    {
        let report = shaper.json(&format!("simulate gtp.pcap --tunnels gtp {rule} {flags}"));
        assert_eq!(report["rules"][0]["dropped"]["packets"], 4, "{flags}");
        assert_eq!(report["flows"][1]["key"], json!({"dst": "192.0.2.2", "vni": 1}));
    }
}
