use shaper_lab::{frame::Frame, net::stdout_of, shaper::expect_failure, traffic::Wire};

use super::{fleet, host, node, running_broker, wait_until_connected};
use crate::shaper;

#[test]
#[ignore = "needs root"]
fn subscribers_are_added_listed_and_removed_on_every_node() {
    let broker = running_broker();
    let (desk, pairs) = (shaper(&broker.namespace), [(); 2].map(|()| host(&broker)));
    let section = "[[subscribers]]\nunlisted = '100.64.0.0/10'\nrate = '1/hour'\ncapacity = 9";
    let nodes = [0, 1].map(|index| {
        let node =
            node(&pairs[index], &format!("node = 'n{index}'\naccept_commands = true\n{section}"));
        node.ok("remove default");
        wait_until_connected(&node);
        node
    });
    let call = |line: &str| {
        fleet(&desk, &format!("--timeout 60s --topic all --expect 2 subscriber {line}"))
            .output()
            .unwrap()
    };
    stdout_of(call("add mill --addresses 100.64.0.1 --download 2/hour --upload 2/hour"));
    for (pair, node) in pairs.iter().zip(&nodes) {
        for address in ["100.64.0.1", "100.64.0.2"] {
            Wire::open(&pair.sender, "eth0").repeat(&Frame::between("192.0.2.1", address), 12);
        }
        assert_eq!(["mill", "unlisted"].map(|name| node.settled(name, 12)), [[10, 2]; 2]);
    }
    assert_eq!(stdout_of(call("list")).matches("100.64.0.1").count(), 2);
    assert_eq!(stdout_of(call("list --unlisted")).matches("100.64.0.2").count(), 2);
    stdout_of(call("remove mill"));
    assert_eq!(stdout_of(call("list")).matches("none").count(), 2);
    expect_failure(&call("remove mill"), 1, &["2 nodes refused", "no subscriber is named `mill`"]);
}
