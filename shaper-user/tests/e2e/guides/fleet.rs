//! `docs/guides/fleet.md`.

use std::time::Duration;

use shaper_lab::{
    broker::{ADDRESS, Broker},
    fleet::shared_pool,
    net::{Namespace, Pair},
    wait_until,
};

use super::{
    Guide, Machine,
    bans::{assert_banned, offend},
    limit::{Limit, assert_gets_through},
};

const NAMES: [&str; 2] = ["edge1", "edge2"];

fn machine(namespace: &Namespace) -> Machine<'_> {
    // A busy machine may take longer than the default to answer.
    Machine::new(namespace)
        .replacing("mq.example", ADDRESS)
        .replacing("--topic", "--timeout 60s --topic")
        .replacing("fleet tree", "fleet --timeout 60s --expect 2 tree")
}

fn wait_until_joined(node: &Machine) {
    wait_until("the node is connected, and has its half of 20 Mbit/s", || {
        let status = node.shaper.request("GET", "/v1/status", "");
        let pool = shared_pool(&node.shaper);
        ["commands", "bans"].iter().all(|it| status["fleet"][it]["connected"] == true)
            && pool["nodes"] == 2
            && pool["part"]["bytes_per_second"].as_f64() > Some(1.2e6)
    });
}

#[test]
#[ignore = "needs root"]
fn two_nodes_share_commands_a_limit_and_bans() {
    let (mut broker, pairs) = (Broker::create(), NAMES.map(|_| Pair::create()));
    broker.start();
    for pair in &pairs {
        broker.connect(&pair.receiver);
        pair.receiver.ip("address add 203.0.113.1 dev eth0");
        pair.sender.ip("route add 203.0.113.1 via 192.0.2.2");
    }
    let mut guide = Guide::open("fleet");
    let mut on_broker = NAMES.map(|name| machine(&broker.namespace).replacing("edge1", name));
    on_broker.iter_mut().for_each(|machine| machine.broker = Some(&broker));
    guide.follow_to("set_permissions admin", &mut on_broker[0]);
    guide.follow_on_each_to("set_permissions edge1", &mut on_broker);
    let mut nodes = [0, 1].map(|n| machine(&pairs[n].receiver).replacing("edge1", NAMES[n]));
    guide.follow_on_each_to("systemctl enable", &mut nodes);
    nodes.iter().for_each(wait_until_joined);

    let mut desk = machine(&broker.namespace);
    let queries = |source| pairs.each_ref().map(|pair| pair.udp_from(source, "192.0.2.2:53"));
    guide.follow_to("2 confirm", &mut desk);
    // Each node meets another source, since the first may have earned a ban.
    Limit::pps(100.0).assert_holds(&[&queries("198.51.100.10")[0]]);
    Limit::pps(100.0).assert_holds(&[&queries("198.51.100.11")[1]]);

    // As `docs/shared.md` says: 105% of the rate, and loans add half a second to the capacity.
    let tenant = Limit { capacity: Duration::from_millis(750), ..Limit::mbit(1.05 * 20.0) };
    let [first, second] = pairs.each_ref().map(|it| it.udp_from("198.51.100.8", "203.0.113.1:0"));
    tenant.assert_holds(&[&first, &second]);
    Limit::mbit(10.0).exceed_during(&[&first, &second], || guide.follow_to("tree", &mut desk));

    let offender = queries("198.51.100.99");
    offend(&nodes[0].shaper, &offender[0]);
    assert_banned(&nodes[1].shaper, &offender[1]);
    drop(offender);
    guide.follow_to("2 ban ", &mut desk);
    for (node, scanner) in nodes.iter().zip(queries("198.51.100.66")) {
        assert_banned(&node.shaper, &scanner);
    }
    guide.follow_to("unban", &mut desk);
    assert_gets_through(&queries("198.51.100.99")[1]);

    guide.follow_on_each_to("systemctl disable", &mut nodes);
    [first, second].iter().for_each(|stream| tenant.assert_lifted(stream));
}
