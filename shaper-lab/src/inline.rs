//! A box that bridges two hosts.
//!
//! ```text
//! inside ── eth0 [middle: br0] eth1 ── outside
//! ```
//!
//! The addresses end in 1 inside, in 2 outside and in 3 on the bridge, within 192.0.2.0/24 and
//! 2001:db8::/64. So a default [`Frame`](crate::frame::Frame) goes from the inside out.

use serde_json::Value as Json;

use crate::{net::Namespace, shaper::Shaper, wait_until};

pub const BOX_MAC: [u8; 6] = [2, 0, 0, 0, 0, 3];

pub struct Inline {
    pub inside: Namespace,
    pub middle: Namespace,
    pub outside: Namespace,
}

impl Inline {
    /// With no devices yet.
    pub fn unwired() -> Self {
        let [inside, middle, outside] = std::array::from_fn(|_| Namespace::create());
        Self { inside, middle, outside }
    }

    pub fn create() -> Self {
        let inline = Self::unwired();
        inline.connect();
        inline.bridge();
        inline.set_up_hosts();
        inline.wait_until_forwarding();
        inline
    }

    /// Makes the veths. With GRO on, a host takes the frames that XDP sends to it.
    pub fn connect(&self) {
        for (port, host, own) in [("eth0", &self.inside, 1), ("eth1", &self.outside, 2)] {
            self.middle.ip(&format!(
                "link add {port} type veth peer name eth0 address 02:00:00:00:00:0{own} netns {}",
                host.name
            ));
            host.run("ethtool -K eth0 gro on");
        }
    }

    pub fn bridge(&self) {
        self.middle.ip(
            "link add br0 address 02:00:00:00:00:03 type bridge mcast_snooping 0;
             link set br0 addrgenmode none; link set eth0 addrgenmode none; link set eth1 addrgenmode none;
             link set eth0 master br0 up; link set eth1 master br0 up; link set br0 up;
             address add 192.0.2.3/24 dev br0; address add 2001:db8::3/64 dev br0 nodad",
        );
    }

    pub fn set_up_hosts(&self) {
        for (host, own) in [(&self.inside, 1), (&self.outside, 2)] {
            host.sysctl("net.ipv6.conf.eth0.mldv2_unsolicited_report_interval", "1");
            host.ip(&format!(
                "link set lo up; link set eth0 addrgenmode none; link set eth0 up;
                 address add 192.0.2.{own}/24 dev eth0; address add 2001:db8::{own}/64 dev eth0 nodad"
            ));
        }
        [&self.inside, &self.outside].iter().for_each(|host| host.wait_until_up("eth0"));
    }

    pub fn wait_until_forwarding(&self) {
        wait_until("both ports forward", || {
            self.middle.run("bridge link show").matches("state forwarding").count() == 2
        });
        // The kernel brings the bridge itself up as much as a second after its ports.
        self.middle.wait_until_up("br0");
    }
}

impl Shaper<'_> {
    /// What `status` says of the bypass of its first interface.
    pub fn bypass(&self) -> Json {
        self.request("GET", "/v1/status", "")["interfaces"][0]["bypass"].take()
    }

    #[track_caller]
    pub fn wait_for_bypass(&self) {
        wait_until("the bypass is on", || self.bypass()["active"] == true);
    }

    /// The frames that have bypassed a bridge, and how many of them were lost.
    pub fn bypassed(&self) -> [u64; 2] {
        let status = self.request("GET", "/v1/status", "");
        ["frames", "lost"].map(|it| status["bypassed"][it].as_u64().unwrap())
    }
}
