//! `docs/guides/isp.md`.

use shaper_lab::{inline::Inline, traffic::Udp};

use super::{
    Guide, Machine,
    limit::{Limit, assert_gets_through},
};

const BAKERY: &str = "100.64.0.10";
const LIBRARY: &str = "100.64.0.17";
const NEWCOMER: &str = "100.64.0.40";

/// The subscribers are inside, and the internet is outside. The guide builds the bridge.
struct Network(Inline);

impl Network {
    fn create() -> Self {
        let inline = Inline::unwired();
        inline.connect();
        for address in [BAKERY, LIBRARY, NEWCOMER] {
            inline.inside.ip(&format!("address add {address} dev eth0"));
        }
        Self(inline)
    }

    fn download(&self, subscriber: &str) -> Udp {
        Udp::new(&self.0.outside, &self.0.inside, &format!("{subscriber}:0"))
    }

    fn upload(&self, subscriber: &str) -> Udp {
        Udp::from_source(&self.0.inside, subscriber, &self.0.outside, "192.0.2.2:0")
    }
}

fn follow(mut guide: Guide) {
    let network = Network::create();
    let mut shaper = Machine::new(&network.0.middle);
    guide.follow_to("eth1 rxvlan", &mut shaper);
    network.0.set_up_hosts();
    network.0.outside.ip("route add 100.64.0.0/16 via 192.0.2.1");
    network.0.wait_until_forwarding();
    network.0.inside.run("ping -c1 -w30 192.0.2.2");
    let [bakery, library, newcomer] = [BAKERY, LIBRARY, NEWCOMER].map(|it| network.download(it));
    let bakerys_upload = network.upload(BAKERY);

    guide.follow_to("systemctl enable", &mut shaper);
    Limit::mbit(20.0).assert_holds(&[&bakery]);
    Limit::mbit(5.0).assert_holds(&[&bakerys_upload]);
    Limit::mbit(2.0).assert_holds(&[&newcomer]);
    Limit::mbit(30.0).assert_holds(&[&bakery, &library]);
    Limit::mbit(20.0).exceed_during(&[&bakery, &library], || {
        guide.follow_to("shaper show", &mut shaper);
        assert_gets_through(&network.download(BAKERY));
    });

    guide.follow_to("subscriber add", &mut shaper);
    Limit::mbit(15.0).assert_holds(&[&bakerys_upload]);
    Limit::mbit(10.0).assert_holds(&[&newcomer]);
    guide.follow_to("systemctl reload", &mut shaper);
    Limit::mbit(15.0).assert_holds(&[&bakerys_upload]);
    guide.follow_to("--discard-live", &mut shaper);
    Limit::mbit(5.0).assert_holds(&[&bakerys_upload]);

    guide.follow_to("systemctl disable", &mut shaper);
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
