//! The packets inside the tunnel devices of a distribution's kernel.

use shaper_lab::net::Pair;

use crate::{
    packets::tunnels::{connect, send_through},
    shaper,
};

#[test]
#[ignore = "needs root and a stock kernel"]
fn each_kind_of_device_is_looked_into() {
    let pair = Pair::create();
    let (v4, v6) =
        ("local 192.0.2.OWN remote 192.0.2.OTHER", "local 2001:db8::OWN remote 2001:db8::OTHER");
    let kinds = [
        ("geneve id 1 remote 192.0.2.OTHER".into(), "vni = 1"),
        ("geneve id 2 remote 2001:db8::OTHER innerprotoinherit dstport 7000".into(), "vni = 2"),
        (format!("gre {v4} key 3 csum seq"), "vni = 3"),
        (format!("ip6gretap {v6} key 4"), "vni = 4"),
        (format!("gre {v4}"), "dst = ['10.0.4.2', 'fd00:4::2']"),
        (format!("sit mode any {v4}"), "dst = ['10.0.5.2', 'fd00:5::2']"),
        (format!("ip6tnl mode any {v6}"), "dst = ['10.0.6.2', 'fd00:6::2']"),
    ];
    let mut policy = String::from("tunnels = ['geneve', 'geneve:7000', 'gre', 'ipip']\n");
    for (n, (kind, condition)) in kinds.iter().enumerate() {
        connect(&pair, n, kind);
        policy += &format!(
            "[[rule]]\nname = '{n}'\n{condition}\ndport = 5000\nper = 'all'\nrate = '1/hour'\ncapacity = 9\n"
        );
    }
    let mut shaper = shaper(&pair.receiver);
    shaper.start_with(&policy);
    for (n, (kind, _)) in kinds.iter().enumerate() {
        send_through(&pair, n, [6, 4]);
        assert_eq!(shaper.settled(&n.to_string(), 12), [10, 2], "{kind}");
    }
}
