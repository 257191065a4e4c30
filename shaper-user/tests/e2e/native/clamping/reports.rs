//! What `show`, `stats`, `status` and the metrics say of clamping.

use serde_json::{Value as Json, json};
use shaper_lab::{
    frame::{Frame, TCP},
    net::Pair,
    shaper::Shaper,
    traffic::Wire,
    transfer::Connection,
    wait_until,
};

use super::{Family, connect, expect_clamped, packets, path};
use crate::{shaper, started, started_with};

fn status(shaper: &Shaper) -> Json {
    shaper.request("GET", "/v1/status", "")["clamping"].take()
}

fn metrics(shaper: &Shaper) -> String {
    let socket = shaper.socket();
    shaper.namespace.run(&format!("curl -s --unix-socket {} shaper/metrics", socket.display()))
}

fn connect_pair(pair: &Pair) -> Connection {
    Connection::open((&pair.sender, [192, 0, 2, 1].into()), (&pair.receiver, [192, 0, 2, 2].into()))
}

#[test]
#[ignore = "needs root"]
fn show_names_what_holds_back_a_subscriber_who_loses_nothing() {
    let path = path();
    let mut shaper = shaper(&path.router);
    let plans = "name,addresses,clamp_window\nann,10.1.0.1,\nbob,10.1.0.2,false\n";
    shaper.write("plans.csv", plans);
    shaper.write(
        "policy.toml",
        "[[interface]]\nname = 'lan'\n[[pool]]\nname = 'town'\ndownload = '1gbit'\nupload = '1gbit'
         [[subscribers]]\nfile = 'plans.csv'\nrate = '4mbit'\npool = 'town'",
    );
    shaper.start("--config policy.toml");
    assert_eq!(shaper.json("show bob --interval 1ms")["plan"]["clamp_window"], false);
    let _download = connect(&path, Family::V4).download();
    let expect = |name: &str, cause: Json| {
        wait_until(&format!("{name} is held back by {cause}"), || {
            let download = shaper.json(&format!("show {name} --interval 500ms"));
            let download = &download["directions"][0];
            download["held_by"] == cause
                && download["dropping"]["packets"] == 0
                && download["clamped"] != 0
        });
    };
    expect("ann", json!({"level": "own_rate"}));
    shaper.ok("set town --download 2mbit");
    expect("ann", json!({"level": "pool", "name": "town"}));
    expect("town", json!({"level": "own_rate"}));

    let stats = shaper.ok("stats");
    assert!(stats.contains("clamped ") && stats.contains("TCP handshakes: followed 1"), "{stats}");
    assert!(metrics(&shaper).contains("shaper_handshakes_total{outcome=\"followed\"} 1\n"));
    assert_eq!(status(&shaper), json!({"one_way": false, "table_full": false}));
}

#[test]
#[ignore = "needs root"]
fn status_tells_when_the_replies_take_another_interface() {
    let pair = Pair::create();
    let Pair { sender, receiver } = &pair;
    sender.ip(&format!("link add back type veth peer name back netns {}", receiver.name));
    sender.ip("link set back address 02:00:00:00:00:03 up");
    sender.sysctl("net.ipv4.conf.all.rp_filter", "0");
    sender.sysctl("net.ipv4.conf.back.rp_filter", "0");
    receiver.sysctl("net.ipv4.conf.all.rp_filter", "0");
    receiver.sysctl("net.ipv4.conf.eth0.rp_filter", "0");
    receiver.ip("link set back up; route add 192.0.2.1 dev back;
                 neighbour add 192.0.2.1 lladdr 02:00:00:00:00:03 dev back");
    let shaper = started(receiver, "eth0 --rate 4mbit");
    let _uploads = [(); 3].map(|()| connect_pair(&pair).upload());
    wait_until("status tells", || status(&shaper)["one_way"] == true);
    assert!(shaper.ok("status").contains("warning: only one direction of TCP"));
    assert!(metrics(&shaper).contains("shaper_clamping_one_way 1\n"));
    assert_eq!(packets(&shaper, "default", "clamped"), 0);

    receiver.ip("route delete 192.0.2.1 dev back");
    let _followed = connect_pair(&pair);
    wait_until("the warning ends", || status(&shaper)["one_way"] == false);
}

#[test]
#[ignore = "needs root"]
fn a_flood_of_handshakes_is_not_taken_for_one_way_traffic() {
    let path = path();
    let shaper = started(&path.router, "lan --direction both --rate 4mbit");
    let download = [connect(&path, Family::V4).download()];
    let wire = Wire::open(&path.access, "eth0");
    for number in 0..2000 {
        wire.repeat(&Frame { proto: TCP, syn: number % 2 == 0, ..Frame::from_source(number) }, 1);
    }
    assert!(shaper.json("stats")["handshakes"]["one_way"].as_u64() > Some(3));
    // That takes longer than the daemon does from one look to the next.
    (0..2).for_each(|_| expect_clamped(&download));
    assert_eq!(status(&shaper), json!({"one_way": false, "table_full": false}));
    assert!(!shaper.log().contains("only one direction"));
}

#[test]
#[ignore = "needs root"]
fn status_tells_of_a_full_table_and_of_tunnels() {
    let pair = Pair::create();
    let sections =
        "tunnels = 'vxlan'\n[daemon]\nmax_flows = 64\n[[rule]]\nname = 'a'\nrate = '1gbit'";
    let shaper = started_with(&pair.receiver, sections);
    shaper_lab::allow_many_files();
    let mut connections = Vec::new();
    // The smallest table has 16,384 slots in sets of four, and the first set fills at about 2,000.
    while shaper.request("GET", "/v1/stats", "")["handshakes"]["without_slot"] == 0 {
        assert!(connections.len() < 6000, "each connection has found a slot");
        connections.extend([(); 100].map(|()| connect_pair(&pair)));
    }
    wait_until("status tells", || status(&shaper)["table_full"] == true);
    let (tunnels, text) = ("TCP inside its tunnels is policed", shaper.ok("status"));
    assert!(text.contains("table of connections is full") && text.contains(tunnels), "{text}");
    shaper.ok("set a --no-clamp-window");
    assert!(!shaper.ok("status").contains(tunnels));
}
