//! `docs/guides/isp.md`.

use shaper_lab::{
    net::{Namespace, Pair},
    traffic::Udp,
};

use super::{
    Guide, Machine,
    limit::{Limit, assert_gets_through},
};

const BAKERY: &str = "100.64.0.10";
const LIBRARY: &str = "100.64.0.17";
const NEWCOMER: &str = "100.64.0.40";

/// The receiver of the pair routes between the subscribers, on `eth0`, and the internet.
struct Network {
    pair: Pair,
    internet: Namespace,
}

impl Network {
    fn create() -> Self {
        let (pair, internet) = (Pair::create(), Namespace::create());
        pair.receiver.sysctl("net.ipv4.ip_forward", "1");
        pair.receiver.link("wan0", "198.51.100.1", &internet, "198.51.100.2");
        pair.receiver.ip("route add 100.64.0.0/16 via 192.0.2.1");
        internet.ip("route add 100.64.0.0/16 via 198.51.100.1");
        pair.sender.ip("route add 198.51.100.2 via 192.0.2.2");
        for address in [BAKERY, LIBRARY, NEWCOMER] {
            pair.sender.ip(&format!("address add {address} dev eth0"));
        }
        Self { pair, internet }
    }

    fn download(&self, subscriber: &str) -> Udp {
        Udp::new(&self.internet, &self.pair.sender, &format!("{subscriber}:0"))
    }

    fn upload(&self, subscriber: &str) -> Udp {
        Udp::from_source(&self.pair.sender, subscriber, &self.internet, "198.51.100.2:0")
    }
}

fn follow(mut guide: Guide) {
    let network = Network::create();
    let mut router = Machine::new(&network.pair.receiver);
    let [bakery, library, newcomer] = [BAKERY, LIBRARY, NEWCOMER].map(|it| network.download(it));
    let bakerys_upload = network.upload(BAKERY);

    guide.follow_to("systemctl enable", &mut router);
    Limit::mbit(20.0).assert_holds(&[&bakery]);
    Limit::mbit(5.0).assert_holds(&[&bakerys_upload]);
    Limit::mbit(2.0).assert_holds(&[&newcomer]);
    Limit::mbit(30.0).assert_holds(&[&bakery, &library]);
    Limit::mbit(20.0).exceed_during(&[&bakery, &library], || {
        guide.follow_to("shaper show", &mut router);
        assert_gets_through(&network.download(BAKERY));
    });

    guide.follow_to("subscriber add", &mut router);
    Limit::mbit(15.0).assert_holds(&[&bakerys_upload]);
    Limit::mbit(10.0).assert_holds(&[&newcomer]);
    guide.follow_to("systemctl reload", &mut router);
    Limit::mbit(5.0).assert_holds(&[&bakerys_upload]);

    guide.follow_to("systemctl disable", &mut router);
    Limit::mbit(20.0).assert_lifted(&bakery);
    Limit::mbit(5.0).assert_lifted(&bakerys_upload);
}

#[test]
#[ignore = "needs root"]
fn plans_and_pools_hold_from_nothing() {
    follow(Guide::open("isp").without_section("Coming from LibreQoS"));
}

#[test]
#[ignore = "needs root"]
fn plans_and_pools_hold_from_the_files_of_libreqos() {
    follow(Guide::open("isp").without_section("Starting from nothing"));
}
