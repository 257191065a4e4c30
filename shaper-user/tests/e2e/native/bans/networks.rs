//! An automatic ban spares the offender's namesakes in other VLANs and tunnels.

use nix::sys::signal::SIGTERM;
use serde_json::json;
use shaper_lab::{
    frame::{Frame, Tunnel},
    net::Pair,
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use super::{RULES, bans};
use crate::{HOOKS, shaper, started_with};

/// From 10.0.0.1, in a VLAN or a VNI.
fn frame(kind: &str, id: u16, port: u16) -> Vec<u8> {
    let inner = Frame::from_source(1).to_port(port);
    match kind {
        "vlan" => Frame { tags: vec![id], ..inner }.bytes(),
        _ => Tunnel::Vxlan.wrap(id.into(), &Frame::default(), &inner),
    }
}

fn offend(pair: &Pair, shaper: &Shaper, kind: &str) {
    Wire::open(&pair.sender, "eth0").send_all(&vec![frame(kind, 100, 23); 3]);
    wait_until("it is banned", || !bans(shaper).is_empty());
    assert_eq!(bans(shaper)[0]["network"], json!({kind: 100}));
}

/// Sends one frame in 100 and two in 200, and gives how many are banned and how many pass.
fn probe(pair: &Pair, shaper: &Shaper, kind: &str) -> [u64; 2] {
    let counts = || {
        let banned = shaper.request("GET", "/v1/stats", "")["banned"]["packets"].as_u64().unwrap();
        [banned, shaper.verdicts("rest")[0]]
    };
    let before = counts();
    Wire::open(&pair.sender, "eth0").send_all(&[100, 200, 200].map(|id| frame(kind, id, 5000)));
    let added = || {
        let after = counts();
        [0, 1].map(|index| after[index] - before[index])
    };
    wait_until("all are counted", || added().iter().sum::<u64>() == 3);
    added()
}

fn rules() -> String {
    RULES.replace("name = 'rest'", "name = 'rest'\ndport = 5000")
}

#[test]
#[ignore = "needs root"]
fn a_namesake_is_spared_unless_a_person_bans_the_address() {
    for (hook, kind) in HOOKS.into_iter().flat_map(|hook| [(hook, "vlan"), (hook, "vni")]) {
        let pair = Pair::create();
        let rules = rules().replace("ban_after", &format!("per = ['{kind}', 'src']\nban_after"));
        let mut shaper =
            started_with(&pair.receiver, &format!("hook = '{hook}'\ntunnels = ['vxlan']\n{rules}"));
        offend(&pair, &shaper, kind);
        assert_eq!(probe(&pair, &shaper, kind), [1, 2]);
        shaper.stop(SIGTERM);
        shaper.start("--config policy.toml");
        assert_eq!(probe(&pair, &shaper, kind), [1, 2]);

        let name = format!("10.0.0.1 in {} 100", kind.to_uppercase());
        let explain =
            |id| shaper.ok(&format!("explain --src 10.0.0.1 --dst 192.0.2.2 --{kind} {id}"));
        assert!(shaper.ok("bans 10.0.0.1").contains(&name) && explain(100).contains(&name));
        assert!(explain(200).contains("verdict  pass"));

        shaper.ok("ban 10.0.0.1");
        assert_eq!(probe(&pair, &shaper, kind), [3, 0]);
        shaper.ok("unban 10.0.0.1");
        assert_eq!(probe(&pair, &shaper, kind), [0, 3]);
    }
}

/// The policy names two devices, whose packets have lost their tag or their tunnel. `device` has
/// the arguments that make one, up to its id.
fn spares_the_other_device(kind: &str, device: &str) {
    // With `vni` in a key, the interface is no longer there when the drop is counted.
    for per in ["'src'", "['vni', 'src']"] {
        let pair = Pair::create();
        for id in [100, 200] {
            pair.receiver.ip(&format!("link add t{id} up address 02:00:00:00:00:02 {device} {id}"));
        }
        let rules = rules().replace("ban_after", &format!("per = {per}\nban_after"));
        let mut shaper = shaper(&pair.receiver);
        shaper.write(
            "policy.toml",
            format!("[[interface]]\nname = 't?00'\ntunnels = ['gre']\n{rules}"),
        );
        shaper.start("--config policy.toml");
        offend(&pair, &shaper, kind);
        assert_eq!(probe(&pair, &shaper, kind), [1, 2]);
        let question = "explain --src 10.0.0.1 --dst 192.0.2.2 --interface";
        let verdict = |name| shaper.json(&format!("{question} {name}"))["verdict"].take();
        assert_eq!(["t100", "t200"].map(verdict), ["drop", "pass"]);
    }
}

#[test]
#[ignore = "needs root"]
fn each_vxlan_device_is_a_network() {
    spares_the_other_device("vni", "type vxlan dstport 4789 id");
}

mod stock {
    #[test]
    #[ignore = "needs root and a stock kernel"]
    fn each_vlan_device_is_a_network() {
        super::spares_the_other_device("vlan", "link eth0 type vlan id");
    }
}
